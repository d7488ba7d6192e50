//! Load, memory and disks.

use std::time::Duration;

use muster_shared::report::{Disk, Sample};
use sysinfo::{DiskRefreshKind, Disks, System};
use tokio::sync::oneshot;

use super::memory;

const DISK_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DISKS: usize = 64;

#[derive(Default)]
pub struct Sampler {
    /// A look at the disks that has not come back. No other is started meanwhile.
    overdue: Option<oneshot::Receiver<Vec<Disk>>>,
}

impl Sampler {
    /// Has no disks while a mount hangs.
    pub async fn sample(&mut self) -> Sample {
        let looking = self.overdue.get_or_insert_with(|| {
            let (sender, receiver) = oneshot::channel();
            // Not one of the runtime's threads, which it would wait for when it shuts down.
            let _ = std::thread::Builder::new().spawn(move || sender.send(disks()));
            receiver
        });
        let disks = tokio::time::timeout(DISK_TIMEOUT, looking).await.ok();
        self.overdue.take_if(|_| disks.is_some());
        let load = System::load_average().map(|load| [load.one, load.five, load.fifteen].map(|load| load as f32));
        Sample {
            uptime_seconds: System::uptime().unwrap_or(0),
            load: load.unwrap_or_default(),
            memory_available_bytes: memory().map_or(0, |system| system.available_memory()),
            disks: disks.and_then(Result::ok).unwrap_or_default(),
        }
    }
}

fn disks() -> Vec<Disk> {
    let Ok(found) = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing().with_storage()) else {
        return Vec::new();
    };
    // Containers bring an overlay each, and files that are mounted over others.
    let counts = |disk: &&sysinfo::Disk| {
        let is_root = disk.mount_point().parent().is_none();
        disk.total_space() > 0 && (is_root || (disk.file_system() != "overlay" && disk.mount_point().is_dir()))
    };
    let convert = |disk: &sysinfo::Disk| Disk {
        mount: disk.mount_point().to_string_lossy().into_owned(),
        total_bytes: disk.total_space(),
        available_bytes: disk.available_space(),
    };
    let mut disks: Vec<_> = found.iter().filter(counts).map(convert).collect();
    disks.sort_by(|one, other| one.mount.cmp(&other.mount));
    disks.dedup_by(|one, other| one.mount == other.mount);
    disks.truncate(MAX_DISKS);
    disks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_mount_that_hangs_costs_only_the_disks_and_no_second_thread() {
        let (hanging, receiver) = oneshot::channel();
        let mut sampler = Sampler { overdue: Some(receiver) };
        for _ in 0..2 {
            let sample = sampler.sample().await;
            assert!(sample.disks.is_empty() && sample.memory_available_bytes > 0);
        }
        hanging.send(disks()).unwrap();
        assert!(sampler.sample().await.disks.iter().any(|disk| disk.mount == "/"));
    }
}
