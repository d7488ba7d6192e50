//! What only the store on etcd has to cope with.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use muster::store::etcd::{self, Gateway, Lease};
use muster::store::{self, Deposed, Location, Store};
use muster_tests::{Etcd, wait_for};

use crate::conformance::{location, noise, put, summary};
use crate::meddler::{Fate, Meddler, deliver};

fn open(location: &Location) -> anyhow::Result<Box<dyn Store>> {
    store::open(location, Path::new("/nonexistent"))
}

fn lead(url: &str) -> (Gateway, Lease, etcd::Etcd) {
    let gateway = Gateway::new(&location(url)).unwrap();
    let lease = gateway.wait(Lease::take(&gateway, Duration::from_secs(120))).unwrap();
    let store = gateway.wait(etcd::Etcd::campaign(&gateway, &lease, "test")).unwrap().unwrap();
    (gateway, lease, store)
}

#[test]
fn a_large_commit_is_all_or_nothing_wherever_its_writer_dies() {
    let etcd = Etcd::start(1, &[]);
    let meddler = Meddler::before(etcd.address(0));
    let state = |round: u64| {
        let small = (0..150).map(move |n| (format!("small/{n:03}"), round.to_string().into_bytes()));
        Vec::from_iter([("large".to_owned(), noise(round, 900 << 10))].into_iter().chain(small))
    };
    let (mut before, mut outcomes) = (Vec::new(), Vec::new());
    for survives in 0.. {
        let (gateway, lease, mut store) = lead(&meddler.url);
        let (mut left, dying) = (survives, lease.clone());
        meddler.decide(move |_| {
            if left == 0 {
                dying.abandon();
                return Fate::Lost;
            }
            left -= 1;
            Fate::Arrives
        });
        let committed = store.commit(state(survives).iter().map(|(key, value)| put(key, value)).collect());
        meddler.decide(|_| Fate::Arrives);
        gateway.wait(lease.give_up());

        let found = summary(open(&location(&etcd.url())).unwrap().range("").unwrap());
        let is_new = found == summary(state(survives));
        assert!(is_new || (committed.is_err() && found == before), "a mix after {survives} transactions");
        assert_eq!(etcd.ctl(&["get", "--prefix", "--keys-only", "/muster/journal/"]).ok(), "");
        before = found;
        outcomes.push(is_new);
        if committed.is_ok() {
            break;
        }
    }
    // Two pieces of journal, two transactions of records, and one that clears the journal.
    assert_eq!(outcomes, [false, false, true, true, true, true]);
}

#[test]
fn a_request_whose_answer_is_lost_is_repeated_and_one_that_comes_late_does_nothing() {
    let etcd = Etcd::start(1, &[]);
    let meddler = Meddler::before(etcd.address(0));
    let mut store = open(&location(&meddler.url)).unwrap();
    let (copies, copied) = mpsc::channel();
    let mut fates = [Fate::Lost, Fate::AnswerLost].into_iter();
    meddler.decide(move |request| {
        copies.send(request.to_vec()).unwrap();
        fates.next().unwrap_or(Fate::Arrives)
    });
    store.commit(vec![put("a", "old")]).unwrap();
    store.commit(vec![put("a", "new")]).unwrap();

    assert!(deliver(&etcd.address(0), &copied.recv().unwrap()).unwrap().starts_with(b"HTTP/1.1 200"));
    assert_eq!(store.range("").unwrap(), [("a".into(), "new".into())]);
}

#[test]
fn a_former_leader_that_believes_in_its_lease_writes_nothing() {
    let etcd = Etcd::start(1, &[]);
    let (_, lease, mut former) = lead(&etcd.url());
    former.commit(vec![put("a", "former")]).unwrap();
    etcd.ctl(&["del", "/muster/coordinators/leader"]).ok();
    let mut next = open(&location(&etcd.url())).unwrap();

    assert!(lease.is_held());
    assert!(former.commit(vec![put("a", "harm")]).unwrap_err().is::<Deposed>());
    assert_eq!(next.range("").unwrap(), [("a".into(), "former".into())]);
    assert!(!lease.is_held());
}

#[test]
fn tls_needs_the_right_files_and_fleets_keep_to_their_prefixes() {
    let etcd = Etcd::with_tls(1);
    let with = |prefix: &str, [ca, cert, key]: [Option<&str>; 3]| Location {
        etcd_ca: ca.map(|name| etcd.file(name)),
        etcd_cert: cert.map(|name| etcd.file(name)),
        etcd_key: key.map(|name| etcd.file(name)),
        ..location(&format!("{}/{prefix}", etcd.url()))
    };
    let right = [Some("ca.pem"), Some("client.pem"), Some("client.key")];
    let (mut one, mut other) = (open(&with("fleet", right)).unwrap(), open(&with("fleet2", right)).unwrap());
    other.commit(vec![put("a", "1")]).unwrap();
    assert_eq!((one.range("").unwrap().len(), other.range("").unwrap().len()), (0, 1));

    for (files, cause) in [
        ([None; 3], "cannot be reached"),
        ([right[0], None, None], "cannot be reached"),
        ([Some("client.pem"), right[1], right[2]], "UnknownIssuer"),
        ([Some("client.key"), None, None], "client.key has no certificate"),
        ([right[0], right[1], Some("ca.pem")], "not a certificate and its key"),
        ([Some("missing.pem"), None, None], "missing.pem"),
    ] {
        let error = format!("{:#}", open(&with("third", files)).err().unwrap());
        assert!(error.contains(cause), "{files:?}: {error}");
    }
}

#[test]
fn a_member_that_is_silent_or_dead_is_passed_over() {
    let mut etcd = Etcd::start(3, &[]);
    let mut store = open(&location(&etcd.url())).unwrap();
    etcd.suspend(0);
    store.commit(vec![put("a", "1")]).unwrap();
    etcd.kill(0);
    etcd.revive(0);
    etcd.kill(1);
    etcd.wait_for_quorum();
    store.commit(vec![put("b", "2")]).unwrap();
    assert_eq!(store.range("").unwrap().len(), 2);
}

#[test]
fn a_watch_ends_with_a_change_also_if_that_was_compacted_away() {
    let etcd = Etcd::start(1, &[]);
    let (gateway, before) = (Gateway::new(&location(&etcd.url())).unwrap(), etcd.revision());
    let watch = |revision| {
        let watcher = gateway.clone();
        gateway.spawn(async move { watcher.changed("/watched/", revision).await })
    };
    let live = watch(before);
    etcd.ctl(&["put", "/other", "1"]).ok();
    assert!(!live.is_finished());
    etcd.ctl(&["put", "/watched/a", "1"]).ok();
    wait_for("the watch to see the change", || live.is_finished());

    etcd.ctl(&["put", "/other", "2"]).ok();
    etcd.ctl(&["compact", &etcd.revision().to_string()]).ok();
    let late = watch(before);
    wait_for("the watch to see the compaction", || late.is_finished());
    assert_eq!([live, late].map(|watch| gateway.wait(watch).unwrap()), [Ok(()), Ok(())]);
}

#[test]
fn a_full_etcd_is_named_and_work_goes_on_once_it_has_room() {
    let etcd = Etcd::start(1, &["--quota-backend-bytes=2000000"]);
    let (mut store, value) = (open(&location(&etcd.url())).unwrap(), noise(0, 200 << 10));
    let full = (0..1000).find_map(|_| store.commit(vec![put("a", &value)]).err()).unwrap().to_string();
    assert!(full.contains("out of space") && full.contains("alarm disarm"), "{full}");
    assert_eq!(summary(store.range("").unwrap()), summary([("a".into(), value)]), "a backup must still be possible");

    etcd.ctl(&["compact", "--physical", &etcd.revision().to_string()]).ok();
    etcd.ctl(&["defrag"]).ok();
    etcd.ctl(&["alarm", "disarm"]).ok();
    store.commit(vec![put("a", "fits")]).unwrap();
    assert_eq!(store.range("").unwrap(), [("a".into(), "fits".into())]);
}

#[test]
fn a_commit_that_fills_etcd_halfway_is_read_whole() {
    // Its journal is small, and its records are not.
    let etcd = Etcd::start(1, &["--quota-backend-bytes=2000000"]);
    let mut store = open(&location(&etcd.url())).unwrap();
    let records = Vec::from_iter((0..8).map(|n| (format!("large/{n}"), vec![n; 600 << 10])));
    let full = store.commit(records.iter().map(|(key, value)| put(key, value)).collect()).unwrap_err();
    assert!(full.to_string().contains("out of space"), "{full}");
    assert_eq!(summary(store.range("large/").unwrap()), summary(records));
}
