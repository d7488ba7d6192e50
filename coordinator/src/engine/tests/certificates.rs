use muster_shared::blob::Hash;
use muster_shared::identity::{NodeKey, heir};
use muster_shared::wire::{Credential, Message};

use super::sim::{Sim, author, vault};
use crate::engine::{Admission, Report};
use crate::pki::{self, Authority, CHAIN, Keys, NODE_CERTIFICATE_LIFE};

const DAY: u64 = 86_400;

/// Each node has a fresh certificate of the first CA.
fn fleet(size: usize) -> Sim {
    let mut sim = Sim::converged("[pools.web]", &[("web", size)]);
    sim.act(|engine, now| engine.world.keys.update(|keys| *keys = Keys::generate(&vault(), now.wall).unwrap()));
    (0..size).for_each(|at| renew(&mut sim, at));
    sim
}

fn renew(sim: &mut Sim, at: usize) {
    let (id, session) = (sim.puppets[at].id.clone(), sim.puppets[at].session.unwrap());
    sim.act(|engine, now| {
        let credential = Credential {
            ca: engine.world.keys.current().unwrap(),
            expires_at: now.wall.as_second() + NODE_CERTIFICATE_LIFE,
        };
        engine.report(&id, session, Report::Renewed(credential), now)
    });
}

/// How many nodes have been asked to renew since the last call.
fn asked(sim: &mut Sim) -> usize {
    sim.puppets
        .iter_mut()
        .map(|puppet| std::mem::take(&mut puppet.told))
        .filter(|told| told.contains(&Message::Renew))
        .count()
}

fn pass(sim: &mut Sim, seconds: u64) {
    sim.clock += seconds;
    sim.advance(1);
}

fn rotate(sim: &mut Sim) -> Result<(), String> {
    sim.act(|engine, now| engine.rotate_ca(&author(), now)).map_err(|refusal| refusal.to_string())
}

#[test]
fn a_session_that_outlasts_its_certificate_is_asked_halfway_and_until_it_has_renewed() {
    let mut sim = fleet(1);
    for _ in 0..3 {
        let commits = sim.store.commits;
        pass(&mut sim, 182 * DAY);
        assert_eq!(asked(&mut sim), 0);
        pass(&mut sim, DAY);
        assert_eq!(asked(&mut sim), 1);
        pass(&mut sim, 60);
        assert_eq!(asked(&mut sim), 0);
        pass(&mut sim, 3600);
        assert_eq!((asked(&mut sim), sim.store.commits), (1, commits));
        renew(&mut sim, 0);
    }
}

#[test]
fn a_certificate_from_a_wrong_clock_is_replaced_once_the_clock_is_right() {
    for skew in [-20, 20].map(|years| years * NODE_CERTIFICATE_LIFE) {
        let mut sim = fleet(1);
        for skew in [skew, 0] {
            sim.skew = skew;
            pass(&mut sim, 1);
            sim.act(|_, _| ());
            assert_eq!(asked(&mut sim), 1);
            renew(&mut sim, 0);
        }
    }
}

#[test]
fn after_years_a_key_still_gets_a_certificate_unless_its_node_was_removed() {
    let mut sim = fleet(2);
    sim.puppets.iter_mut().for_each(|puppet| puppet.powered = false);
    sim.advance(1);
    sim.act(|engine, now| engine.remove("web-2", false, &author(), now)).unwrap();
    pass(&mut sim, 3000 * DAY);
    sim.restart();
    let [kept, removed] =
        [0, 1].map(|at| sim.puppets[at].key).map(|key| sim.act(|engine, now| engine.join(key, None, "", now)));
    assert_eq!(kept, Admission::Admitted(sim.node("web-1").id.clone()));
    assert!(matches!(removed, Admission::Dismissed(_)));
}

#[test]
fn a_rotation_is_one_write_that_leaves_no_old_key_and_reaches_the_nodes_in_batches() {
    let mut sim = fleet(60);
    let sealed_key = |sim: &Sim| {
        serde_json::from_slice::<serde_json::Value>(&sim.store.records[pki::RECORD]).unwrap()["ca_key"].to_string()
    };
    let (old_key, commits) = (sealed_key(&sim), sim.store.commits);
    rotate(&mut sim).unwrap();
    assert_eq!(sim.store.commits, commits + 1);
    assert!(sim.store.records.values().all(|record| !String::from_utf8_lossy(record).contains(&old_key)));
    assert_eq!(asked(&mut sim), 50);
    sim.advance(1);
    assert_eq!(asked(&mut sim), 10);
    assert_eq!(sim.engine.world.seen.presence.len(), 60);
}

#[test]
fn a_rotation_that_would_strand_a_node_is_refused() {
    let mut sim = fleet(2);
    for _ in 1..CHAIN {
        rotate(&mut sim).unwrap();
        renew(&mut sim, 0);
    }
    assert!(rotate(&mut sim).unwrap_err().starts_with("web-2 has missed 6 rotations"));
    assert_eq!(sim.engine.world.keys.authorities.len(), CHAIN);
    renew(&mut sim, 1);
    rotate(&mut sim).unwrap();
}

#[test]
fn a_node_follows_only_an_unbroken_line_of_signatures() {
    let (vault, at) = (vault(), jiff::Timestamp::UNIX_EPOCH);
    let first = Keys::generate(&vault, at).unwrap();
    let third = || first.rotated(&vault, at).unwrap().rotated(&vault, at).unwrap();
    let (ours, fork) = (third(), third());
    let node = "0123456789ab".parse().unwrap();
    let joined = Authority::open(&ours, &vault).unwrap().certify(node, NodeKey::generate().unwrap().public()).unwrap();
    assert_eq!(pki::certified_node(&joined.certificate), Some(joined.node));

    let (line, pin) = (joined.authorities, first.current().unwrap());
    assert!(ours.authorities.iter().all(|ca| heir(ca.fingerprint(), &line) == ours.current()));
    assert_eq!(heir(Hash([1; 32]), &line), None);
    assert_eq!(heir(pin, &[line[0].clone(), line[2].clone()]), None);
    assert_eq!(heir(pin, &[line[0].clone(), line[1].clone(), fork.authorities[2].certificate.clone()]), None);
    for length in 0..line[1].len() {
        assert_eq!(heir(pin, &[line[0].clone(), line[1][..length].to_vec()]), None);
    }
}
