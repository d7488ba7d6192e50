//! Notices when something that Muster keeps may have been changed.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use muster_shared::desired::{Resource, ResourceKey};
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Events, InotifyEvent, WatchDescriptor};

use crate::host::events::{Notifier, Readiness};
use crate::host::lock;
use crate::host::place::{Guide, Place, path_of};
use crate::layout::Layout;

/// `IN_MASK_ADD`: a directory can hold one managed file and lie above another.
const ADD: Events = Events::from_bits_retain(0x2000_0000);

type Interests = HashMap<OsString, BTreeSet<ResourceKey>>;

pub struct Watcher {
    notifier: Option<Notifier>,
    /// The kernel wakes whoever polls this when the hostname is set.
    hostname: Option<Readiness>,
    /// For each watched directory, the names in it that resources depend on.
    watches: Mutex<HashMap<WatchDescriptor, Interests>>,
    is_blind: AtomicBool,
}

impl Watcher {
    pub fn new(layout: &Layout) -> Self {
        if layout.is_simulated() {
            return Self { is_blind: false.into(), notifier: None, hostname: None, watches: Mutex::default() };
        }
        let notifier = Notifier::new().inspect_err(|error| tracing::warn!("cannot use inotify: {error}")).ok();
        let hostname = (!layout.is_confined())
            .then(|| Readiness::of(File::open("/proc/sys/kernel/hostname").ok()?.into()).ok())
            .flatten();
        Self { is_blind: AtomicBool::new(notifier.is_none()), notifier, hostname, watches: Mutex::default() }
    }

    /// Whether the kernel has refused a watch, so that only sweeps find some changes.
    pub fn is_blind(&self) -> bool {
        self.is_blind.load(Ordering::Relaxed)
    }

    /// Watches each step of the way to `path`, as far as it exists. Blocks.
    pub fn watch(&self, layout: &Layout, key: &str, path: &Path) {
        let _ = Place::find(layout, path, &Route { watcher: self, key });
    }

    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        let Some(notifier) = &self.notifier else { return };
        lock(&self.watches).retain(|watch, interests| {
            interests.retain(|_, keys| {
                keys.retain(|key| is_wanted(key));
                !keys.is_empty()
            });
            if interests.is_empty() {
                let _ = notifier.inotify.rm_watch(*watch);
            }
            !interests.is_empty()
        });
    }

    /// The resources to look at. Safe to cancel.
    pub async fn next(&self) -> BTreeSet<ResourceKey> {
        loop {
            let keys = tokio::select! {
                events = Notifier::events(self.notifier.as_ref()) => self.concerned(events),
                Some(()) = self.renamed() => [Resource::HOSTNAME_KEY.to_owned()].into(),
            };
            if !keys.is_empty() {
                return keys;
            }
            // A neighbour of a managed file may be written without pause. The kernel merges its events meanwhile.
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }

    async fn renamed(&self) -> Option<()> {
        self.hostname.as_ref()?.wait().await;
        Some(())
    }

    fn concerned(&self, events: Vec<InotifyEvent>) -> BTreeSet<ResourceKey> {
        let mut watches = lock(&self.watches);
        let mut keys = BTreeSet::new();
        for event in events {
            if event.mask.contains(Events::IN_Q_OVERFLOW) {
                keys.extend(watches.values().flat_map(HashMap::values).flatten().cloned());
            } else if event.mask.contains(Events::IN_IGNORED) {
                keys.extend(watches.remove(&event.wd).into_iter().flat_map(HashMap::into_values).flatten());
            } else if let (Some(interests), Some(name)) = (watches.get(&event.wd), &event.name) {
                keys.extend(interests.get(name).into_iter().flatten().cloned());
            }
        }
        keys
    }
}

struct Route<'a> {
    watcher: &'a Watcher,
    key: &'a str,
}

impl Guide for Route<'_> {
    fn visit(&self, directory: &File, name: &OsStr, last: bool) {
        let Some(notifier) = &self.watcher.notifier else { return };
        let mut events = ADD | Events::IN_CREATE | Events::IN_DELETE | Events::IN_MOVE;
        if last {
            events |= Events::IN_MODIFY | Events::IN_CLOSE_WRITE | Events::IN_ATTRIB;
        }
        let path = path_of(directory);
        // Held across the call, or `retain` could remove a watch that is about to be relied on.
        let mut watches = lock(&self.watcher.watches);
        match notifier.inotify.add_watch(&path, events) {
            Ok(watch) => {
                watches.entry(watch).or_default().entry(name.to_owned()).or_default().insert(self.key.to_owned());
            }
            Err(Errno::ENOENT) => {}
            Err(error) => {
                if !self.watcher.is_blind.swap(true, Ordering::Relaxed) {
                    tracing::warn!("cannot watch {} ({error}); see fs.inotify.max_user_watches", self.key);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn when_events_are_lost_everything_is_looked_at() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        std::fs::create_dir_all(layout.state("")).unwrap();
        let watcher = Watcher::new(&layout);
        watcher.watch(&layout, "file:/quiet", Path::new("/quiet"));
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
        let noisy = ["a", "b"].map(|name| File::create(root.path().join(name)).unwrap());
        for file in noisy.iter().cycle().take(limit.trim().parse::<usize>().unwrap() + 1) {
            file.set_len(0).unwrap();
        }
        assert_eq!(watcher.next().await, ["file:/quiet".to_owned()].into());
    }
}
