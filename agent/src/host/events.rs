//! Waits, without blocking, for the kernel's news on a file descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::inotify::{InitFlags, Inotify, InotifyEvent};
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};
use tokio::net::unix::pipe::Receiver;

/// tokio's `AsyncFd` takes unsafe code to make. Its pipe owns the descriptor instead, and will poll any kind.
pub struct Readiness(Receiver);

impl Readiness {
    pub fn of(fd: OwnedFd) -> io::Result<Self> {
        Receiver::from_owned_fd_unchecked(fd).map(Self)
    }

    /// Returns when there has been news since the last call. The caller must then read all of it. Safe to cancel.
    pub async fn wait(&self) {
        if self.0.readable().await.is_err() {
            std::future::pending().await
        }
        let _ = self.0.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
}

pub struct Netlink {
    socket: OwnedFd,
    readiness: Readiness,
}

impl Netlink {
    pub fn subscribe(protocol: SockProtocol, groups: u32) -> io::Result<Self> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self { readiness: Readiness::of(socket.try_clone()?)?, socket })
    }

    /// Returns once a message that `matters` has come, or the kernel has had to drop some. Safe to cancel.
    pub async fn wait_for(&self, matters: fn(&[u8]) -> bool) {
        let mut is_news = false;
        while !is_news {
            self.readiness.wait().await;
            let mut message = vec![0; 8 << 10];
            loop {
                is_news |= match socket::recv(self.socket.as_raw_fd(), &mut message, MsgFlags::empty()) {
                    Ok(length) => matters(&message[..length]),
                    Err(Errno::ENOBUFS) => true,
                    Err(_) => break,
                };
            }
        }
    }
}

pub struct Notifier {
    pub inotify: Inotify,
    readiness: Readiness,
}

impl Notifier {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        Ok(Self { readiness: Readiness::of(inotify.as_fd().try_clone_to_owned()?)?, inotify })
    }

    /// Never returns if there is no notifier. Safe to cancel.
    pub async fn events(notifier: Option<&Self>) -> Vec<InotifyEvent> {
        let Some(notifier) = notifier else { return std::future::pending().await };
        loop {
            // Events that never stop coming must not keep the runtime from its other work.
            tokio::task::consume_budget().await;
            match notifier.inotify.read_events() {
                Ok(events) => return events,
                Err(_) => notifier.readiness.wait().await,
            }
        }
    }
}
