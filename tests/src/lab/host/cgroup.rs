//! The cgroups that hold all of a host's processes.

use std::fs;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// One line for each hierarchy in which a host's systemd needs a cgroup of its own, below this process's.
pub fn paths_for(name: &str) -> String {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let is_unified = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let below = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let hierarchy = match controllers {
            "" if is_unified => "/sys/fs/cgroup",
            "" => "/sys/fs/cgroup/unified",
            "name=systemd" if !is_unified => "/sys/fs/cgroup/systemd",
            _ => return None,
        };
        Path::new(hierarchy).exists().then(|| format!("{hierarchy}{}/{name}\n", path.trim_end_matches('/')))
    };
    own.lines().filter_map(below).collect()
}

/// Kills what runs in a cgroup and below it, and says whether it is gone. Dying takes a moment, so call it again.
pub fn remove(group: &Path) -> bool {
    let pids = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    for pid in pids.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 1) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    for child in fs::read_dir(group).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir()) {
        remove(&child.path());
    }
    fs::remove_dir(group).is_ok() || !group.exists()
}
