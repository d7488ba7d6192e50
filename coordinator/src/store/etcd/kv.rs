//! etcd's keys: ranges, transactions, watches and compaction.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_shared::durable::base64_bytes;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{EtcdError, Gateway};

/// For a request with much to read or write.
pub(super) const LONG: Duration = Duration::from_secs(30);
pub(super) const SHORT: Duration = Duration::from_secs(3);

/// The gateway writes 64-bit numbers as text.
pub(super) fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}

// The gateway leaves out whatever is zero, false or empty.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    #[serde(with = "base64_bytes")]
    pub key: Vec<u8>,
    #[serde(with = "base64_bytes")]
    pub value: Vec<u8>,
    #[serde(deserialize_with = "number")]
    pub lease: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    #[serde(deserialize_with = "number")]
    revision: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Page {
    header: Header,
    kvs: Vec<Entry>,
    more: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Response {
    response_range: Page,
}

#[derive(Deserialize)]
pub struct Outcome {
    header: Header,
    #[serde(default)]
    pub succeeded: bool,
    #[serde(default)]
    responses: Vec<Response>,
}

impl Outcome {
    pub fn revision(&self) -> i64 {
        self.header.revision
    }

    /// What the transaction's reads found.
    pub fn entries(self) -> impl Iterator<Item = Entry> {
        self.responses.into_iter().flat_map(|response| response.response_range.kvs)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WatchLine {
    result: Watched,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Watched {
    events: Vec<serde::de::IgnoredAny>,
    canceled: bool,
    #[serde(deserialize_with = "number")]
    compact_revision: i64,
}

pub(super) fn encode(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

/// Every key that begins with `prefix`, which is not empty.
fn span(prefix: &str) -> Value {
    let mut end = prefix.as_bytes().to_vec();
    // No byte of UTF-8 is 0xff.
    end.last_mut().into_iter().for_each(|last| *last += 1);
    json!({ "key": encode(prefix), "range_end": encode(end) })
}

pub(super) fn put(key: &str, value: &[u8], lease: i64) -> Value {
    json!({ "request_put": { "key": encode(key), "value": encode(value), "lease": lease.to_string() } })
}

pub(super) fn get(key: &str) -> Value {
    json!({ "request_range": { "key": encode(key) } })
}

pub(super) fn delete(key: &str) -> Value {
    json!({ "request_delete_range": { "key": encode(key) } })
}

pub(super) fn delete_all(prefix: &str) -> Value {
    json!({ "request_delete_range": span(prefix) })
}

impl Gateway {
    /// The entries under a few small prefixes, all at one revision.
    pub async fn look(&self, prefixes: &[String]) -> Result<Outcome, EtcdError> {
        let reads: Vec<_> = prefixes.iter().map(|prefix| json!({ "request_range": span(prefix) })).collect();
        self.call("kv/txn", &json!({ "success": reads }), SHORT).await
    }

    /// All entries under a prefix, `page` at a time, as they were when the first page was read.
    pub(super) async fn list(&self, prefix: &str, page: usize, keys_only: bool) -> Result<Vec<Entry>, EtcdError> {
        let (mut request, mut entries) = (span(prefix), Vec::<Entry>::new());
        (request["limit"], request["keys_only"]) = (page.into(), keys_only.into());
        loop {
            let Page { header, kvs, more } = self.call("kv/range", &request, LONG).await?;
            if entries.is_empty() {
                request["revision"] = header.revision.to_string().into();
            }
            entries.extend(kvs);
            match entries.last() {
                Some(last) if more => request["key"] = encode([&last.key[..], &[0]].concat()).into(),
                _ => return Ok(entries),
            }
        }
    }

    /// Returns once a key under the prefix has changed since `revision`. If etcd no longer knows, because it has
    /// compacted its history, that counts as a change: either way the caller reads the keys again.
    pub async fn changed(&self, prefix: &str, revision: i64) -> Result<(), EtcdError> {
        let mut request = span(prefix);
        request["start_revision"] = (revision + 1).to_string().into();
        let verdict = |WatchLine { result }| match result {
            Watched { compact_revision: 1.., .. } => Some(Ok(())),
            Watched { canceled: true, .. } => Some(Err(EtcdError::Unavailable("it ended the watch".to_owned()))),
            Watched { events, .. } => (!events.is_empty()).then_some(Ok(())),
        };
        self.stream("watch", &json!({ "create_request": request }), verdict).await?
    }

    /// Every `period`, drops the history from before the period, without which etcd fills its quota. Never returns.
    pub async fn compact_every(&self, period: Duration) {
        let mut compacted = 0;
        loop {
            let revision = self.look(&[self.key(super::LEADER)]).await.map_or(0, |outcome| outcome.revision());
            tokio::time::sleep(period).await;
            if revision != 0 && revision != compacted {
                match self.call::<Value>("kv/compaction", &json!({ "revision": revision.to_string() }), LONG).await {
                    Ok(_) | Err(EtcdError::Compacted) => compacted = revision,
                    Err(error) => tracing::warn!("cannot compact etcd's history: {error}"),
                }
            }
        }
    }
}
