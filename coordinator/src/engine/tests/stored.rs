//! What the coordinator stores is permanent: every later release must open the samples in `stored/` whole.
//!
//! Each file there maps keys to records, as a release wrote them. Never change one that has been released. For a new
//! field or a new kind of record, add a file in which it is filled. `world/formats.rs` says how a record may change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;

use muster_shared::durable::Stored;
use muster_shared::exports::Record;
use muster_shared::identity::PublicKey;
use muster_shared::token::JoinToken;
use muster_shared::transport;
use rustls::RootCertStore;
use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::sim::Memory;
use crate::cluster::Member;
use crate::engine::{Proposal, UPLOADED};
use crate::pki::{self, Authority};
use crate::plan::preview::Plan;
use crate::providers::ssh::Marker;
use crate::store::vault::Vault;
use crate::store::{Embedded, Store, Write};
use crate::world::{ApiSecret, EventKind, Lifecycle, Now, Role, RolloutState, World};

/// All that is sealed in the samples is sealed with this.
const KEY_FILE: &[u8] = br#"{"format":1,"key":"CQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQk="}"#;

type Records = BTreeMap<String, Value>;

fn stored(record: &impl Stored) -> Value {
    serde_json::from_slice(&record.to_json().unwrap()).unwrap()
}

fn open(records: &Records) -> World {
    let records = records.iter().map(|(key, record)| (key.clone(), record.to_string().into_bytes())).collect();
    World::load(&mut Memory { records, commits: 0 }).unwrap()
}

/// Reads the records, and gives them as this build writes them.
fn rewritten(records: &Records) -> Records {
    let mut world = open(records);
    world.mark_all_unsaved();
    let parse = |(key, json): Write| (key, serde_json::from_slice::<Value>(&json.unwrap()).unwrap());
    let mut written = Records::from_iter(world.take_writes().unwrap().into_iter().map(parse));

    // These are kept outside the store: on a claimed machine, beside the records in etcd, and by `plan --out`.
    for (key, record) in records {
        let text = record.to_string();
        let again = match key.as_str() {
            "marker" => stored(&Marker::from_json(text.as_bytes()).unwrap()),
            "member" => stored(&Member::from_json(text.as_bytes()).unwrap()),
            // `tests/tests/disaster` has the command line read the file as a whole.
            "plan" => {
                let mut file = record.clone();
                file["plan"] = json!(serde_json::from_value::<Plan>(file["plan"].take()).unwrap());
                file
            }
            _ => continue,
        };
        written.insert(key.clone(), again);
    }
    written.retain(|key, _| records.contains_key(key));
    written
}

fn samples() -> Vec<Records> {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/engine/tests/stored")).unwrap();
    let paths = files.map(|file| file.unwrap().path()).filter(|path| path.extension() == Some("json".as_ref()));
    paths.map(|path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap()).collect()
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
            assert!(written.contains_key(key), "nothing reads {key}");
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
    let vault = Vault::from_key_file(KEY_FILE).unwrap();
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

/// A real coordinator wrote this file, and was killed. It pins what no JSON shows: redb's own format, the names in the
/// CAs, and how tokens and secrets lead to the hashes that they are kept under.
#[test]
fn the_store_of_the_first_release_opens_and_its_keys_and_tokens_still_work() {
    const FLEET: &str = "5a60b32841252b77570a843058c98884388f5beb4a607115b00e102f078dd448";
    const API_TOKEN: &str = "muster_api_7302af749dce2a39d93026d88a2b375943fa57a51c91da8d1caf7f8b7bb2cdcc";
    const JOIN_TOKEN: &str =
        "muster1.bTbvog39i04V6w5peyIjganMf-NrhSdfGvNzdxFFOFVndkSb7tWhIJNhbMDfpn9vMTI3LjAuMC4xOjQwMzI5gKFE4Q";

    let file = tempfile::NamedTempFile::new().unwrap();
    zstd::stream::copy_decode(&include_bytes!("stored/state.redb.zst")[..], file.as_file()).unwrap();
    let (mut store, vault) = (Embedded::open(file.path()).unwrap(), Vault::from_key_file(KEY_FILE).unwrap());
    let world = World::load(&mut store).unwrap();
    store.commit(vec![("later".to_owned(), Some(b"{}".into()))]).unwrap();

    let (api_token, join_token) = (API_TOKEN.parse::<ApiSecret>().unwrap(), JOIN_TOKEN.parse::<JoinToken>().unwrap());
    let then = Now { wall: world.latest().unwrap().0.created_at, up: Default::default() };
    assert!(api_token.is_of(&vault));
    assert_eq!(world.api_token(api_token.hash(), then).unwrap().1.role, Role::Plan);
    assert_eq!(world.join_tokens[&join_token.secret.hash()].pool.as_str(), "edge");
    for (purpose, value) in [("named", &b"hush"[..]), (UPLOADED, &b"https://127.0.0.1/hook"[..])] {
        assert_eq!(vault.unseal(&world.secrets[&vault.fingerprint(purpose, value)].sealed).unwrap(), value);
    }

    // Its CA has been rotated once.
    let authority = Authority::open(&world.keys, &vault).unwrap();
    assert_eq!((authority.fleet().to_string().as_str(), authority.fingerprint()), (FLEET, join_token.ca));
    assert!(world.keys.maintenance_key(&vault).is_ok() && authority.endpoint_config().is_ok());
    let joined = authority.certify("0123456789ab".parse().unwrap(), PublicKey::from_bytes([1; 32])).unwrap();
    assert_eq!(pki::certified_node(&joined.certificate), Some(joined.node));
    let mut roots = RootCertStore::empty();
    roots.add(joined.authorities[0].clone().into()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), transport::crypto()).build().unwrap();
    let second = joined.authorities[1].clone().into();
    verifier.verify_client_cert(&joined.certificate.into(), &[second], UnixTime::now()).unwrap();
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
    assert_known::<EventKind>("machine link upgrade check repair vrrp backend export webhook");
}
