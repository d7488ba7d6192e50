use muster_shared::blob::Hash;
use muster_shared::token::Secret;
use muster_shared::wire::Message;

use super::sim::{Sim, author};
use crate::api::identity::{clock_problem, warnings};
use crate::engine::{Admission, Report};
use crate::world::{ApiToken, Role};

const CHECK: &str = "restart = 'app'\n[[checks]]\nname = 'app'\ntcp = '127.0.0.1:80'";
const YEAR: i64 = 31_556_952;

fn is_good(sim: &mut Sim, secret: Secret) -> bool {
    let key = sim.fresh_key();
    matches!(sim.act(|engine, now| engine.join(key, Some(secret), "", now)), Admission::Admitted(_))
}

fn warned(sim: &Sim, name: &str) -> String {
    let node = sim.node(name);
    warnings(node, Some(sim.engine.world.seen.presence[&node.id].clock_offset)).concat()
}

#[test]
fn a_token_lasts_its_hour_wherever_the_clock_jumps_to() {
    for (before, after) in [(0, 30 * YEAR), (0, -30 * YEAR), (30 * YEAR, 0), (0, 3600)] {
        let mut sim = Sim::converged("[pools.web]", &[]);
        sim.skew = before;
        let secret = sim.token("web", |request| request.uses = 9);
        sim.skew = after;
        sim.advance(3590);
        assert!(is_good(&mut sim, secret));
        sim.restart();
        sim.advance(10);
        assert!(!is_good(&mut sim, secret));
    }
}

#[test]
fn an_api_token_lasts_its_hour_wherever_the_clock_jumps_to() {
    for skew in [30 * YEAR, -30 * YEAR] {
        let (mut sim, hash) = (Sim::converged("[pools.web]", &[]), Hash([1; 32]));
        sim.act(|engine, now| {
            let expires_at = Some(now.wall + jiff::SignedDuration::from_hours(1));
            let token = ApiToken { hash, role: Role::Read, author: author(), created_at: now.wall, expires_at };
            engine.add_api_token("ci".parse().unwrap(), token, now).unwrap();
        });
        sim.skew = skew;
        sim.advance(3590);
        assert!(sim.engine.world.api_token(hash, sim.now()).is_ok());
        sim.advance(20);
        assert!(sim.engine.world.api_token(hash, sim.now()).is_err());
    }
}

#[test]
fn a_clock_that_is_set_back_while_the_coordinator_is_down_voids_its_tokens() {
    let mut sim = Sim::converged("[pools.web]", &[]);
    let secret = sim.token("web", |request| request.uses = 9);
    sim.skew = -30 * YEAR;
    sim.restart();
    sim.restart();
    assert!(!is_good(&mut sim, secret));
    sim.skew = 0;
    assert!(!is_good(&mut sim, secret));
    assert_eq!(sim.trail().matches("the coordinator's clock was set back by 30 years").count(), 1);
}

#[test]
fn a_start_with_a_clock_that_is_behind_revives_no_api_token_and_spares_those_that_never_expire() {
    let (mut sim, brief, lasting) = (Sim::converged("[pools.web]", &[]), Hash([1; 32]), Hash([2; 32]));
    for (name, hash, seconds) in [("brief", brief, Some(100)), ("lasting", lasting, None)] {
        sim.act(|engine, now| {
            let expires_at = seconds.map(|seconds: i64| now.wall + jiff::SignedDuration::from_secs(seconds));
            let token = ApiToken { hash, role: Role::Read, author: author(), created_at: now.wall, expires_at };
            engine.add_api_token(name.parse().unwrap(), token, now).unwrap();
        });
    }
    sim.advance(200);
    sim.skew = -30 * YEAR;
    sim.restart();
    sim.skew = 0;
    sim.advance(1);
    assert!(sim.engine.world.api_token(brief, sim.now()).is_err());
    assert!(sim.engine.world.api_token(lasting, sim.now()).is_ok());
}

#[test]
fn a_soak_and_a_rollout_take_no_notice_of_the_clock() {
    let fleet = |text| {
        format!("[rollout]\nsoak = '60s'\n[pools.web]\n[[files]]\npath = '/etc/app'\ncontent = '{text}'\n{CHECK}")
    };
    let [steady, forward, back] = [0, 30 * YEAR, -30 * YEAR].map(|skew| {
        let mut sim = Sim::converged(&fleet("old"), &[("web", 3)]);
        sim.apply(&fleet("new"));
        sim.advance(10);
        sim.skew = skew;
        sim.until("the end of the rollout", |sim| !sim.state().is_open())
    });
    assert!(steady > 50);
    assert_eq!((forward, back), (steady, steady));
}

#[test]
fn a_lone_wrong_clock_is_the_nodes_and_one_that_most_disagree_with_is_the_coordinators() {
    let mut sim = Sim::converged("[pools.web]", &[("web", 3)]);
    let set_clock = |sim: &mut Sim, seconds: fn(i64) -> i64| {
        let (id, session) = (sim.puppets[0].id.clone(), sim.puppets[0].session.unwrap());
        sim.act(|engine, now| engine.report(&id, session, Report::Clock(seconds(now.wall.as_second())), now));
    };
    set_clock(&mut sim, |now| now + 7200);
    assert_eq!(warned(&sim, "web-1"), "wrong clock: it is 2 h ahead of the coordinator's");
    assert_eq!((warned(&sim, "web-2").as_str(), clock_problem(&sim.engine.world)), ("", None));
    set_clock(&mut sim, |_| i64::MIN);
    assert!(warned(&sim, "web-1").contains("years behind"));

    sim.skew = -20 * YEAR;
    let now = sim.act(|_, now| now.wall.as_second());
    let problem = clock_problem(&sim.engine.world).unwrap();
    assert_eq!(problem, "the coordinator's clock is wrong: it is 20 years behind that of 2 of 3 online nodes");
    assert_eq!(sim.puppets[1].told, [Message::Clock(now)]);

    sim.skew = 0;
    sim.act(|_, _| ());
    assert_eq!((warned(&sim, "web-2").as_str(), clock_problem(&sim.engine.world)), ("", None));
}
