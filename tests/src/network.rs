//! Network namespaces around a router, for confined agents on bad networks. It needs root, iproute2 and nftables.
//!
//! The coordinator's site has [`CONTROL`]. Site N has 10.88.N.2, and the router reaches it by its interface `siteN`.
//! A namespace has no name and no way out, and goes when the last process in it does.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};
use tempfile::TempDir;

use crate::{Agent, Build, Coordinator, Process, Ran, run, wait_for};

pub const CONTROL: &str = "10.88.0.2";
pub const PORT: u16 = muster_shared::transport::DEFAULT_PORT;

pub struct Namespace(File);

/// On a thread of its own, because a thread's namespace is that of the sockets and programs that it makes.
fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Namespace {
    fn new() -> Self {
        let namespace = Self(apart(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace needs root");
            File::open("/proc/thread-self/ns/net").unwrap()
        }));
        namespace.sh("ip link set lo up");
        namespace
    }

    /// What `work` starts, such as an [`Agent`] or its restart, runs in this namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        apart(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    pub fn run(&self, script: &str) -> Ran {
        self.enter(|| run(Command::new("sh").args(["-ec", script])))
    }

    /// [`Self::run`], expecting success. Gives the output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).ok()
    }

    /// [`Agent::join`] from here.
    pub fn join(&self, coordinator: &Coordinator, pool: &str, name: &str) -> Agent {
        self.enter(|| Agent::join(coordinator, pool, name))
    }
}

pub struct Network {
    pub router: Namespace,
    /// The coordinator's first.
    sites: Vec<Namespace>,
    delays: Vec<(Process, Process, TempDir)>,
}

impl Network {
    pub fn new(sites: usize) -> Self {
        let (router, sites) = (Namespace::new(), Vec::from_iter((0..=sites).map(|_| Namespace::new())));
        router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward");
        for (number, site) in sites.iter().enumerate() {
            let path = format!("/proc/{}/fd/{}", std::process::id(), site.0.as_raw_fd());
            // Without offload, so that rules see the packets that a real wire would carry.
            router.sh(&format!(
                "ip link add site{number} gso_max_segs 1 type veth peer name eth0 gso_max_segs 1 netns {path}
                 ip address add 10.88.{number}.1/24 dev site{number}; ip link set site{number} up"
            ));
            site.sh(&format!(
                "ip address add 10.88.{number}.2/24 dev eth0; ip link set eth0 up
                 ip route add default via 10.88.{number}.1"
            ));
        }
        Self { router, sites, delays: Vec::new() }
    }

    pub fn control(&self) -> &Namespace {
        &self.sites[0]
    }

    /// Sites count from 1.
    pub fn site(&self, number: usize) -> &Namespace {
        &self.sites[number]
    }

    /// Listens on [`PORT`] of every address of the control site, and advertises these.
    pub fn coordinator(&self, build: &Build, addresses: &[&str]) -> Coordinator {
        let advertise = Vec::from_iter(addresses.iter().map(|address| format!("{address}:{PORT}")));
        let advertise = Vec::from_iter(advertise.iter().map(String::as_str));
        self.control().enter(|| Coordinator::launch(build.clone(), "0.0.0.0", PORT, &advertise, None))
    }

    /// Replaces the nftables rules for what the router forwards, such as `iifname site1 meta l4proto udp drop`.
    #[track_caller]
    pub fn filter(&self, rules: &[&str]) {
        self.load(
            "filter",
            &format!("chain forward {{\ntype filter hook forward priority 0\n{}\n}}", rules.join("\n")),
        );
    }

    /// Replaces one of the router's tables in one step.
    #[track_caller]
    pub fn load(&self, table: &str, chains: &str) {
        let table = format!("table ip {table}");
        self.router.sh(&format!("nft -f - <<'END'\n{table}\ndelete {table}\n{table} {{\n{chains}\n}}\nEND"));
    }

    /// Delays each direction of a site's link. It needs vde-switch and vde-wirefilter, and no netem.
    pub fn delay(&mut self, number: usize, milliseconds: u32) {
        self.router.sh(&format!(
            "command -v vde_switch; command -v wirefilter; echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
             ip tuntap add near{number} mode tap; ip tuntap add far{number} mode tap
             ip link add bridge{number} type bridge; ip address flush dev site{number}
             ip link set site{number} master bridge{number}; ip link set far{number} master bridge{number}
             ip address add 10.88.{number}.1/24 dev near{number}
             for link in near far bridge; do ip link set ${{link}}{number} up; done"
        ));
        let directory = tempfile::tempdir().unwrap();
        let (hub, log) = (directory.path().join("hub"), directory.path().join("log"));
        // Both end when their input does.
        let start = |program: String| {
            let script = format!("sleep infinity | {program}");
            self.router.enter(|| Process::spawn(Command::new("sh").args(["-c", &script]), &log))
        };
        let has_carrier = |tap: &str| self.router.sh(&format!("ip link show {tap}{number}")).contains("LOWER_UP");
        let switch = start(format!("vde_switch --hub --tap far{number} --sock {}", hub.display()));
        wait_for("the hub", || hub.join("ctl").exists() && has_carrier("far"));
        let wire = start(format!("wirefilter -v {}:tap://near{number} -d {milliseconds}", hub.display()));
        wait_for("the delayed wire", || has_carrier("near"));
        self.delays.push((switch, wire, directory));
    }
}
