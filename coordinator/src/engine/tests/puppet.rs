//! An agent in memory.
//!
//! A puppet's fate follows from the text of its file `/etc/app`. With "breaks" in it, its checks fail a little later.
//! With "invalid", the file is refused. With "cuts", it loses its link, and undoes the change after a minute. Any of
//! these followed by `@WORD` befalls only the puppets whose pool or architecture is that word. An agent whose commit
//! begins with "bad" fails its trial.

use std::sync::Arc;

use muster_shared::desired::Resource;
use muster_shared::identity::PublicKey;
use muster_shared::names::{Commit, NodeId};
use muster_shared::report::*;
use muster_shared::wire::{Dismissal, Greeting, Message, Place, StoredState};

use super::sim::{Sim, binary};
use crate::engine::{Admission, Report};
use crate::plan::render::Rendered;

pub struct Puppet {
    pub id: NodeId,
    pub key: PublicKey,
    pub pool: String,
    pub arch: &'static str,
    pub commit: Commit,
    pub session: Option<u64>,
    pub powered: bool,
    pub paused: bool,
    /// Its checks fail, whatever it is given.
    pub sick: bool,
    /// The last byte of its VIP, and whether it is master.
    pub vrrp: Option<(u8, bool)>,
    /// Seconds from getting a state to having applied it.
    pub latency: u64,
    pub state: Option<(Received, Arc<Rendered>)>,
    pub received: usize,
    /// Of its state.
    pub revision: u64,
    place: Option<Place>,
    pub dismissed: Option<Dismissal>,
    pub told: Vec<Message>,
    /// The text of `/etc/app`, and every text that it ever had.
    pub app: String,
    pub history: Vec<String>,
    pub tried: Vec<String>,
    /// The revision and number of the wave that brought that text, if one did.
    pub brought_by: Option<(u64, u32)>,
    pub delivery: Option<(u64, u32)>,
    pub due: Option<u64>,
    /// The state that it is taking changes its resources or its agent.
    pub disturbed: bool,
    applied_at: u64,
    refused: bool,
    switching: bool,
    cut_until: Option<(u64, String)>,
    pub undone: bool,
    pub boots: u32,
    pub balancer: super::traffic::Balancer,
    failed: Option<FailedRelease>,
    pub last_status: Option<(Status, Upgrade)>,
}

impl Puppet {
    pub fn new(id: NodeId, key: PublicKey, pool: String, arch: &'static str) -> Self {
        Self {
            pool,
            id,
            key,
            arch,
            commit: "one".parse().unwrap(),
            session: None,
            powered: true,
            paused: false,
            sick: false,
            vrrp: None,
            latency: 1,
            state: None,
            received: 0,
            revision: 0,
            place: None,
            dismissed: None,
            told: Vec::new(),
            app: String::new(),
            history: Vec::new(),
            tried: Vec::new(),
            brought_by: None,
            delivery: None,
            due: None,
            disturbed: false,
            applied_at: 0,
            refused: false,
            switching: false,
            cut_until: None,
            undone: false,
            boots: 0,
            balancer: Default::default(),
            failed: None,
            last_status: None,
        }
    }

    pub fn suffers(&self, text: &str, fate: &str) -> bool {
        text.split_whitespace()
            .any(|word| word == fate || [&*self.pool, self.arch].iter().any(|own| word == format!("{fate}@{own}")))
    }

    /// It stays off until its story powers it again.
    pub fn reboot(&mut self, boot_id: &str) {
        if boot_id == self.boots.to_string() {
            (self.boots, self.powered) = (self.boots + 1, false);
        }
    }

    pub fn is_in_flight(&self) -> bool {
        self.due.is_some() && self.disturbed
    }
}

impl Sim {
    /// One second in the life of a puppet.
    pub fn live(&mut self, at: usize) {
        self.work(at);
        let clock = self.now().wall.as_second() - self.skew;
        let puppet = &mut self.puppets[at];
        let (id, key) = (puppet.id.clone(), puppet.key);
        if std::mem::take(&mut puppet.switching)
            || !puppet.powered
            || puppet.cut_until.is_some()
            || puppet.dismissed.is_some()
        {
            if let Some(session) = puppet.session.take() {
                self.act(|engine, now| engine.disconnect(&id, session, "its link timed out", false, now));
            }
            return;
        }
        if puppet.session.is_none() {
            self.counter += 1;
            let (session, (stamp, blob)) = (self.counter, binary(puppet.commit.as_str(), puppet.arch));
            let holds = puppet.state.as_ref().map(|(received, _)| *received);
            let stored = holds.map(|held| StoredState { generation: held.generation, revision: puppet.revision });
            let greeting = Greeting {
                holds,
                stored,
                known_as: puppet.place.clone(),
                clock,
                ..Greeting::new(stamp.commit, stamp.version, stamp.arch, blob.hash)
            };
            (puppet.session, puppet.last_status) = (Some(session), None);
            let addresses = vec![Address { interface: "eth0".into(), ip: [10, 0, 0, at as u8 + 1].into(), prefix: 24 }];
            let boot_id = puppet.boots.to_string();
            let remote = ([10, 0, 0, at as u8 + 1], 1).into();
            match self.act(|engine, now| engine.connect(key, (session, remote), greeting, now)) {
                Admission::Dismissed(dismissal) => return self.puppets[at].dismissed = Some(dismissal),
                Admission::Admitted(welcome) => {
                    self.puppets[at].place = Some(Place { node: welcome.node, name: welcome.name, pool: welcome.pool })
                }
                _ => {}
            }
            self.act(|engine, now| {
                engine.report(&id, session, Report::Facts(Facts { addresses, boot_id, ..Facts::default() }), now)
            });
        }
        let puppet = &self.puppets[at];
        let report = (self.status(puppet), Upgrade { failed: puppet.failed.clone(), ..Upgrade::default() });
        if let Some(session) = puppet.session.filter(|_| puppet.last_status.as_ref() != Some(&report)) {
            self.puppets[at].last_status = Some(report.clone());
            self.act(|engine, now| engine.report(&id, session, Report::Upgrade(report.1), now));
            self.act(|engine, now| engine.report(&id, session, Report::Status(report.0), now));
        }
    }

    fn work(&mut self, at: usize) {
        let (clock, puppet) = (self.clock, &mut self.puppets[at]);
        if let Some((_, before)) = puppet.cut_until.take_if(|(until, _)| *until <= clock) {
            (puppet.app, puppet.undone) = (before, true);
        }
        let Some((_, state)) = puppet.state.clone().filter(|_| puppet.powered && !puppet.paused) else { return };
        if puppet.due.take_if(|due| *due <= clock).is_none() {
            return;
        }
        if let Some((wanted, binary)) = state.agent.as_ref().and_then(|agent| Some((agent, agent.binary?))) {
            let has_failed =
                puppet.failed.as_ref().is_some_and(|f| (f.binary, f.asked_in) == (binary.hash, wanted.asked_in));
            if wanted.commit != puppet.commit && !has_failed {
                puppet.tried.push(wanted.commit.to_string());
                if wanted.commit.as_str().starts_with("bad") {
                    let (commit, cause) = (wanted.commit.clone(), "it exited".to_owned());
                    puppet.failed =
                        Some(FailedRelease { commit, binary: binary.hash, asked_in: wanted.asked_in, cause });
                } else {
                    (puppet.commit, puppet.switching) = (wanted.commit.clone(), true);
                }
            }
        }
        puppet.balancer.take(&state);
        let app = state.resources.iter().find(|resource| resource.key() == "file:/etc/app");
        let text = match app.map(Resource::content) {
            _ if !state.enforce => return,
            Some(None) => return,
            Some(Some(blob)) => state
                .contents
                .get(&blob.hash)
                .map_or_else(|| self.contents[&blob.hash].clone(), |bytes| String::from_utf8_lossy(bytes).into_owned()),
            None => String::new(),
        };
        puppet.refused = puppet.suffers(&text, "invalid");
        if text != puppet.app && !puppet.refused {
            puppet.cut_until = puppet.suffers(&text, "cuts").then(|| (clock + 60, puppet.app.clone()));
            puppet.history.push(text.clone());
            (puppet.app, puppet.applied_at, puppet.brought_by) = (text, clock, puppet.delivery);
        }
    }

    fn status(&self, puppet: &Puppet) -> Status {
        let resources = puppet.state.iter().flat_map(|(_, state)| state.resources.iter());
        let broken = puppet.sick || (puppet.suffers(&puppet.app, "breaks") && self.clock >= puppet.applied_at + 3);
        let mut status = Status {
            about: puppet.state.as_ref().map(|(received, _)| *received),
            busy: puppet.due.filter(|_| !puppet.paused).map(|_| "applying".to_owned()),
            failure: puppet.undone.then(|| "undone, because it cut the link".to_owned()),
            paused_until: puppet.paused.then_some(1),
            ..Status::default()
        };
        for resource in resources {
            let (state, message) = match resource {
                Resource::Check(check) => {
                    let (state, message) = if broken {
                        (CheckState::Failing, Some("refused".into()))
                    } else {
                        (CheckState::Passing, None)
                    };
                    status.checks.push(CheckStatus { name: check.name.clone(), state, message });
                    continue;
                }
                Resource::Held { reason, .. } => (ResourceState::Held, Some(reason.clone())),
                Resource::File(_) if puppet.refused => (ResourceState::Failed, Some("line 1 is wrong".into())),
                _ => (ResourceState::Converged, None),
            };
            status.resources.push(ResourceStatus { key: resource.key(), state, message, diff: None, repairs: 0 });
        }
        puppet.balancer.report(&mut status);
        status.vrrp.extend(puppet.vrrp.map(|(vip, master)| VrrpStatus {
            instance: "front".into(),
            router_id: Some(vip),
            addresses: vec![[10, 0, 1, vip].into()],
            state: if master { VrrpState::Master } else { VrrpState::Backup },
            drainable: false,
            problem: None,
            repairs: 0,
        }));
        status
    }
}
