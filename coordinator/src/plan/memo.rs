//! Remembers the outputs of one template, for the nodes that would get the same.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use muster_shared::blob::{Blob, Hash};
use muster_shared::names::{Name, NodeId};

use super::exports::{Input, LeftOut};
use super::template::Sifted;

/// A file's content, or why there is none.
pub type Content = Result<(Blob, Arc<[u8]>), String>;

pub struct Output {
    pub content: Content,
    pub inputs: BTreeSet<Input>,
    pub secrets: BTreeSet<Name>,
    pub left_out: Arc<[LeftOut]>,
}

/// The fields of `node` that a render read. `None`: all.
type Fields = Option<BTreeSet<String>>;

#[derive(Default)]
pub struct Memo {
    /// A render is a function of what it reads, so a node with the same values in the same fields gets the same.
    outputs: BTreeMap<Fields, HashMap<Hash, Arc<Output>>>,
    contents: HashMap<Hash, Arc<[u8]>>,
    inputs: BTreeSet<Input>,
    suspects: BTreeSet<NodeId>,
}

fn digest(fields: &Fields, node: &impl Fn() -> Arc<serde_json::Value>) -> Hash {
    let values = match fields {
        Some(fields) => fields.iter().map(|field| format!("{},", node()[field])).collect(),
        None => node().to_string(),
    };
    Hash::of(values.as_bytes())
}

impl Memo {
    pub fn forget_readers_of(&mut self, changed: &BTreeSet<Input>) {
        if !self.inputs.is_disjoint(changed) {
            self.forget();
        }
    }

    fn forget(&mut self) {
        *self = Self { suspects: std::mem::take(&mut self.suspects), ..Self::default() };
    }

    /// `most`: how many outputs are worth keeping. Beyond that, most are of nodes as they once were.
    pub fn output(
        &mut self,
        node: impl Fn() -> Arc<serde_json::Value>,
        most: usize,
        render: impl FnOnce(&BTreeSet<NodeId>) -> Sifted,
    ) -> Arc<Output> {
        if let Some(known) = self.outputs.iter().find_map(|(fields, outputs)| outputs.get(&digest(fields, &node))) {
            return known.clone();
        }
        if self.outputs.values().map(HashMap::len).sum::<usize>() > most {
            self.forget();
        }
        let Sifted { text, reads, left_out } = render(&self.suspects);
        self.suspects = left_out.iter().map(|record| record.found.publisher.id.clone()).collect();
        self.inputs.extend(reads.inputs.iter().cloned());
        let content = text.map(|text| {
            let blob = Blob::of(text.as_bytes());
            (blob, self.contents.entry(blob.hash).or_insert_with(|| text.into_bytes().into()).clone())
        });
        let output =
            Arc::new(Output { content, inputs: reads.inputs, secrets: reads.secrets, left_out: left_out.into() });
        let fields = (!reads.whole_node).then_some(reads.fields);
        let digest = digest(&fields, &node);
        self.outputs.entry(fields).or_default().insert(digest, output.clone());
        output
    }
}
