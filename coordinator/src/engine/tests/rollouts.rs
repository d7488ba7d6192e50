use muster_shared::desired::Resource;
use muster_shared::names::NodeId;

use super::puppet::Puppet;
use super::sim::{Sim, author, binary};
use crate::engine::Proposal;
use crate::plan::standing::Stage;
use crate::world::RolloutState::*;
use crate::world::STRANDED_GRACE;

const CHECK: &str = "[[checks]]\nname = 'app'\ntcp = '127.0.0.1:80'\n";

fn plain(app: &str) -> String {
    format!("[pools.web]\n[pools.db]\n[[files]]\npath = '/etc/app'\ncontent = '{app}'\n")
}

fn watched(app: &str) -> String {
    format!("{}restart = 'app'\n{CHECK}", plain(app))
}

fn web(count: usize) -> Sim {
    Sim::converged(&watched("old"), &[("web", count)])
}

fn ever_had(sim: &Sim, app: &str) -> Vec<String> {
    sim.names(|puppet| puppet.history.iter().any(|text| text == app))
}

fn all_have(sim: &Sim, app: &str) -> bool {
    sim.puppets.iter().all(|puppet| puppet.app == app)
}

fn message(sim: &Sim) -> String {
    sim.engine.world.latest().unwrap().1.message.clone().unwrap()
}

#[test]
fn a_change_goes_out_in_growing_waves_that_each_soak() {
    let mut sim = web(20);
    let revision = sim.apply(&watched("new"));
    sim.advance(5);
    assert_eq!(sim.waits_for(), "wave 1 soaks for 6 s more");
    assert_eq!(sim.standing("web-2").stage, Stage::Queued);

    assert_eq!(sim.until("the end", |sim| sim.state() == Done), 3 * 11 - 5);
    assert_eq!(sim.waves(revision)[..2], ["web-1", "web-2, web-3"]);
    assert!(all_have(&sim, "new"));
}

#[test]
fn a_plain_file_with_nothing_to_watch_does_not_soak() {
    let mut sim = Sim::converged(&plain("old"), &[("web", 20)]);
    sim.apply(&plain("new"));
    assert!(sim.until("the end", |sim| sim.state() == Done) <= 3);
}

#[test]
fn each_kind_of_failure_stops_at_the_canary_and_is_taken_back() {
    for (app, cause) in [
        ("breaks", "web-1: check app fails: refused"),
        ("invalid", "web-1: file:/etc/app failed: line 1 is wrong"),
        ("cuts", "web-1: it went silent after it was given the change (its link timed out)"),
    ] {
        let mut sim = web(5);
        let revision = sim.apply(&watched(app));
        assert_eq!((sim.settle(), message(&sim)), (Halted, cause.to_owned()));
        sim.advance(120);
        assert_eq!(sim.waves(revision), ["web-1"]);
        assert!(all_have(&sim, "old"));
        assert_eq!(sim.node("web-1").revision, 1);
        assert_eq!(sim.standing("web-1").stage, Stage::Failed, "a rollback is no success");
    }
}

/// The canary has the change, and is switched off before the engine has heard of that.
fn with_a_silent_canary(mut sim: Sim) -> (Sim, NodeId, u64) {
    sim.apply(&watched("new"));
    sim.advance(3);
    let canary = sim.puppet("web-1");
    canary.powered = false;
    let (id, session) = (canary.id.clone(), canary.session.take().unwrap());
    (sim, id, session)
}

#[test]
fn a_node_whose_coordinator_is_lost_halts_a_rollout_only_once_it_has_been_offline_for_long_enough() {
    for (away, end) in [(28, Done), (32, Halted)] {
        let (mut sim, id, session) = with_a_silent_canary(web(2));
        let lost_at = sim.now().up;
        sim.act(|engine, now| engine.lose_sight_of(&id, session, now));
        sim.advance(STRANDED_GRACE.as_secs());
        assert!(sim.waits_for().contains("its coordinator was lost"), "{}", sim.waits_for());
        sim.act(|engine, now| engine.stop_waiting_for(&id, lost_at, "its coordinator stopped", now));
        sim.advance(away - STRANDED_GRACE.as_secs());
        sim.puppet("web-1").powered = true;
        assert_eq!(sim.settle(), end);
    }
}

#[test]
fn a_rollout_allows_for_the_pause_that_a_node_of_a_large_fleet_was_told_to_make() {
    for (strangers, halts) in [(0, true), (1024, false)] {
        let mut sim = web(2);
        let secret = sim.token("db", |request| request.uses = 1024);
        let keys = Vec::from_iter((0..strangers).map(|_| sim.fresh_key()));
        sim.act(|engine, now| keys.into_iter().for_each(|key| drop(engine.join(key, Some(secret), "", now))));
        let (mut sim, id, session) = with_a_silent_canary(sim);
        sim.act(|engine, now| engine.disconnect(&id, session, "its link timed out", false, now));
        sim.advance(11);
        assert_eq!(sim.state() != Running, halts, "{:?}", sim.state());
    }
}

#[test]
fn a_failure_in_a_later_wave_takes_the_earlier_ones_back_too() {
    let mut sim = Sim::converged(&watched("old"), &[("db", 6), ("web", 6)]);
    sim.apply(&watched("breaks@web"));
    assert_eq!(sim.settle(), Halted);
    assert_eq!(ever_had(&sim, "breaks@web"), ["db-1", "web-1"], "a pool has a canary of its own");
    assert!(all_have(&sim, "old"));
}

#[test]
fn a_fault_that_is_slower_than_the_soak_halts_the_rollout_once_it_shows() {
    for spoil in [|puppet: &mut Puppet| puppet.sick = true, |puppet: &mut Puppet| puppet.powered = false] {
        let mut sim = web(5);
        sim.apply(&watched("new"));
        sim.advance(15);
        spoil(sim.puppet("web-1"));
        assert_eq!((sim.settle(), ever_had(&sim, "new").len()), (Halted, 2));
        assert!(message(&sim).starts_with("web-1: "));
    }
}

#[test]
fn a_file_that_failed_before_excuses_its_next_failure_only_where_others_have_proved_the_change() {
    let mut sim = Sim::converged(&watched("invalid one"), &[("web", 3)]);
    let revision = sim.apply(&watched("invalid two"));
    assert_eq!((sim.settle(), sim.waves(revision)), (Halted, vec!["web-1".to_owned()]));
    assert!(sim.engine.world.latest().unwrap().1.unrecovered.contains_key("web-1"));
}

#[test]
fn a_machine_that_joins_in_mid_rollout_is_not_touched_if_its_pool_now_only_reports() {
    let mut sim = web(2);
    sim.apply(&watched("new").replace("[pools.db]", "[pools.db]\nenforce = false"));
    sim.join("db", "x86_64");
    sim.settle();
    assert_eq!(sim.puppet("db-1").history, [""; 0]);

    sim.apply(&watched("new"));
    sim.settle();
    assert_eq!(sim.puppet("db-1").history, ["new"]);
}

#[test]
fn a_live_input_restarts_vrrp_peers_one_at_a_time_and_the_master_last() {
    let fleet = "[pools.web]\n[pools.db]\n[[files]]\npools = 'web'\npath = '/etc/app'\ntemplate = 't'\nrestart = 'app'\n--- t\n{{ pools.db | length }}";
    let mut sim = Sim::converged(fleet, &[("web", 3)]);
    sim.puppets.iter_mut().enumerate().for_each(|(at, puppet)| (puppet.vrrp, puppet.latency) = (Some((1, at == 0)), 3));
    sim.advance(1);
    sim.join("db", "x86_64");
    sim.until("all to have it", |sim| {
        assert!(sim.puppets[..3].iter().filter(|puppet| puppet.is_in_flight()).count() <= 1);
        sim.puppets[0].app == "1"
    });
    assert!(sim.puppets[..3].iter().all(|puppet| puppet.app == "1"));
}

#[test]
fn a_fix_does_not_wait_for_a_wave_that_is_stuck() {
    let mut sim = web(2);
    sim.puppet("web-1").latency = 100_000;
    sim.apply(&watched("stuck"));
    sim.puppet("web-1").latency = 1;
    sim.apply(&watched("fixed"));
    assert!(sim.until("the canary to be fixed", |sim| sim.puppets[0].app == "fixed") <= 2);
}

#[test]
fn a_revision_that_no_node_has_tried_is_not_given_to_a_new_node_unwatched() {
    let mut sim = web(1);
    sim.puppet("web-1").powered = false;
    sim.advance(1);
    sim.apply(&watched("breaks"));
    sim.join("web", "x86_64");
    sim.advance(60);
    assert_eq!(sim.puppet("web-2").history, ["old", "breaks", "old"]);
}

#[test]
fn trying_again_while_the_canary_is_still_cut_off_does_not_make_the_change_good() {
    let mut sim = web(1);
    sim.apply(&watched("cuts"));
    sim.settle();
    sim.act(|engine, now| engine.resume(&author(), now)).unwrap();
    sim.advance(300);
    assert_eq!((sim.engine.world.control.stable, sim.puppet("web-1").app.as_str()), (1, "old"));
}

#[test]
fn each_architecture_has_a_canary_in_the_first_wave() {
    let mut sim = web(4);
    (0..3).for_each(|_| _ = sim.join("web", "aarch64"));
    sim.advance(5);
    let revision = sim.apply(&watched("breaks@aarch64"));
    assert_eq!(sim.settle(), Halted);
    assert_eq!(sim.waves(revision), ["web-1, web-5"]);
}

#[test]
fn a_node_that_was_unhealthy_is_not_blamed_and_proves_nothing() {
    let mut sim = web(4);
    sim.puppet("web-1").sick = true;
    sim.advance(1);
    let revision = sim.apply(&watched("new"));
    assert_eq!(sim.settle(), Done);
    assert_eq!(sim.waves(revision), ["web-2", "web-3", "web-1, web-4"]);

    sim.puppets.iter_mut().for_each(|puppet| puppet.sick = true);
    sim.advance(1);
    let revision = sim.apply(&watched("newer"));
    assert_eq!(sim.settle(), Done);
    assert_eq!(sim.waves(revision), ["web-1", "web-2", "web-3", "web-4"]);
}

#[test]
fn offline_and_paused_nodes_block_nothing_and_catch_up() {
    let mut sim = web(3);
    (sim.puppet("web-1").powered, sim.puppet("web-2").paused) = (false, true);
    sim.advance(1);
    sim.apply(&watched("new"));
    assert_eq!((sim.settle(), ever_had(&sim, "new")), (Done, vec!["web-3".to_owned()]));
    assert_eq!((sim.standing("web-1").stage, sim.standing("web-2").stage), (Stage::Offline, Stage::Paused));

    (sim.puppet("web-1").powered, sim.puppet("web-2").paused) = (true, false);
    sim.until("them to catch up", |sim| all_have(sim, "new"));
}

#[test]
fn a_fleet_that_was_offline_does_not_take_an_unproved_change_all_at_once() {
    let mut sim = web(5);
    sim.puppets.iter_mut().for_each(|puppet| puppet.powered = false);
    sim.advance(1);
    sim.apply(&watched("breaks"));
    assert_eq!(sim.settle(), Done);

    sim.puppets.iter_mut().for_each(|puppet| puppet.powered = true);
    sim.advance(300);
    assert_eq!(ever_had(&sim, "breaks").len(), 1);
    assert!(all_have(&sim, "old") && sim.waits_for().contains("unproved in pool web"));
}

#[test]
fn a_pool_can_have_its_own_waves_and_limit() {
    let fleet = |app| {
        watched(app)
            .replace("[pools.web]\n[pools.db]", "[pools.web]\nmax_unavailable = 2\n[pools.db.rollout]\nwaves = [3]")
    };
    let mut sim = Sim::converged(&fleet("old"), &[("web", 6), ("db", 6)]);
    let revision = sim.apply(&fleet("new"));
    assert_eq!(sim.settle(), Done);
    assert_eq!(
        sim.waves(revision),
        ["db-1, db-2, db-3, web-1", "db-4, db-5, db-6, web-2", "web-3, web-4", "web-5, web-6"]
    );
}

fn vrrp_trio() -> Sim {
    let mut sim = web(3);
    sim.puppets.iter_mut().enumerate().for_each(|(at, puppet)| puppet.vrrp = Some((1, at == 0)));
    sim.advance(1);
    sim
}

#[test]
fn vrrp_peers_go_one_at_a_time_and_the_master_last_even_at_once() {
    let mut sim = vrrp_trio();
    let proposal = sim.proposal(&watched("new"));
    let revision = sim.submit(proposal, None, true, false).unwrap().revision;
    assert!(sim.until("the end", |sim| sim.state() == Done) < 10);
    assert_eq!(sim.waves(revision), ["web-2", "web-3", "web-1"]);
}

#[test]
fn a_master_is_not_interrupted_until_a_healthy_backup_is_online() {
    let mut sim = vrrp_trio();
    (sim.puppet("web-2").powered, sim.puppet("web-3").sick) = (false, true);
    sim.advance(1);
    sim.apply(&watched("new"));
    sim.advance(300);
    assert_eq!(sim.waits_for(), "web-1 holds VIP 10.0.1.1, and no backup is healthy and online");

    sim.puppet("web-2").powered = true;
    assert_eq!(sim.settle(), Done);
    assert!(all_have(&sim, "new"));
}

#[test]
fn nodes_not_yet_reached_keep_the_old_template_and_follow_membership() {
    let fleet = |version: &str| {
        let template = format!("--- app.j2\n{version} of {{{{ pools.web | length }}}}");
        format!(
            "[rollout]\nsoak = '1h'\n[pools.web]\n[[files]]\npath = '/etc/app'\ntemplate = 'app.j2'\n{CHECK}{template}"
        )
    };
    let mut sim = Sim::converged(&fleet("old"), &[("web", 2)]);
    sim.apply(&fleet("new"));
    sim.join("web", "x86_64");
    sim.advance(10);
    let apps: Vec<_> = sim.puppets.iter().map(|puppet| puppet.app.as_str()).collect();
    assert_eq!(apps, ["new of 3", "old of 3", "old of 3"]);
}

#[test]
fn an_undefined_name_blocks_only_the_nodes_concerned() {
    let fleet = |template: &str| {
        format!(
            "[pools.web]\n[pools.db]\nvars.port = 5432\n[[files]]\npath = '/etc/app'\ntemplate = 'app.j2'\n--- app.j2\n{template}"
        )
    };
    let mut sim = Sim::converged(&fleet("old"), &[("web", 1), ("db", 2)]);
    sim.apply(&fleet("port {{ vars.port }}"));
    assert_eq!(sim.settle(), Done);
    assert_eq!(ever_had(&sim, "port 5432"), ["db-1", "db-2"]);
    assert_eq!(sim.puppet("web-1").app, "old");
    let reason = sim.standing("web-1").reason;
    assert!(reason.contains("template app.j2 line 1") && reason.contains("vars.port"), "{reason}");
}

#[test]
fn a_new_apply_supersedes_without_waiting_for_the_soak_and_reuses_the_canary() {
    let fleet = |app| format!("[rollout]\nsoak = '10m'\n{}", watched(app));
    let mut sim = Sim::converged(&fleet("old"), &[("web", 3)]);
    sim.puppet("web-1").powered = false;
    sim.advance(1);
    let first = sim.apply(&fleet("new"));
    sim.puppet("web-1").powered = true;
    sim.advance(10);
    let second = sim.apply(&fleet("newer"));
    sim.advance(3);
    assert_eq!(sim.engine.world.rollouts[&first].state, Superseded);
    assert_eq!((sim.waves(first), sim.waves(second)), (vec!["web-2".to_owned()], vec!["web-2".to_owned()]));
    assert_eq!((sim.settle(), ever_had(&sim, "new")), (Done, vec!["web-2".to_owned()]));
}

#[test]
fn what_a_superseded_change_breaks_late_still_halts_its_successor() {
    let mut sim = web(3);
    sim.apply(&watched("breaks"));
    sim.advance(2);
    sim.apply(&format!("[vars]\nunused = 1\n{}", watched("breaks")));
    assert_eq!((sim.settle(), ever_had(&sim, "breaks")), (Halted, vec!["web-1".to_owned()]));
    assert!(all_have(&sim, "old"));
}

#[test]
fn a_rollout_survives_a_restart_and_takes_nobody_for_offline_meanwhile() {
    let mut sim = web(3);
    let revision = sim.apply(&watched("new"));
    sim.advance(3);
    sim.restart();
    assert_eq!(sim.standing("web-3").stage, Stage::Unknown);
    assert_eq!(sim.settle(), Done);
    assert_eq!(sim.waves(revision), ["web-1", "web-2", "web-3"]);
    assert!(sim.puppets.iter().all(|puppet| puppet.received == 2), "a state that a node holds is not sent again");
}

#[test]
fn pause_holds_the_next_wave_and_abort_takes_everything_back() {
    let mut sim = web(3);
    sim.apply(&watched("new"));
    sim.act(|engine, now| engine.pause(&author(), now)).unwrap();
    sim.advance(100);
    assert_eq!(ever_had(&sim, "new"), ["web-1"]);

    sim.act(|engine, now| engine.resume(&author(), now)).unwrap();
    sim.advance(2);
    sim.act(|engine, now| engine.set_frozen(true, &author(), now));
    sim.act(|engine, now| engine.abort(&author(), now)).unwrap();
    assert_eq!((sim.settle(), ever_had(&sim, "new").len()), (Aborted, 2));
    assert!(all_have(&sim, "old"), "a freeze must not keep nodes on an aborted revision");
}

#[test]
fn no_wave_begins_in_a_freeze_or_outside_the_windows() {
    let window = "[[rollout.windows]]\ndays = ['Mon']\nfrom = '01:30'\nuntil = '02:00'\ntime_zone = 'Europe/Zurich'\n";
    let mut sim = web(2);
    sim.act(|engine, now| engine.set_frozen(true, &author(), now));
    sim.apply(&format!("{window}{}", watched("new")));
    sim.advance(60);
    assert!(sim.waits_for().contains("frozen"));

    sim.act(|engine, now| engine.set_frozen(false, &author(), now));
    assert_eq!(sim.waits_for(), "pool web is outside its maintenance windows (mon 01:30-02:00 Europe/Zurich)");
    sim.until("the window", |sim| !ever_had(sim, "new").is_empty());
    assert!((1800..1810).contains(&sim.clock), "{}", sim.clock);
}

#[test]
fn a_wave_that_never_converges_times_out() {
    let mut sim = web(2);
    sim.puppet("web-1").latency = 100_000;
    sim.apply(&watched("new"));
    sim.until("the halt", |sim| sim.state() == Halted);
    assert_eq!(message(&sim), "web-1: it did not converge within 10 min: applying");
}

#[test]
fn rollback_goes_to_the_last_revision_that_went_out_whole() {
    let mut sim = web(2);
    for app in ["good", "invalid", "regretted"] {
        sim.apply(&watched(app));
        sim.settle();
    }
    sim.submit(Proposal::Rollback(None), None, false, false).unwrap();
    assert_eq!(sim.settle(), Done);
    assert!(all_have(&sim, "good"));
}

#[test]
fn a_failed_release_is_not_tried_again_until_someone_asks() {
    let mut sim = web(3);
    let attempts = |sim: &Sim| sim.puppets.iter().map(|puppet| puppet.tried.len()).sum::<usize>();
    sim.restart_as("bad");
    assert_eq!(
        (sim.settle(), message(&sim)),
        (Halted, "web-1: agent bad failed and was rolled back: it exited".to_owned())
    );

    sim.restart();
    assert!(sim.plan(&watched("new")).warnings[0].starts_with("agents stay on one, because bad failed"));
    sim.apply(&watched("new"));
    assert_eq!((sim.settle(), attempts(&sim)), (Done, 1));

    sim.apply(&format!("agent.commit = 'bad'\n{}", watched("new")));
    assert_eq!((sim.settle(), attempts(&sim)), (Halted, 2));
    sim.act(|engine, now| engine.resume(&author(), now)).unwrap();
    assert_eq!((sim.settle(), attempts(&sim)), (Halted, 3));
}

#[test]
fn a_node_with_no_binary_says_so_until_one_is_added() {
    let mut sim = web(1);
    sim.join("web", "aarch64");
    sim.restart_as("two");
    sim.advance(40);
    assert_eq!(sim.settle(), Done);
    assert!(sim.standing("web-2").reason.starts_with("no agent binary of commit two for aarch64, so it stays on one"));

    let (stamp, blob) = binary("two", "aarch64");
    sim.act(|engine, now| engine.add_release(stamp, blob, &author(), now));
    assert_eq!(sim.settle(), Done);
    assert!(sim.puppets.iter().all(|puppet| puppet.tried == ["two"]));
}

#[test]
fn a_new_coordinator_does_not_move_a_pinned_fleet_nor_revive_a_halted_config() {
    let mut sim = Sim::converged(&format!("agent.commit = 'one'\n{}", watched("old")), &[("web", 2)]);
    sim.restart_as("two");
    assert_eq!(sim.engine.world.revisions.len(), 1);

    let mut sim = web(2);
    sim.apply(&watched("invalid"));
    sim.settle();
    sim.restart_as("two");
    assert_eq!(sim.settle(), Done);
    assert!(sim.puppets.iter().all(|puppet| puppet.app == "old" && puppet.tried == ["two"]));
}

#[test]
fn a_new_pattern_renames_nodes_wave_by_wave_and_a_halt_renames_them_back() {
    let mut sim = web(3);
    let renamed = |app| watched(app).replace("[pools.web]", "[pools.web]\nhostname = 'www{index}'");
    sim.apply(&renamed("breaks"));
    assert_eq!(sim.names(|_| true), ["www1", "web-2", "web-3"]);
    sim.settle();
    assert_eq!(sim.names(|_| true), ["web-1", "web-2", "web-3"]);

    sim.apply(&renamed("old"));
    sim.settle();
    let state = &sim.puppet("www3").state.as_ref().unwrap().1;
    assert!(matches!(&state.resources.to_vec()[0], Resource::Hostname(spec) if spec.name.as_str() == "www3"));
}

#[test]
fn old_revisions_go_but_never_one_that_a_node_or_a_rollback_needs() {
    let mut sim = Sim::converged(&plain("0"), &[("web", 2)]);
    sim.puppet("web-2").powered = false;
    sim.advance(1);
    for app in (1..=5).map(|n| n.to_string()).chain((0..25).map(|n| format!("invalid {n}"))) {
        sim.apply(&plain(&app));
        sim.settle();
    }
    let kept: Vec<_> = sim.engine.world.revisions.keys().copied().collect();
    assert_eq!(kept, [1, 5, 6].into_iter().chain(12..=31).collect::<Vec<_>>());
}
