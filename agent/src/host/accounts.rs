//! User and group names. A static glibc cannot load NSS modules, so this reads the files and then asks `getent`.

use std::ffi::OsString;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use muster_shared::names::Account;
use nix::unistd::geteuid;

use super::process::Process;
use crate::layout::Layout;

pub fn user_id(layout: &Layout, user: &Account) -> Result<u32> {
    look_up(layout, "passwd", user.as_str()).with_context(|| format!("this machine knows no user {user}"))
}

pub fn group_id(layout: &Layout, group: &Account) -> Result<u32> {
    look_up(layout, "group", group.as_str()).with_context(|| format!("this machine knows no group {group}"))
}

/// systemd sets no `HOME` for a service of root's, and `std::env::home_dir` would then ask NSS.
pub fn own_home() -> Option<OsString> {
    env::var_os("HOME").filter(|home| !home.is_empty()).or_else(|| {
        home_of(&String::from_utf8_lossy(&fs::read("/etc/passwd").ok()?), geteuid().as_raw()).map(OsString::from)
    })
}

fn home_of(passwd: &str, uid: u32) -> Option<&str> {
    passwd.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, id, _, _, home, ..] if id.parse() == Ok(uid) => Some(home),
        _ => None,
    })
}

fn look_up(layout: &Layout, database: &str, name: &str) -> Option<u32> {
    if let Ok(number) = name.parse() {
        // To chown, this one means "leave it as it is".
        return (number != u32::MAX).then_some(number);
    }
    let local = fs::read(layout.locate("/etc").join(database)).unwrap_or_default();
    find(&String::from_utf8_lossy(&local), name)
        .or_else(|| find(&Process::new("getent", [database, name], Duration::from_secs(20)).run().ok()?, name))
}

pub(crate) fn find(table: &str, name: &str) -> Option<u32> {
    let id = |line: &str| line.strip_prefix(name)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok();
    table.lines().find_map(id).filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_in_the_file_or_else_by_getent() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("etc")).unwrap();
        fs::write(root.path().join("etc/passwd"), "webmaster:x:7:7::/:\nweb:x:4321:1::/:\n").unwrap();
        let layout = Layout::new(Some(root.path().into()));
        let id = |name: &str| user_id(&layout, &name.parse().unwrap()).map_err(|error| error.to_string());
        assert_eq!([id("web"), id("root"), id("55")], [Ok(4321), Ok(0), Ok(55)]);
        assert_eq!(id("nobody-here").unwrap_err(), "this machine knows no user nobody-here");
        assert_eq!(home_of("+\nweb:x:7:0::/srv:\nroot:x:0:0:root:/root:/bin/sh\n", 0), Some("/root"));
    }
}
