//! Several coordinators on one etcd.

use std::fs;
use std::ops::{Index, IndexMut};
use std::os::unix::fs::DirBuilderExt;

use muster_shared::token::JoinToken;
use serde_json::Value;

use crate::wait::{wait_for, wait_for_some};
use crate::{Agent, Build, Coordinator, Etcd};

/// Its coordinators go by their number, from 0 on.
pub struct Cluster {
    coordinators: Vec<Coordinator>,
    pub etcd: Etcd,
    options: Vec<String>,
}

impl Cluster {
    /// With no coordinator yet. Each gets these further options.
    pub fn on(etcd: Etcd, options: &[&str]) -> Self {
        let options = etcd.store_options().into_iter().chain(options.iter().map(|&option| option.to_owned())).collect();
        Self { coordinators: Vec::new(), etcd, options }
    }

    /// Starts `count` more, one after the other.
    pub fn with(mut self, count: usize, build: &Build) -> Self {
        (0..count).for_each(|_| _ = self.add(build));
        self
    }

    /// A coordinator for this etcd that has not been started, and lacks the key.
    pub fn newcomer(&self, build: &Build) -> Coordinator {
        let mut coordinator = Coordinator::new(build);
        coordinator.options = self.options.clone();
        fs::DirBuilder::new().mode(0o700).create(coordinator.state_dir()).unwrap();
        coordinator
    }

    /// Gives a new coordinator the key and starts it. Returns its number once the leader lists it.
    pub fn add(&mut self, build: &Build) -> usize {
        let coordinator = self.newcomer(build);
        if let Some(first) = self.coordinators.first() {
            fs::copy(first.state_dir().join("state.key"), coordinator.state_dir().join("state.key")).unwrap();
        }
        self.adopt(coordinator)
    }

    /// The same, for one whose state directory is ready.
    pub fn adopt(&mut self, coordinator: Coordinator) -> usize {
        let number = self.coordinators.len();
        self.coordinators.push(coordinator);
        self[number].restart();
        wait_for("the coordinator to be listed", || self.listed(number).iter().any(|(listed, _)| *listed == number));
        number
    }

    /// The coordinators in the `muster status` of one of them, with their numbers. None, if nobody leads.
    pub fn listed(&self, asked: usize) -> Vec<(usize, Value)> {
        let status: Value = serde_json::from_str(&self[asked].run(&["status", "--json"]).stdout).unwrap_or_default();
        let number = |entry: &Value| self.coordinators.iter().position(|one| entry["addresses"][0] == one.address());
        let entries = status["coordinators"].as_array().into_iter().flatten();
        entries.filter_map(|entry| Some((number(entry)?, entry.clone()))).collect()
    }

    /// Waits until this one knows of a leader.
    #[track_caller]
    pub fn leader(&self, asked: usize) -> usize {
        let leader = || self.listed(asked).into_iter().find(|(_, entry)| entry["leader"] == true);
        wait_for_some("a leader", leader).0
    }

    /// Waits until this one knows of `count` coordinators.
    #[track_caller]
    pub fn wait_for_members(&self, asked: usize, count: usize) {
        wait_for(&format!("{count} coordinators"), || self.listed(asked).len() == count);
    }

    /// A join token that names only this coordinator.
    #[track_caller]
    pub fn token_for(&self, number: usize, pool: &str, name: &str) -> String {
        let token: JoinToken = self[number].join_token(pool, &["--name", name]).parse().unwrap();
        JoinToken { addresses: vec![self[number].address().parse().unwrap()], ..token }.reveal()
    }

    /// Like [`Agent::join`], with its link on this coordinator.
    #[track_caller]
    pub fn join_at(&self, number: usize, pool: &str, name: &str) -> Agent {
        let agent = Agent::start(self[number].build(), &self.token_for(number, pool, name));
        self[number].wait_for_node(name, "join and converge", |node| node.online && node.converged);
        agent
    }
}

impl Index<usize> for Cluster {
    type Output = Coordinator;

    fn index(&self, number: usize) -> &Coordinator {
        &self.coordinators[number]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, number: usize) -> &mut Coordinator {
        &mut self.coordinators[number]
    }
}
