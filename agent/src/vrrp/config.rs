//! What a keepalived config declares, as far as that can be told without keepalived.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use muster_shared::desired::{KEEPALIVED_CONFIG, Track};
use muster_shared::report::VrrpState;

use super::instance::Instance;
use crate::layout::Layout;

const MAX_FILES: usize = 500;
const MAX_FILE_SIZE: u64 = 4 << 20;

#[derive(Default)]
pub struct Config {
    pub instances: Vec<Instance>,
    /// The keywords in `global_defs`.
    pub globals: BTreeSet<String>,
    /// The paths of its track files.
    pub tracked: BTreeSet<String>,
    pub has_virtual_servers: bool,
}

impl Config {
    pub fn on_disk(layout: &Layout) -> Self {
        let mut reader = Reader::new(layout);
        reader.read(&layout.locate(KEEPALIVED_CONFIG), 0);
        reader.found
    }

    /// As if `text` were on disk, beside the files that it includes.
    pub fn of(layout: &Layout, text: &[u8]) -> Self {
        let mut reader = Reader::new(layout);
        reader.scan(text, &layout.locate(KEEPALIVED_CONFIG), 0);
        reader.found
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.instances.iter().flat_map(Instance::ips)
    }
}

struct Reader<'a> {
    layout: &'a Layout,
    files: usize,
    /// The keywords of the blocks that are open.
    blocks: Vec<String>,
    defines: BTreeMap<String, String>,
    found: Config,
}

impl<'a> Reader<'a> {
    fn new(layout: &'a Layout) -> Self {
        Self { layout, files: 0, blocks: Vec::new(), defines: BTreeMap::new(), found: Config::default() }
    }

    fn read(&mut self, path: &Path, depth: usize) {
        self.files += 1;
        let is_sane = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() <= MAX_FILE_SIZE);
        if is_sane && self.files <= MAX_FILES && depth <= 8 {
            self.scan(&fs::read(path).unwrap_or_default(), path, depth);
        }
    }

    fn scan(&mut self, text: &[u8], path: &Path, depth: usize) {
        // The brace that opens a block may be on a line of its own.
        let mut keyword = String::new();
        for line in String::from_utf8_lossy(text).lines() {
            if let Some((name, value)) = line.trim().strip_prefix('$').and_then(|line| line.split_once('=')) {
                self.defines.insert(name.to_owned(), value.trim().to_owned());
                continue;
            }
            let words: Vec<_> = words(line).into_iter().map(|word| self.expand(word)).collect();
            for statement in words.split_inclusive(|word| word == "{" || word == "}") {
                let (brace, statement) = match statement.split_last() {
                    Some((last, rest)) if last == "{" || last == "}" => (last.as_str(), rest),
                    _ => ("", statement),
                };
                if let Some(first) = statement.first() {
                    keyword.clone_from(first);
                    self.take(statement, path, depth);
                }
                match brace {
                    "{" => self.blocks.push(std::mem::take(&mut keyword)),
                    "}" => _ = self.blocks.pop(),
                    _ => {}
                }
            }
        }
    }

    fn expand(&self, word: String) -> String {
        let name = word.strip_prefix('$').map(|name| name.trim_matches(['{', '}']));
        name.and_then(|name| self.defines.get(name)).cloned().unwrap_or(word)
    }

    fn take(&mut self, statement: &[String], path: &Path, depth: usize) {
        let words: Vec<_> = statement.iter().map(String::as_str).collect();
        let blocks: Vec<_> = self.blocks.iter().take(3).map(String::as_str).collect();
        match (blocks.as_slice(), words.as_slice(), self.found.instances.last_mut()) {
            (_, ["include" | "includer" | "includem" | "includew" | "includeb" | "includea", pattern], _) => {
                let beside = path.with_file_name(pattern);
                let pattern = if pattern.starts_with('/') { self.layout.locate(pattern) } else { beside };
                matches(&pattern).iter().for_each(|included| self.read(included, depth + 1));
            }
            ([], ["vrrp_instance", name], _) => self.found.instances.push(Instance::new(name, VrrpState::Unknown)),
            ([], ["virtual_server", ..], _) => self.found.has_virtual_servers = true,
            (["global_defs"], [keyword, ..], _) => _ = self.found.globals.insert((*keyword).to_owned()),
            (["track_file" | "vrrp_track_file"], ["file", path], _) => {
                _ = self.found.tracked.insert((*path).to_owned())
            }
            (["vrrp_instance", within @ ..], words, Some(instance)) => describe(instance, within, words),
            _ => {}
        }
    }
}

fn describe(instance: &mut Instance, blocks: &[&str], words: &[&str]) {
    match (blocks, words) {
        ([], ["virtual_router_id", id]) => instance.router_id = id.parse().ok(),
        ([], ["version", version]) => instance.version = version.parse().ok(),
        ([], ["interface", name]) => instance.interface = Some((*name).to_owned()),
        ([], ["unicast_src_ip", source]) => instance.source = source.parse().ok(),
        // Only generated intervals are compared, and those have three decimals.
        ([], ["advert_int", seconds]) => instance.interval_millis = seconds.replace('.', "").parse().ok(),
        (["authentication"], ["auth_pass", password]) => instance.password = Some((*password).to_owned()),
        (["unicast_peer"], [peer, ..]) => instance.peers.extend(peer.parse::<IpAddr>()),
        (["track_file"], [name, ..]) => instance.is_generated |= *name == Track::Drain.name(),
        (["virtual_ipaddress"], _) => instance.add_address(words, true),
        (["virtual_ipaddress_excluded"], _) => instance.add_address(words, false),
        _ => {}
    }
}

/// Up to a comment, with quoted text as one word.
fn words(line: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut quoted = false;
    for c in line.chars() {
        let in_define = words.last().is_some_and(|word| word.contains('$'));
        match c {
            '"' => quoted = !quoted,
            '#' | '!' if !quoted => break,
            '{' | '}' if !quoted && !in_define => words.extend([c.to_string(), String::new()]),
            _ if c.is_whitespace() && !quoted => words.push(String::new()),
            _ => words.last_mut().into_iter().for_each(|word| word.push(c)),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

/// The files that a pattern with at most one `*`, in its last part, stands for.
fn matches(pattern: &Path) -> Vec<PathBuf> {
    let wildcard = pattern.file_name().and_then(|name| name.to_str()?.split_once('*'));
    let (Some(directory), Some((prefix, suffix))) = (pattern.parent(), wildcard) else {
        return vec![pattern.to_owned()];
    };
    let fits =
        |name: &str| !name.starts_with('.') && name.strip_prefix(prefix).is_some_and(|rest| rest.ends_with(suffix));
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        entries.filter(|entry| entry.file_name().to_str().is_some_and(fits)).map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instances_are_found_through_includes_defines_and_comments() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        fs::create_dir_all(layout.locate("/etc/keepalived/conf.d")).unwrap();
        let main = r#"
            $ID=51
            vrrp_sync_group both { group { front back } }
            # vrrp_instance old {
            vrrp_instance front
            {
                notify "/bin/echo } #"
                virtual_router_id ${ID} ! the lowest
                unicast_peer { 192.0.2.2 }
                virtual_ipaddress {
                    192.0.2.101/24 dev eth0
                    192.0.2.100
                }
            }
            include conf.d/*.conf
        "#;
        fs::write(layout.locate(KEEPALIVED_CONFIG), main).unwrap();
        let back = "vrrp_instance back {\n virtual_ipaddress { 2001:db8::1/64 }\n}\n";
        fs::write(layout.locate("/etc/keepalived/conf.d/back.conf"), back).unwrap();
        fs::write(layout.locate("/etc/keepalived/conf.d/loop.conf"), "include loop.conf").unwrap();
        fs::write(layout.locate("/etc/keepalived/conf.d/x.disabled"), "vrrp_instance x {}").unwrap();

        let found: Vec<_> = Config::on_disk(&layout).instances.iter().map(Instance::status).collect();
        let found: Vec<_> =
            found.iter().map(|i| format!("{} {:?} {:?}", i.instance, i.router_id, i.addresses)).collect();
        assert_eq!(found, ["front Some(51) [192.0.2.100, 192.0.2.101]", "back None [2001:db8::1]"]);
    }
}
