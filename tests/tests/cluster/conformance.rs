//! What every store promises. Each test runs on redb and on etcd.

use std::collections::BTreeMap;
use std::time::Duration;

use muster::store::{self, Location, Store, Write};
use muster_shared::blob::Hash;
use muster_tests::Etcd;
use tempfile::TempDir;

macro_rules! in_every_store {
    ($($test:ident),* $(,)?) => {
        mod on_redb {$(
            #[test]
            fn $test() {
                super::$test(&super::Place::new(None));
            }
        )*}
        mod on_etcd {$(
            #[test]
            fn $test() {
                super::$test(&super::Place::new(Some(muster_tests::Etcd::start(1, &[]))));
            }
        )*}
    };
}

in_every_store!(
    a_range_has_exactly_its_prefix_in_order_also_after_reopening,
    there_is_one_writer_at_a_time,
    a_commit_may_have_ten_thousand_records_and_values_of_megabytes,
    any_commits_leave_what_they_leave_in_a_map,
);

pub struct Place {
    directory: TempDir,
    location: Location,
    _etcd: Option<Etcd>,
}

/// With a lease that no load on the machine can end.
pub fn location(url: &str) -> Location {
    Location { store: Some(url.parse().unwrap()), etcd_lease: Some(Duration::from_secs(120)), ..Location::default() }
}

impl Place {
    fn new(etcd: Option<Etcd>) -> Self {
        let location = etcd.as_ref().map_or_else(Location::default, |etcd| location(&etcd.url()));
        Self { directory: tempfile::tempdir().unwrap(), location, _etcd: etcd }
    }

    fn open(&self) -> Box<dyn Store> {
        store::open(&self.location, self.directory.path()).unwrap()
    }
}

pub fn put(key: &str, value: impl AsRef<[u8]>) -> Write {
    (key.to_owned(), Some(value.as_ref().to_vec()))
}

/// Bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length + 32);
    while bytes.len() < length {
        bytes.extend_from_slice(&Hash::of(&(seed << 32 | bytes.len() as u64).to_le_bytes()).0);
    }
    bytes.truncate(length);
    bytes
}

/// Short enough to print when it differs.
pub fn summary(records: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<(String, usize, Hash)> {
    records.into_iter().map(|(key, value)| (key, value.len(), Hash::of(&value))).collect()
}

fn keys(store: &mut dyn Store, prefix: &str) -> Vec<String> {
    store.range(prefix).unwrap().into_iter().map(|(key, _)| key).collect()
}

fn a_range_has_exactly_its_prefix_in_order_also_after_reopening(place: &Place) {
    let mut store = place.open();
    assert_eq!(store.range("").unwrap(), []);
    store.commit(Vec::new()).unwrap();
    store.commit(["b/2", "b0", "b/é", "b/10", "b", "a/1", "b/3", "b."].map(|key| put(key, key)).into()).unwrap();
    store.commit(vec![("b/3".into(), None), ("never".into(), None), put("b/2", "lost"), put("b/2", "")]).unwrap();
    drop(store);

    let mut store = place.open();
    let found = store.range("b/").unwrap();
    assert_eq!(found, [("b/10".into(), "b/10".into()), ("b/2".into(), vec![]), ("b/é".into(), "b/é".into())]);
    assert_eq!(keys(&mut *store, ""), ["a/1", "b", "b.", "b/10", "b/2", "b/é", "b0"]);
    assert_eq!(keys(&mut *store, "b/é"), ["b/é"]);
    assert_eq!(keys(&mut *store, "c"), [""; 0]);
}

fn there_is_one_writer_at_a_time(place: &Place) {
    let mut first = place.open();
    assert!(store::open(&place.location, place.directory.path()).is_err());
    first.commit(vec![put("a", "1")]).unwrap();
    drop(first);
    assert_eq!(keys(&mut *place.open(), ""), ["a"]);
}

fn a_commit_may_have_ten_thousand_records_and_values_of_megabytes(place: &Place) {
    let mut records = BTreeMap::from_iter((0..10_000).map(|n| (format!("nodes/{n}"), n.to_string().into_bytes())));
    records.insert("revisions/1".to_owned(), noise(1, 5 << 20));
    place.open().commit(records.iter().map(|(key, value)| put(key, value)).collect()).unwrap();

    let mut store = place.open();
    assert!(summary(store.range("").unwrap()) == summary(records.clone()));
    store.commit(records.into_keys().map(|key| (key, None)).collect()).unwrap();
    store.commit(vec![put("revisions/1", "small")]).unwrap();
    assert_eq!(summary(store.range("").unwrap()), summary([("revisions/1".into(), "small".into())]));
}

fn any_commits_leave_what_they_leave_in_a_map(place: &Place) {
    // Around the sizes at which a value is cut, under keys that look like each other's parts.
    const SIZES: [usize; 7] = [0, 1, 1000, (256 << 10) - 1, 256 << 10, (256 << 10) + 1, (512 << 10) + 1];
    const KEYS: [&str; 5] = ["a", "a/", "a/000000", "a/000000/000001", "b"];
    let (mut store, mut model) = (place.open(), BTreeMap::new());
    for round in 0..16 {
        let mut writes = Vec::new();
        for dice in noise(round, 2 * (1 + round as usize % 4)).chunks(2) {
            let key = KEYS[usize::from(dice[0]) % KEYS.len()].to_owned();
            let value = SIZES.get(usize::from(dice[1]) % 9).map(|&size| noise(round, size));
            match &value {
                Some(value) => model.insert(key.clone(), value.clone()),
                None => model.remove(&key),
            };
            writes.push((key, value));
        }
        store.commit(writes).unwrap();
        if round % 5 == 4 {
            drop(store);
            store = place.open();
        }
        let prefix = KEYS[round as usize % 3];
        let expected = model.clone().into_iter().filter(|(key, _)| key.starts_with(prefix));
        assert_eq!(summary(store.range(prefix).unwrap()), summary(expected), "round {round}");
    }
    assert_eq!(summary(store.range("").unwrap()), summary(model));
}
