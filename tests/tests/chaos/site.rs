//! The coordinator and the nodes, and the states that they can be put in.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use muster_tests::network::{CONTROL, Network};
use muster_tests::{Agent, Build, Coordinator, Disk, built, restamp, run};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::fleet::{BYSTANDERS, FAULTY_COMMITS, GOOD_COMMIT, MOTD, ORIGINAL};
use crate::{NODES, PEERS, name};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    Down,
    Frozen,
    Cut,
    WithoutUdp,
    Full,
}

/// A node, or with `None` the coordinator.
pub type Who = Option<usize>;

pub struct Machine {
    pub disk: Disk,
    pub agent: Agent,
    pub launcher: Pid,
}

pub struct Site {
    pub machines: Vec<Machine>,
    pub disk: Disk,
    pub coordinator: Coordinator,
    /// Node N is at site N + 1.
    network: Network,
    troubles: BTreeSet<(Who, Trouble)>,
}

impl Site {
    /// A coordinator that has every release, and no node yet.
    pub fn new() -> Self {
        let network = Network::new(NODES);
        // Each start and each upgrade hashes an agent, and most of a debug build is symbols.
        let scratch = tempfile::tempdir().unwrap();
        let [agent, faulty] = ["muster-agent", "faulty-agent"].map(|program| {
            let stripped = scratch.path().join(program);
            run(Command::new("strip").arg("-o").args([&stripped, &built(program)])).ok();
            stripped
        });
        let mut coordinator = network.coordinator(&Build::with_agent(&agent), &[CONTROL]);
        coordinator.stop();
        let disk = Disk::at(&coordinator.state_dir());
        network.control().enter(|| coordinator.restart());
        for (program, commit) in
            FAULTY_COMMITS.map(|commit| (&faulty, commit)).into_iter().chain([(&agent, GOOD_COMMIT)])
        {
            let path = scratch.path().join(commit);
            restamp(program, &path, commit);
            run(coordinator.command(&["release", "add"]).arg(path)).ok();
        }
        Self { machines: Vec::new(), disk, coordinator, network, troubles: BTreeSet::new() }
    }

    pub fn add_nodes(&mut self) {
        for node in 0..NODES {
            let mut agent = Agent::new(self.coordinator.build());
            let disk = Disk::at(&agent.root());
            BYSTANDERS.iter().chain(&[MOTD]).for_each(|path| agent.write(path, ORIGINAL));
            let token = self.coordinator.join_token(if node < PEERS { "lb" } else { "web" }, &["--name", &name(node)]);
            self.network.site(node + 1).enter(|| agent.restart_with(&token));
            self.machines.push(Machine { disk, launcher: agent.pids()[0], agent });
        }
    }

    pub fn has(&self, who: Who, troubles: &[Trouble]) -> bool {
        troubles.iter().any(|trouble| self.troubles.contains(&(who, *trouble)))
    }

    pub fn is_running(&self, who: Who) -> bool {
        !self.has(who, &[Trouble::Down, Trouble::Frozen])
    }

    pub fn is_in_touch(&self, node: usize) -> bool {
        [None, Some(node)].into_iter().all(|who| self.is_running(who) && !self.has(who, &[Trouble::Cut]))
    }

    /// Does nothing if it is so already.
    pub fn set(&mut self, who: Who, trouble: Trouble, begins: bool) {
        let is_news = if begins { self.troubles.insert((who, trouble)) } else { self.troubles.remove(&(who, trouble)) };
        match (trouble, who) {
            _ if !is_news => {}
            (Trouble::Down, None) if begins => self.coordinator.kill(),
            (Trouble::Down, None) => self.network.control().enter(|| self.coordinator.restart()),
            (Trouble::Down, Some(node)) if begins => self.machines[node].agent.kill(),
            (Trouble::Down, Some(node)) => {
                let Machine { agent, launcher, .. } = &mut self.machines[node];
                self.network.site(node + 1).enter(|| agent.restart_with(""));
                *launcher = agent.pids()[0];
            }
            (Trouble::Frozen, _) if self.has(who, &[Trouble::Down]) => {}
            (Trouble::Frozen, None) if begins => self.coordinator.suspend(),
            (Trouble::Frozen, None) => self.coordinator.wake(),
            (Trouble::Frozen, Some(node)) => {
                // The whole group, so that a child that is just being started is not missed.
                let group = nix::unistd::getpgid(Some(self.machines[node].launcher)).unwrap();
                nix::sys::signal::killpg(group, if begins { Signal::SIGSTOP } else { Signal::SIGCONT }).unwrap();
            }
            (Trouble::Cut | Trouble::WithoutUdp, _) => {
                let mut rules = Vec::new();
                for (who, trouble) in &self.troubles {
                    let packets = match trouble {
                        Trouble::Cut => "",
                        Trouble::WithoutUdp => "meta l4proto udp",
                        _ => continue,
                    };
                    let site = who.map_or(0, |node| node + 1);
                    rules.extend(["iifname", "oifname"].map(|end| format!("{end} site{site} {packets} drop")));
                }
                self.network.filter(&Vec::from_iter(rules.iter().map(String::as_str)));
            }
            (Trouble::Full, _) => {
                let disk = who.map_or(&self.disk, |node| &self.machines[node].disk);
                if begins { disk.fill() } else { disk.make_room() }
            }
        }
        if is_news && trouble == Trouble::Down {
            self.troubles.remove(&(who, Trouble::Frozen));
        }
    }

    /// The launcher is left to start another.
    pub fn kill_agent(&self, node: usize) {
        if !self.has(Some(node), &[Trouble::Down]) {
            self.machines[node].agent.pids().get(1).iter().for_each(|agent| _ = kill(**agent, Signal::SIGKILL));
        }
    }

    /// Its agent must die by itself.
    pub fn kill_launcher(&self, node: usize) {
        if !self.has(Some(node), &[Trouble::Down]) {
            let family = self.machines[node].agent.pids();
            kill(self.machines[node].launcher, Signal::SIGKILL).unwrap();
            // A frozen child may not have got as far as tying itself to the launcher.
            if self.is_running(Some(node)) {
                muster_tests::wait_for("the agent to die with its launcher", || {
                    !family.iter().take(2).any(|pid| lives(*pid))
                });
            }
        }
    }
}

pub fn lives(pid: Pid) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

impl Drop for Site {
    fn drop(&mut self) {
        // A frozen keeper could not end its group.
        for (who, _) in self.troubles.clone().into_iter().filter(|(_, trouble)| *trouble == Trouble::Frozen) {
            self.set(who, Trouble::Frozen, false);
        }
    }
}
