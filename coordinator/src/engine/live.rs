//! Brings changes of pools and exports to the nodes that read them, a burst at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_shared::names::NodeId;

use super::Engine;
use super::feedback::Feedback;
use super::trials::{Arrival, Trial};
use crate::plan::burst::Burst;
use crate::plan::exports::{Input, Records};
use crate::plan::live::Service;
use crate::plan::render::Rendered;
use crate::world::Now;

#[derive(Default)]
pub(super) struct Live {
    readers: BTreeMap<Input, BTreeSet<NodeId>>,
    /// With the least depth of feedback among the changes that wait.
    bursts: BTreeMap<Input, (Burst, Option<u32>)>,
    /// What each node last sent.
    pub exported: BTreeMap<NodeId, Records>,
    /// What the audit trail has been told about a node's records of one kind.
    pub remarked: BTreeMap<(NodeId, String), BTreeSet<String>>,
    pub trials: BTreeMap<Service, Trial>,
    /// The nodes that have not been rendered since the start, while a trial from before it is open.
    pub unrendered: BTreeSet<NodeId>,
    pub arrivals: BTreeMap<NodeId, Arrival>,
    pub feedback: Feedback,
}

impl Live {
    pub fn has_unspread_changes(&self) -> bool {
        self.bursts.values().any(|(burst, _)| burst.due().is_some())
    }
}

impl Engine {
    pub(super) fn note_changes(&mut self, depth: u32, now: Now) {
        let Live { readers, bursts, .. } = &mut self.live;
        let changes = self.renderer.take_changes();
        if !changes.is_empty() {
            bursts.retain(|_, (burst, _)| !burst.is_over(now.up));
        }
        for (source, input) in changes.into_iter().filter(|(_, input)| readers.contains_key(input)) {
            let (burst, least) = bursts.entry(input).or_default();
            burst.note(&source, now.up);
            *least = Some(least.unwrap_or(depth).min(depth));
        }
    }

    /// Marks the readers of what is due as stale.
    pub(super) fn spread_changes(&mut self, now: Now) {
        self.note_changes(0, now);
        self.review_feedback(now);
        for (input, (burst, depth)) in &mut self.live.bursts {
            if burst.due().is_some_and(|due| due <= now.up) {
                let mut readers = self.live.readers.remove(input).unwrap_or_default();
                burst.release(readers.len(), now.up);
                let depth = depth.take().unwrap_or(0);
                self.live.feedback.inherited.extend(readers.iter().map(|id| (id.clone(), depth)));
                self.stale.append(&mut readers);
            }
        }
    }

    pub(super) fn subscribe(&mut self, id: &NodeId, inputs: &BTreeSet<Input>) {
        for input in inputs {
            self.live.readers.entry(input.clone()).or_default().insert(id.clone());
        }
    }

    /// From what a node should have to what it gets now.
    pub(super) fn let_through(&mut self, id: &NodeId, wanted: Arc<Rendered>, now: Now) -> Arc<Rendered> {
        self.subscribe(id, &wanted.inputs);
        self.remark_left_out(&wanted, now);
        let output = self.hold_untried(id, &wanted);
        self.note_delivery(id, &output, !Arc::ptr_eq(&output, &wanted), now);
        output
    }

    pub(super) fn live_due(&self, now: Now) -> Option<Duration> {
        let bursts = self.live.bursts.values().filter_map(|(burst, _)| burst.due());
        let trials = self.live.trials.values().filter_map(|trial| trial.due);
        bursts.chain(trials).chain(self.live.feedback.due()).filter(|due| *due > now.up).min()
    }
}
