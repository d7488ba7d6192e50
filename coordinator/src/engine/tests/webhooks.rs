//! What webhooks are told, and when.

use std::time::Duration;

use muster_shared::names::NodeId;

use super::sim::{Sim, author};
use crate::engine::Undelivered;
use crate::world::{News, Node, RolloutState};

const HOOK: &str = "[webhooks.ops]\nurl = 'https://127.0.0.1/hush'\n";
const FRONT: &str = "[pools.lb]\n[vips.front]\npool = 'lb'\naddress = '10.0.0.100/24'\n";

fn gist(news: &News) -> String {
    match news {
        News::RolloutHalted { revision, node, .. } => format!("{revision} halted at {node}"),
        News::VipFailover { count: 1, failovers } => format!("{} to {}", failovers[0].from, failovers[0].to),
        News::VipFailover { count, .. } => format!("{count} failovers"),
        News::NodeLost { count, nodes } => format!("{count} lost from {}", nodes[0].name),
        News::NodeBack { count, nodes } => format!("{count} back from {}", nodes[0].name),
        News::Test { .. } => "test".to_owned(),
    }
}

/// Lets time pass with a receiver that answers so. Gives each request, with the second at which it came.
fn receive(sim: &mut Sim, seconds: u64, answer: &Result<(), Undelivered>) -> Vec<(u64, String)> {
    let mut requests = Vec::new();
    for second in 1..=seconds {
        sim.advance(1);
        while let Some(job) = sim.posts.pop() {
            requests.push((second, gist(&job.notice.news)));
            sim.act(|engine, now| engine.webhook_answered(&job.notice, answer.clone(), now));
        }
    }
    requests
}

fn heard(sim: &mut Sim, seconds: u64) -> Vec<String> {
    receive(sim, seconds, &Ok(())).into_iter().map(|(_, gist)| gist).collect()
}

fn down() -> Undelivered {
    Undelivered { why: "no answer".into(), ..Undelivered::default() }
}

fn halt(sim: &mut Sim) -> u64 {
    let revision = sim.apply(&format!("{HOOK}[pools.web]\n[[files]]\npath = '/etc/app'\ncontent = 'invalid'"));
    assert_eq!(sim.settle(), RolloutState::Halted);
    revision
}

#[test]
fn a_node_is_lost_once_and_back_once_whatever_restarts_and_each_webhook_has_its_own_patience() {
    let pager = "[webhooks.pager]\nurl = 'https://127.0.0.1/p'\nlost_after = '10m'\nevents = 'node_lost'\n";
    let mut sim = Sim::converged(&format!("{HOOK}{pager}[pools.web]"), &[("web", 3)]);
    sim.puppet("web-1").powered = false;
    assert!(heard(&mut sim, 50).is_empty());
    sim.puppet("web-1").powered = true;
    sim.restart();
    assert!(heard(&mut sim, 200).is_empty());

    sim.puppet("web-2").powered = false;
    assert_eq!(receive(&mut sim, 700, &Ok(())), [61, 601].map(|at| (at, "1 lost from web-2".to_owned())));
    sim.restart();
    assert!(heard(&mut sim, 100).is_empty());
    let commits = sim.store.commits;
    assert!(heard(&mut sim, 700).is_empty() && sim.store.commits == commits);
    sim.puppet("web-2").powered = true;
    assert_eq!(heard(&mut sim, 100), ["1 back from web-2"]);
    assert!(sim.engine.world.missed_nodes.is_empty() && sim.engine.world.notices.is_empty());

    // It went while no coordinator ran, so it is unknown for 30 s before it is even offline.
    sim.puppet("web-3").powered = false;
    sim.restart();
    assert_eq!(receive(&mut sim, 100, &Ok(())), [(90, "1 lost from web-3".to_owned())]);
}

#[test]
fn a_whole_site_that_goes_and_comes_back_makes_three_notices() {
    let mut sim = Sim::converged(&format!("{HOOK}[pools.web]"), &[("web", 120)]);
    let in_batches = |sim: &mut Sim, powered| {
        let mut all = Vec::new();
        for batch in 0..12 {
            sim.puppets[batch * 10..][..10].iter_mut().for_each(|puppet| puppet.powered = powered);
            all.extend(heard(sim, 1));
        }
        [all, heard(sim, 80)].concat()
    };
    assert_eq!(in_batches(&mut sim, false), ["120 lost from web-1"]);
    assert_eq!(in_batches(&mut sim, true), ["1 back from web-1", "119 back from web-2"]);
}

#[test]
fn ten_thousand_nodes_that_go_within_seconds_make_one_small_notice_and_no_second_after_a_restart() {
    let mut sim = Sim::converged(&format!("{HOOK}[pools.web]"), &[("web", 1)]);
    let model = sim.node("web-1").clone();
    let node = |index: u32| {
        let (id, name) = (format!("{index:012x}").parse::<NodeId>().unwrap(), format!("web-{index}").parse().unwrap());
        Node { id, name, index, key: None, ..model.clone() }
    };
    for first in (2..10_002).step_by(2000) {
        sim.act(|engine, now| {
            for node in (first..first + 2000).map(node) {
                let id = node.id.clone();
                engine.replace_node(&id, Some(node));
                engine.mark_absent(&id, "its link timed out", false, now);
            }
        });
        sim.advance(3);
    }
    sim.until("a notice", |sim| !sim.posts.is_empty());
    assert!(serde_json::to_vec(&sim.posts[0].notice).unwrap().len() < 16 << 10);
    assert_eq!(heard(&mut sim, 70), ["10000 lost from web-2"]);
    sim.restart();
    assert!(heard(&mut sim, 100).is_empty());
}

#[test]
fn planned_work_is_no_news_until_it_fails_and_a_dead_holder_is() {
    let mut sim = Sim::converged(&format!("{HOOK}{FRONT}"), &[("lb", 3)]);
    assert_eq!((heard(&mut sim, 60).len(), sim.holders_of("front")), (0, vec!["lb-1".to_owned()]));
    sim.act(|engine, now| engine.drain("lb-1", &author(), now)).unwrap();
    sim.until("the handover", |sim| sim.holders_of("front") == ["lb-2"]);
    sim.puppet("lb-1").powered = false;
    assert!(heard(&mut sim, 300).is_empty());
    sim.puppet("lb-1").powered = true;
    sim.advance(5);
    sim.act(|engine, now| engine.undrain("lb-1", &author(), now)).unwrap();

    let holder = [sim.node("lb-2").id.clone()];
    sim.act(|engine, now| engine.reboot(&holder, &author(), now)).unwrap();
    assert!(heard(&mut sim, 800).is_empty() && !sim.puppet("lb-2").powered, "{}", sim.trail());
    assert_eq!(heard(&mut sim, 300), ["1 lost from lb-2"], "{}", sim.trail());

    assert_eq!(sim.holders_of("front"), ["lb-1"]);
    sim.puppet("lb-1").powered = false;
    assert_eq!(heard(&mut sim, 5), ["lb-1 to lb-3"]);
    assert_eq!(sim.engine.world.seen.tally.failovers.get(), 1);
}

#[test]
fn a_hand_written_vip_that_flaps_is_summed_up_and_two_masters_or_a_return_after_a_drain_are_no_failover() {
    let mut sim = Sim::converged(&format!("{HOOK}[pools.lb]"), &[("lb", 2)]);
    let hold = |sim: &mut Sim, first, second| {
        (sim.puppet("lb-1").vrrp, sim.puppet("lb-2").vrrp) = (Some((7, first)), Some((7, second)));
        heard(sim, 2)
    };
    assert!(hold(&mut sim, false, true).is_empty() && hold(&mut sim, true, true).is_empty());
    // lb-1 calls first, and seems to be the only master for a moment.
    sim.restart();
    assert!(heard(&mut sim, 60).is_empty() && hold(&mut sim, false, true).is_empty());

    sim.act(|engine, now| engine.drain("lb-2", &author(), now)).unwrap();
    assert!(hold(&mut sim, true, false).is_empty());
    sim.act(|engine, now| engine.undrain("lb-2", &author(), now)).unwrap();
    assert!(hold(&mut sim, false, true).is_empty());

    let flaps: Vec<_> = (0..10).flat_map(|turn| hold(&mut sim, turn % 2 == 0, turn % 2 == 1)).collect();
    assert_eq!([flaps, heard(&mut sim, 100)].concat(), ["lb-2 to lb-1", "9 failovers"]);
}

#[test]
fn a_notice_is_repeated_ever_more_slowly_and_outlives_its_coordinator() {
    let mut sim = Sim::converged("[pools.web]", &[("web", 1)]);
    let revision = halt(&mut sim);
    let id = sim.posts[0].notice.id.clone();
    let tries: Vec<_> = receive(&mut sim, 1200, &Err(down())).into_iter().map(|(at, _)| at).collect();
    assert_eq!(tries, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 812, 1112]);
    let problems: Vec<_> = sim.engine.webhook_problems().collect();
    assert!(problems[0].starts_with("webhook ops fails, with 1 queued: no answer"), "{problems:?}");

    sim.restart();
    assert_eq!(sim.posts[0].notice.id, id);
    let busy = Undelivered { retry_after: Some(Duration::from_secs(50)), ..down() };
    assert_eq!(receive(&mut sim, 40, &Err(busy)).len(), 1);
    assert_eq!(receive(&mut sim, 100, &Ok(())), [(11, format!("{revision} halted at web-1"))]);
    assert_eq!(sim.engine.webhook_problems().count(), 0);
    assert!(sim.trail().contains("webhook ops works again") && !sim.trail().contains("hush"));
}

#[test]
fn a_queue_gives_up_what_is_refused_too_many_too_old_or_for_nobody() {
    let mut sim = Sim::converged(&format!("{HOOK}[pools.web]"), &[("web", 1)]);
    let (name, node) = ("ops".parse().unwrap(), sim.node("web-1").name.clone());
    sim.act(|engine, now| (0..101).for_each(|revision| engine.announce_halt(revision, &node, "why", now)));
    let refused = receive(&mut sim, 900, &Err(Undelivered { is_refused: true, ..down() }));
    assert_eq!(
        (&*refused[0].1, &*refused[9].1, &*refused[10].1),
        ("1 halted at web-1", "1 halted at web-1", "2 halted at web-1")
    );
    assert_eq!(sim.engine.queued_for(&name).count(), 99);

    sim.clock += 86_400;
    assert!(heard(&mut sim, 10).is_empty());
    for why in ["its queue is full", "the receiver refuses it", "it is a day old"] {
        assert!(sim.trail().contains(why), "{why}");
    }
    halt(&mut sim);
    sim.apply("[pools.web]");
    assert!(sim.engine.world.notices.is_empty() && sim.engine.webhook_problems().count() == 0);
}

#[test]
fn a_node_that_flaps_while_the_receiver_is_down_pushes_no_halt_out_of_the_queue() {
    let mut sim = Sim::converged(&format!("{HOOK}[pools.web]"), &[("web", 1)]);
    let node = sim.node("web-1").name.clone();
    sim.act(|engine, now| engine.announce_halt(7, &node, "why", now));
    for turn in 0..120 {
        sim.puppet("web-1").powered = turn % 2 == 1;
        receive(&mut sim, 70, &Err(down()));
    }
    let all = heard(&mut sim, 400);
    assert_eq!((all.len(), &*all[0], &*all[99]), (100, "7 halted at web-1", "1 back from web-1"));
}
