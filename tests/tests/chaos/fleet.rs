//! The fleet file, and how to tell each version of its files.

use crate::{NODES, name};

/// Validated and triggered.
pub const CONFIG: &str = "/etc/app/app.conf";
/// Too large to ride in the desired state.
pub const LARGE: &str = "/srv/large";
/// Replaces an original, and comes and goes.
pub const MOTD: &str = "/etc/motd";
/// In a directory of Muster's making, and comes and goes.
pub const EXTRA: &str = "/etc/extra/extra.conf";
/// Differs from node to node, and never changes.
pub const PRIVATE: &str = "/etc/private";
pub const KEEPALIVED: &str = "/etc/keepalived/keepalived.conf";
/// While a node has this file, a trigger that is going to fail waits.
pub const HOLD: &str = "/hold";
/// Not Muster's, but beside its files.
pub const BYSTANDERS: [&str; 2] = ["/etc/app/local.conf", "/srv/bystander"];

pub const ORIGINAL: &str = "the machine's own";
pub const BY_HAND: &str = "changed by hand";
pub const PRIVATE_TO: &str = "private to ";
pub const GOOD_COMMIT: &str = "next";
pub const FAULTY_COMMITS: [&str; 2] = ["exits", "hangs"];
const LARGE_LINES: usize = 3000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quality {
    Good,
    /// Its validator rejects it.
    Invalid,
    /// Its trigger fails.
    Poison,
}

#[derive(Debug, Clone)]
pub struct Version {
    pub number: usize,
    pub quality: Quality,
    /// [`MOTD`] and [`EXTRA`].
    pub has_extras: bool,
    pub commit: String,
}

impl Version {
    pub fn config(&self) -> String {
        format!("{:?} {}.", self.quality, self.number)
    }

    pub fn large(&self) -> String {
        format!("large {}\n", self.number / 3).repeat(LARGE_LINES)
    }

    /// `source` is where [`Self::large`] lies.
    pub fn toml(&self, source: &str) -> String {
        let (number, commit, config) = (self.number, &self.commit, self.config());
        let trial = if FAULTY_COMMITS.contains(&commit.as_str()) { "2s" } else { "60s" };
        let trigger = format!(
            "grep -qv Poison .{CONFIG} && exit; for _ in $(seq 300); do test -e .{HOLD} || break; sleep 0.2; done; false"
        );
        let mut text = format!(
            "name = 'chaos'
            [agent]\ncommit = '{commit}'\ntrial_timeout = '{trial}'
            [rollout]\nwaves = [1, '50%', '100%']\nsoak = '0s'\nconfirm_timeout = '4s'
            [pools.lb]\n[pools.web]
            [vips.front]\npool = 'lb'\naddress = '10.78.0.200/24'
            [[files]]\npath = '{CONFIG}'\ncontent = '{config}'
            validate = ['grep', '-qv', 'Invalid', '{{path}}']\non_change = ['sh', '-c', '{trigger}']
            [[files]]\npath = '{LARGE}'\nsource = '{source}'\n"
        );
        for name in (0..NODES).map(name) {
            text += &format!("[[files]]\nnodes = ['{name}']\npath = '{PRIVATE}'\ncontent = '{PRIVATE_TO}{name}'\n");
        }
        for path in [MOTD, EXTRA].iter().filter(|_| self.has_extras) {
            text += &format!("[[files]]\npath = '{path}'\ncontent = 'Good {number}.'\n");
        }
        text
    }
}

/// Whether it is all of some version of the file.
pub fn is_whole(path: &str, content: &str) -> bool {
    match path {
        LARGE => content.split_inclusive('\n').next().is_some_and(|line| content == line.repeat(LARGE_LINES)),
        _ => ["Good ", "Invalid ", "Poison "].iter().any(|word| content.starts_with(word)) && content.ends_with('.'),
    }
}
