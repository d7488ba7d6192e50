//! A note of a running command, by which the next agent finds one that has outlived this one.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::warden::kill_group;
use crate::facts::boot_id;

/// It is not synced, since no process outlives a power failure.
pub fn leave(marker: &Path, pid: u32) {
    if let (Some(identity), Some(directory)) = (identity(pid), marker.parent()) {
        let _ = fs::create_dir_all(directory).and_then(|()| fs::write(marker, format!("{pid} {identity}")));
    }
}

/// Waits for the process that the marker names, and kills its group if that takes too long.
pub fn outwait(marker: &Path, timeout: Duration) {
    let text = fs::read_to_string(marker).unwrap_or_default();
    let Some((Ok(pid), known)) = text.split_once(' ').map(|(pid, known)| (pid.parse::<u32>(), known)) else { return };
    let began = Instant::now();
    while identity(pid).as_deref() == Some(known) {
        if began.elapsed() > timeout {
            return kill_group(pid);
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// The boot and the moment at which it started, which no other process with its number shares. `None` once it has ended.
fn identity(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    Some(format!("{} {}", fields.nth(18)?, boot_id()))
}
