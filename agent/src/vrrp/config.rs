//! The instances that a keepalived config declares. Used only while keepalived cannot be asked.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use muster_shared::desired::KEEPALIVED_CONFIG;
use muster_shared::report::{VrrpState, VrrpStatus};

use crate::layout::Layout;

const MAX_FILES: usize = 500;
const MAX_FILE_SIZE: u64 = 4 << 20;

pub fn instances(layout: &Layout, state: VrrpState) -> Vec<VrrpStatus> {
    let mut reader =
        Reader { layout, state, files: 0, blocks: Vec::new(), defines: BTreeMap::new(), found: Vec::new() };
    reader.read(&layout.locate(KEEPALIVED_CONFIG), 0);
    super::tidy(reader.found)
}

struct Reader<'a> {
    layout: &'a Layout,
    state: VrrpState,
    files: usize,
    /// The keywords of the blocks that are open.
    blocks: Vec<String>,
    defines: BTreeMap<String, String>,
    found: Vec<VrrpStatus>,
}

impl Reader<'_> {
    fn read(&mut self, path: &Path, depth: usize) {
        self.files += 1;
        let is_sane = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() <= MAX_FILE_SIZE);
        if !is_sane || self.files > MAX_FILES || depth > 8 {
            return;
        }
        // The brace that opens a block may be on a line of its own.
        let mut keyword = String::new();
        for line in String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).lines() {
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
        match (blocks.as_slice(), words.as_slice(), self.found.last_mut()) {
            (_, ["include" | "includer" | "includem" | "includew" | "includeb" | "includea", pattern], _) => {
                let beside = path.with_file_name(pattern);
                let pattern = if pattern.starts_with('/') { self.layout.locate(pattern) } else { beside };
                matches(&pattern).iter().for_each(|included| self.read(included, depth + 1));
            }
            ([], ["vrrp_instance", name], _) => {
                let instance = (*name).to_owned();
                self.found.push(VrrpStatus {
                    instance,
                    router_id: None,
                    addresses: Vec::new(),
                    state: self.state,
                    drainable: false,
                    problem: None,
                    repairs: 0,
                });
            }
            (["vrrp_instance"], ["virtual_router_id", id], Some(instance)) => instance.router_id = id.parse().ok(),
            (["vrrp_instance", "virtual_ipaddress" | "virtual_ipaddress_excluded"], [address, ..], Some(instance)) => {
                instance.addresses.extend(super::address(address));
            }
            _ => {}
        }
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

        let found = instances(&layout, VrrpState::Unknown);
        let found: Vec<_> =
            found.iter().map(|i| format!("{} {:?} {:?}", i.instance, i.router_id, i.addresses)).collect();
        assert_eq!(found, ["back None [2001:db8::1]", "front Some(51) [192.0.2.100, 192.0.2.101]"]);
    }
}
