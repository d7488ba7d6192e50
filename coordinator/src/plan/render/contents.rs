//! The contents that templates, secrets and exports give to files.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use muster_shared::desired::Resource;
use muster_shared::names::NodeId;

use super::catalogue::{Snapshot, value};
use super::{Member, Members, Rendered, Renderer, Scope};
use crate::fleet::Collect;
use crate::plan::collect::collect;
use crate::plan::exports::{Index, Input, Publisher, Records};
use crate::plan::memo::{Content, Output};
use crate::plan::template::Inputs;

impl Renderer {
    /// Takes note of a node's records. They count while it is managed.
    pub fn publish(&mut self, id: &NodeId, records: Option<&Records>) {
        match records {
            Some(records) => self.records.insert(id.clone(), records.clone()),
            None => self.records.remove(id),
        };
        self.index(id);
    }

    pub(super) fn index(&mut self, id: &NodeId) {
        let publisher = self.members.get(id).zip(self.records.get(id)).map(|(member, records)| Publisher {
            id: id.clone(),
            name: member.name.clone(),
            pools: member.pools.clone(),
            address: member.addresses.main(),
            records: records.clone(),
        });
        let changed = Arc::make_mut(&mut self.exports).replace(id, publisher);
        self.note(id, changed);
    }

    pub(super) fn note(&mut self, source: &NodeId, changed: BTreeSet<Input>) {
        for scope in self.scopes.values_mut() {
            scope.memos.values_mut().for_each(|memo| memo.forget_readers_of(&changed));
            scope.collected.retain(|_, (inputs, _)| inputs.is_disjoint(&changed));
        }
        self.changes.extend(changed.into_iter().map(|input| (source.clone(), input)));
    }

    /// The inputs that have changed since the last call.
    pub fn take_changes(&mut self) -> Vec<(NodeId, Input)> {
        std::mem::take(&mut self.changes)
    }

    pub fn exports(&self) -> &Index {
        &self.exports
    }
}

impl Scope {
    pub(super) fn output(
        &mut self,
        template: &str,
        member: &Member,
        members: &Members,
        exports: &Arc<Index>,
    ) -> Arc<Output> {
        let catalogue = &self.catalogue;
        let node = LazyCell::new(|| Arc::new(catalogue.describe(member)));
        let memo = self.memos.entry(template.to_owned()).or_default();
        memo.output(
            || Arc::clone(&node),
            2 * members.len() + 16,
            |suspects| {
                let inputs = Inputs {
                    node: value(serde_json::Value::clone(&node)),
                    globals: catalogue.globals.clone(),
                    fleet: catalogue.fleet.clone(),
                    pools: Arc::new(Snapshot { catalogue: catalogue.clone(), members: members.clone() }),
                    exports: exports.clone(),
                    secrets: catalogue.secrets.clone(),
                };
                self.templates.render(template, &inputs, suspects)
            },
        )
    }

    /// Adds the files of one `[[collect]]`. A path that is taken keeps what it has.
    pub(super) fn collect(&mut self, number: usize, entry: &Collect, exports: &Index, rendered: &mut Rendered) {
        let anew = || (Input::read_by(&entry.from).collect(), collect(entry, &self.catalogue.fleet, exports));
        let (inputs, collected) = self.collected.entry(number).or_insert_with(anew);
        rendered.inputs.extend(inputs.iter().cloned());
        rendered.left_out.extend((!collected.left_out.is_empty()).then(|| collected.left_out.clone()));
        let mut taken: HashSet<_> = rendered.resources.keys().cloned().collect();
        for (file, bytes) in collected.files.iter().filter(|(file, _)| taken.insert(file.key.clone())) {
            rendered.contents.extend(file.resource.content().map(|content| (content.hash, bytes.clone())));
            rendered.resources.0.push(file.clone());
        }
    }
}

impl Rendered {
    pub(super) fn templated(&mut self, resource: &Resource, output: &Output) -> Resource {
        self.inputs.extend(output.inputs.iter().cloned());
        self.secrets.extend(output.secrets.iter().cloned());
        self.left_out.extend((!output.left_out.is_empty()).then(|| output.left_out.clone()));
        self.filled(resource, output.content.clone(), !output.secrets.is_empty())
    }

    /// The resource with this content, which is kept for the node to fetch.
    pub(super) fn filled(&mut self, resource: &Resource, content: Content, is_secret: bool) -> Resource {
        let (blob, bytes) = match content {
            Ok(content) => content,
            Err(reason) => return Resource::Held { key: resource.key(), reason },
        };
        self.contents.insert(blob.hash, bytes);
        let mut resource = resource.clone();
        match &mut resource {
            Resource::File(file) => {
                (file.content, file.sensitive) = (blob, file.sensitive || is_secret);
                // Otherwise it would take the mode of the file that it replaces.
                file.mode = file.mode.or(is_secret.then_some(0o600));
            }
            Resource::Keepalived(spec) => (spec.content, spec.sensitive) = (Some(blob), spec.sensitive || is_secret),
            _ => {}
        }
        resource
    }
}
