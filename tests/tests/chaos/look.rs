//! One look at the whole fleet: at each node's disk, and at what the coordinator tells an operator.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use muster_tests::Node;
use serde_json::Value;

use crate::fleet::PRIVATE;
use crate::site::{Site, Trouble, lives};

#[derive(Clone)]
pub struct Look {
    pub at: Instant,
    pub machines: Vec<Sight>,
    /// `None` while the coordinator is down or frozen.
    pub told: Option<Told>,
}

#[derive(Clone)]
pub struct Told {
    /// In the order of the machines.
    pub nodes: Vec<Node>,
    pub rollout: Value,
}

#[derive(Clone)]
pub struct Sight {
    /// All that lies under `/etc` and `/srv`.
    pub files: BTreeMap<String, String>,
    /// The records of the state directory and the ledger, by name.
    pub records: BTreeMap<String, String>,
    pub small_blobs: Vec<String>,
    /// The inode and time of change of [`PRIVATE`].
    pub private_stamp: Option<(u64, i64, i64)>,
    pub has_died: bool,
    /// It runs and has room, so nothing excuses it from putting files right.
    pub is_able: bool,
    pub is_in_touch: bool,
}

/// Files that vanish meanwhile are left out.
fn read_all(directory: &Path, prefix: &str, wanted: &impl Fn(&str, u64) -> bool, into: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = format!("{prefix}/{}", entry.file_name().display());
        match entry.metadata() {
            Ok(found) if found.is_dir() => read_all(&entry.path(), &name, wanted, into),
            Ok(found) if wanted(&name, found.len()) => {
                into.extend(fs::read(entry.path()).map(|bytes| (name, String::from_utf8_lossy(&bytes).into_owned())));
            }
            _ => {}
        }
    }
}

impl Look {
    pub fn at(site: &Site) -> Self {
        let told = site.is_running(None).then(|| {
            let mut nodes = site.coordinator.nodes();
            nodes.sort_by(|one, other| one.name.cmp(&other.name));
            Told { nodes, rollout: site.coordinator.status()["rollout"].take() }
        });
        let sight = |(node, machine): (usize, &crate::site::Machine)| {
            let (agent, state) = (&machine.agent, machine.agent.path("/var/lib/muster-agent"));
            let [mut files, mut records, mut blobs] = Default::default();
            for top in ["/etc", "/srv"] {
                read_all(&agent.path(top), top, &|_, _| true, &mut files);
            }
            // A listing can miss a name that is being replaced.
            for path in crate::rules::KNOWN {
                if !files.contains_key(path) {
                    files.extend(agent.read(path).map(|content| (path.to_owned(), content)));
                }
            }
            read_all(&state, "", &|name, _| name.ends_with(".json"), &mut records);
            read_all(&state.join("blobs"), "", &|_, size| size < 100, &mut blobs);
            Sight {
                files,
                records,
                small_blobs: blobs.into_values().collect(),
                private_stamp: agent.path(PRIVATE).metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec())),
                has_died: !site.has(Some(node), &[Trouble::Down]) && !lives(machine.launcher),
                is_able: site.is_running(Some(node)) && !site.has(Some(node), &[Trouble::Full]),
                is_in_touch: site.is_in_touch(node),
            }
        };
        Self { at: Instant::now(), machines: site.machines.iter().enumerate().map(sight).collect(), told }
    }
}
