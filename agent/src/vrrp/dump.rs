//! Asks a running keepalived for its state. On SIGUSR1 it writes that to a file, whatever its config says.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use muster_shared::report::{VrrpState, VrrpStatus};
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const MAX_DUMP: u64 = 16 << 20;
/// The heading of the first section after the instances.
const END: &str = "------< Interfaces >------";

/// `None` if keepalived gave no answer within about two seconds.
pub fn ask(pid: i32) -> Option<Vec<VrrpStatus>> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    if pid <= 1 || !takes_the_signal(&fs::read_to_string(process.join("status")).ok()?) {
        return None;
    }
    let directory = dump_directory(&process);
    let clear = || dumps(&directory).for_each(|path| _ = fs::remove_file(path));
    clear();
    kill(Pid::from_raw(pid), Signal::SIGUSR1).ok()?;
    let answer = (1..=10).find_map(|attempt| {
        thread::sleep(Duration::from_millis(2 << attempt.min(9)));
        dumps(&directory).find_map(|path| parse(&read(&path)?))
    });
    // They hold the VRRP passwords.
    clear();
    answer
}

/// Until keepalived has set up its signals, SIGUSR1 would kill it. So it would a script that starts keepalived.
fn takes_the_signal(status: &str) -> bool {
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let has_it = |name| {
        let mask = field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok());
        mask.is_some_and(|mask| mask >> (Signal::SIGUSR1 as u64 - 1) & 1 == 1)
    };
    field("Name:") == Some("keepalived") && (has_it("SigBlk:") || has_it("SigCgt:"))
}

/// As keepalived sees it, which may be a private `/tmp`.
fn dump_directory(process: &Path) -> PathBuf {
    let environment = fs::read(process.join("environ")).unwrap_or_default();
    let environment = String::from_utf8_lossy(&environment);
    let own = environment.split('\0').find_map(|variable| variable.strip_prefix("TMPDIR=/"));
    process.join("root").join(own.unwrap_or("tmp").trim_start_matches('/'))
}

/// One for each of keepalived's processes. Anyone can write to that directory, so only root's files count.
fn dumps(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let is_dump = |name: &str| {
        let middle = name.strip_prefix("keepalived").and_then(|rest| rest.strip_suffix(".data"));
        middle.is_some_and(|middle| matches!(middle.split('.').next(), Some("" | "_parent" | "_check" | "_bfd")))
    };
    (fs::read_dir(directory).into_iter().flatten().flatten())
        .filter(move |entry| entry.file_name().to_str().is_some_and(is_dump))
        .filter(|entry| entry.metadata().is_ok_and(|file| file.is_file() && file.uid() == 0))
        .map(|entry| entry.path())
}

fn read(path: &Path) -> Option<String> {
    let file =
        File::options().read(true).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits()).open(path).ok()?;
    file.metadata().ok().filter(|file| file.uid() == 0)?;
    let mut bytes = Vec::new();
    file.take(MAX_DUMP).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// `None` unless this is the VRRP process's dump, written past its last instance.
fn parse(dump: &str) -> Option<Vec<VrrpStatus>> {
    let topology = dump.split_once(END)?.0.split_once("------< VRRP Topology >------")?.1;
    let mut found: Vec<VrrpStatus> = Vec::new();
    let mut in_addresses = false;
    for line in topology.lines().take_while(|line| !line.starts_with("------<")) {
        if let Some(name) = line.strip_prefix(" VRRP Instance = ") {
            let state = VrrpState::Unknown;
            found.push(VrrpStatus {
                instance: name.to_owned(),
                router_id: None,
                addresses: Vec::new(),
                state,
                drainable: false,
                problem: None,
                repairs: 0,
            });
        }
        let Some(instance) = found.last_mut() else { continue };
        if in_addresses && line.starts_with("     ") {
            instance.addresses.extend(line.split_whitespace().next().and_then(super::address));
            continue;
        }
        in_addresses = line.starts_with("   Virtual IP");
        match line.split_once(" = ") {
            Some(("   State", "MASTER")) => instance.state = VrrpState::Master,
            Some(("   State", "BACKUP")) => instance.state = VrrpState::Backup,
            Some(("   State", "FAULT")) => instance.state = VrrpState::Fault,
            Some(("   Virtual Router ID", id)) => instance.router_id = id.parse().ok(),
            _ => {}
        }
    }
    Some(super::tidy(found))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_dump_is_believed_and_only_its_instances() {
        let dump = "------< VRRP Topology >------\n VRRP Instance = front\n   State = BACKUP\n   Wantstate = MASTER\n   \
                    Virtual Router ID = 51\n   Virtual IP (1):\n     192.0.2.100/24 dev eth0 scope global\n   \
                    Unicast Peer :\n     192.0.2.2 min_ttl 0\n------< VRRP Sync groups >------\n   State = FAULT\n";
        assert_eq!(parse(dump), None);
        let addresses = vec!["192.0.2.100".parse().unwrap()];
        let front = VrrpStatus {
            instance: "front".into(),
            router_id: Some(51),
            addresses,
            state: VrrpState::Backup,
            drainable: false,
            problem: None,
            repairs: 0,
        };
        assert_eq!(parse(&format!("{dump}{END}\n")), Some(vec![front]));
    }

    #[test]
    fn a_process_that_would_die_of_the_signal_does_not_get_it() {
        assert!(takes_the_signal("Name:\tkeepalived\nSigBlk:\t0000000000014a03\nSigCgt:\t0\n"));
        assert!(!takes_the_signal("Name:\tkeepalived\nSigBlk:\t0000000000000000\nSigCgt:\t0\n"));
        assert!(!takes_the_signal("Name:\tsh\nSigBlk:\t0000000000014a03\n"));
    }
}
