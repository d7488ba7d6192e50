//! Carries out the rollout's decisions, and the commands that steer it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::Duration;

use muster_shared::names::NodeId;
use muster_shared::text;

use super::{Engine, Refusal};
use crate::plan::rollout::{self, Decision};
use crate::plan::vigil::Vigil;
use crate::plan::wait::Wait;
use crate::plan::wave::{class_of, lane_of};
use crate::world::{Author, DrainCause, EventKind, Now, RolloutState, Traveller, Wave, WaveState};

impl Engine {
    /// Takes one step, or says when the next may be possible.
    pub(super) fn advance(&mut self, now: Now) -> ControlFlow<Option<Duration>> {
        let stirred = std::mem::take(&mut self.stirred);
        if let Some(vigil) = &mut self.vigil
            && vigil.holds(&self.world, &self.changes, &stirred, now)
        {
            // The tests on fake time thus show that no decision is put off.
            #[cfg(test)]
            match rollout::decide(&self.world, &self.changes, now) {
                Decision::Idle | Decision::Wait(..) => {}
                missed => panic!("{missed:?} was put off, while waiting for {:?}", vigil.wait),
            }
            self.wait.clone_from(&vigil.wait);
            return ControlFlow::Break(Some(vigil.until));
        }
        (self.wait, self.vigil) = (None, None);
        match rollout::decide(&self.world, &self.changes, now) {
            Decision::Idle => return self.keep_vigil(None, None, now),
            Decision::Wait(wait, wake) => return self.keep_vigil(Some(wait), wake.filter(|wake| *wake > now.up), now),
            Decision::Relabel(nodes) => nodes.iter().for_each(|id| self.move_to_goal(id, now)),
            Decision::Board(wave) => {
                let draining = wave.members.iter().filter(|(_, traveller)| traveller.drains);
                draining.for_each(|(id, _)| self.drain_for(id, DrainCause::Rollout, None, now));
                self.world.transit.update(|transit| transit.boarding = Some(wave));
            }
            Decision::Disband => self.world.transit.update(|transit| transit.boarding = None),
            Decision::Begin(wave) => self.begin(wave, now),
            Decision::Soak => self.world.seen.soak_began = Some(now.up),
            Decision::Pass(proof) => self.pass(&proof, now),
            Decision::Returned(failures) => self.returned(failures, now),
            Decision::Fail { node, why, blames_release } => self.fail(&node, why, blames_release, now),
            Decision::Finish => self.finish(now),
        }
        ControlFlow::Continue(())
    }

    fn keep_vigil(&mut self, wait: Option<Wait>, wake: Option<Duration>, now: Now) -> ControlFlow<Option<Duration>> {
        self.vigil = Some(Vigil::begin(&self.world, wait.clone(), wake, now));
        self.wait = wait;
        ControlFlow::Break(wake)
    }

    fn move_to_goal(&mut self, id: &NodeId, now: Now) {
        if let Some(goal) = self.world.nodes.get(id).map(|node| self.world.goal_of(node)) {
            self.move_to(id, goal, now);
        }
    }

    fn move_to(&mut self, id: &NodeId, number: u64, now: Now) {
        let (Some(node), Some(revision)) = (self.world.nodes.get(id), self.world.revisions.get(&number)) else {
            return;
        };
        let old_name = node.name.clone();
        let mut moved = self.arrived(node, revision);
        let left = self.world.rollouts.get(&node.revision).filter(|_| !self.world.transit.unproved.contains_key(id));
        if number > node.revision
            && left.is_some_and(|left| left.state == RolloutState::Done && !left.setbacks.contains_key(id))
        {
            moved.fallback = node.revision;
        }
        if moved.name != old_name {
            self.world.record(now, EventKind::Membership, None, Some(&moved.name), &format!("renamed from {old_name}"));
        }
        self.replace_node(id, Some(moved));
    }

    fn set_wave(&mut self, wave: Option<Wave>, now: Now) {
        (self.world.seen.wave_began, self.world.seen.soak_began) = (now.up, None);
        self.world.transit.update(|transit| {
            transit.unproved.retain(|id, _| wave.as_ref().is_none_or(|wave| !wave.members.contains_key(id)));
            (transit.wave, transit.boarding) = (wave, None);
        });
    }

    fn names(&self, members: &BTreeMap<NodeId, Traveller>) -> String {
        let mut names: Vec<_> = members.keys().filter_map(|id| Some(self.world.nodes.get(id)?.name.as_str())).collect();
        names.sort_unstable();
        text::some_of(&names)
    }

    fn begin(&mut self, wave: Wave, now: Now) {
        let (revision, names) = (wave.revision, self.names(&wave.members));
        let message = if wave.back {
            format!("taking back {names}")
        } else {
            let members = wave.members.keys().filter_map(|id| Some(&self.world.nodes.get(id)?.name));
            self.world.rollouts.update(&revision, |rollout| {
                rollout.waves_begun += 1;
                rollout.recent_waves.begin(rollout.waves_begun, members.collect(), now.wall);
            });
            let number = self.world.rollouts.get(&revision).map_or(0, |rollout| rollout.waves_begun);
            format!("revision {revision}: wave {number} goes to {names}")
        };
        self.world.record(now, EventKind::Rollout, None, None, &message);
        wave.members.keys().for_each(|id| self.move_to_goal(id, now));
        self.set_wave(Some(wave), now);
    }

    fn pass(&mut self, proof: &BTreeSet<NodeId>, now: Now) {
        let Some(wave) = self.world.transit.wave.clone() else { return };
        self.set_wave(None, now);
        let is_current = self.world.goal().is_some_and(|(goal, _)| goal.number == wave.revision);
        let state = if is_current { WaveState::Passed } else { WaveState::Superseded };
        self.world.rollouts.update(&wave.revision, |rollout| rollout.recent_waves.end(state, now.wall));
        let Some((goal, rollout)) = self.world.goal().filter(|(goal, _)| goal.number == wave.revision) else {
            let unsoaked =
                wave.members.into_iter().filter(|(id, traveller)| !traveller.soak.is_zero() || !proof.contains(id));
            self.world.transit.update(|transit| transit.unproved.extend(unsoaked));
            return;
        };
        let nodes = || wave.members.keys().filter_map(|id| self.world.nodes.get(id));
        let provers = || nodes().filter(|node| proof.contains(&node.id));
        let lanes: BTreeSet<_> = provers().map(|node| lane_of(goal, node.pool_names())).collect();
        let classes: Vec<_> = provers().filter_map(class_of).collect();
        let pools: Vec<_> = nodes().map(|node| node.pool.clone()).collect();
        if rollout.state.is_open() {
            self.world.transit.update(|transit| transit.passed.extend(wave.members));
        } else if !proof.is_empty() {
            self.world.rollouts.update(&wave.revision, |rollout| rollout.untried = false);
            self.world.control.update(|control| control.stable = wave.revision);
        }
        self.world.rollouts.update(&wave.revision, |rollout| {
            lanes.into_iter().for_each(|lane| *rollout.steps.entry(lane).or_default() += 1);
            pools.into_iter().for_each(|pool| *rollout.passed.entry(pool).or_default() += 1);
            rollout.proved.extend(classes);
        });
    }

    fn returned(&mut self, failures: BTreeMap<NodeId, String>, now: Now) {
        self.set_wave(None, now);
        let latest = self.world.latest().map_or(0, |(latest, _)| latest.number);
        for (id, why) in failures {
            let Some(name) = self.world.nodes.get(&id).map(|node| node.name.clone()) else { continue };
            self.world.record(now, EventKind::Rollout, None, Some(&name), &format!("taking it back failed: {why}"));
            self.world.rollouts.update(&latest, |rollout| {
                if !rollout.state.is_open() {
                    rollout.unrecovered.insert(name, why);
                }
            });
        }
    }

    fn fail(&mut self, id: &NodeId, why: String, blames_release: bool, now: Now) {
        let Some(node) = self.world.nodes.get(id).cloned() else { return };
        let revision = node.revision;
        let binary = self.outputs.get(id).and_then(|output| output.agent.as_ref()?.binary).filter(|_| blames_release);
        self.world.releases.update_where(
            |release| Some(release.blob) == binary,
            |release| release.failed = Some(format!("{}: {why}", node.name)),
        );

        let mut halts = false;
        self.world.rollouts.update(&revision, |rollout| {
            rollout.setbacks.insert(id.clone(), why.clone());
            // A node that fails when it catches up, long after the others, takes only its own wave back.
            halts = rollout.state.is_open();
            if halts {
                (rollout.state, rollout.ended_at) = (RolloutState::Halted, Some(now.wall));
                rollout.message = Some(format!("{}: {why}", node.name));
            }
        });
        if halts {
            self.announce_halt(revision, &node.name, &why, now);
        }
        let outcome = if halts { "halted" } else { "failed on this node, whose wave is taken back" };
        self.world.record(
            now,
            EventKind::Rollout,
            None,
            Some(&node.name),
            &format!("revision {revision} {outcome}: {why}"),
        );
        self.turn_back(now);
        self.reconsider_all();
    }

    /// Sends the wave that is underway back at once. Nodes of earlier waves follow in waves of their own.
    fn turn_back(&mut self, now: Now) {
        // Should another revision begin before they are back, it must prove itself on them, even if it is the same.
        self.world.transit.update(|transit| {
            transit.unproved.append(&mut transit.passed);
            transit
                .unproved
                .extend(transit.wave.iter().filter(|wave| !wave.back).flat_map(|wave| wave.members.clone()));
        });
        let Some(mut wave) = self.world.transit.wave.clone().filter(|wave| !wave.back) else { return };
        self.world.rollouts.update(&wave.revision, |rollout| rollout.recent_waves.end(WaveState::Stopped, now.wall));
        // A silent node stays where it is, and goes back in its turn once it has returned.
        for (id, _) in wave.members.extract_if(.., |id, _| !self.world.seen.presence.contains_key(id)) {
            self.world.rollouts.update(&wave.revision, |rollout| {
                rollout
                    .setbacks
                    .entry(id)
                    .or_insert_with(|| "it was out of touch when its wave was taken back".to_owned());
            });
        }
        for id in wave.members.keys() {
            if let Some(fallback) = self.world.nodes.get(id).map(|node| node.fallback) {
                self.move_to(id, fallback, now);
            }
        }
        if !wave.members.is_empty() {
            self.world.record(
                now,
                EventKind::Rollout,
                None,
                None,
                &format!("taking back {}", self.names(&wave.members)),
            );
        }
        self.set_wave(Some(Wave { back: true, ..wave }), now);
    }

    fn finish(&mut self, now: Now) {
        let Some(number) = self.world.goal().map(|(goal, _)| goal.number) else { return };
        let behind =
            self.changes.keys().filter(|id| self.world.nodes.get(*id).is_some_and(|node| !node.leaving)).count();
        let mut untried = behind > 0;
        self.world.rollouts.update(&number, |rollout| {
            untried &= rollout.passed.is_empty();
            (rollout.state, rollout.ended_at, rollout.untried) = (RolloutState::Done, Some(now.wall), untried);
        });
        if !untried {
            self.world.control.update(|control| control.stable = number);
        }
        self.world.transit.update(|transit| transit.passed.clear());
        let later = match behind {
            0 => String::new(),
            count => format!("; {count} that could not take it will catch up"),
        };
        self.world.record(now, EventKind::Rollout, None, None, &format!("revision {number} is done{later}"));
        self.stale.extend(self.world.nodes.values().filter(|node| node.revision == 0).map(|node| node.id.clone()));
        self.collect(now);
    }

    fn open_rollout(&self, verb: &str) -> Result<u64, Refusal> {
        match self.world.latest() {
            Some((revision, rollout)) if rollout.state.is_open() => Ok(revision.number),
            Some((revision, rollout)) => Err(Refusal::Conflict(format!(
                "there is no rollout to {verb}: that of revision {} is {}",
                revision.number, rollout.state
            ))),
            None => Err(Refusal::Conflict(format!("there is no rollout to {verb}: no fleet has been applied"))),
        }
    }

    /// The wave that is underway is still judged, and still halts the rollout if it fails.
    pub fn pause(&mut self, author: &Author, now: Now) -> Result<(), Refusal> {
        let number = self.open_rollout("pause")?;
        if self.world.rollouts.update(&number, |rollout| rollout.state = RolloutState::Paused) {
            self.world.record(now, EventKind::Rollout, Some(author), None, &format!("revision {number} paused"));
        }
        Ok(())
    }

    /// Lets a paused rollout go on, or tries a failed one again as a new revision.
    pub fn resume(&mut self, author: &Author, now: Now) -> Result<(), Refusal> {
        if self.world.latest().is_some_and(|(_, rollout)| rollout.state.was_stopped() || !rollout.setbacks.is_empty()) {
            self.try_again(author, now);
            return Ok(());
        }
        let number = self.open_rollout("resume")?;
        if self.world.rollouts.update(&number, |rollout| rollout.state = RolloutState::Running) {
            self.world.record(now, EventKind::Rollout, Some(author), None, &format!("revision {number} resumed"));
        }
        Ok(())
    }

    pub fn abort(&mut self, author: &Author, now: Now) -> Result<(), Refusal> {
        let number = self.open_rollout("abort")?;
        self.world.rollouts.update(&number, |rollout| {
            (rollout.state, rollout.ended_at) = (RolloutState::Aborted, Some(now.wall));
            rollout.message = Some(format!("aborted by {author}"));
        });
        self.world.record(now, EventKind::Rollout, Some(author), None, &format!("revision {number} aborted"));
        self.turn_back(now);
        self.reconsider_all();
        Ok(())
    }

    pub fn set_frozen(&mut self, frozen: bool, author: &Author, now: Now) {
        if self.world.control.frozen_by.is_some() != frozen {
            self.world.control.update(|control| control.frozen_by = frozen.then(|| author.clone()));
            self.world.record(
                now,
                EventKind::Rollout,
                Some(author),
                None,
                if frozen { "fleet frozen" } else { "fleet thawed" },
            );
            self.review_machines();
        }
    }
}
