//! Renders a template without the exported records that break it, so that they do not stop the others.

use std::collections::{BTreeSet, HashMap, HashSet};

use muster_shared::names::NodeId;

use super::{Inputs, Reads, Templates};
use crate::plan::exports::{Found, LeftOut, RecordId};

/// Finding one bad record among a thousand takes about twenty.
const MOST_ATTEMPTS: usize = 300;
/// After this many bad records of one node, its others are no longer told apart.
const MOST_OF_ONE_NODE: usize = 3;
/// If this many nodes' records fail before any passes, the template is at fault.
const HOPELESS: usize = 8;

pub struct Sifted {
    pub text: Result<String, String>,
    pub reads: Reads,
    pub left_out: Vec<LeftOut>,
}

impl Templates {
    /// `suspects` are the nodes that had a bad record last time. They only shorten the search.
    pub fn render(&self, name: &str, inputs: &Inputs, suspects: &BTreeSet<NodeId>) -> Sifted {
        let (text, reads) = self.attempt(name, inputs, None);
        let mut sieve = Sieve { attempt: &|only| self.attempt(name, inputs, Some(only)), reads, attempts: 0 };
        // With `default` or `is defined`, asking for a field that no record has is no mistake.
        let is_typo = |error: &str| sieve.reads.misread && error.contains("undefined");
        let rescued = match &text {
            Err(error) if !sieve.reads.records.is_empty() && !is_typo(error) && !sieve.reads.missing_secret => {
                sieve.sift(error, suspects)
            }
            _ => None,
        };
        let (text, left_out) = rescued.map_or((text, Vec::new()), |(text, left_out)| (Ok(text), left_out));
        Sifted { text, reads: Reads { records: Vec::new(), ..sieve.reads }, left_out }
    }
}

struct Sieve<'a> {
    attempt: &'a dyn Fn(HashSet<RecordId>) -> (Result<String, String>, Reads),
    /// Of all attempts together, since the outcome depends on each.
    reads: Reads,
    attempts: usize,
}

impl Sieve<'_> {
    fn attempt(&mut self, only: HashSet<RecordId>) -> Result<String, String> {
        let (text, reads) = (self.attempt)(only);
        self.attempts += 1;
        self.reads.fields.extend(reads.fields);
        self.reads.whole_node |= reads.whole_node;
        self.reads.inputs.extend(reads.inputs);
        self.reads.secrets.extend(reads.secrets);
        // An attempt that gets further may meet records that earlier ones did not.
        self.reads.records.extend(reads.records);
        text
    }

    /// Lets the records in by halves. `None`: the error is the template's own.
    fn sift(&mut self, error: &str, suspects: &BTreeSet<NodeId>) -> Option<(String, Vec<LeftOut>)> {
        let mut best = self.attempt(HashSet::new());
        if best.as_ref().is_err_and(|without_any| without_any == error) {
            return None;
        }
        let (mut met, mut good, mut left_out) = (HashSet::new(), HashSet::new(), Vec::new());
        let (mut groups, mut put_off, mut faults) = (Vec::new(), Vec::new(), HashMap::<NodeId, usize>::new());
        loop {
            let new = std::mem::take(&mut self.reads.records).into_iter().filter(|found| met.insert(found.id()));
            let (suspect, other) = new.partition(|found| suspects.contains(&found.publisher.id));
            groups.splice(
                ..0,
                [smallest_first(suspect), smallest_first(other)].into_iter().filter(|group| !group.is_empty()),
            );
            let Some(mut group) = groups.pop() else { break };
            if self.attempts > MOST_ATTEMPTS || (good.is_empty() && faults.len() >= HOPELESS) {
                return None;
            }
            let why = match self.attempt(good.iter().copied().chain(group.iter().map(Found::id)).collect()) {
                Ok(text) => {
                    good.extend(group.iter().map(Found::id));
                    best = Ok(text);
                    groups.append(&mut put_off);
                    continue;
                }
                // The template needs a record that is not among these, so they cannot be judged before it is found.
                Err(why) if best.as_ref().is_err_and(|without_any| *without_any == why) => {
                    put_off.push(group);
                    continue;
                }
                Err(why) => why,
            };
            let node = group[0].publisher.id.clone();
            let borders: Vec<_> =
                (1..group.len()).filter(|&at| group[at].publisher.id != group[at - 1].publisher.id).collect();
            let is_hopeless = faults.get(&node).is_some_and(|count| *count >= MOST_OF_ONE_NODE);
            let middle =
                borders.get(borders.len() / 2).copied().unwrap_or(if is_hopeless { 0 } else { group.len() / 2 });
            if middle > 0 {
                groups.extend([group.split_off(middle), group]);
            } else {
                *faults.entry(node).or_default() += 1;
                left_out.extend(group.into_iter().map(|found| LeftOut { found, why: why.clone() }));
            }
        }
        // An empty file is worse than the last good one.
        best.ok().filter(|_| !good.is_empty() || (faults.len() < 2 && !self.reads.misread)).map(|text| (text, left_out))
    }
}

/// Keeps each node's records together. When a limit is reached, those who sent most are left out.
fn smallest_first(mut records: Vec<Found>) -> Vec<Found> {
    let mut sizes = HashMap::<_, usize>::new();
    records.iter().for_each(|found| *sizes.entry(found.publisher.id.clone()).or_default() += found.size());
    records.sort_by_cached_key(|found| (sizes[&found.publisher.id], found.publisher.name.clone(), found.id().1));
    records
}
