//! Stateful simulators of the three clouds' APIs, behind one interface.
//!
//! ```no_run
//! use muster_tests::cloud::{Call, Cloud, Fault, Simulator};
//!
//! let cloud = Simulator::start(Cloud::Hetzner);
//! cloud.inject(Call::Create, Fault::LostReply, 1);
//! cloud.set(|quirks| quirks.ignore_filters = true);
//! let fleet = format!("name = 'test'\n{}{}", cloud.provider("c"), cloud.pool("web", "c", 2));
//! ```
//!
//! Each has the SSH key [`SSH_KEY`], the network [`NETWORK`] in every zone, and addresses only in 127.0.0.0/8.

mod cloudscale;
mod dispatch;
mod faults;
mod hetzner;
mod http;
mod ibm;
mod state;

use std::any::Any;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use faults::{Call, Fault, Hold, Logged, Moment, Quirks};
pub use state::{Address, Group, Phase, Server, State};

use crate::process::show_log;

pub const SSH_KEY: &str = "ops";
pub const PUBLIC_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ops";
pub const NETWORK: &str = "backend";
pub const NETWORK_ID: i64 = 71;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cloud {
    Hetzner,
    Cloudscale,
    Ibm,
}

impl Cloud {
    pub const ALL: [Self; 3] = [Self::Hetzner, Self::Cloudscale, Self::Ibm];

    /// As in a fleet file.
    pub fn kind(self) -> &'static str {
        ["hetzner", "cloudscale", "ibm"][self as usize]
    }

    pub const fn zones(self) -> [&'static str; 2] {
        [["fsn1", "nbg1"], ["lpg1", "rma1"], ["fra02", "fra04"]][self as usize]
    }

    pub fn images(self) -> [&'static str; 2] {
        if self == Self::Ibm { ["DEBIAN_12_64", "DEBIAN_13_64"] } else { ["debian-12", "debian-13"] }
    }

    /// IBM Cloud has none.
    pub fn types(self) -> [&'static str; 2] {
        if self == Self::Hetzner { ["cx22", "cx32"] } else { ["flex-4-2", "flex-8-4"] }
    }

    pub fn token(self) -> &'static str {
        if self == Self::Ibm { "tester:dummy-main-key" } else { "dummy-main-token" }
    }

    /// A second valid token, so that the log shows who called.
    pub fn vip_token(self) -> &'static str {
        if self == Self::Ibm { "peers:dummy-vip-key" } else { "dummy-vip-token" }
    }

    /// What the API calls a server by. Only cloudscale's is not the number.
    pub fn server_id(self, id: i64) -> String {
        if self == Self::Cloudscale { cloudscale::uuid(id) } else { id.to_string() }
    }

    pub fn provider_id(self, id: i64) -> String {
        format!("{}://{}", ["hcloud", "cloudscale", "ibmcloud"][self as usize], self.server_id(id))
    }

    fn base_path(self) -> &'static str {
        if self == Self::Ibm { "/rest/v3.1" } else { "/v1" }
    }
}

type Boot = Box<dyn FnMut(&Server) -> Box<dyn Any> + Send>;

struct Shared {
    state: Mutex<State>,
    boot: Mutex<Option<Boot>>,
    is_over: AtomicBool,
}

pub struct Simulator {
    pub cloud: Cloud,
    address: SocketAddr,
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// Shutting it down ends the thread that accepts.
    listener: TcpStream,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Simulator {
    /// On a free port of 127.0.0.1.
    pub fn start(cloud: Cloud) -> Self {
        Self::start_on(cloud, TcpListener::bind("127.0.0.1:0").unwrap())
    }

    /// On a lab's control address.
    pub fn start_in(cloud: Cloud, lab: &crate::lab::Lab) -> Self {
        Self::start_on(cloud, lab.inside(|| TcpListener::bind((crate::lab::CONTROL, 0)).unwrap()))
    }

    fn start_on(cloud: Cloud, listener: TcpListener) -> Self {
        let shared =
            Arc::new(Shared { state: Mutex::new(State::new(cloud)), boot: Mutex::default(), is_over: false.into() });
        let (address, handle) = (listener.local_addr().unwrap(), listener.try_clone().unwrap());
        let (serving, powering) = (shared.clone(), shared.clone());
        let threads =
            vec![thread::spawn(move || http::serve(&listener, &serving)), thread::spawn(move || power(&powering))];
        Self { cloud, address, shared, threads, listener: std::os::fd::OwnedFd::from(handle).into() }
    }

    /// The API's base URL.
    pub fn endpoint(&self) -> String {
        format!("http://{}{}", self.address, self.cloud.base_path())
    }

    /// `[providers.NAME]`, which polls quickly and reads its token from the secret NAME. More keys can follow.
    pub fn provider(&self, name: &str) -> String {
        let key = if self.cloud == Cloud::Ibm { "credentials" } else { "token" };
        let (kind, endpoint) = (self.cloud.kind(), self.endpoint());
        format!(
            "[providers.{name}]\nkind = '{kind}'\nendpoint = '{endpoint}'\n{key} = {{ secret = '{name}' }}\n\
             poll_interval = '200ms'\n"
        )
    }

    /// `[pools.NAME]` in both zones, with the first type and image. More keys can follow.
    pub fn pool(&self, name: &str, provider: &str, size: usize) -> String {
        let (zones, image, kind) = (self.cloud.zones(), self.cloud.images()[0], self.cloud.types()[0]);
        let own = match self.cloud {
            Cloud::Hetzner => format!("type = '{kind}'\nssh_keys = ['{SSH_KEY}']"),
            Cloud::Cloudscale => format!("type = '{kind}'\nssh_keys = ['{PUBLIC_KEY}']"),
            Cloud::Ibm => format!("cpus = 2\nmemory_mb = 2048\ndomain = 'fleet.test'\nssh_keys = ['{SSH_KEY}']"),
        };
        format!("[pools.{name}]\nprovider = '{provider}'\nsize = {size}\nzones = {zones:?}\nimage = '{image}'\n{own}\n")
    }

    /// All that the cloud knows, to read or to change behind everyone's back. Requests wait while it is held.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.shared.state);
        state.advance();
        state
    }

    pub fn set(&self, change: impl FnOnce(&mut Quirks)) {
        change(&mut self.state().quirks);
    }

    /// The next `times` such calls meet this fault.
    pub fn inject(&self, call: Call, fault: Fault, times: usize) {
        self.state().traps.push(faults::Trap { call, times, spring: faults::Spring::Fault(fault) });
    }

    /// Holds the next such call, or with [`Call::Any`] every call, until the result is released or dropped.
    pub fn hold(&self, call: Call, moment: Moment) -> Hold {
        let (hold, spring) = Hold::new(moment);
        let times = if call == Call::Any { usize::MAX } else { 1 };
        self.state().traps.push(faults::Trap { call, times, spring });
        hold
    }

    /// Takes away the faults that are left.
    pub fn mend(&self) {
        self.state().traps.clear();
    }

    /// `boot` is called when a server that the API made starts to run. What it gives is dropped when the server stops.
    pub fn on_boot<T: 'static>(&self, mut boot: impl FnMut(&Server) -> T + Send + 'static) {
        *lock(&self.shared.boot) = Some(Box::new(move |server| Box::new(boot(server))));
    }

    /// The servers that the API made and has not begun to delete.
    pub fn servers(&self) -> Vec<Server> {
        self.state().servers.iter().filter(|server| !server.is_stranger && server.exists()).cloned().collect()
    }

    /// How many servers the API has ever made.
    pub fn created(&self) -> usize {
        self.state().servers.iter().filter(|server| !server.is_stranger).count()
    }

    /// The floating IPs that the API made.
    pub fn addresses(&self) -> Vec<Address> {
        self.state().addresses.iter().filter(|address| !address.is_stranger).cloned().collect()
    }

    /// The server that a floating or alias IP reaches now.
    pub fn holder(&self, ip: IpAddr) -> Option<i64> {
        let state = self.state();
        let alias = state.servers.iter().find(|server| server.exists() && server.aliases.contains(&ip));
        alias.map(|server| server.id).or_else(|| state.addresses.iter().find(|address| address.ip == ip)?.holder)
    }

    pub fn requests(&self) -> Vec<Logged> {
        self.state().log.clone()
    }

    pub fn count(&self, call: Call) -> usize {
        self.state().log.iter().filter(|logged| call.covers(logged.call)).count()
    }

    /// Adds what belongs to others: a server of each name with no marker, one of another fleet, a floating IP and an
    /// empty group.
    pub fn add_strangers(&self, names: &[&str]) -> Strangers {
        let mut state = self.state();
        let ids: Vec<_> = names.iter().map(|name| state.add_stranger(name).id).collect();
        state.add_stranger("neighbour").mark(self.cloud, "0123456789ab", "ba9876543210");
        state.add_address("theirs", ids.first().copied());
        state.add_group("theirs", self.cloud.zones()[0], BTreeMap::new());
        Strangers(state.of_strangers())
    }
}

/// How others' things were.
pub struct Strangers(String);

impl Strangers {
    #[track_caller]
    pub fn assert_untouched(&self, simulator: &Simulator) {
        let now = simulator.state().of_strangers();
        assert_eq!(now, self.0);
    }
}

/// Starts and stops what stands in for the servers.
fn power(shared: &Shared) {
    let mut booted: BTreeMap<i64, Box<dyn Any>> = BTreeMap::new();
    while !shared.is_over.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(20));
        let mut boot = lock(&shared.boot);
        let Some(boot) = boot.as_mut() else { continue };
        let mut state = lock(&shared.state);
        state.advance();
        let is_on = |server: &&Server| server.phase == Phase::Running && !server.is_stranger;
        let running: Vec<Server> = state.servers.iter().filter(is_on).cloned().collect();
        drop(state);
        booted.retain(|id, _| running.iter().any(|server| server.id == *id));
        for server in &running {
            booted.entry(server.id).or_insert_with(|| boot(server));
        }
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Ordering::Relaxed);
        let _ = self.listener.shutdown(std::net::Shutdown::Both);
        let is_sound = self.threads.drain(..).map(JoinHandle::join).filter(Result::is_err).count() == 0;
        if thread::panicking() {
            let mut lines: Vec<_> =
                self.requests().iter().map(|one| format!("{} {}\n", one.line, one.status)).collect();
            lines.dedup();
            show_log(&format!("the requests to {:?}", self.cloud), &lines.concat());
        } else {
            assert!(is_sound && !self.shared.state.is_poisoned(), "the simulator or its boot hook has panicked");
        }
    }
}
