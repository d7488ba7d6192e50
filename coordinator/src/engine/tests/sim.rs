//! A fleet in memory: the real engine, with a map for a store and puppets for agents.
//!
//! A puppet's fate follows from the text of its file `/etc/app`. With "breaks" in it, its checks fail a little later.
//! With "invalid", the file is refused. With "cuts", it loses its link, and undoes the change after a minute. Any of
//! these followed by `@WORD` befalls only the puppets whose pool or architecture is that word. An agent whose commit
//! begins with "bad" fails its trial.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use muster_shared::blob::{Blob, Hash};
use muster_shared::desired::{Generation, Resource};
use muster_shared::identity::PublicKey;
use muster_shared::names::{Commit, NodeId};
use muster_shared::report::*;
use muster_shared::stamp::{self, Stamp};
use muster_shared::wire::{Dismissal, Greeting};

use crate::engine::{Admission, Applied, Effect, Engine, Job, Proposal, Refusal, Report, TokenRequest};
use crate::fleet::{self, Source};
use crate::plan::preview::Plan;
use crate::plan::render::Rendered;
use crate::plan::standing::{self, Standing};
use crate::store::{Store, Write};
use crate::world::{Node, Now, RolloutState, World};

pub const CA: Hash = Hash([7; 32]);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Memory {
    pub records: BTreeMap<String, Vec<u8>>,
    pub commits: usize,
}

impl Store for Memory {
    fn range(&mut self, prefix: &str) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
        Ok(self
            .records
            .iter()
            .filter(|(key, _)| key.starts_with(prefix))
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect())
    }

    fn commit(&mut self, writes: Vec<Write>) -> anyhow::Result<()> {
        self.commits += usize::from(!writes.is_empty());
        for (key, value) in writes {
            match value {
                Some(value) => self.records.insert(key, value),
                None => self.records.remove(&key),
            };
        }
        Ok(())
    }
}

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
    pub dismissed: Option<Dismissal>,
    /// The text of `/etc/app`, and every text that it ever had.
    pub app: String,
    pub history: Vec<String>,
    pub tried: Vec<String>,
    /// The delivery that brought that text. All nodes of a wave share one.
    pub brought_by: u64,
    delivery: u64,
    due: Option<u64>,
    /// The state that it is taking changes its resources or its agent.
    disturbed: bool,
    applied_at: u64,
    refused: bool,
    switching: bool,
    cut_until: Option<(u64, String)>,
    undone: bool,
    failed: Option<FailedRelease>,
    last_status: Option<(Status, Upgrade)>,
}

impl Puppet {
    pub fn suffers(&self, text: &str, fate: &str) -> bool {
        text.split_whitespace()
            .any(|word| word == fate || [&*self.pool, self.arch].iter().any(|own| word == format!("{fate}@{own}")))
    }

    pub fn is_in_flight(&self) -> bool {
        self.due.is_some() && self.disturbed
    }
}

pub struct Sim {
    pub engine: Engine,
    pub store: Memory,
    pub puppets: Vec<Puppet>,
    pub jobs: Vec<Job>,
    /// Seconds since the story began, and since the coordinator started.
    pub clock: u64,
    started: u64,
    wake: Option<Duration>,
    contents: BTreeMap<Hash, String>,
    counter: u64,
    generations: BTreeMap<NodeId, Generation>,
}

pub fn binary(commit: &str, arch: &str) -> (Stamp, Blob) {
    let stamp = Stamp {
        program: stamp::AGENT.into(),
        commit: commit.parse().unwrap(),
        version: "1".into(),
        arch: arch.parse().unwrap(),
    };
    (stamp, Blob::of(format!("{commit}/{arch}").as_bytes()))
}

pub fn author() -> String {
    "operator".to_owned()
}

impl Sim {
    pub fn new() -> Self {
        let mut store = Memory::default();
        let engine = Engine::start(World::load(&mut store).unwrap(), "one".parse().unwrap(), CA);
        let (puppets, jobs, contents, generations) = Default::default();
        let mut sim =
            Self { engine, store, puppets, jobs, clock: 0, started: 0, wake: None, contents, counter: 0, generations };
        sim.act(|engine, now| engine.follow_own_build(Some(binary("one", "x86_64")), now));
        sim
    }

    /// A fleet with this many converged nodes in each pool.
    pub fn converged(fleet: &str, pools: &[(&str, usize)]) -> Self {
        let mut sim = Self::new();
        sim.apply(fleet);
        for (pool, count) in pools {
            (0..*count).for_each(|_| _ = sim.join(pool, "x86_64"));
        }
        sim.advance(40);
        sim
    }

    pub fn now(&self) -> Now {
        // A Monday, at midnight.
        let wall =
            "2026-01-05T00:00:00Z".parse::<Timestamp>().unwrap().checked_add(SECOND * self.clock as u32).unwrap();
        Now { wall, up: SECOND * (self.clock - self.started) as u32 }
    }

    /// Does to the engine what its thread does for one request.
    pub fn act<T>(&mut self, change: impl FnOnce(&mut Engine, Now) -> T) -> T {
        let now = self.now();
        let result = change(&mut self.engine, now);
        self.wake = self.engine.tick(now);
        assert!(self.wake.is_none_or(|wake| wake > now.up), "the engine would spin");
        self.store.commit(self.engine.world.take_writes().unwrap()).unwrap();
        self.counter += 1;
        for effect in self.engine.take_effects() {
            self.deliver(effect);
        }
        result
    }

    fn deliver(&mut self, effect: Effect) {
        let by_session =
            |puppets: &mut Vec<Puppet>, session| puppets.iter().position(|puppet| puppet.session == Some(session));
        match effect {
            Effect::Assign { session, state, header: Some(header) } => {
                let Some(at) = by_session(&mut self.puppets, session) else { return };
                let puppet = &mut self.puppets[at];
                let world = &self.engine.world;
                let wave = world.transit.wave.as_ref().filter(|wave| wave.members.contains_key(&puppet.id));
                let delivery = wave.map_or(self.counter, |wave| {
                    wave.revision << 48 | u64::from(world.rollouts[&wave.revision].waves_begun)
                });
                let before = self.generations.insert(puppet.id.clone(), header.generation);
                assert!(before < Some(header.generation), "a generation went backwards");
                let upgrades = state.agent.as_ref().is_some_and(|agent| agent.commit != puppet.commit);
                puppet.disturbed = puppet.is_in_flight()
                    || upgrades
                    || puppet.state.as_ref().is_none_or(|(_, old)| old.resources != state.resources);
                puppet.state = Some((Received { generation: header.generation, digest: header.digest }, state));
                (puppet.due, puppet.delivery, puppet.undone) = (Some(self.clock + puppet.latency), delivery, false);
                puppet.received += 1;
            }
            Effect::Retry { session } => {
                by_session(&mut self.puppets, session).into_iter().for_each(|at| self.puppets[at].last_status = None)
            }
            Effect::End { session, dismissal } => {
                if let Some(at) = by_session(&mut self.puppets, session) {
                    (self.puppets[at].session, self.puppets[at].dismissed) = (None, dismissal);
                }
            }
            Effect::Visit(job) => self.jobs.push(*job),
            Effect::Assign { .. } | Effect::Collect { .. } => {}
        }
    }

    /// `kill -9`, and a new start from the store as this commit.
    pub fn restart_as(&mut self, commit: &str) {
        self.engine = Engine::start(World::load(&mut self.store).unwrap(), commit.parse().unwrap(), CA);
        self.started = self.clock;
        self.jobs.clear();
        self.puppets.iter_mut().for_each(|puppet| puppet.session = None);
        self.act(|engine, now| engine.follow_own_build(Some(binary(commit, "x86_64")), now));
    }

    pub fn restart(&mut self) {
        self.restart_as(&self.engine.commit.to_string());
    }

    /// Text after a line `--- NAME` is a file beside the fleet file.
    pub fn proposal(&mut self, text: &str) -> Proposal {
        let directory = tempfile::tempdir().unwrap();
        for part in format!("fleet.toml\nname = 'sim'\n{text}\n--- key\n-----BEGIN PRIVATE KEY-----").split("\n--- ") {
            let (name, content) = part.split_once('\n').unwrap();
            std::fs::write(directory.path().join(name), content).unwrap();
        }
        let bundle = fleet::load(&directory.path().join("fleet.toml")).unwrap_or_else(|error| panic!("{error}"));
        for (blob, source) in bundle.blobs {
            let Source::Text(text) = source else { panic!("stories give content inline") };
            self.contents.insert(blob.hash, text);
        }
        Proposal::Fleet(Box::new(bundle.fleet))
    }

    pub fn plan(&mut self, fleet: &str) -> Plan {
        let proposal = self.proposal(fleet);
        let read = |blob: Blob| self.contents.get(&blob.hash).map(|text| text.clone().into_bytes());
        self.engine.draft(proposal, &author(), &read, self.now()).unwrap().plan
    }

    pub fn submit(
        &mut self,
        proposal: Proposal,
        seen: Option<Hash>,
        at_once: bool,
        destroy: bool,
    ) -> Result<Applied, Refusal> {
        let contents = self.contents.clone();
        let read = |blob: Blob| contents.get(&blob.hash).map(|text| text.clone().into_bytes());
        self.act(|engine, now| {
            engine
                .draft(proposal, &author(), &read, now)
                .and_then(|draft| engine.apply(draft, seen, at_once, destroy, now))
        })
    }

    pub fn apply(&mut self, fleet: &str) -> u64 {
        let proposal = self.proposal(fleet);
        self.submit(proposal, None, false, false).unwrap().revision
    }

    pub fn token(&mut self, pool: &str, adjust: impl FnOnce(&mut TokenRequest)) -> muster_shared::token::Secret {
        let mut request =
            TokenRequest { pool: pool.parse().unwrap(), ttl_seconds: 3600, uses: 1, name: None, needs_approval: false };
        adjust(&mut request);
        self.act(|engine, now| engine.create_token(request, &author(), now)).unwrap()
    }

    pub fn fresh_key(&mut self) -> PublicKey {
        self.counter += 1;
        PublicKey::from_bytes(Hash::of(&self.counter.to_be_bytes()).0)
    }

    pub fn join(&mut self, pool: &str, arch: &'static str) -> &mut Puppet {
        let secret = self.token(pool, |_| {});
        self.join_with(secret, "", arch)
    }

    pub fn join_with(
        &mut self,
        secret: muster_shared::token::Secret,
        hostname: &str,
        arch: &'static str,
    ) -> &mut Puppet {
        let key = self.fresh_key();
        let Admission::Admitted(id) = self.act(|engine, now| engine.join(key, Some(secret), hostname, now)) else {
            panic!("not admitted")
        };
        self.puppets.push(Puppet {
            pool: self.engine.world.nodes[&id].pool.to_string(),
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
            dismissed: None,
            app: String::new(),
            history: Vec::new(),
            tried: Vec::new(),
            brought_by: 0,
            delivery: 0,
            due: None,
            disturbed: false,
            applied_at: 0,
            refused: false,
            switching: false,
            cut_until: None,
            undone: false,
            failed: None,
            last_status: None,
        });
        self.puppets.last_mut().unwrap()
    }

    pub fn advance(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.clock += 1;
            (0..self.puppets.len()).for_each(|at| self.live(at));
            if self.wake.is_some_and(|wake| wake <= self.now().up) {
                self.act(|_, _| ());
            }
        }
    }

    /// Moves the clock until the condition holds, and says how many seconds that took.
    pub fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) -> u64 {
        let began = self.clock;
        while !holds(self) {
            assert!(
                self.clock < began + 3600,
                "gave up waiting for {what}; the rollout waits for {:?}",
                self.engine.wait
            );
            self.advance(1);
        }
        self.clock - began
    }

    /// Until the latest rollout has ended and no node is moving. Gives its state.
    pub fn settle(&mut self) -> RolloutState {
        self.until("the rollout to end", |sim| !sim.state().is_open() && sim.engine.world.transit.wave.is_none());
        self.state()
    }

    pub fn state(&self) -> RolloutState {
        self.engine.world.latest().unwrap().1.state
    }

    pub fn node(&self, name: &str) -> &Node {
        self.engine.node_named(name).unwrap()
    }

    pub fn standing(&self, name: &str) -> Standing {
        standing::standing(&self.engine.world, self.node(name))
    }

    pub fn puppet(&mut self, name: &str) -> &mut Puppet {
        let id = self.node(name).id.clone();
        self.puppets.iter_mut().find(|puppet| puppet.id == id).unwrap()
    }

    pub fn names(&self, matching: impl Fn(&Puppet) -> bool) -> Vec<String> {
        let nodes = self
            .puppets
            .iter()
            .filter(|puppet| matching(puppet))
            .filter_map(|puppet| self.engine.world.nodes.get(&puppet.id));
        nodes.map(|node| node.name.to_string()).collect()
    }

    /// The members of each wave of a revision, as the audit trail has them.
    pub fn waves(&self, revision: u64) -> Vec<String> {
        let prefix = format!("revision {revision}: wave ");
        let events = self.engine.world.events.values().filter(|event| event.message.starts_with(&prefix));
        events.map(|event| event.message.split_once(" goes to ").unwrap().1.to_owned()).collect()
    }

    pub fn trail(&self) -> String {
        let line = |event: &crate::world::Event| {
            format!(
                "{} {:?} {}\n",
                event.at.strftime("%M:%S"),
                event.node.as_ref().map(|node| node.as_str()),
                event.message
            )
        };
        self.engine
            .world
            .events
            .values()
            .filter(|event| event.kind != crate::world::EventKind::Token)
            .map(line)
            .collect()
    }

    pub fn waits_for(&self) -> String {
        self.engine.wait.as_ref().map(ToString::to_string).unwrap_or_default()
    }

    /// One second in the life of a puppet.
    fn live(&mut self, at: usize) {
        self.work(at);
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
            let greeting =
                Greeting { commit: stamp.commit, version: stamp.version, arch: stamp.arch, binary: blob.hash, holds };
            (puppet.session, puppet.last_status) = (Some(session), None);
            let addresses = vec![Address { interface: "eth0".into(), ip: [10, 0, 0, at as u8 + 1].into(), prefix: 24 }];
            let remote = ([10, 0, 0, at as u8 + 1], 1).into();
            if let Admission::Dismissed(dismissal) =
                self.act(|engine, now| engine.connect(key, (session, remote), greeting, Vec::new(), now))
            {
                self.puppets[at].dismissed = Some(dismissal);
                return;
            }
            self.act(|engine, now| {
                engine.report(&id, session, Report::Facts(Facts { addresses, ..Facts::default() }), now)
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
        let resources = puppet.state.iter().flat_map(|(_, state)| &state.resources);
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
        status.vrrp.extend(puppet.vrrp.map(|(vip, master)| VrrpStatus {
            instance: "front".into(),
            router_id: Some(vip),
            addresses: vec![[10, 0, 1, vip].into()],
            state: if master { VrrpState::Master } else { VrrpState::Backup },
        }));
        status
    }
}
