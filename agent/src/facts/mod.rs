//! What the node says about the machine: [`Facts`], which seldom change, and samples, which always do.

pub(crate) mod addresses;
mod sample;

use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;

use muster_shared::report::Facts;
use nix::unistd::gethostname;
use sysinfo::System;

use self::addresses::own_addresses;
pub use self::sample::Sampler;
use crate::layout::Layout;

/// `vips` are the addresses that VRRP moves.
pub fn facts(layout: &Layout, vips: &[IpAddr]) -> Facts {
    refreshed(Facts::default(), layout, vips)
}

/// What cannot be read just now stays as it was. A node that is short of memory or descriptors has not lost its name or
/// its addresses, and has not rebooted.
pub(crate) fn refreshed(last: Facts, layout: &Layout, vips: &[IpAddr]) -> Facts {
    let release = fs::read_to_string("/etc/os-release").or_else(|_| fs::read_to_string("/usr/lib/os-release"));
    let release = |name, last| release.as_ref().map_or(last, |text| release_value(text, name).to_owned());
    // Not the CPUs that this process may use: templates size other programs by this.
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
    let memory_bytes = memory().map(|system| system.total_memory()).filter(|bytes| *bytes > 0);
    let addresses = text_if_any(Path::new("/proc/net/if_inet6")).and_then(|table| own_addresses(vips, &table));
    Facts {
        hostname: hostname(layout).unwrap_or(last.hostname),
        os: release("PRETTY_NAME", last.os),
        os_id: release("ID", last.os_id),
        os_version: release("VERSION_ID", last.os_version),
        kernel: System::kernel_version().unwrap_or(last.kernel),
        boot_id: Some(boot_id()).filter(|id| !id.is_empty()).unwrap_or(last.boot_id),
        cpus: cpus.and_then(|cpus| cpus.try_into().ok()).unwrap_or(last.cpus.max(1)),
        memory_bytes: memory_bytes.unwrap_or(last.memory_bytes),
        addresses: addresses.unwrap_or(last.addresses),
        confined: layout.is_confined(),
    }
}

fn hostname(layout: &Layout) -> Option<String> {
    let own = if layout.is_confined() { text_if_any(&layout.locate("/etc/hostname"))? } else { String::new() };
    static_hostname(&own).map(str::to_owned).or_else(|| Some(gethostname().ok()?.to_string_lossy().into_owned()))
}

/// Empty if there is no such file, and `None` if it cannot be read.
fn text_if_any(path: &Path) -> Option<String> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Some(String::new()),
        read => Some(String::from_utf8_lossy(&read.ok()?).into_owned()),
    }
}

pub(crate) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// A value in the text of `/etc/os-release`.
pub(crate) fn release_value<'a>(text: &'a str, name: &str) -> &'a str {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    value.unwrap_or_default().trim().trim_matches(['"', '\''])
}

/// The name in the text of `/etc/hostname`.
pub(crate) fn static_hostname(text: &str) -> Option<&str> {
    text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))
}

fn memory() -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    Some(system)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_node_has_the_name_in_its_root_once_there_is_one() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        let bare = facts(&layout, &[]);
        assert_eq!(bare.hostname, gethostname().unwrap().to_str().unwrap());
        assert!(bare.confined && bare.cpus > 0 && bare.memory_bytes > 0 && bare.boot_id.len() == 36, "{bare:?}");
        fs::create_dir(layout.locate("/etc")).unwrap();
        fs::write(layout.locate("/etc/hostname"), "# ours\nlb-1\n").unwrap();
        assert_eq!(facts(&layout, &[]).hostname, "lb-1");
    }

    #[test]
    fn a_fact_that_cannot_be_read_stays_as_it_was_and_the_others_move_on() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        fs::create_dir_all(layout.locate("/etc/hostname")).unwrap();
        let last = Facts { hostname: "lb-1".into(), boot_id: "earlier".into(), ..Facts::default() };
        let now = refreshed(last, &layout, &[]);
        assert_eq!((now.hostname.as_str(), now.boot_id), ("lb-1", boot_id()));
    }
}
