//! What the node says about the machine: [`Facts`], which seldom change, and [`Sample`]s, which always do.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;
use std::{fs, io};

use muster_shared::report::{Address, Disk, Facts, Sample};
use nix::errno::Errno;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, SockaddrStorage};
use sysinfo::{DiskRefreshKind, Disks, System};
use tokio::sync::oneshot;

use crate::host::events::Readiness;
use crate::layout::Layout;

const DISK_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DISKS: usize = 64;

/// `floating` are the addresses that VRRP moves.
pub fn facts(layout: &Layout, floating: &[IpAddr]) -> Facts {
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
        addresses: own_addresses(floating, &read("/proc/net/if_inet6")),
        confined: layout.is_confined(),
    }
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// A value in the text of `/etc/os-release`.
pub(crate) fn release_value<'a>(text: &'a str, name: &str) -> &'a str {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    value.unwrap_or_default().trim().trim_matches(['"', '\''])
}

/// The name in the text of `/etc/hostname`.
pub fn static_hostname(text: &str) -> Option<&str> {
    text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))
}

fn memory() -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    Some(system)
}

pub(crate) fn all_addresses() -> Vec<(Address, InterfaceFlags)> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    };
    let convert = |found: nix::ifaddrs::InterfaceAddress| {
        let prefix = match ip(found.netmask?)? {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        // An address with a label, such as eth0:1, lies on eth0.
        let interface = found.interface_name.split(':').next()?.to_owned();
        Some((Address { interface, ip: ip(found.address?)?, prefix: prefix as u8 }, found.flags))
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(convert).collect()
}

fn own_addresses(floating: &[IpAddr], if_inet6: &str) -> Vec<Address> {
    let passing = passing_addresses(if_inet6);
    let counts = |(address, flags): &(Address, InterfaceFlags)| {
        let is_link_local = match address.ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let is_local = flags.contains(InterfaceFlags::IFF_LOOPBACK) || address.ip.is_loopback() || is_link_local;
        let moves = floating.contains(&address.ip) || passing.contains(&address.ip);
        flags.contains(InterfaceFlags::IFF_UP) && !is_local && !moves
    };
    let mut addresses: Vec<_> = all_addresses().into_iter().filter(counts).map(|(address, _)| address).collect();
    addresses.sort();
    addresses
}

/// The IPv6 addresses that are temporary, or that turned out to be somebody else's.
pub(crate) fn passing_addresses(if_inet6: &str) -> Vec<IpAddr> {
    const TEMPORARY_OR_DUPLICATE: u32 = 0x01 | 0x08;
    let passing = |line: &str| {
        let mut fields = line.split_whitespace();
        let ip = Ipv6Addr::from_bits(u128::from_str_radix(fields.next()?, 16).ok()?);
        (u32::from_str_radix(fields.nth(3)?, 16).ok()? & TEMPORARY_OR_DUPLICATE != 0).then_some(ip.into())
    };
    if_inet6.lines().filter_map(passing).collect()
}

/// Tells when the machine's addresses may have changed.
pub struct Changes {
    socket: OwnedFd,
    readiness: Readiness,
}

impl Changes {
    pub fn new() -> io::Result<Self> {
        // RTMGRP_LINK, RTMGRP_IPV4_IFADDR and RTMGRP_IPV6_IFADDR.
        const GROUPS: u32 = 0x1 | 0x10 | 0x100;
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, GROUPS))?;
        Ok(Self { readiness: Readiness::of(socket.try_clone()?)?, socket })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) {
        loop {
            self.readiness.wait().await;
            // ENOBUFS says that messages were lost, which is news too.
            let receive = || socket::recv(self.socket.as_raw_fd(), &mut [0; 64], MsgFlags::empty());
            let count =
                std::iter::repeat_with(receive).take_while(|got| matches!(got, Ok(_) | Err(Errno::ENOBUFS))).count();
            if count > 0 {
                return;
            }
        }
    }
}

#[derive(Default)]
pub struct Sampler {
    /// A look at the disks that has not come back. No other is started meanwhile.
    overdue: Option<oneshot::Receiver<Vec<Disk>>>,
}

impl Sampler {
    /// Has no disks while a mount hangs.
    pub async fn sample(&mut self) -> Sample {
        let looking = self.overdue.get_or_insert_with(|| {
            let (sender, receiver) = oneshot::channel();
            // Not one of the runtime's threads, which it would wait for when it shuts down.
            let _ = std::thread::Builder::new().spawn(move || sender.send(disks()));
            receiver
        });
        let disks = tokio::time::timeout(DISK_TIMEOUT, looking).await.ok();
        self.overdue.take_if(|_| disks.is_some());
        let load = System::load_average().map(|load| [load.one, load.five, load.fifteen].map(|load| load as f32));
        Sample {
            uptime_seconds: System::uptime().unwrap_or(0),
            load: load.unwrap_or_default(),
            memory_available_bytes: memory().map_or(0, |system| system.available_memory()),
            disks: disks.and_then(Result::ok).unwrap_or_default(),
        }
    }
}

fn disks() -> Vec<Disk> {
    let Ok(found) = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing().with_storage()) else {
        return Vec::new();
    };
    // Containers bring an overlay each, and files that are mounted over others.
    let counts = |disk: &&sysinfo::Disk| {
        let is_root = disk.mount_point().parent().is_none();
        disk.total_space() > 0 && (is_root || (disk.file_system() != "overlay" && disk.mount_point().is_dir()))
    };
    let convert = |disk: &sysinfo::Disk| Disk {
        mount: disk.mount_point().to_string_lossy().into_owned(),
        total_bytes: disk.total_space(),
        available_bytes: disk.available_space(),
    };
    let mut disks: Vec<_> = found.iter().filter(counts).map(convert).collect();
    disks.sort_by(|one, other| one.mount.cmp(&other.mount));
    disks.dedup_by(|one, other| one.mount == other.mount);
    disks.truncate(MAX_DISKS);
    disks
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

    #[test]
    fn a_temporary_address_is_not_the_machines_own() {
        let table =
            "20010db8000000000000000000000001 02 40 00 80 eth0\n20010db8000000000000000000000002 02 40 00 01 eth0\n";
        assert_eq!(passing_addresses(table), ["2001:db8::2".parse::<IpAddr>().unwrap()]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_mount_that_hangs_costs_only_the_disks_and_no_second_thread() {
        let (hanging, receiver) = oneshot::channel();
        let mut sampler = Sampler { overdue: Some(receiver) };
        for _ in 0..2 {
            let sample = sampler.sample().await;
            assert!(sample.disks.is_empty() && sample.memory_available_bytes > 0);
        }
        hanging.send(disks()).unwrap();
        assert!(sampler.sample().await.disks.iter().any(|disk| disk.mount == "/"));
    }
}
