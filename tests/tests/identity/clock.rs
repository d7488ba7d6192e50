//! A wall clock that a test can set, through libfaketime. The monotonic clock is left alone.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

pub const DAY: i64 = 86_400;
pub const YEAR: i64 = 31_556_952;

pub struct Clock(TempDir);

impl Clock {
    /// So many seconds ahead of the real one.
    pub fn ahead_by(seconds: i64) -> Self {
        let clock = Self(tempfile::tempdir().unwrap());
        clock.set(seconds);
        clock
    }

    /// Takes effect at once in the programs that run on it.
    pub fn set(&self, seconds: i64) {
        let draft = self.0.path().join("draft");
        fs::write(&draft, format!("{seconds:+}\n")).unwrap();
        fs::rename(draft, self.0.path().join("offset")).unwrap();
    }

    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let library =
            PathBuf::from(format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH));
        assert!(library.exists(), "{} is missing; install Debian's libfaketime", library.display());
        vec![
            ("LD_PRELOAD", library.display().to_string()),
            ("FAKETIME_TIMESTAMP_FILE", self.0.path().join("offset").display().to_string()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
            ("NO_FAKE_STAT", "1".into()),
        ]
    }
}

/// The offset at which a clock shows the first hour of 1970, as after a dead battery.
pub fn to_1970() -> i64 {
    600 - muster_shared::clock::now()
}

impl Drop for Clock {
    /// libfaketime leaves these behind for each process that is killed.
    fn drop(&mut self) {
        for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let pid = name.strip_prefix("faketime_shm_").or(name.strip_prefix("sem.faketime_sem_"));
            if pid.is_some_and(|pid| !PathBuf::from("/proc").join(pid).exists()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
