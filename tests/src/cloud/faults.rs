//! The ways in which a simulated cloud can be awkward.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::lock;
use crate::wait::wait_for;

/// What a request is for, in any cloud.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Any,
    ListServers,
    ReadServer,
    Create,
    /// IBM Cloud's tags, domain and notes.
    Mark,
    ShutDown,
    PowerOff,
    Delete,
    ReadActions,
    CreateGroup,
    ReadAddresses,
    CreateAddress,
    /// Assigns, unassigns, routes, or changes aliases.
    MoveAddress,
    ReleaseAddress,
    Other,
}

impl Call {
    pub(super) fn covers(self, other: Self) -> bool {
        self == Self::Any || self == other
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Nothing is done, and the reply is the cloud's own error with this status, like 429 or 500.
    Refuse(u16),
    /// It is done, and the reply is this error all the same.
    FailAfter(u16),
    /// It is done, and the connection closes with no reply.
    LostReply,
    /// Nothing is done, and something on the way answers with this status and a page of HTML.
    Page(u16),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    BeforeEffect,
    AfterEffect,
}

#[derive(Debug, Clone)]
pub struct Logged {
    pub call: Call,
    /// The method and the path.
    pub line: String,
    /// The token, or `USER:KEY`.
    pub credentials: String,
    /// 0 until it is answered.
    pub status: u16,
}

#[derive(Debug, Clone)]
pub struct Quirks {
    pub boot_time: Duration,
    pub stop_time: Duration,
    pub delete_time: Duration,
    /// How long a floating IP takes to move.
    pub route_time: Duration,
    /// How long a new server or address is missing from lists.
    pub list_delay: Duration,
    /// The most that a page holds, below the cloud's own limit.
    pub page_size: usize,
    pub server_quota: usize,
    /// This many creates are accepted and then fail. Hetzner says so in the action; elsewhere they never finish.
    pub failing_creates: usize,
    /// Hetzner removes a server whose create has failed.
    pub failed_servers_vanish: bool,
    pub ignore_filters: bool,
    pub ignore_shutdown: bool,
    /// Hetzner refuses to assign an address that is assigned, or to add an alias that another server has.
    pub must_free_first: bool,
    /// A server that is busy cannot be deleted.
    pub busy_refuses_delete: bool,
    /// Lists of one as bare objects, unset dates as "" and no totals at IBM Cloud; errors as lists at cloudscale.
    pub odd_shapes: bool,
    /// Credentials that are refused.
    pub revoked: Vec<String>,
    /// Credentials of another project, which has nothing in it.
    pub elsewhere: Vec<String>,
    /// Credentials that can only read.
    pub read_only: Vec<String>,
    /// The public and private address of each of the next servers.
    pub next_addresses: VecDeque<(IpAddr, IpAddr)>,
    pub next_floating_ip: Ipv4Addr,
}

impl Default for Quirks {
    fn default() -> Self {
        Self {
            boot_time: Duration::from_millis(100),
            stop_time: Duration::from_millis(50),
            delete_time: Duration::from_millis(50),
            route_time: Duration::ZERO,
            list_delay: Duration::ZERO,
            page_size: usize::MAX,
            server_quota: usize::MAX,
            failing_creates: 0,
            failed_servers_vanish: false,
            ignore_filters: false,
            ignore_shutdown: false,
            must_free_first: false,
            busy_refuses_delete: false,
            odd_shapes: false,
            revoked: Vec::new(),
            elsewhere: Vec::new(),
            read_only: Vec::new(),
            next_addresses: VecDeque::new(),
            next_floating_ip: Ipv4Addr::new(127, 3, 0, 1),
        }
    }
}

impl Quirks {
    /// Takes the less convenient reading of each fact that the vendors do not confirm, and makes pages short.
    pub fn harden(&mut self) {
        self.page_size = 3;
        self.failed_servers_vanish = true;
        self.ignore_filters = true;
        self.must_free_first = true;
        self.busy_refuses_delete = true;
        self.odd_shapes = true;
    }
}

pub(super) struct Trap {
    pub call: Call,
    pub times: usize,
    pub spring: Spring,
}

#[derive(Clone)]
pub(super) enum Spring {
    Fault(Fault),
    Hold(Moment, Arc<Mutex<Gate>>),
}

#[derive(Default)]
pub(super) struct Gate {
    pub is_reached: bool,
    /// Whether what is held goes on, once that is decided.
    pub goes_on: Option<bool>,
}

/// Dropping it closes the held connection, with no effect that it has not had yet.
pub struct Hold(Arc<Mutex<Gate>>);

impl Hold {
    pub(super) fn new(moment: Moment) -> (Self, Spring) {
        let gate = Arc::<Mutex<Gate>>::default();
        (Self(gate.clone()), Spring::Hold(moment, gate))
    }

    #[track_caller]
    pub fn wait_until_reached(&self) {
        wait_for("the call that is to be held", || lock(&self.0).is_reached);
    }

    /// Lets the call go on, whether or not its caller is still there.
    pub fn release(self) {
        lock(&self.0).goes_on = Some(true);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.0).goes_on.get_or_insert(false);
    }
}
