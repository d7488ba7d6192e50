//! The store that several coordinators share. Whoever holds the key `leader` is its only writer.
//!
//! | Key, after the fleet's prefix | Holds |
//! |---|---|
//! | `coordinators/leader` | The writer's name, under its lease |
//! | `sequence` | The number of the writer's last transaction |
//! | `records/KEY`, `parts/KEY/N` | A record, and what does not fit in one value |
//! | `journal/N`, `journal/whole` | A commit that does not fit in one transaction, and the mark that it counts |

mod batch;
mod gateway;
mod kv;
mod lease;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

pub use self::batch::RECORDS;
use self::batch::{Batch, Operation, PART, PARTS, Parts};
pub use self::gateway::{EtcdError, Gateway};
use self::kv::encode;
pub use self::kv::{Entry, Outcome};
pub use self::lease::Lease;
use super::{Deposed, Location, Store, Write};

pub const LEADER: &str = "coordinators/leader";
const SEQUENCE: &str = "sequence";
const JOURNAL: &str = "journal/";
/// It sorts after the pieces.
const WHOLE: &str = "journal/whole";
/// Entries in one answer: of records, which are mostly small, and of parts.
const PAGES: (usize, usize) = (1000, 16);

#[derive(Debug, thiserror::Error)]
#[error("a coordinator is running on it; stop them all, and wait for the leader's lease to end")]
pub struct Taken;

pub struct Etcd {
    gateway: Gateway,
    lease: Lease,
    sequence: u64,
    /// `None` until the journal is known to be empty, and again while a commit's outcome is unknown.
    parts: Option<Parts>,
    /// The lease was taken for this store alone.
    owns_lease: bool,
}

impl Etcd {
    /// For a command that needs the store to itself.
    pub fn open(location: &Location) -> Result<Self> {
        let gateway = Gateway::new(location)?;
        let open = async {
            let lease = Lease::take(&gateway, location.lease()).await?;
            match Self::campaign(&gateway, &lease, "a command").await {
                Ok(Some(mut store)) => {
                    store.owns_lease = true;
                    Ok(store)
                }
                lost => {
                    lease.give_up().await;
                    lost?;
                    bail!(Taken)
                }
            }
        };
        gateway.wait(open).with_context(|| format!("cannot open the store {}", gateway.url()))
    }

    /// Becomes the writer for as long as the lease lasts, unless there is one. A lease must win only once.
    pub async fn campaign(gateway: &Gateway, lease: &Lease, name: &str) -> Result<Option<Self>, EtcdError> {
        let leader = gateway.key(LEADER);
        let request = json!({
            "compare": [{ "key": encode(&leader), "target": "CREATE", "result": "EQUAL", "create_revision": 0 }],
            "success": [kv::put(&leader, name.as_bytes(), lease.id()), kv::put(&gateway.key(SEQUENCE), b"0", 0)],
            "failure": [kv::get(&leader)],
        });
        let won = is_ours(gateway.call("kv/txn", &request, kv::SHORT).await?, lease);
        Ok(won.then(|| Self {
            gateway: gateway.clone(),
            lease: lease.clone(),
            sequence: 0,
            parts: None,
            owns_lease: false,
        }))
    }

    /// Asks again while etcd is unavailable, which the lease cannot outlast for long.
    async fn persist<T, F: Future<Output = Result<T, EtcdError>>>(&self, ask: impl Fn() -> F) -> Result<T> {
        let attempts = async {
            for _ in 0..100 {
                match ask().await {
                    Err(EtcdError::Unavailable(_)) => tokio::time::sleep(Duration::from_millis(100)).await,
                    answer => return answer,
                }
            }
            ask().await
        };
        Ok(self.lease.during(attempts).await.ok_or(Deposed)??)
    }

    /// Takes effect once at most, only while this is the leader, and never after a later one.
    async fn transact(&mut self, mut operations: Vec<Value>) -> Result<()> {
        self.sequence += 1;
        let (leader, sequence) = (self.gateway.key(LEADER), self.gateway.key(SEQUENCE));
        let number = format!("{:020}", self.sequence);
        operations.push(kv::put(&sequence, number.as_bytes(), 0));
        let mut request = json!({
            "compare": [
                { "key": encode(&leader), "target": "LEASE", "result": "EQUAL", "lease": self.lease.id().to_string() },
                { "key": encode(&sequence), "target": "VALUE", "result": "LESS", "value": encode(&number) },
            ],
            "failure": [kv::get(&leader), kv::get(&sequence)],
        });
        request["success"] = operations.into();
        let outcome: Outcome = self.persist(|| self.gateway.call("kv/txn", &request, kv::LONG)).await?;
        // If it finds its own number there, an earlier copy of this request has arrived.
        let is_repeat = |found: &[Entry]| matches!(found, [leader, last] if leader.lease == self.lease.id() && last.value == number.as_bytes());
        if outcome.succeeded || is_repeat(&Vec::from_iter(outcome.entries())) {
            return Ok(());
        }
        self.lease.abandon();
        Err(Deposed.into())
    }

    /// Gives the keys without `folder`.
    async fn list(&self, folder: &str, prefix: &str, page: usize, keys_only: bool) -> Result<Vec<(String, Vec<u8>)>> {
        let folder = self.gateway.key(folder);
        let prefix = format!("{folder}{prefix}");
        let entries = self.persist(|| self.gateway.list(&prefix, page, keys_only)).await?;
        let name = |key: &[u8]| Some(str::from_utf8(key).ok()?.strip_prefix(&folder)?.to_owned());
        let named = |Entry { key, value, .. }| Ok((name(&key).context("etcd has a key that is not Muster's")?, value));
        entries.into_iter().map(named).collect()
    }

    async fn apply(&mut self, batch: &Batch) -> Result<()> {
        for transaction in batch.transactions() {
            let operations = transaction.iter().map(|operation| match operation {
                Operation::Put(key, value) => kv::put(&self.gateway.key(key), value, 0),
                Operation::Delete(key) => kv::delete(&self.gateway.key(key)),
            });
            self.transact(operations.collect()).await?;
        }
        Ok(())
    }

    async fn apply_through_journal(&mut self, batch: &Batch) -> Result<()> {
        let packed = batch.pack()?;
        let mut pieces = packed.chunks(3 * PART).enumerate().peekable();
        while let Some((number, piece)) = pieces.next() {
            let mut operations = vec![kv::put(&self.gateway.key(&format!("{JOURNAL}{number:06}")), piece, 0)];
            // The writer dies before this mark: the next drops the pieces. After it: the next applies them.
            operations.extend(pieces.peek().is_none().then(|| kv::put(&self.gateway.key(WHOLE), b"", 0)));
            self.transact(operations).await?;
        }
        self.apply(batch).await?;
        self.clear_journal().await
    }

    async fn clear_journal(&mut self) -> Result<()> {
        self.transact(vec![kv::delete_all(&self.gateway.key(JOURNAL))]).await
    }

    /// `None` if there is none, and an empty batch if it is not whole.
    async fn journal(&self) -> Result<Option<Batch>> {
        let journal = self.list("", JOURNAL, PAGES.1, false).await?;
        let read = |(last, _): &(String, Vec<u8>)| match last == WHOLE {
            true => Batch::unpack(&Vec::from_iter(journal.iter().flat_map(|(_, piece)| piece).copied())),
            false => Ok(Batch::default()),
        };
        journal.last().map(read).transpose().context("cannot read the journal in etcd")
    }

    /// Finishes or drops the commit that an earlier writer or an error left open. The caller puts the result back.
    async fn settle(&mut self) -> Result<Parts> {
        if let Some(parts) = self.parts.take() {
            return Ok(parts);
        }
        if self.sequence > 0 {
            // Shuts out a request that is still on its way.
            self.transact(Vec::new()).await?;
        }
        if let Some(unfinished) = self.journal().await? {
            self.apply(&unfinished).await?;
            self.clear_journal().await?;
        }
        let mut parts = Parts::new();
        for (part, _) in self.list(PARTS, "", PAGES.0, true).await? {
            *parts.entry(batch::record_of_part(&part).to_owned()).or_default() += 1;
        }
        Ok(parts)
    }
}

/// Whether a campaign has won, now or by an earlier copy of its request.
fn is_ours(outcome: Outcome, lease: &Lease) -> bool {
    outcome.succeeded || outcome.entries().any(|leader| leader.lease == lease.id())
}

impl Store for Etcd {
    fn range(&mut self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        self.gateway.clone().wait(async {
            let unfinished = match self.settle().await {
                Ok(parts) => {
                    self.parts = Some(parts);
                    None
                }
                // A full etcd is the best reason for a backup.
                Err(error) if error.downcast_ref::<EtcdError>() == Some(&EtcdError::NoSpace) => self.journal().await?,
                Err(error) => return Err(error),
            };
            let mut records = BTreeMap::from_iter(self.list(RECORDS, prefix, PAGES.0, false).await?);
            let mut parts = BTreeMap::new();
            if self.parts.as_ref().is_none_or(|parts| parts.keys().any(|record| record.starts_with(prefix))) {
                parts.extend(self.list(PARTS, prefix, PAGES.1, false).await?);
            }
            if let Some(batch) = unfinished {
                batch.lay_over(RECORDS, prefix, &mut records);
                batch.lay_over(PARTS, prefix, &mut parts);
            }
            for (part, bytes) in parts {
                records.get_mut(batch::record_of_part(&part)).into_iter().for_each(|value| value.extend(&bytes));
            }
            Ok(records.into_iter().collect())
        })
    }

    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        self.gateway.clone().wait(async {
            let mut parts = self.settle().await?;
            let batch = Batch::of(writes, &mut parts);
            match batch.transactions().len() {
                0 | 1 => self.apply(&batch).await?,
                _ => self.apply_through_journal(&batch).await?,
            }
            self.parts = Some(parts);
            Ok(())
        })
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        if self.owns_lease {
            self.gateway.wait(self.lease.give_up());
        }
    }
}
