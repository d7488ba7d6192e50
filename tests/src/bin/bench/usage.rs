//! What a process uses, and on what machine.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

/// In bytes, like `memory(pid, "smaps_rollup", "Rss:")` or `memory(pid, "status", "VmHWM:")`.
pub fn memory(pid: Pid, file: &str, field: &str) -> u64 {
    kibibytes(&format!("/proc/{pid}/{file}"), field) * 1024
}

/// As `muster-agent install` does. How a file came into the page cache bears on how much of it is mapped.
pub fn evict(binary: &Path) {
    let file = fs::File::open(binary).unwrap();
    file.sync_all().unwrap();
    posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
}

/// Of all its threads, and not of its children.
pub fn cpu_time(pid: Pid) -> Duration {
    clock_gettime(clock_getcpuclockid(pid).unwrap()).unwrap().into()
}

/// Runs a command that must succeed. Not by the harness's `run`, which polls for the exit, and so sees it late.
pub fn time_of(mut command: Command) -> Duration {
    let log = tempfile::NamedTempFile::new().unwrap();
    let output = || log.as_file().try_clone().unwrap();
    command.stdin(Stdio::null()).stdout(output()).stderr(output());
    let start = Instant::now();
    let (status, time) = (command.status().unwrap(), start.elapsed());
    assert!(status.success(), "{command:?} failed:\n{}", fs::read_to_string(log.path()).unwrap());
    time
}

pub fn load() -> f64 {
    fs::read_to_string("/proc/loadavg").unwrap().split(' ').next().unwrap().parse().unwrap()
}

pub fn hardware() -> String {
    let cores = std::thread::available_parallelism().unwrap();
    let model = after("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.to_owned());
    let gibibytes = kibibytes("/proc/meminfo", "MemTotal:") as f64 / f64::from(1 << 20);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    format!("{cores} cores of {model}, {gibibytes:.0} GiB, Linux {}", kernel.trim())
}

fn kibibytes(path: &str, field: &str) -> u64 {
    after(path, field).unwrap().trim_end_matches(" kB").parse().unwrap()
}

fn after(path: &str, field: &str) -> Option<String> {
    let text = fs::read_to_string(path).unwrap();
    Some(text.lines().find_map(|line| line.strip_prefix(field))?.trim_matches([' ', '\t', ':']).to_owned())
}
