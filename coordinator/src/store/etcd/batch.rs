//! Cuts a commit to fit etcd's limits: large values into parts, and many writes into transactions.

use std::collections::BTreeMap;

use anyhow::Result;
use muster_shared::durable::{Stored, base64_bytes};
use serde::{Deserialize, Serialize};

use crate::store::Write;

pub const RECORDS: &str = "records/";
pub const PARTS: &str = "parts/";
/// etcd allows 128 operations unless it is told otherwise, and each transaction spends one on its number.
const MOST_OPERATIONS: usize = 127;
/// etcd allows 1.5 MiB.
const MOST_BYTES: usize = 1 << 20;
pub const PART: usize = 256 << 10;

/// One write to etcd. Its key lacks the fleet's prefix.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Put(String, #[serde(with = "base64_bytes")] Vec<u8>),
    Delete(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    operations: Vec<Operation>,
}

impl Stored for Batch {
    const FORMAT: u32 = 1;
}

/// How many parts follow the first, for each record that has more than one.
pub type Parts = BTreeMap<String, usize>;

fn part_key(record: &str, number: usize) -> String {
    format!("{PARTS}{record}/{number:06}")
}

/// From what follows [`PARTS`] in a key.
pub fn record_of_part(part: &str) -> &str {
    part.rsplit_once('/').map_or(part, |(record, _)| record)
}

impl Batch {
    /// Leaves `parts` as it will be.
    pub fn of(writes: Vec<Write>, parts: &mut Parts) -> Self {
        let mut operations = Vec::new();
        // etcd refuses a transaction that writes a key twice.
        for (record, value) in writes.into_iter().collect::<BTreeMap<_, _>>() {
            let rest = value.as_deref().unwrap_or_default().chunks(PART).skip(1);
            let (had, has) = (parts.remove(&record).unwrap_or(0), rest.len());
            operations.extend(rest.enumerate().map(|(n, part)| Operation::Put(part_key(&record, n), part.to_vec())));
            operations.extend((has..had).map(|number| Operation::Delete(part_key(&record, number))));
            let key = format!("{RECORDS}{record}");
            operations.push(match value {
                Some(mut value) => {
                    value.truncate(PART);
                    Operation::Put(key, value)
                }
                None => Operation::Delete(key),
            });
            parts.extend((has > 0).then_some((record, has)));
        }
        Self { operations }
    }

    pub fn transactions(&self) -> Vec<&[Operation]> {
        let (mut transactions, mut rest) = (Vec::new(), &self.operations[..]);
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |operation: &&Operation| {
                bytes += match operation {
                    Operation::Put(key, value) => key.len() + value.len(),
                    Operation::Delete(key) => key.len(),
                };
                bytes <= MOST_BYTES
            };
            let (first, after) = rest.split_at(rest.iter().take(MOST_OPERATIONS).take_while(fits).count().max(1));
            transactions.push(first);
            rest = after;
        }
        transactions
    }

    /// Does to a listing of a folder, whose keys lack the folder's name, what it would do in etcd.
    pub fn lay_over(&self, folder: &str, prefix: &str, listing: &mut BTreeMap<String, Vec<u8>>) {
        for operation in &self.operations {
            let (Operation::Put(key, _) | Operation::Delete(key)) = operation;
            let Some(name) = key.strip_prefix(folder).filter(|name| name.starts_with(prefix)) else { continue };
            match operation {
                Operation::Put(_, value) => listing.insert(name.to_owned(), value.clone()),
                Operation::Delete(_) => listing.remove(name),
            };
        }
    }

    pub fn pack(&self) -> Result<Vec<u8>> {
        Ok(zstd::encode_all(&self.to_json()?[..], 1)?)
    }

    pub fn unpack(packed: &[u8]) -> Result<Self> {
        Ok(Self::from_json(&zstd::decode_all(packed)?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Coordinators of two builds share one etcd, and either may have to finish the other's journal.
    #[test]
    fn the_keys_of_records_and_the_journal_keep_their_form() {
        const GOLDEN: &str = r#"{"format":1,"operations":[{"put":["records/a/1","e30="]},{"delete":"parts/b/000000"},{"delete":"records/b"}]}"#;
        let writes = vec![("a/1".into(), Some(b"{}".into())), ("b".into(), None)];
        let batch = Batch::of(writes, &mut [("b".into(), 1)].into());
        assert_eq!(zstd::decode_all(&batch.pack().unwrap()[..]).unwrap(), GOLDEN.as_bytes());
        let packed = zstd::encode_all(GOLDEN.as_bytes(), 0).unwrap();
        assert_eq!(Batch::unpack(&packed).unwrap().operations, batch.operations);
    }
}
