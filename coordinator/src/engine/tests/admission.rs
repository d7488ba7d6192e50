use muster_shared::report::Facts;
use muster_shared::wire::{Dismissal, Message};

use super::sim::{Sim, author};
use crate::engine::{Admission, Report};
use crate::plan::standing::Stage;
use crate::world::{EventKind, Token};

const FLEET: &str =
    "[pools.web]\n[[files]]\npath = '/etc/app'\ntemplate = 'app.j2'\n--- app.j2\n{{ pools.web | length }}";

fn refusal<T: std::fmt::Debug>(admission: Admission<T>) -> String {
    let Admission::Refused(refusal) = admission else { panic!("{admission:?}") };
    refusal.reason
}

#[test]
fn a_token_expires_counts_its_uses_and_can_be_revoked() {
    let mut sim = Sim::converged(FLEET, &[]);
    let mut attempt = |prepare: fn(&mut Sim, muster_shared::token::Secret)| {
        let (secret, key) = (sim.token("web", |request| request.ttl_seconds = 60), sim.fresh_key());
        prepare(&mut sim, secret);
        refusal(sim.act(|engine, now| engine.join(key, Some(secret), "", now)))
    };
    assert!(attempt(|sim, _| sim.advance(60)).contains("expired"));
    assert!(attempt(|sim, secret| sim.join_with(secret, "", "x86_64").powered = false).contains("used up"));
    let revoke = |sim: &mut Sim, secret: muster_shared::token::Secret| {
        sim.act(|engine, now| engine.revoke_token(&Token::id(&secret.hash()), &author(), now)).unwrap();
    };
    assert!(attempt(revoke).contains("revoked"));
}

#[test]
fn a_join_whose_answer_was_lost_is_repeated_after_a_restart_and_past_the_tokens_end() {
    let mut sim = Sim::converged(FLEET, &[]);
    let (secret, key) = (sim.token("web", |request| request.ttl_seconds = 5), sim.fresh_key());
    let first = sim.act(|engine, now| engine.join(key, Some(secret), "shop", now));
    sim.restart();
    sim.advance(10);
    assert!(matches!(first, Admission::Admitted(_)));
    assert_eq!(sim.act(|engine, now| engine.join(key, Some(secret), "shop", now)), first);
    assert_eq!(sim.engine.world.nodes.len(), 1);
}

#[test]
fn a_node_that_needs_approval_gets_nothing_and_is_in_nobodys_config() {
    let mut sim = Sim::converged(FLEET, &[("web", 1)]);
    let secret = sim.token("web", |request| (request.needs_approval, request.name) = (true, "shop-17".parse().ok()));
    sim.join_with(secret, "whatever", "x86_64");
    sim.advance(5);
    assert_eq!(sim.standing("shop-17").stage, Stage::Unapproved);
    assert_eq!((sim.puppet("shop-17").received, sim.puppet("web-1").app.as_str()), (0, "1"));

    sim.act(|engine, now| engine.approve("Shop-17", &author(), now)).unwrap();
    sim.advance(5);
    assert!(sim.puppets.iter().all(|puppet| puppet.app == "2"));
}

#[test]
fn a_removed_node_is_told_so_now_or_whenever_it_calls() {
    let mut sim = Sim::converged(FLEET, &[("web", 3)]);
    sim.puppet("web-2").powered = false;
    sim.advance(1);
    sim.act(|engine, now| engine.remove("web-1", false, &author(), now)).unwrap();
    sim.act(|engine, now| engine.remove("web-2", true, &author(), now)).unwrap();
    assert_eq!(sim.puppets[0].dismissed, Some(Dismissal { keep_files: false }));

    sim.restart();
    sim.puppets[1].powered = true;
    sim.advance(5);
    assert_eq!(sim.puppets[1].dismissed, Some(Dismissal { keep_files: true }));
    assert_eq!(sim.puppet("web-3").app, "1");
}

#[test]
fn a_key_that_the_coordinator_never_knew_is_refused_and_not_dismissed() {
    let mut sim = Sim::converged(FLEET, &[]);
    let key = sim.fresh_key();
    assert_eq!(
        refusal(sim.act(|engine, now| engine.join(key, None, "", now))),
        "the coordinator does not know this node"
    );
}

#[test]
fn an_idle_fleet_writes_nothing_and_a_join_reaches_only_those_that_read_its_pool() {
    let fleet = "[pools.web]\n[pools.db]\n[pools.lb]\n[[files]]\npools = 'lb'\npath = '/etc/app'\ntemplate = 'app.j2'\n\
                 --- app.j2\n{% for n in pools.web %}{{ n.name }}={{ n.address }} {% endfor %}";
    let mut sim = Sim::converged(fleet, &[("web", 1), ("db", 1), ("lb", 1)]);
    let commits = sim.store.commits;
    sim.advance(1000);
    assert_eq!(sim.store.commits, commits);

    sim.puppets.iter_mut().for_each(|puppet| puppet.received = 0);
    sim.join("web", "x86_64");
    sim.advance(5);
    assert_eq!(sim.names(|puppet| puppet.received > 0), ["lb-1", "web-2"]);
    assert_eq!(sim.puppet("lb-1").app, "web-1=10.0.0.1 web-2=10.0.0.4 ");
}

#[test]
fn what_a_node_says_cannot_add_a_line_or_an_escape_to_anothers_config() {
    let mut sim = Sim::converged(&FLEET.replace("| length", "| map(attribute='facts.os') | join"), &[("web", 2)]);
    let (id, session) = (sim.puppets[0].id.clone(), sim.puppets[0].session.unwrap());
    let report = Report::Facts(Facts { os: "Debian\nroot ALL\x1b[2J".into(), ..Facts::default() }).tamed();
    sim.act(|engine, now| engine.report(&id, session, report, now));
    sim.advance(3);
    assert_eq!(sim.puppet("web-2").app, "Debian root ALL\\u{1b}[2J");
}

#[test]
fn the_audit_trail_is_bounded_and_noise_does_not_push_out_what_people_did() {
    let mut sim = Sim::converged(FLEET, &[]);
    let now = sim.now();
    (0..12_000).for_each(|_| sim.engine.world.record(now, EventKind::Check, None, None, "flap"));
    let events = &sim.engine.world.events;
    assert!((5000..5600).contains(&events.len()), "{}", events.len());
    assert!(events.values().any(|event| event.kind == EventKind::Revision && event.author == Some(author())));
}

#[test]
fn a_reinstalled_machine_is_the_same_node_and_the_old_key_is_dismissed() {
    let mut sim = Sim::converged(FLEET, &[("web", 3)]);
    let before = sim.node("web-2").clone();
    let secret = sim.token("web", |request| (request.name, request.replace) = (Some(before.name.clone()), true));
    sim.advance(5);
    assert_eq!(sim.puppets[1].dismissed, None, "the token alone changes nothing");

    let key = sim.join_with(secret, "localhost", "x86_64").key;
    assert_eq!(sim.puppets[1].dismissed, Some(Dismissal { keep_files: false }));
    sim.restart();
    sim.advance(5);
    let after = sim.node("web-2");
    assert_eq!((&after.id, after.index, after.serial, after.key), (&before.id, 2, before.serial, Some(key)));
    assert_eq!((sim.standing("web-2").stage, sim.puppets[3].app.as_str()), (Stage::Converged, "3"));
    let old = sim.act(|engine, now| engine.join(before.key.unwrap(), None, "", now));
    assert!(matches!(old, Admission::Dismissed(_)));
}

#[test]
fn every_node_of_a_large_fleet_is_told_once_in_each_session_to_spread_its_return() {
    let mut sim = Sim::converged("[pools.web]", &[("web", 1)]);
    let times_told = |sim: &mut Sim| {
        sim.advance(2);
        let is_spread = |message: &&Message| matches!(message, Message::Spread(1024));
        Vec::from_iter(sim.puppets.iter().map(|puppet| puppet.told.iter().filter(is_spread).count()))
    };
    let (secret, keys) = (sim.token("web", |request| request.uses = 510), [(); 510].map(|()| sim.fresh_key()));
    sim.act(|engine, now| keys.map(|key| engine.join(key, Some(secret), "", now)));
    assert_eq!(times_told(&mut sim), [0]);
    sim.join("web", "x86_64");
    assert_eq!(times_told(&mut sim), [1, 1]);
    sim.restart();
    assert_eq!(times_told(&mut sim), [2, 2]);
}
