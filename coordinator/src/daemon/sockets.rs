//! Where the coordinator listens: UDP for agents, and a Unix socket for the command line.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use muster_shared::names::Endpoint;
use muster_shared::transport::DEFAULT_PORT;
use nix::net::if_::InterfaceFlags;
use socket2::{Domain, Socket, Type};
use tokio::net::UnixListener;

pub const DEFAULT_STATE_DIR: &str = "/var/lib/muster";
const DEFAULT_ADMIN_SOCKET: &str = "/run/muster/admin.sock";
/// The default of 208 KB drops packets in a wave of handshakes. The kernel caps this at `net.core.rmem_max`.
const SOCKET_BUFFER: usize = 8 << 20;

/// With no address: every address of both families, or of IPv4 where there is no IPv6.
pub fn bind_udp(address: Option<SocketAddr>) -> Result<UdpSocket> {
    let bind = |address: SocketAddr| -> std::io::Result<UdpSocket> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        socket.set_send_buffer_size(SOCKET_BUFFER)?;
        socket.bind(&address.into())?;
        Ok(socket.into())
    };
    let bound = match address {
        Some(address) => bind(address),
        None => bind((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into())),
    };
    let place = address.map_or(format!("port {DEFAULT_PORT}"), |address| address.to_string());
    bound.with_context(|| format!("cannot listen on UDP {place} (--listen chooses another)"))
}

/// What to tell agents when `--advertise` was not given.
pub fn own_addresses(bound: SocketAddr) -> Result<Vec<Endpoint>> {
    let mut addresses = vec![bound.ip()];
    if bound.ip().is_unspecified() {
        let interfaces =
            nix::ifaddrs::getifaddrs().context("cannot list this machine's addresses; give --advertise")?;
        let up = interfaces.filter(|i| {
            i.flags.contains(InterfaceFlags::IFF_UP) && !crate::world::is_local_interface(&i.interface_name)
        });
        let ips = up.filter_map(|interface| {
            let address = interface.address?;
            let v6 =
                address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| bound.is_ipv6() && !ip.is_unicast_link_local());
            address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))
        });
        addresses = ips.filter(|ip| !ip.is_loopback()).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses.truncate(8);
        if addresses.is_empty() {
            addresses.push(Ipv4Addr::LOCALHOST.into());
        }
    }
    addresses.into_iter().map(|ip| Ok(SocketAddr::new(ip, bound.port()).to_string().parse()?)).collect()
}

pub fn admin_socket(state_dir: Option<&Path>) -> PathBuf {
    state_dir.map_or(DEFAULT_ADMIN_SOCKET.into(), |directory| directory.join("admin.sock"))
}

/// A name for a socket that fits the 108 bytes of a socket address, however long its path is.
pub struct ShortPath {
    pub path: PathBuf,
    _directory: Option<File>,
}

impl ShortPath {
    pub fn to(socket: &Path) -> std::io::Result<Self> {
        match (socket.parent(), socket.file_name()) {
            (Some(parent), Some(name)) if socket.as_os_str().len() > 100 => {
                let directory = File::open(parent)?;
                Ok(Self {
                    path: Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name),
                    _directory: Some(directory),
                })
            }
            _ => Ok(Self { path: socket.to_owned(), _directory: None }),
        }
    }
}

/// The caller holds the lock on the state directory, so a socket that is there is a dead coordinator's.
pub fn bind_admin(socket: &Path) -> Result<UnixListener> {
    let bind = || -> Result<UnixListener> {
        socket.parent().map(fs::create_dir_all).transpose()?;
        let draft = socket.with_added_extension("new");
        let _ = fs::remove_file(&draft);
        let listener = UnixListener::bind(&ShortPath::to(&draft)?.path)?;
        let shared = socket == Path::new(DEFAULT_ADMIN_SOCKET);
        if let Ok(Some(group)) = nix::unistd::Group::from_name("muster").map(|group| group.filter(|_| shared)) {
            // A coordinator that is neither root nor in the group keeps the socket to its own group.
            let _ = std::os::unix::fs::chown(&draft, None, Some(group.gid.as_raw()));
        }
        fs::set_permissions(&draft, fs::Permissions::from_mode(if shared { 0o660 } else { 0o600 }))?;
        fs::rename(draft, socket)?;
        Ok(listener)
    };
    bind()
        .with_context(|| format!("cannot listen on {} (with --state-dir it lies in that directory)", socket.display()))
}
