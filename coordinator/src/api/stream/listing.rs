//! A topic's present items, and what one reader lacks of them.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Bound;
use std::sync::Arc;

use serde::Serialize;

/// A message takes no further item once it has this many bytes.
const FULL: usize = 128 << 10;

type Key = Arc<str>;

#[derive(Default, PartialEq)]
pub struct Listing(BTreeMap<Key, Item>);

#[derive(PartialEq)]
struct Item {
    digest: u64,
    json: Box<str>,
}

impl Listing {
    pub fn of<T: Serialize>(items: &[T], key: impl Fn(&T) -> String) -> Self {
        let entries = items.iter().filter_map(|item| {
            let (json, mut hasher) = (serde_json::to_string(item).ok()?, DefaultHasher::new());
            hasher.write(json.as_bytes());
            Some((key(item).into(), Item { digest: hasher.finish(), json: json.into() }))
        });
        Self(entries.collect())
    }

    /// For a topic that has only one item.
    pub fn only(&self) -> Option<&str> {
        self.0.values().next().map(|item| &*item.json)
    }
}

/// What a reader has been sent. It stands in for a queue: a slow reader skips the states that it has missed.
#[derive(Default)]
pub struct Sent {
    digests: BTreeMap<Key, u64>,
    /// Where the pass through the listing goes on, so that items which keep changing cannot starve the others.
    after: Option<Key>,
    has_begun: bool,
}

impl Sent {
    pub fn is_in_a_pass(&self) -> bool {
        self.after.is_some()
    }

    /// The next message's data, unless there is nothing to say.
    pub fn changes(&mut self, listing: &Listing) -> Option<String> {
        let after = self.after.take();
        let is_owed = after.is_some() || !std::mem::replace(&mut self.has_begun, true);
        let (mut changed, mut bytes) = (Vec::new(), 0);
        for (key, item) in listing.0.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)) {
            if self.digests.insert(key.clone(), item.digest) != Some(item.digest) {
                changed.push(&*item.json);
                bytes += item.json.len();
            }
            if bytes >= FULL {
                self.after = Some(key.clone());
                break;
            }
        }
        let gone = self.digests.extract_if(.., |key, _| !listing.0.contains_key(key));
        let removed = Vec::from_iter(gone.map(|(key, _)| key.to_string()));
        (is_owed || !changed.is_empty() || !removed.is_empty()).then(|| {
            let (changed, removed) = (changed.join(","), serde_json::Value::from(removed));
            format!(r#"{{"changed":[{changed}],"removed":{removed},"more":{}}}"#, self.is_in_a_pass())
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn listing(items: impl IntoIterator<Item = (u32, String)>) -> Listing {
        Listing::of(&Vec::from_iter(items), |(key, _)| format!("{key:04}"))
    }

    fn next(sent: &mut Sent, listing: &Listing) -> Option<Value> {
        sent.changes(listing).map(|data| serde_json::from_str(&data).unwrap())
    }

    #[test]
    fn a_reader_gets_everything_once_and_then_only_what_differs() {
        let mut sent = Sent::default();
        assert_eq!(next(&mut sent, &listing([])), Some(json!({"changed": [], "removed": [], "more": false})));
        let first = listing([(1, "a".into()), (2, "b".into()), (3, "c".into())]);
        assert_eq!(next(&mut sent, &first).unwrap()["changed"], json!([[1, "a"], [2, "b"], [3, "c"]]));
        assert_eq!(next(&mut sent, &first), None);
        let second = listing([(1, "a".into()), (3, "x".into())]);
        assert_eq!(next(&mut sent, &second), Some(json!({"changed": [[3, "x"]], "removed": ["0002"], "more": false})));
    }

    #[test]
    fn a_reader_that_is_slower_than_the_changes_gets_bounded_messages_and_reaches_every_item() {
        let (mut sent, mut heard) = (Sent::default(), Vec::new());
        for round in 0.. {
            let message = next(&mut sent, &listing((0..1000).map(|key| (key, format!("{round:1000}"))))).unwrap();
            assert!(message.to_string().len() < FULL + 2000);
            heard.extend(message["changed"].as_array().unwrap().iter().map(|item| item[0].as_u64().unwrap()));
            if message["more"] == false {
                break;
            }
        }
        assert_eq!(heard, Vec::from_iter(0..1000));
    }
}
