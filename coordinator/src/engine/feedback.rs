//! Finds exports that change because the files made from them do, and breaks the circle.
//!
//! Each change has a depth: 0 if it came by itself, and otherwise one more than that of the change whose file may have
//! caused it. Only a circle goes ever deeper. A record that changes by the clock can look the same, so unless the very
//! file is exported, readers are first kept on the old records for a moment, to see whether the changes stop.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::exports::{ExportSource, ExportSpec, Record};
use muster_shared::names::NodeId;
use muster_shared::text;

use super::Engine;
use crate::plan::change::differences;
use crate::plan::exports::{Records, differing, kind_range};
use crate::plan::render::Rendered;
use crate::world::{EventKind, Hold, Now};

/// Feedback that settles in fewer rounds is left to do so.
const DEEPEST: u32 = 12;
/// How long after a new file an export can be its effect, beyond the interval of its command.
const REACTION: Duration = Duration::from_secs(5);
/// A circle is let go round once more after this, then after twice as long, in case it has been mended on the node.
const FIRST_HOLD: Duration = Duration::from_secs(600);
/// The holds before that one are only probes.
const PROBES: u32 = 2;

#[derive(Default)]
pub(super) struct Feedback {
    /// The depth of the change that is on its way to each reader.
    pub inherited: HashMap<NodeId, u32>,
    deliveries: HashMap<NodeId, Delivery>,
    traces: BTreeMap<NodeId, BTreeMap<String, Trace>>,
    /// By node and kind: until when, and what readers see meanwhile.
    held: BTreeMap<(NodeId, String), (Duration, Vec<Record>)>,
    revision: u64,
}

/// The last files that a live change brought to a node.
struct Delivery {
    at: Duration,
    depth: u32,
    /// Those that it exports.
    exported: BTreeSet<ResourceKey>,
    has_triggers: bool,
    /// How many sets it has sent since.
    answers: u32,
}

/// One node's records of one kind.
#[derive(Default)]
struct Trace {
    depth: u32,
    /// How many of its changes in a row went deeper.
    descents: u32,
    holds: u32,
    /// It went on changing while it was held.
    is_independent: bool,
}

fn specs(state: &Rendered) -> impl Iterator<Item = &ExportSpec> {
    state.resources.iter().filter_map(|resource| if let Resource::Export(spec) = resource { Some(spec) } else { None })
}

fn hold_key(id: &NodeId, kind: &str) -> String {
    format!("{id}/{kind}")
}

impl Feedback {
    pub fn due(&self) -> Option<Duration> {
        self.held.values().map(|(until, _)| *until).min()
    }

    /// What readers see of a node's records.
    pub fn shown(&self, id: &NodeId, records: Records) -> Records {
        let held = self.held.range((id.clone(), String::new())..).take_while(|((node, _), _)| node == id);
        held.fold(records, |records, ((_, kind), (_, old))| {
            let mut records = records.to_vec();
            records.splice(kind_range(&records, kind), old.iter().cloned());
            records.into()
        })
    }
}

impl Engine {
    /// Before `output` replaces the node's state. `more_to_come`: some of the change is held back.
    pub(super) fn note_delivery(&mut self, id: &NodeId, output: &Rendered, more_to_come: bool, now: Now) {
        let feedback = &mut self.live.feedback;
        let depth = if more_to_come { feedback.inherited.get(id).copied() } else { feedback.inherited.remove(id) };
        let Some((depth, old)) = depth.zip(self.outputs.get(id)).filter(|_| self.live.exported.contains_key(id)) else {
            return;
        };
        let changed = differences(&old.resources, &output.resources);
        if changed.is_empty() {
            return;
        }
        let files = specs(output).filter_map(|spec| match &spec.source {
            ExportSource::File(path) => Some(Resource::file_key(path)),
            _ => None,
        });
        let exported = files.filter(|key| changed.contains_key(key)).collect();
        let mut touched = changed.values().flat_map(|(old, new)| [old, new]).flatten();
        let has_triggers =
            touched.any(|resource| matches!(resource, Resource::File(file) if !file.triggers.is_empty()));
        feedback.deliveries.insert(id.clone(), Delivery { at: now.up, depth, exported, has_triggers, answers: 0 });
    }

    /// Holds the kinds that go round in a circle. Gives the depth of the change.
    pub(super) fn trace_feedback(&mut self, id: &NodeId, old: &[Record], new: &[Record], now: Now) -> u32 {
        let Feedback { deliveries, traces, held, .. } = &mut self.live.feedback;
        let (Some(delivery), Some(state)) = (deliveries.get_mut(id), self.outputs.get(id)) else { return 0 };
        delivery.answers += 1;
        let is_at_work = self.world.seen.presence.get(id).is_some_and(|presence| presence.verdict().is_none());
        let traces = traces.entry(id.clone()).or_default();
        let (mut deepest, mut circles) = (0, Vec::new());
        for kind in differing(old, new).map(|record| &record.kind).collect::<BTreeSet<_>>() {
            let before = &old[kind_range(old, kind)];
            let names: BTreeSet<_> =
                differing(before, &new[kind_range(new, kind)]).map(|record| &record.name).collect();
            let (mut is_certain, mut interval) = (false, delivery.has_triggers.then_some(Duration::ZERO));
            for spec in specs(state).filter(|spec| spec.kind == *kind && names.contains(&spec.name)) {
                match &spec.source {
                    ExportSource::File(path) => is_certain |= delivery.exported.contains(&Resource::file_key(path)),
                    ExportSource::Command { interval: own, .. } => interval = interval.max(Some(*own)),
                    ExportSource::Value(_) => {}
                }
            }
            let window = REACTION + interval.unwrap_or_default();
            let follows = interval.is_some() && delivery.answers <= 3 && (is_at_work || now.up <= delivery.at + window);
            let (key, trace) = ((id.clone(), kind.clone()), traces.entry(kind.clone()).or_default());
            let depth = if is_certain || (follows && !trace.is_independent) { delivery.depth + 1 } else { 0 };
            trace.descents = if depth < trace.depth { 0 } else { trace.descents + u32::from(depth > trace.depth) };
            trace.depth = depth;
            if depth < DEEPEST || trace.descents < 3 {
                trace.holds = 0;
                trace.is_independent |= held.remove(&key).is_some() && depth == 0;
                self.world.seen.holds.remove(&hold_key(id, kind));
                deepest = deepest.max(depth);
            } else if let std::collections::btree_map::Entry::Vacant(free) = held.entry(key) {
                trace.holds = (trace.holds + 1).max(if is_certain { PROBES + 1 } else { 0 });
                let pause = match trace.holds {
                    1 => Duration::from_secs(1),
                    PROBES => window + interval.unwrap_or_default() + Duration::from_secs(1),
                    later => FIRST_HOLD.max(2 * window) * (1 << (later - PROBES - 1).min(7)),
                };
                free.insert((now.up + pause, before.to_vec()));
                circles.extend((trace.holds > PROBES).then_some(kind));
            }
        }
        traces.retain(|kind, _| !kind_range(new, kind).is_empty() || !kind_range(old, kind).is_empty());
        for kind in circles {
            let reason = format!(
                "its exports of kind {} feed their own input in a loop: they change each time the files made from them do, so their readers keep the last ones",
                self.world.seen.mask.hide(&text::one_line(kind))
            );
            let name = self.world.nodes.get(id).map(|node| node.name.clone());
            self.world.record(now, EventKind::Export, None, name.as_ref(), &reason);
            self.world.seen.holds.insert(hold_key(id, kind), Hold { nodes: [id.clone()].into(), reason, failed: true });
        }
        deepest
    }

    /// Ends the holds whose time is up, and all of them at a new revision, which may be the cure.
    pub(super) fn review_feedback(&mut self, now: Now) {
        let feedback = &mut self.live.feedback;
        let is_revised = std::mem::replace(&mut feedback.revision, self.world.control.pools_from) != feedback.revision;
        if is_revised {
            feedback.traces.clear();
            feedback.deliveries.clear();
        }
        let ended: Vec<_> = feedback.held.extract_if(.., |_, (until, _)| is_revised || *until <= now.up).collect();
        for ((id, kind), _) in ended {
            self.world.seen.holds.remove(&hold_key(&id, &kind));
            let trace = self.live.feedback.traces.get(&id).and_then(|traces| traces.get(&kind));
            let depth = trace.map_or(0, |trace| trace.depth);
            self.publish(&id);
            self.note_changes(depth, now);
        }
    }

    pub(super) fn forget_feedback(&mut self, id: &NodeId) {
        let Feedback { inherited, deliveries, traces, held, .. } = &mut self.live.feedback;
        let _ = (inherited.remove(id), deliveries.remove(id), traces.remove(id));
        for ((_, kind), _) in held.extract_if(.., |(node, _), _| node == id) {
            self.world.seen.holds.remove(&hold_key(id, &kind));
        }
    }
}
