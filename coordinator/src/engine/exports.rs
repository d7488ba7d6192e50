//! Takes in the records that nodes export, and keeps them.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::exports::Record;
use muster_shared::names::NodeId;

use super::Engine;
use crate::plan::exports::{Index, LeftOut, Records, by_kind, differing, kind_range};
use crate::plan::render::Rendered;
use crate::world::{EventKind, ExportedKind, Now};

/// `NODE/KIND`: a node's records are one range of the store, and those of one kind one key.
fn key(node: &NodeId, kind: &str) -> String {
    format!("{node}/{kind}")
}

impl Engine {
    pub(super) fn load_exports(&mut self) {
        let mut sets = BTreeMap::<NodeId, Vec<Record>>::new();
        for (key, ExportedKind { sealed }) in self.world.exports.iter() {
            let records = self.vault.unseal(sealed).ok().and_then(|json| serde_json::from_slice::<Vec<_>>(&json).ok());
            match key.split('/').next().and_then(|node| node.parse().ok()).zip(records) {
                Some((node, records)) => sets.entry(node).or_default().extend(records),
                None => tracing::warn!("cannot read the exports {key:?} in the store; their node will send them again"),
            }
        }
        for (node, records) in sets {
            self.live.exported.insert(node.clone(), records.into());
            self.publish(&node);
        }
        self.renderer.take_changes();
    }

    /// Replaces a node's whole set. Its writes share the transaction of this turn of the engine.
    pub(super) fn take_exports(&mut self, id: &NodeId, set: Result<Vec<Record>, String>, now: Now) {
        let old = self.live.exported.get(id).cloned().unwrap_or_default();
        let sealed = set.and_then(|new| {
            let kinds: BTreeSet<_> = differing(&old, &new).map(|record| record.kind.as_str()).collect();
            let seal = |records: &[Record]| self.vault.seal(&serde_json::to_vec(records)?);
            let writes = kinds.into_iter().map(|kind| match &new[kind_range(&new, kind)] {
                [] => Ok((key(id, kind), None)),
                records => seal(records).map(|sealed| (key(id, kind), Some(ExportedKind { sealed }))),
            });
            let writes = writes.collect::<anyhow::Result<Vec<_>>>().map_err(|error| error.to_string())?;
            Ok((Records::from(new), writes))
        });
        let (new, writes) = match sealed {
            Ok(sealed) => sealed,
            Err(why) => {
                return self.remark_once(
                    id,
                    "",
                    &format!("its exports are refused, and the last set stands: {why}"),
                    now,
                );
            }
        };
        self.live.remarked.remove(&(id.clone(), String::new()));
        if writes.is_empty() {
            return;
        }
        for (key, kind) in writes {
            match kind {
                Some(kind) => self.world.exports.insert(key, kind),
                None => drop(self.world.exports.remove(&key)),
            }
        }
        self.live.exported.insert(id.clone(), new.clone());
        self.note_changes(0, now);
        let depth = self.trace_feedback(id, &old, &new, now);
        self.publish(id);
        self.note_changes(depth, now);
    }

    /// Shows readers a node's records, but for the changes that feed back.
    pub(super) fn publish(&mut self, id: &NodeId) {
        let records = self.live.feedback.shown(id, self.live.exported.get(id).cloned().unwrap_or_default());
        self.renderer.publish(id, Some(&records));
        self.world.seen.exports.insert(id.clone(), records);
    }

    /// For a node that is no more.
    pub(super) fn drop_exports(&mut self, id: &NodeId) {
        for (kind, _) in by_kind(&self.live.exported.remove(id).unwrap_or_default()) {
            self.world.exports.remove(&key(id, kind));
        }
        self.world.seen.exports.remove(id);
        self.renderer.publish(id, None);
        self.live.remarked.retain(|(node, _), _| node != id);
        self.live.arrivals.remove(id);
        self.forget_feedback(id);
        self.forget_in_trials(id);
    }

    /// Notes in the audit trail what a node's files do without.
    pub(super) fn remark_left_out(&mut self, output: &Rendered, now: Now) {
        for of_node in
            output.left_out.iter().flat_map(|all| all.chunk_by(|a, b| a.found.publisher.id == b.found.publisher.id))
        {
            let first = &of_node[0];
            self.remark_once(&first.found.publisher.id, &first.found.record().kind, &first.to_string(), now);
        }
    }

    fn remark_once(&mut self, id: &NodeId, kind: &str, message: &str, now: Now) {
        let said = self.live.remarked.entry((id.clone(), kind.to_owned())).or_default();
        if said.len() < 10 && !said.contains(message) {
            said.insert(message.to_owned());
            let name = self.world.nodes.get(id).map(|node| node.name.clone());
            self.world.record(now, EventKind::Export, None, name.as_ref(), message);
        }
    }

    pub fn exports(&self) -> &Index {
        self.renderer.exports()
    }

    /// One line for each node whose records some file does without.
    pub fn export_problems(&self) -> Vec<String> {
        let mut by_node = BTreeMap::<_, &LeftOut>::new();
        for record in self.outputs.values().flat_map(|output| &output.left_out).flat_map(|all| all.iter()) {
            by_node.entry(&record.found.publisher.name).or_insert(record);
        }
        by_node.values().take(20).map(|record| self.world.seen.mask.hide(&record.to_string())).collect()
    }
}
