//! A fleet in memory: the real engine, with a map for a store and puppets for agents.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use muster_shared::blob::{Blob, Hash};
use muster_shared::desired::Generation;
use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::report::Received;
use muster_shared::stamp::{self, Stamp};

use super::puppet::Puppet;
use crate::engine::{Admission, Applied, Effect, Engine, Job, Proposal, Refusal, TokenRequest};
use crate::fleet::{self, Source};
use crate::plan::preview::Plan;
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

pub struct Sim {
    pub engine: Engine,
    pub store: Memory,
    pub puppets: Vec<Puppet>,
    pub jobs: Vec<Job>,
    pub posts: Vec<crate::engine::WebhookJob>,
    pub cloud: super::sky::Sky,
    /// Seconds since the story began, and since the coordinator started.
    pub clock: u64,
    started: u64,
    /// Seconds by which the coordinator's clock is wrong.
    pub skew: i64,
    wake: Option<Duration>,
    pub contents: BTreeMap<Hash, String>,
    pub counter: u64,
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

pub fn vault() -> std::sync::Arc<crate::store::vault::Vault> {
    crate::store::vault::Vault::with_key(&[9; 32]).unwrap().into()
}

pub fn author() -> String {
    "operator".to_owned()
}

impl Sim {
    pub fn new() -> Self {
        let mut store = Memory::default();
        let engine = Engine::start(World::load(&mut store).unwrap(), "one".parse().unwrap(), CA, vault());
        let (puppets, jobs, contents, generations) = Default::default();
        let mut sim = Self {
            engine,
            store,
            puppets,
            jobs,
            posts: Vec::new(),
            cloud: Default::default(),
            clock: 0,
            started: 0,
            skew: 0,
            wake: None,
            contents,
            counter: 0,
            generations,
        };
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
        Now { wall: wall + jiff::SignedDuration::from_secs(self.skew), up: SECOND * (self.clock - self.started) as u32 }
    }

    /// Does to the engine what its thread does for one request.
    pub fn act<T>(&mut self, change: impl FnOnce(&mut Engine, Now) -> T) -> T {
        let now = self.now();
        self.engine.follow_clock(now.up, now);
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
                let delivery = wave
                    .filter(|wave| !wave.back)
                    .map(|wave| (wave.revision, world.rollouts[&wave.revision].waves_begun));
                let before = self.generations.insert(puppet.id.clone(), header.generation);
                assert!(before < Some(header.generation), "a generation went backwards");
                let upgrades = state.agent.as_ref().is_some_and(|agent| agent.commit != puppet.commit);
                puppet.disturbed = puppet.is_in_flight()
                    || upgrades
                    || puppet.state.as_ref().is_none_or(|(_, old)| old.resources != state.resources);
                puppet.state = Some((Received { generation: header.generation, digest: header.digest }, state));
                (puppet.due, puppet.delivery, puppet.undone) = (Some(self.clock + puppet.latency), delivery, false);
                (puppet.received, puppet.revision) = (puppet.received + 1, header.revision);
            }
            Effect::Retry { session } => {
                by_session(&mut self.puppets, session).into_iter().for_each(|at| self.puppets[at].last_status = None)
            }
            Effect::End { session, dismissal } => {
                if let Some(at) = by_session(&mut self.puppets, session) {
                    (self.puppets[at].session, self.puppets[at].dismissed) = (None, dismissal);
                }
            }
            Effect::Reboot { session, boot_id } => {
                by_session(&mut self.puppets, session).into_iter().for_each(|at| self.puppets[at].reboot(&boot_id))
            }
            Effect::Visit(job) => self.jobs.push(*job),
            Effect::Webhook(job) => self.posts.push(*job),
            Effect::Cloud(job) => self.cloud.calls.push(*job),
            Effect::Tell { session, message } => by_session(&mut self.puppets, session)
                .into_iter()
                .for_each(|at| self.puppets[at].told.push(*message.clone())),
            Effect::Assign { .. } | Effect::Collect { .. } | Effect::Keys(_) => {}
        }
    }

    /// `kill -9`, and a new start from the store as this commit.
    pub fn restart_as(&mut self, commit: &str) {
        self.engine = Engine::start(World::load(&mut self.store).unwrap(), commit.parse().unwrap(), CA, vault());
        self.started = self.clock;
        self.jobs.clear();
        self.posts.clear();
        self.lose_calls();
        self.puppets.iter_mut().for_each(|puppet| puppet.session = None);
        let now = self.now();
        self.engine.follow_own_build(Some(binary(commit, "x86_64")), now);
        self.act(|_, _| ());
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
        let now = self.now();
        let upload = |(hash, text): (Hash, String)| (hash, self.engine.upload_secret(text.as_bytes(), now).unwrap());
        let fingerprints: Vec<_> = bundle.secrets.into_iter().map(upload).collect();
        Proposal::Fleet(Box::new(bundle.fleet.with_fingerprints(&fingerprints).unwrap()))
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
        let mut request = TokenRequest {
            pool: pool.parse().unwrap(),
            ttl_seconds: 3600,
            uses: 1,
            name: None,
            needs_approval: false,
            replace: false,
        };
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
        let pool = self.engine.world.nodes[&id].pool.to_string();
        self.puppets.push(Puppet::new(id, key, pool, arch));
        self.puppets.last_mut().unwrap()
    }

    pub fn advance(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.clock += 1;
            self.elect();
            self.answer_calls();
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
}
