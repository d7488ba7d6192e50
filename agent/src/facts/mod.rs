//! What the node says about the machine: [`Facts`], which seldom change, and samples, which always do.

pub(crate) mod addresses;
mod sample;

use std::fs;
use std::net::IpAddr;

use muster_shared::report::Facts;
use sysinfo::System;

use self::addresses::own_addresses;
pub use self::sample::Sampler;
use crate::layout::Layout;

/// `vips` are the addresses that VRRP moves.
pub fn facts(layout: &Layout, vips: &[IpAddr]) -> Facts {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let release = fs::read_to_string("/etc/os-release").unwrap_or_else(|_| read("/usr/lib/os-release"));
    let release = |name: &str| release_value(&release, name).to_owned();
    let confined_name = layout.is_confined().then(|| fs::read_to_string(layout.locate("/etc/hostname")).ok()).flatten();
    let live_name = read("/proc/sys/kernel/hostname");
    // Not the CPUs that this process may use: templates size other programs by this.
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
    Facts {
        hostname: confined_name.as_deref().and_then(static_hostname).unwrap_or(live_name.trim()).to_owned(),
        os: release("PRETTY_NAME"),
        os_id: release("ID"),
        os_version: release("VERSION_ID"),
        kernel: System::kernel_version().unwrap_or_default(),
        boot_id: boot_id(),
        cpus: cpus.and_then(|cpus| cpus.try_into().ok()).unwrap_or(1),
        memory_bytes: memory().map_or(0, |system| system.total_memory()),
        addresses: own_addresses(vips, &read("/proc/net/if_inet6")),
        confined: layout.is_confined(),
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
        assert_eq!(bare.hostname, nix::unistd::gethostname().unwrap().to_str().unwrap());
        assert!(bare.confined && bare.cpus > 0 && bare.memory_bytes > 0 && bare.boot_id.len() == 36, "{bare:?}");
        fs::create_dir(layout.locate("/etc")).unwrap();
        fs::write(layout.locate("/etc/hostname"), "# ours\nlb-1\n").unwrap();
        assert_eq!(facts(&layout, &[]).hostname, "lb-1");
    }
}
