//! What a simulated cloud holds, and how that changes with time. The dialects only translate.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use super::Cloud;
use super::faults::{Logged, Quirks, Trap};

pub type Labels = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Creating,
    Running,
    Stopping,
    Off,
    Deleting,
    Gone,
}

#[derive(Debug, Clone)]
pub struct Server {
    pub id: i64,
    pub name: String,
    pub phase: Phase,
    pub zone: String,
    /// At IBM Cloud, `CPUSxMEMORY`.
    pub machine_type: String,
    pub image: String,
    pub user_data: Option<String>,
    pub labels: Labels,
    /// Only IBM Cloud has these two.
    pub tags: Vec<String>,
    pub domain: String,
    pub ssh_keys: usize,
    pub volume_size_gb: Option<u64>,
    pub group: Option<i64>,
    pub public: IpAddr,
    pub private: Option<IpAddr>,
    pub aliases: Vec<IpAddr>,
    pub host_key: String,
    /// The test made it, not the API.
    pub is_stranger: bool,
    pub(super) is_doomed: bool,
    pub(super) created: Instant,
    pub(super) since: Instant,
}

#[derive(Debug, Clone)]
pub struct Address {
    /// What Hetzner's calls name it by, and at IBM Cloud its subnet's ID.
    pub id: i64,
    pub ip: IpAddr,
    /// Hetzner's name, or IBM Cloud's note.
    pub name: String,
    pub labels: Labels,
    pub holder: Option<i64>,
    pub is_stranger: bool,
    pub(super) moving: Option<(Option<i64>, Instant)>,
    pub(super) created: Instant,
}

#[derive(Debug, Clone)]
pub struct Group {
    pub id: i64,
    pub name: String,
    pub zone: String,
    pub labels: Labels,
    pub is_stranger: bool,
}

pub struct State {
    pub quirks: Quirks,
    /// Deleted ones stay, as [`Phase::Gone`].
    pub servers: Vec<Server>,
    pub addresses: Vec<Address>,
    pub groups: Vec<Group>,
    /// What the rate limit still allows.
    pub requests_left: f64,
    pub(super) cloud: Cloud,
    pub(super) actions: Vec<super::hetzner::Action>,
    pub(super) traps: Vec<Trap>,
    pub(super) log: Vec<Logged>,
    last_id: i64,
    now: Instant,
}

impl Server {
    pub fn exists(&self) -> bool {
        !matches!(self.phase, Phase::Deleting | Phase::Gone)
    }

    /// Gives it Muster's marker.
    pub fn mark(&mut self, cloud: Cloud, fleet: &str, node: &str) {
        let pairs = [("muster-fleet", fleet), ("muster-node", node)];
        match cloud {
            Cloud::Ibm => self.tags = pairs.map(|(key, value)| format!("{key}:{value}")).into(),
            _ => self.labels = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
        }
    }

    pub(super) fn enter(&mut self, phase: Phase) {
        (self.phase, self.since) = (phase, Instant::now());
    }

    pub(super) fn is_busy(&self) -> bool {
        matches!(self.phase, Phase::Creating | Phase::Stopping | Phase::Deleting)
    }
}

impl State {
    pub(super) fn new(cloud: Cloud) -> Self {
        Self {
            quirks: Quirks::default(),
            servers: Vec::new(),
            addresses: Vec::new(),
            groups: Vec::new(),
            requests_left: Self::rate_limit(cloud).0,
            cloud,
            actions: Vec::new(),
            traps: Vec::new(),
            log: Vec::new(),
            last_id: 100,
            now: Instant::now(),
        }
    }

    /// The most requests at once, and how many come back each second.
    fn rate_limit(cloud: Cloud) -> (f64, f64) {
        [(3600.0, 1.0), (1e9, 1e9), (50.0, 50.0)][cloud as usize]
    }

    pub(super) fn advance(&mut self) {
        let ((most, rate), now) = (Self::rate_limit(self.cloud), Instant::now());
        self.requests_left = most.min(self.requests_left + rate * (now - self.now).as_secs_f64());
        self.now = now;
        let quirks = &self.quirks;
        for server in &mut self.servers {
            let (after, next) = match server.phase {
                Phase::Creating if !server.is_doomed => (quirks.boot_time, Phase::Running),
                Phase::Creating if self.cloud != Cloud::Hetzner => continue,
                Phase::Creating if quirks.failed_servers_vanish => (quirks.boot_time, Phase::Gone),
                Phase::Creating => (quirks.boot_time, Phase::Off),
                Phase::Stopping => (quirks.stop_time, Phase::Off),
                Phase::Deleting => (quirks.delete_time, Phase::Gone),
                _ => continue,
            };
            if server.since.elapsed() >= after {
                server.enter(next);
            }
        }
        for address in &mut self.addresses {
            if let Some((to, _)) = address.moving.take_if(|(_, due)| *due <= now) {
                address.holder = to;
            }
            address.holder.take_if(|id| !self.servers.iter().any(|server| server.id == *id && server.exists()));
        }
    }

    pub(super) fn next_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    /// A server that is not gone.
    pub fn server(&mut self, id: i64) -> Option<&mut Server> {
        self.servers.iter_mut().find(|server| server.id == id && server.phase != Phase::Gone)
    }

    /// A running server that the API did not make, with a private address.
    pub fn add_stranger(&mut self, name: &str) -> &mut Server {
        let (id, now) = (self.next_id(), Instant::now());
        let address = |net: u32| IpAddr::from(Ipv4Addr::from_bits(127 << 24 | net << 16 | id as u32));
        self.servers.push(Server {
            id,
            name: name.to_owned(),
            phase: Phase::Running,
            zone: self.cloud.zones()[0].to_owned(),
            machine_type: self.cloud.types()[0].to_owned(),
            image: self.cloud.images()[0].to_owned(),
            user_data: None,
            labels: Labels::new(),
            tags: Vec::new(),
            domain: "fleet.test".to_owned(),
            ssh_keys: 0,
            volume_size_gb: None,
            group: None,
            public: address(1),
            private: Some(address(2)),
            aliases: Vec::new(),
            host_key: super::PUBLIC_KEY.trim_end_matches(" ops").to_owned(),
            is_stranger: true,
            is_doomed: false,
            created: now,
            since: now,
        });
        self.servers.last_mut().unwrap()
    }

    pub(super) fn create(&mut self, name: &str, zone: &str, has_network: bool) -> &mut Server {
        let (is_doomed, addresses) = (self.quirks.failing_creates > 0, self.quirks.next_addresses.pop_front());
        self.quirks.failing_creates -= usize::from(is_doomed);
        let server = self.add_stranger(name);
        (server.phase, server.is_stranger, server.is_doomed) = (Phase::Creating, false, is_doomed);
        server.zone = zone.to_owned();
        if let Some((public, private)) = addresses {
            (server.public, server.private) = (public, Some(private));
        }
        server.private.take_if(|_| !has_network);
        server
    }

    /// A floating IP that the API did not make. Its name is the tag `name` at cloudscale, and the note at IBM Cloud.
    pub fn add_address(&mut self, name: &str, holder: Option<i64>) -> &mut Address {
        let (id, ip) = (self.next_id(), self.quirks.next_floating_ip);
        self.quirks.next_floating_ip = Ipv4Addr::from_bits(ip.to_bits() + 1);
        let (labels, name) = ([("name".to_owned(), name.to_owned())].into(), name.to_owned());
        let created = Instant::now();
        self.addresses.push(Address {
            id,
            ip: ip.into(),
            name,
            labels,
            holder,
            is_stranger: true,
            moving: None,
            created,
        });
        self.addresses.last_mut().unwrap()
    }

    pub(super) fn create_address(&mut self, name: &str, labels: Labels, holder: Option<i64>) -> Address {
        let address = self.add_address(name, holder);
        (address.labels, address.is_stranger) = (labels, false);
        address.clone()
    }

    /// The old route goes at once, and the new one comes after a while.
    pub(super) fn route(&mut self, id: i64, to: Option<i64>) {
        let address = self.addresses.iter_mut().find(|address| address.id == id).unwrap();
        (address.holder, address.moving) = (None, Some((to, Instant::now() + self.quirks.route_time)));
    }

    pub fn add_group(&mut self, name: &str, zone: &str, labels: Labels) -> &mut Group {
        let id = self.next_id();
        self.groups.push(Group { id, name: name.to_owned(), zone: zone.to_owned(), labels, is_stranger: true });
        self.groups.last_mut().unwrap()
    }

    pub(super) fn create_group(&mut self, name: &str, zone: &str, labels: Labels) -> Group {
        let group = self.add_group(name, zone, labels);
        group.is_stranger = false;
        group.clone()
    }

    pub fn members(&self, group: i64) -> Vec<i64> {
        self.present().filter(|server| server.group == Some(group)).map(|server| server.id).collect()
    }

    pub(super) fn present(&self) -> impl Iterator<Item = &Server> {
        self.servers.iter().filter(|server| server.phase != Phase::Gone)
    }

    pub(super) fn is_at_quota(&self) -> bool {
        self.present().count() >= self.quirks.server_quota
    }

    fn is_listed(&self, is_stranger: bool, age: Duration) -> bool {
        is_stranger || age >= self.quirks.list_delay
    }

    pub(super) fn listed_servers(&self) -> impl Iterator<Item = &Server> {
        self.present().filter(|server| self.is_listed(server.is_stranger, server.created.elapsed()))
    }

    pub(super) fn listed_addresses(&self) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(|address| self.is_listed(address.is_stranger, address.created.elapsed()))
    }

    pub(super) fn shut_down(&mut self, id: i64) {
        let is_heard = !self.quirks.ignore_shutdown;
        if let Some(server) = self.server(id).filter(|server| is_heard && server.phase == Phase::Running) {
            server.enter(Phase::Stopping);
        }
    }

    pub(super) fn of_strangers(&self) -> String {
        let servers: Vec<_> = self.servers.iter().filter(|server| server.is_stranger).collect();
        let addresses: Vec<_> = self.addresses.iter().filter(|address| address.is_stranger).collect();
        let groups: Vec<_> = self.groups.iter().filter(|group| group.is_stranger).collect();
        format!("{servers:?}\n{addresses:?}\n{groups:?}")
    }
}
