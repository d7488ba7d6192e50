//! What a node's greeting shows of the time that the records lack.

use jiff::SignedDuration;
use muster_shared::desired::Generation;
use muster_shared::identity::PublicKey;
use muster_shared::names::{Name, NodeId};
use muster_shared::wire::{Greeting, Place};

use crate::engine::Engine;
use crate::fleet::{Pattern, Slots};
use crate::world::{Control, Doubt, EventKind, Holding, Naming, Node, Now, Withheld};

/// Time for every agent that is running to call, even if the fleet file was applied at once.
const ROLL_CALL: SignedDuration = SignedDuration::from_mins(2);

/// What a caller says of itself.
struct Statement {
    generation: Option<Generation>,
    holding: Holding,
}

impl Engine {
    /// Comes before a session is admitted. The caller has checked that `known_as` is the node of the certificate.
    pub(in crate::engine) fn recognise(&mut self, key: PublicKey, greeting: &Greeting, now: Now) {
        let said = Statement {
            generation: greeting.stored.map(|stored| stored.generation),
            holding: Holding {
                digest: greeting.holds.map(|held| held.digest),
                revision: greeting.stored.map(|stored| stored.revision),
            },
        };
        self.tend_recovery(now);
        let known = self.world.seen.by_key.get(&key).cloned();
        let stranger = greeting.known_as.as_ref().filter(|place| {
            // A machine that was removed before a backup may have joined again since, with the same key.
            let is_removed = self
                .world
                .tombstones
                .get(&key.to_string())
                .is_some_and(|tombstone| self.world.recovery.since.is_none() || tombstone.node == place.node);
            known.is_none() && self.world.fleet().is_some() && !is_removed
        });
        let Some(id) = known.clone().or(stranger.map(|place| place.node.clone())) else { return };
        let record = self.world.nodes.get(&id);
        let is_first_call = !self.world.seen.omens.called.contains(&id);
        let is_from_the_future = match (&known, record) {
            // What a machine brings from an earlier life proves nothing.
            (Some(_), Some(node)) => node.build.is_some() && self.is_unissued(&id, &said, is_first_call),
            (_, Some(node)) if node.key.is_some() => false,
            _ => said
                .generation
                .map_or(self.world.recovery.since.is_none(), |held| held.epoch >= self.world.control.epoch),
        };
        // Records change only while the coordinator is down, so a node that lies can stop the fleet once a start at most.
        let may_stop_the_fleet =
            is_first_call && !self.world.seen.omens.has_applied && self.world.recovery.standstill.is_none();
        if is_from_the_future && may_stop_the_fleet {
            let cause = format!("the coordinator runs on an old copy of its state, as node {id} shows");
            let Control { epoch, starts, .. } = *self.world.control;
            self.world.seen.omens.awaits_witness = Some(Generation { epoch, counter: starts << 32 });
            self.begin_recovery(cause, now);
            if self.world.nodes.keys().all(|other| *other == id) {
                self.call_off_intents(now);
            }
        } else if let Some(first_unissued) = self.world.seen.omens.awaits_witness.filter(|_| is_first_call) {
            let latest = self.world.latest().map(|(latest, _)| latest.number);
            if stranger.is_some() || said.generation >= Some(first_unissued) || said.holding.revision > latest {
                self.call_off_intents(now);
            }
        }
        if stranger.is_some_and(|place| !self.take_back(place, key, said.holding, now)) {
            return;
        }
        self.world.seen.omens.called.insert(id.clone());
        if let Some(held) = said.generation.filter(|held| {
            let own = self.world.epoch_of(&id);
            held.epoch > own || (held.epoch == own && is_from_the_future)
        }) {
            self.world.recovery.update(|recovery| _ = recovery.epochs.insert(id.clone(), held.epoch.saturating_add(1)));
        }
        if is_from_the_future && !self.world.withheld.contains_key(&id) {
            self.world.withheld.insert(id.clone(), Withheld { holding: Some(said.holding), ..Withheld::default() });
        }
        let recovery = &self.world.recovery;
        let is_in_time = recovery.standstill.is_some()
            || recovery.since.is_some_and(|since| now.wall.duration_since(since) < ROLL_CALL);
        if self.world.withheld.contains_key(&id) {
            self.queue.remove(&id);
            self.world.withheld.update(&id, |withheld| {
                if withheld.holding.replace(said.holding).is_none() && !is_in_time {
                    withheld.doubt.get_or_insert(Doubt::Late);
                }
            });
        }
    }

    /// Whether these records cannot have given the node what it holds, and no known restore explains that.
    fn is_unissued(&self, id: &NodeId, said: &Statement, is_first_call: bool) -> bool {
        let Some(held) = said.generation else { return false };
        let (epoch, starts) = (self.world.epoch_of(id), self.world.control.starts);
        let first_unissued = Generation { epoch, counter: (starts + u64::from(!is_first_call)) << 32 };
        let latest = self.world.latest().map_or(0, |(latest, _)| latest.number);
        held >= first_unissued || (held.epoch == epoch && said.holding.revision > Some(latest))
    }

    /// Gives a key that the fleet's CA has certified a record again. Says whether it did.
    fn take_back(&mut self, place: &Place, key: PublicKey, holding: Holding, now: Now) -> bool {
        let id = &place.node;
        let (node, doubt, message) = match self.world.nodes.get(id).cloned() {
            Some(node) if node.key.is_none() => (node, None, "has joined since the old records were made"),
            Some(node) if self.world.is_unheard(id) => {
                (node, Some(Doubt::NewKey), "has another key than its old record")
            }
            Some(_) => return false,
            None => match self.rebuild_record(place, now) {
                Some(node) => (node, Some(Doubt::JoinedSince), "joined after the backup, and waits for approval"),
                None => return false,
            },
        };
        self.world.record(now, EventKind::Membership, None, Some(&node.name), message);
        self.world.tombstones.remove(&key.to_string());
        let claim = node.claim.clone().map(|claim| crate::world::Claim { installed: true, ..claim });
        self.replace_node(id, Some(Node { key: Some(key), claim, ..node }));
        self.world.withheld.insert(id.clone(), Withheld { holding: Some(holding), doubt, taken_on_by: None });
        // Its machine may have been seen while its marker named nobody.
        self.world.seen.visits.retain(|_, visit| visit.underway || visit.trouble().is_none());
        self.review_machines();
        true
    }

    fn rebuild_record(&mut self, Place { node: id, name: former, pool }: &Place, now: Now) -> Option<Node> {
        let serial = self.world.control.last_serial + 1;
        let settings = self.world.fleet()?.pools.get(pool);
        let naming = settings.map_or(Naming::Fixed, |settings| Naming::Pool(settings.hostname.clone()));
        let own_name = former.to_string();
        let index = self.index_for(pool, &own_name);
        let slots = Slots { pool: pool.as_str(), zone: "", index, serial };
        let name = self.register.name(None, &own_name, slots, None)?;
        let reports_only = settings.is_some_and(|settings| !settings.enforce);
        if *former != name {
            self.world.recovery.update(|recovery| _ = recovery.former_names.insert(id.clone(), former.clone()));
        }
        self.world.control.update(|control| control.last_serial = serial);
        Some(Node {
            naming,
            own_name,
            index,
            serial,
            reports_only,
            ..Node::new(id.clone(), name, pool.clone(), now.wall)
        })
    }

    /// The index that a name was made from, if that can be told and it is free.
    fn index_for(&self, pool: &Name, name: &str) -> u32 {
        let settings = self.world.fleet().and_then(|fleet| fleet.pools.get(pool));
        let pattern = settings.map(|settings| settings.hostname.clone().unwrap_or_else(Pattern::fallback));
        let others =
            || self.world.seen.by_pool.get(pool).into_iter().flatten().filter_map(|id| self.world.nodes.get(id));
        let numbers = name.rsplit(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        let mut fitting = numbers.filter(|&index| {
            let slots = Slots { pool: pool.as_str(), zone: "", index, serial: 0 };
            let fits = |pattern: &Pattern| pattern.expand(slots).is_ok_and(|made| made.as_str() == name);
            (1..1 << 20).contains(&index) && pattern.as_ref().is_none_or(fits)
        });
        fitting.find(|index| others().all(|node| node.index != *index)).unwrap_or_else(|| match settings {
            Some(_) => self.register.free_index(pool),
            // It may be any of the known pools, under a new name.
            None => self.world.nodes.values().map(|node| node.index).max().unwrap_or(0) + 1,
        })
    }

    pub(super) fn give_names_back(&mut self, now: Now) {
        for (id, former) in self.world.recovery.former_names.clone() {
            let node = self.world.nodes.get(&id).filter(|_| self.world.withheld.contains_key(&id)).cloned();
            if let Some(node) = node {
                if self.register.is_taken(&former) {
                    continue;
                }
                self.world.record(
                    now,
                    EventKind::Membership,
                    None,
                    Some(&former),
                    &format!("renamed from {}", node.name),
                );
                self.world.servers.update(&id, |server| server.name = former.clone());
                let index = self.index_for(&node.pool, former.as_str());
                self.replace_node(&id, Some(Node { name: former, index, ..node }));
            }
            self.world.recovery.update(|recovery| _ = recovery.former_names.remove(&id));
        }
    }
}
