//! Damaged state files and full disks, on both sides. It needs root, to mount small file systems.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod damage;
mod damaged_coordinator;
mod damaged_node;
mod full_coordinator;
mod full_node;
mod upgrades;

const STATE: &str = "/var/lib/muster-agent";
const NO_SPACE: &str = "No space left on device";
const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";

fn with_motd(content: &str) -> String {
    format!("{FLEET}[[files]]\npath = '/etc/motd'\ncontent = '{content}'\n")
}
