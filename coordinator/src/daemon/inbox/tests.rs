use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use muster_shared::blob::Hash;

use super::*;
use crate::daemon::{Handle, handle};
use crate::engine::Proposal;
use crate::store::Embedded;
use crate::store::vault::Vault;
use crate::world::World;

/// A real store, with a switch that makes its commits fail.
struct Failing(Embedded, Arc<AtomicBool>);

impl Store for Failing {
    fn range(&mut self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        self.0.range(prefix)
    }

    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        anyhow::ensure!(!self.1.load(Ordering::SeqCst), "no space left");
        self.0.commit(writes)
    }
}

async fn stored_events(handle: &Handle) -> Vec<String> {
    let world = handle.with_store(|store| World::load(store).unwrap()).await.unwrap();
    world
        .events
        .values()
        .filter(|event| event.kind == EventKind::Coordinator)
        .map(|event| event.message.clone())
        .collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_store_that_fails_refuses_changes_stops_the_timers_and_loses_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let fails = Arc::new(AtomicBool::new(false));
    let mut store = Failing(Embedded::open(&directory.path().join("state")).unwrap(), fails.clone());
    let vault = Arc::new(Vault::with_key(&[1; 32]).unwrap());
    let engine = Engine::start(World::load(&mut store).unwrap(), "dev".parse().unwrap(), Hash([0; 32]), vault);
    let ((handle, inbox), runtime) = (handle::channel(), tokio::runtime::Handle::current());
    let (act, effects) = std::sync::mpsc::channel();
    let thread =
        std::thread::spawn(move || inbox.run(engine, Box::new(store), &runtime, |effect| act.send(effect).unwrap()));
    let record = |text: &'static str| {
        move |engine: &mut Engine, now| engine.world.record(now, EventKind::Coordinator, None, None, text)
    };
    handle.change(record("before")).await.unwrap();

    fails.store(true, Ordering::SeqCst);
    std::fs::write(directory.path().join("fleet.toml"), "name = 'test'").unwrap();
    let proposal = Proposal::Fleet(crate::fleet::load(&directory.path().join("fleet.toml")).unwrap().fleet.into());
    let apply = move |engine: &mut Engine, now| {
        record("caught")(engine, now);
        let draft = engine.draft(proposal, &"ops".into(), &|_| None, now).unwrap();
        engine.apply(draft, None, true, false, now).unwrap();
    };
    assert!(matches!(handle.change(apply).await, Err(Unavailable::Unstored(why)) if why == "no space left"));
    let stopped_at = handle.read(|_, now| now.up).await.unwrap();
    assert!(matches!(handle.change(record("refused")).await, Err(Unavailable::Refused(_))));
    handle.observe(record("reported")).await.unwrap();
    let (up, trouble) = handle.read(|engine, now| (now.up, engine.world.seen.store_trouble.clone())).await.unwrap();
    assert_eq!((up, trouble.as_deref()), (stopped_at, Some("no space left")));
    assert_eq!(stored_events(&handle).await, ["before"]);
    assert_eq!(effects.try_iter().count(), 0);

    fails.store(false, Ordering::SeqCst);
    handle.change(record("after")).await.unwrap();
    let recovered = "the store works again, after: no space left";
    assert_eq!(stored_events(&handle).await, ["before", "caught", "reported", recovered, "after"]);
    assert!(matches!(effects.try_recv(), Ok(Effect::Collect { .. })));
    handle.stop().await;
    thread.join().unwrap().unwrap();
}
