//! Only one agent may work on a root.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::layout::Layout;

/// Long enough for a process that has just been killed to let go.
const PATIENCE: Duration = Duration::from_secs(2);

/// Held until it is dropped or its process ends.
pub struct Lock {
    _file: File,
}

impl Lock {
    pub fn launcher(layout: &Layout) -> Result<Self> {
        Self::take(layout, "launcher.lock")
    }

    /// The agent has a lock of its own, because it outlives a killed launcher by a moment.
    pub fn agent(layout: &Layout) -> Result<Self> {
        Self::take(layout, "agent.lock")
    }

    /// Programs that export side by side wait their turn.
    pub fn exports(layout: &Layout) -> Result<Self> {
        let path = layout.state("exports.lock");
        let locked = open(&path).and_then(|file| file.lock().map(|()| Self { _file: file }));
        locked.with_context(|| format!("cannot lock {}", path.display()))
    }

    fn take(layout: &Layout, name: &str) -> Result<Self> {
        let path = layout.state(name);
        let failed = || format!("cannot lock {}", path.display());
        let file = open(&path).with_context(failed)?;
        let deadline = Instant::now() + PATIENCE;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { _file: file }),
                Err(TryLockError::Error(error)) => return Err(error).with_context(failed),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => {
                    bail!("another muster-agent is already running on {}; stop it first", layout.root().display())
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }
}

fn open(path: &std::path::Path) -> std::io::Result<File> {
    File::options().append(true).create(true).open(path)
}
