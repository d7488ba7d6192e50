//! Thousands of agents in one process, each with its own key, sockets and connection, and the agent's own link and
//! reconcile code. Their hosts are directories, best on a tmpfs. It prints a line when all have taken a revision.
//!
//! usage: MUSTER_JOIN=TOKEN fleet-simulator whole|links AGENT_BINARY DIRECTORY FIRST COUNT
//!
//! With `links`, each node runs only the link, and says at once that it has applied what it is sent.
#![allow(clippy::unwrap_used, reason = "a panic is how a simulation fails")]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use muster_agent::facts::{Sampler, facts};
use muster_agent::layout::Layout;
use muster_agent::link::{Event, Link, LinkState, Reports};
use muster_agent::membership::{self, Identity};
use muster_agent::record::Record;
use muster_shared::blob::Hash;
use muster_shared::report::{Address, Facts, Received, ResourceState, ResourceStatus, Status};
use muster_shared::stamp::Stamp;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::{LocalSet, spawn_local};

/// As often as a real agent sends a sample.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(30);
/// All nodes share one thread. With thousands joining at once it would be late for its own handshakes, and repeat them.
const JOINING_AT_ONCE: usize = 100;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [depth, agent, directory, first, count] = &arguments[..] else {
        panic!("usage: MUSTER_JOIN=TOKEN fleet-simulator whole|links AGENT_BINARY DIRECTORY FIRST COUNT")
    };
    let (first, count): (u32, u32) = (first.parse().unwrap(), count.parse().unwrap());
    let token = std::env::var("MUSTER_JOIN").unwrap().parse().unwrap();
    let (stamp, binary) =
        std::fs::read(agent).map(|bytes| (Stamp::of_agent(&bytes).unwrap(), Hash::of(&bytes))).unwrap();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    assert!(most > 3 * u64::from(count), "{count} agents need more than {most} file descriptors");

    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let (common, sample) = (facts(&Layout::new(Some(directory.into())), &[]), Sampler::default().sample().await);
        let settled = Rc::new(RefCell::new(BTreeMap::new()));
        let (mut fleet, places) = (Vec::new(), Arc::new(Semaphore::new(JOINING_AT_ONCE)));
        for number in first..first + count {
            let layout = Layout::simulated(Path::new(directory).join(number.to_string()));
            layout.prepare().unwrap();
            let ip = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + number).into();
            let addresses = vec![Address { interface: "eth0".into(), ip, prefix: 8 }];
            let facts = Facts { hostname: format!("simulated-{number}"), addresses, ..common.clone() };
            let reports = watch::Sender::new(Reports { facts, sample: sample.clone(), ..Reports::default() });
            if Identity::read(&layout).unwrap().is_none() {
                let (place, mut reports) = (places.clone().acquire_owned().await, reports.subscribe());
                membership::offer(&layout, &token).unwrap();
                spawn_local(async move {
                    let _ = reports.wait_for(|now| now.status.about.is_some() && now.status.busy.is_none()).await;
                    drop(place);
                });
            }
            spawn_local(announce(reports.subscribe(), settled.clone(), count));
            fleet.push(reports.clone());
            let stamp = stamp.clone();
            match depth.as_str() {
                "links" => spawn_local(async move { give_up(Ok(link_only(layout, stamp, binary, reports).await)) }),
                "whole" => {
                    spawn_local(
                        async move { give_up(muster_agent::simulation::run(layout, stamp, binary, reports).await) },
                    )
                }
                other => panic!("{other} is neither whole nor links"),
            };
        }
        let mut turns = tokio::time::interval(SAMPLE_INTERVAL / count);
        for reports in fleet.iter().cycle() {
            turns.tick().await;
            reports.send_modify(|reports| reports.sample.uptime_seconds += SAMPLE_INTERVAL.as_secs());
        }
    });
}

fn give_up(why: anyhow::Result<String>) {
    eprintln!("an agent has ended: {why:?}");
    std::process::exit(1);
}

/// `settled` counts the agents that have taken each revision.
async fn announce(mut reports: watch::Receiver<Reports>, settled: Rc<RefCell<BTreeMap<u64, u32>>>, count: u32) {
    let mut last = 0;
    while reports.changed().await.is_ok() {
        let Reports { header: Some(header), status, .. } = &*reports.borrow() else { continue };
        let is_applied = status.resources.iter().all(|resource| resource.state == ResourceState::Converged);
        if header.revision > last && status.busy.is_none() && is_applied {
            last = header.revision;
            if *settled.borrow_mut().entry(last).and_modify(|agents| *agents += 1).or_insert(1) == count {
                println!("all have revision {last}.");
            }
        }
    }
}

async fn link_only(layout: Layout, stamp: Stamp, binary: Hash, reports: watch::Sender<Reports>) -> String {
    let ((events, mut heard), state) = (mpsc::channel(1), watch::Sender::new(LinkState::Down(String::new())));
    let link = Link { layout, stamp, binary, reports: reports.subscribe(), events, state, wake: Arc::default() };
    spawn_local(async move {
        while let Some(event) = heard.recv().await {
            let Event::Desired(_, desired) = event else { continue };
            let about = Some(Received { generation: desired.header.generation, digest: desired.header.digest });
            let resources = desired.resources.iter().map(|resource| ResourceStatus {
                key: resource.key(),
                state: ResourceState::Converged,
                message: None,
                diff: None,
                repairs: 0,
            });
            let status = Arc::new(Status { about, resources: resources.collect(), ..Status::default() });
            reports.send_modify(|reports| {
                (reports.status, reports.holds, reports.header) = (status, about, Some(desired.header))
            });
        }
    });
    link.run().await
}
