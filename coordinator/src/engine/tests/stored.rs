//! What the coordinator stores is permanent: every later release must open the samples in `stored/` whole.
//!
//! Each file there maps keys to records, as a release wrote them. Never change one that has been released. For a new
//! field or a new kind of record, add a file in which it is filled.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;

use muster_shared::durable::Stored;
use muster_shared::exports::Record;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::sim::Memory;
use crate::cluster::Member;
use crate::engine::Proposal;
use crate::plan::preview::Plan;
use crate::providers::ssh::Marker;
use crate::store::vault::Vault;
use crate::store::{Store, Write};
use crate::world::{EventKind, Lifecycle, Role, RolloutState, Single, Table, World};

type Records = BTreeMap<String, Value>;

/// What this build would write for a part of the world.
trait Written {
    fn written(&self, kind: &str) -> Records;
}

impl<K: Display, V: Stored> Written for Table<K, V> {
    fn written(&self, kind: &str) -> Records {
        self.iter().map(|(key, record)| (format!("{kind}/{key}"), stored(record))).collect()
    }
}

impl<V: Stored> Written for Single<V> {
    fn written(&self, kind: &str) -> Records {
        [(kind.to_owned(), stored(&**self))].into()
    }
}

fn stored(record: &impl Stored) -> Value {
    serde_json::from_slice(&record.to_json().unwrap()).unwrap()
}

fn open(records: &Records) -> World {
    let records = records.iter().map(|(key, record)| (key.clone(), record.to_string().into_bytes())).collect();
    World::load(&mut Memory { records, commits: 0 }).unwrap()
}

/// Reads the records, and gives them as this build writes them.
fn rewritten(records: &Records) -> Records {
    let (world, mut written) = (open(records), Records::new());
    macro_rules! write_parts {
        ($($kind:ident)*) => { $(written.extend(world.$kind.written(stringify!($kind)));)* };
    }
    write_parts!(control keys transit nodes tombstones machines servers rosters floating_ips revisions rollouts);
    write_parts!(releases join_tokens api_tokens secrets secret_names exports trials recovery withheld events);

    // These are kept outside the store: on a claimed machine, beside the records in etcd, and by `plan --out`.
    for (key, record) in records {
        let text = record.to_string();
        let again = match key.as_str() {
            "marker" => stored(&Marker::from_json(text.as_bytes()).unwrap()),
            "member" => stored(&Member::from_json(text.as_bytes()).unwrap()),
            "plan" => json!(serde_json::from_str::<Plan>(&text).unwrap()),
            _ => continue,
        };
        written.insert(key.clone(), again);
    }
    written.retain(|key, _| records.contains_key(key));
    written
}

fn samples() -> Vec<Records> {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/engine/tests/stored")).unwrap();
    files.map(|file| serde_json::from_slice(&fs::read(file.unwrap().path()).unwrap()).unwrap()).collect()
}

fn kind_of(key: &str) -> &str {
    key.split_once('/').map_or(key, |(kind, _)| kind)
}

/// Calls `visit` for a value and for all within it, each with its path. The items of a list share one path.
fn walk(path: &str, value: &Value, visit: &mut impl FnMut(&str, &Value)) {
    visit(path, value);
    match value {
        Value::Object(fields) => fields.iter().for_each(|(name, field)| walk(&format!("{path}.{name}"), field, visit)),
        Value::Array(items) => items.iter().for_each(|item| walk(&format!("{path}[]"), item, visit)),
        _ => {}
    }
}

/// `written` may have fields that `sample` lacks.
fn assert_kept(path: &str, sample: &Value, written: Option<&Value>) {
    match (sample, written) {
        (Value::Object(fields), Some(Value::Object(written))) => {
            fields.iter().for_each(|(name, field)| assert_kept(&format!("{path}.{name}"), field, written.get(name)));
        }
        (Value::Array(items), Some(Value::Array(written))) if items.len() == written.len() => {
            items
                .iter()
                .zip(written)
                .for_each(|(item, written)| assert_kept(&format!("{path}[]"), item, Some(written)));
        }
        _ => assert_eq!(Some(sample), written, "{path} is lost or changed"),
    }
}

/// An empty store that notes which kinds of record it is asked for.
#[derive(Default)]
struct Asked(BTreeSet<String>);

impl Store for Asked {
    fn range(&mut self, prefix: &str) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
        self.0.insert(kind_of(prefix).to_owned());
        Ok(Vec::new())
    }

    fn commit(&mut self, _: Vec<Write>) -> anyhow::Result<()> {
        anyhow::bail!("loading writes nothing")
    }
}

#[test]
fn every_sample_opens_whole_and_every_kind_of_record_and_every_field_has_one() {
    let mut asked = Asked::default();
    World::load(&mut asked).unwrap();
    let (mut paths, mut filled) = (asked.0, BTreeSet::new());
    for records in samples() {
        let written = rewritten(&records);
        for (key, sample) in &records {
            assert!(written.contains_key(key), "nothing reads {key}, or `rewritten` does not list its kind");
            assert_kept(key, sample, written.get(key));
            walk(kind_of(key), &written[key], &mut |path, _| _ = paths.insert(path.to_owned()));
            walk(kind_of(key), sample, &mut |path, value| {
                if ![json!(null), json!([]), json!({})].contains(value) {
                    filled.insert(path.to_owned());
                }
            });
        }
    }
    let unfilled: Vec<_> = paths.difference(&filled).collect();
    assert!(unfilled.is_empty(), "no sample in stored/ fills {unfilled:#?}");
}

#[test]
fn sealed_values_open_with_their_key_file_and_saved_proposals_are_understood() {
    let vault = Vault::from_key_file(br#"{"format":1,"key":"CQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQk="}"#).unwrap();
    let read = |json| serde_json::from_str::<Records>(json).unwrap();
    let world = open(&read(include_str!("stored/secrets.json")));
    assert_eq!(vault.unseal(&world.secrets.values().next().unwrap().sealed).unwrap(), b"hush");
    let world = open(&read(include_str!("stored/exports.json")));
    let records = vault.unseal(&world.exports.values().next().unwrap().sealed).unwrap();
    let expected = Record { kind: "key".into(), name: "host".into(), value: "text".into() };
    assert_eq!(serde_json::from_slice::<Vec<Record>>(&records).unwrap(), [expected]);

    let revisions = read(include_str!("stored/revisions.json"));
    let proposal = |json| serde_json::from_value::<Proposal>(json).unwrap();
    assert!(matches!(proposal(json!({ "fleet": revisions["revisions/7"]["fleet"] })), Proposal::Fleet(_)));
    assert!(matches!(proposal(json!({ "rollback": 6 })), Proposal::Rollback(Some(6))));
}

/// A sample for each of these would repeat a whole record for one word.
#[test]
fn states_and_kinds_keep_their_names() {
    fn assert_known<T: DeserializeOwned + Display>(names: &str) {
        for name in names.split(' ') {
            assert_eq!(serde_json::from_value::<T>(name.into()).unwrap().to_string(), name);
        }
    }
    assert_known::<Lifecycle>("requested provisioning joining ready draining shutting_down deleting deleted failed");
    assert_known::<RolloutState>("running paused done halted aborted superseded");
    assert_known::<Role>("read plan admin");
    assert_known::<EventKind>("coordinator revision rollout release token secret exec maintenance membership");
    assert_known::<EventKind>("machine link upgrade check repair vrrp backend export");
}
