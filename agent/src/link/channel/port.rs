//! Opens UDP ports that no firewall knows.
//!
//! UDP has no close, so a firewall takes a port for an open flow for minutes after its last packet. The kernel may give
//! that port out again, and a handshake from it would confirm a rule that shuts all new flows out.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV6, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn6, sockopt};

use crate::host::lock;

/// More than the link and the trials open while a firewall remembers.
const REMEMBERED: usize = 256;
/// Where the kernel has few ports to give, a used one is better than none.
const MOST_REFUSALS: usize = 16;

/// Of the whole process, because a trial must not get the link's former port either.
static USED: Mutex<VecDeque<u16>> = Mutex::new(VecDeque::new());

/// An endpoint on a new port. It lasts until it has been dropped and its connections have ended.
///
/// An old one is never rebound: quinn panics if a connection hears of that just after it has been reset.
pub fn new_endpoint() -> io::Result<quinn::Endpoint> {
    let socket = unused_socket(&mut lock(&USED), any_socket)?;
    let handle = socket.try_clone()?;
    let endpoint = quinn::Endpoint::new(Default::default(), None, socket, Arc::new(quinn::TokioRuntime))?;
    // With receive offload, one large transfer would leave 3 MB of its buffer resident for good.
    let _ = socket::setsockopt(&handle, sockopt::UdpGroSegment, &false);
    Ok(endpoint)
}

fn unused_socket(used: &mut VecDeque<u16>, open: impl Fn() -> io::Result<UdpSocket>) -> io::Result<UdpSocket> {
    let mut socket = open()?;
    for _ in 0..MOST_REFUSALS {
        if !used.contains(&socket.local_addr()?.port()) {
            break;
        }
        let Ok(another) = open() else { break };
        socket = another;
    }
    used.truncate(REMEMBERED - 1);
    used.push_front(socket.local_addr()?.port());
    Ok(socket)
}

fn any_socket() -> io::Result<UdpSocket> {
    dual_stack_socket().or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))
}

fn dual_stack_socket() -> io::Result<UdpSocket> {
    let socket = socket::socket(AddressFamily::Inet6, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    socket::bind(socket.as_raw_fd(), &SockaddrIn6::from(SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 0, 0, 0)))?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_port_comes_again_while_it_is_remembered() {
        // Left to itself, the kernel would repeat about 45 of these.
        let (mut used, mut ports) = (VecDeque::new(), Vec::new());
        for _ in 0..5000 {
            let port = unused_socket(&mut used, any_socket).unwrap().local_addr().unwrap().port();
            assert!(!ports.iter().rev().take(REMEMBERED).any(|earlier| *earlier == port), "{port}");
            ports.push(port);
        }
        assert_eq!(used.len(), REMEMBERED);
    }

    #[test]
    fn a_used_port_is_taken_when_there_is_no_other() {
        let (only, mut used) = (any_socket().unwrap(), VecDeque::new());
        for _ in 0..2 {
            let socket = unused_socket(&mut used, || only.try_clone()).unwrap();
            assert_eq!(socket.local_addr().unwrap(), only.local_addr().unwrap());
        }
    }
}
