//! Tells of transitions that move no address, such as from BACKUP to FAULT, where Muster has no say in the config.

use std::time::Duration;

use nix::sys::inotify::AddWatchFlags;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use crate::host::events::Notifier;
use crate::host::systemd;
use crate::resources::KEEPALIVED_UNIT;

/// Each look at the journal costs a process, so the pause between two grows while only others write to it.
const JOURNAL_PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(4));

pub struct Journal {
    notifier: Option<Notifier>,
    /// keepalived's last line about a state.
    last: Option<String>,
    /// The journal has been written since it was last read.
    is_unread: bool,
    pause: Duration,
    read_at: Instant,
}

impl Journal {
    pub fn new() -> Self {
        let notifier = Notifier::new().ok();
        let journal = Self { notifier, last: None, is_unread: false, pause: JOURNAL_PAUSES.0, read_at: Instant::now() };
        journal.watch_directories();
        journal
    }

    /// Safe to cancel.
    pub async fn transition(&mut self) {
        loop {
            if !self.is_unread {
                self.watch_directories();
                Notifier::events(self.notifier.as_ref()).await;
                self.is_unread = true;
            }
            sleep_until(self.read_at + self.pause).await;
            self.notifier.iter().for_each(|notifier| while notifier.inotify.read_events().is_ok() {});
            let last = spawn_blocking(last_transition).await.ok().flatten();
            let is_news = last != self.last;
            let is_calm = is_news || self.read_at.elapsed() > JOURNAL_PAUSES.1 * 2;
            self.pause = if is_calm { JOURNAL_PAUSES.0 } else { (self.pause * 2).min(JOURNAL_PAUSES.1) };
            (self.last, self.is_unread, self.read_at) = (last, false, Instant::now());
            if is_news {
                return;
            }
        }
    }

    /// Again each time, because journald moves from `/run` to `/var` during boot.
    fn watch_directories(&self) {
        let Some(notifier) = &self.notifier else { return };
        let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
        for base in ["/run/log/journal", "/var/log/journal"] {
            for directory in [base, &format!("{base}/{}", machine.trim())] {
                let _ = notifier.inotify.add_watch(directory, AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CREATE);
            }
        }
    }
}

fn last_transition() -> Option<String> {
    let log = systemd::log(KEEPALIVED_UNIT, &["--lines=200", "--output=short-monotonic"]).ok()?.to_lowercase();
    let signs = [" state", "start", "stop", "reload", "exit", "died", "deactivated"];
    log.lines().rfind(|line| signs.iter().any(|sign| line.contains(sign))).map(str::to_owned)
}
