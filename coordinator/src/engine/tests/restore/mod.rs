//! Restores, and state directories that were put back. The sim checks throughout that no generation goes backwards.

mod machines;

use std::collections::BTreeMap;

use super::sim::{Sim, author};
use crate::engine::Admission;
use crate::plan::recovery;
use crate::plan::standing::Stage;
use crate::store::Store;
use crate::world::{RolloutState, World};

type Backup = BTreeMap<String, Vec<u8>>;

impl Sim {
    fn backup(&self) -> Backup {
        self.store.records.clone()
    }

    fn restore(&mut self, backup: &Backup) {
        self.store.records = backup.clone();
        let mut world = World::load(&mut self.store).unwrap();
        world.mark_restored(self.now().wall);
        self.store.commit(world.take_writes().unwrap()).unwrap();
        self.restart();
    }

    fn put_back(&mut self, snapshot: &Backup) {
        self.store.records = snapshot.clone();
        self.restart();
    }

    fn roll_out(&mut self, fleet: &str) -> u64 {
        let revision = self.apply(fleet);
        assert_eq!(self.settle(), RolloutState::Done, "{}", self.trail());
        self.advance(5);
        revision
    }

    fn approve(&mut self, name: &str) {
        self.act(|engine, now| engine.approve(name, &author(), now)).unwrap();
        self.advance(3);
    }

    fn apps(&self) -> Vec<&str> {
        self.puppets.iter().map(|puppet| puppet.app.as_str()).collect()
    }

    fn stages(&self) -> Vec<Stage> {
        self.names(|_| true).iter().map(|name| self.standing(name).stage).collect()
    }

    fn said_in_plan(&mut self, fleet: &str) -> String {
        format!("{:?}", self.plan(fleet))
    }
}

fn app(text: &str) -> String {
    format!(
        "[pools.web]\n[[files]]\npath = '/etc/app'\ncontent = '{text}'\n[[checks]]\nname = 'up'\ntcp = '127.0.0.1:80'\n"
    )
}

/// Three nodes that have "new", and a backup from when they had "old".
fn moved_on() -> (Sim, Backup) {
    let mut sim = Sim::converged(&app("old"), &[("web", 3)]);
    let backup = sim.backup();
    sim.roll_out(&app("new"));
    (sim, backup)
}

#[test]
fn a_fresh_backup_gives_a_converged_fleet_with_an_empty_plan_that_writes_nothing() {
    let mut sim = Sim::converged(&app("old"), &[("web", 3)]);
    sim.restore(&sim.backup());
    sim.advance(40);
    assert_eq!(sim.stages(), [Stage::Converged; 3]);
    assert!(sim.plan(&app("old")).changes.is_empty());
    let commits = sim.store.commits;
    sim.advance(600);
    assert_eq!(sim.store.commits, commits);

    sim.join("web", "x86_64");
    sim.advance(5);
    assert_eq!(sim.apps(), ["old"; 4]);
    sim.roll_out(&app("new"));
    assert_eq!((sim.apps(), recovery::problems(&sim.engine.world)), (vec!["new"; 4], Vec::new()));
}

#[test]
fn nodes_that_are_ahead_keep_what_they_have_until_an_apply_takes_them_on_in_waves() {
    let (mut sim, backup) = moved_on();
    sim.restore(&backup);
    sim.advance(300);
    // Neither a restart nor a revision that nobody applied is the word to go on.
    sim.restart_as("two");
    sim.advance(300);
    assert_eq!((sim.apps(), sim.stages()), (vec!["new"; 3], vec![Stage::Ahead; 3]));
    assert!(sim.puppets.iter().all(|puppet| puppet.tried.is_empty()));
    assert!(sim.standing("web-1").reason.contains("revision 2, and keeps what it has; `muster plan`"));
    assert!(sim.said_in_plan(&app("old")).contains("what it has now is replaced"));

    let revision = sim.roll_out(&app("old"));
    assert_eq!((sim.apps(), sim.stages()), (vec!["old"; 3], vec![Stage::Converged; 3]));
    assert_eq!(sim.waves(revision)[0], "web-1");
    assert!(sim.plan(&app("old")).changes.is_empty() && sim.engine.world.withheld.is_empty());
}

#[test]
fn the_newest_fleet_file_touches_no_node() {
    let (mut sim, backup) = moved_on();
    sim.restore(&backup);
    sim.advance(5);
    let plan = sim.plan(&app("new"));
    assert!(matches!(&plan.changes[..], [only] if only.details[0].contains("exactly this already")), "{plan:?}");
    let revision = sim.roll_out(&app("new"));
    assert_eq!((sim.waves(revision), sim.stages()), (Vec::new(), vec![Stage::Converged; 3]));
    assert!(sim.puppets.iter().all(|puppet| puppet.history == ["old", "new"]));
}

#[test]
fn a_newer_agent_stays_and_the_plan_says_that_it_would_go() {
    let mut sim = Sim::converged(&app("old"), &[("web", 2)]);
    let backup = sim.backup();
    sim.restart_as("two");
    sim.advance(5);
    sim.settle();
    sim.engine.commit = "one".parse().unwrap();
    sim.restore(&backup);
    sim.advance(300);
    assert!(sim.puppets.iter().all(|puppet| puppet.commit.as_str() == "two"));
    assert!(sim.said_in_plan(&app("old")).contains("two -> one"));
    sim.roll_out(&app("old"));
    assert!(sim.puppets.iter().all(|puppet| puppet.commit.as_str() == "one"));
}

#[test]
fn one_backup_can_be_restored_again_and_again_even_with_a_clock_that_is_behind() {
    let (mut sim, backup) = moved_on();
    for (round, skew) in [0, 0, -86_400, -86_400 * 400].into_iter().enumerate() {
        sim.skew = skew;
        sim.restore(&backup);
        sim.advance(5);
        assert_eq!(sim.stages(), [Stage::Ahead; 3]);
        let text = format!("round {round}");
        sim.roll_out(&app(&text));
        sim.restart();
        sim.advance(5);
        assert_eq!((sim.apps(), sim.stages()), (vec![text.as_str(); 3], vec![Stage::Converged; 3]));
    }
}

#[test]
fn a_state_directory_that_was_put_back_is_found_out_by_the_first_node_that_calls() {
    for restarts in 0..3 {
        let mut sim = Sim::converged(&app("old"), &[("web", 3)]);
        let snapshot = sim.backup();
        (0..restarts).for_each(|_| sim.restart());
        sim.roll_out(&app("new"));
        sim.put_back(&snapshot);
        sim.advance(120);
        assert_eq!((sim.apps(), sim.stages()), (vec!["new"; 3], vec![Stage::Ahead; 3]), "{restarts}");
        assert!(recovery::problems(&sim.engine.world)[0].contains("old copy"));
        sim.roll_out(&app("newer"));
        assert_eq!(sim.apps(), ["newer"; 3]);
    }
}

#[test]
fn a_node_that_lies_about_its_generation_stops_nobody_else_after_an_apply() {
    let mut sim = Sim::converged(&app("old"), &[("web", 3)]);
    let liar = sim.puppet("web-3");
    liar.state.as_mut().unwrap().0.generation.epoch = u64::MAX;
    liar.session = None;
    sim.advance(5);
    assert_eq!((sim.engine.world.control.epoch, sim.engine.world.recovery.standstill.clone()), (1, None));
}

#[test]
fn a_rollout_that_was_open_in_the_backup_does_not_go_on() {
    let mut sim = Sim::converged(&app("old"), &[("web", 3)]);
    sim.apply(&app("regretted"));
    sim.advance(2);
    let backup = sim.backup();
    sim.act(|engine, now| engine.abort(&author(), now)).unwrap();
    sim.settle();
    sim.restore(&backup);
    sim.advance(600);
    assert_eq!(sim.apps(), ["old"; 3]);
    assert!(sim.waits_for().contains("`muster apply`"));
    sim.roll_out(&app("old"));
    assert_eq!((sim.apps(), sim.stages()), (vec!["old"; 3], vec![Stage::Converged; 3]));
}

#[test]
fn if_taking_them_on_fails_the_nodes_that_it_has_not_reached_stay_ahead() {
    let (mut sim, backup) = moved_on();
    sim.restore(&backup);
    sim.advance(5);
    sim.apply(&app("breaks"));
    assert_eq!(sim.settle(), RolloutState::Halted);
    sim.advance(300);
    assert_eq!((&sim.apps()[1..], &sim.stages()[1..]), (&["new"; 2][..], &[Stage::Ahead; 2][..]));
    sim.roll_out(&app("new"));
    assert_eq!((sim.apps(), sim.stages()), (vec!["new"; 3], vec![Stage::Converged; 3]));
}

#[test]
fn a_node_that_joined_since_is_listed_as_it_was_and_no_apply_touches_it_before_approval() {
    let mut sim = Sim::converged(&app("old"), &[("web", 1)]);
    let backup = sim.backup();
    let grown = app("old") + "[pools.db]\n";
    sim.roll_out(&grown);
    let ids = ["web", "web", "db"].map(|pool| sim.join(pool, "x86_64").id.clone());
    sim.advance(5);
    // They call in another order than they joined.
    sim.puppets.reverse();
    sim.restore(&backup);
    sim.advance(5);
    for (id, (name, pool, index)) in ids.iter().zip([("web-2", "web", 2), ("web-3", "web", 3), ("db-1", "db", 1)]) {
        let node = sim.node(name);
        assert_eq!((&node.id, node.pool.as_str(), node.index), (id, pool, index));
        assert!(sim.standing(name).reason.contains(&format!("`muster node approve {name}`")));
    }
    sim.roll_out(&app("old"));
    assert!(sim.puppets.iter().all(|puppet| puppet.dismissed.is_none() && puppet.history == ["old"]));

    ["web-2", "web-3", "db-1"].into_iter().for_each(|name| sim.approve(name));
    sim.roll_out(&grown);
    assert_eq!(sim.stages(), [Stage::Converged; 4]);
}

#[test]
fn a_successor_gets_its_name_back_once_the_old_record_is_removed() {
    let mut sim = Sim::converged(&app("old"), &[("web", 1)]);
    let backup = sim.backup();
    sim.act(|engine, now| engine.remove("web-1", false, &author(), now)).unwrap();
    let successor = sim.join("web", "x86_64").id.clone();
    sim.advance(5);
    sim.restore(&backup);
    sim.advance(40);
    assert!(sim.standing("web-1").reason.contains("if it was removed since the backup"));
    assert!(sim.standing("web-1-2").reason.contains("first `muster node remove web-1`"));
    sim.act(|engine, now| engine.remove("web-1", false, &author(), now)).unwrap();
    assert_eq!((&sim.node("web-1").id, sim.node("web-1").index), (&successor, 1));
}

#[test]
fn a_node_that_was_removed_since_and_turns_up_later_gets_nothing_before_a_plan_has_named_it() {
    let mut sim = Sim::converged(&app("old"), &[("web", 2)]);
    let backup = sim.backup();
    sim.puppet("web-2").powered = false;
    sim.advance(2);
    sim.act(|engine, now| engine.remove("web-2", false, &author(), now)).unwrap();
    sim.restore(&backup);
    sim.advance(300);
    sim.roll_out(&app("a new password"));

    let received = sim.puppet("web-2").received;
    sim.puppet("web-2").powered = true;
    sim.advance(600);
    assert_eq!((sim.puppet("web-2").received, sim.standing("web-2").stage), (received, Stage::Ahead));
    assert!(sim.said_in_plan(&app("a new password")).contains("web-2 may have been removed"));
    sim.roll_out(&app("a new password"));
    assert_eq!(sim.apps(), ["a new password"; 2]);
}

#[test]
fn tokens_and_reboots_of_the_backup_are_void() {
    let mut sim = Sim::converged(&app("old"), &[("web", 2)]);
    let token = sim.token("web", |_| {});
    let ids: Vec<_> = sim.puppets.iter().map(|puppet| puppet.id.clone()).collect();
    sim.act(|engine, now| engine.reboot(&ids, &author(), now)).unwrap();
    let backup = sim.backup();
    sim.act(|engine, now| engine.cancel_reboots(&ids, &author(), now));
    let boots: Vec<_> = sim.puppets.iter().map(|puppet| puppet.boots).collect();
    assert!(boots.contains(&0));
    sim.puppets.iter_mut().for_each(|puppet| puppet.powered = true);

    sim.restore(&backup);
    sim.advance(5);
    sim.roll_out(&app("old"));
    sim.advance(600);
    assert_eq!(sim.puppets.iter().map(|puppet| puppet.boots).collect::<Vec<_>>(), boots);
    assert!(sim.trail().contains("its reboot was pending"));
    let key = sim.fresh_key();
    assert!(matches!(sim.act(|engine, now| engine.join(key, Some(token), "", now)), Admission::Refused(_)));
}

#[test]
fn the_peers_of_a_vip_are_taken_on_one_at_a_time_and_never_without_one_that_joined_since() {
    let front = |text| app(text) + "[vips.front]\npool = 'web'\naddress = '10.0.0.100/24'\n";
    let mut sim = Sim::converged(&front("old"), &[("web", 2)]);
    let backup = sim.backup();
    sim.join("web", "x86_64");
    sim.advance(40);
    sim.roll_out(&front("new"));
    let holder = sim.holders_of("front");
    sim.restore(&backup);
    sim.advance(120);
    let proposal = sim.proposal(&front("old"));
    assert!(sim.submit(proposal, None, true, true).unwrap_err().to_string().contains("`muster node approve web-3`"));

    sim.approve("web-3");
    let proposal = sim.proposal(&front("old"));
    let revision = sim.submit(proposal, None, true, false).unwrap().revision;
    sim.settle();
    sim.advance(30);
    let waves = sim.waves(revision);
    assert_eq!((waves.len(), &waves[2..]), (3, &holder[..]), "{}", sim.trail());
    assert_eq!((sim.apps(), sim.peers_of("front").len(), sim.stages()), (vec!["old"; 3], 3, vec![Stage::Converged; 3]));
}

#[test]
fn the_doctor_names_the_nodes_of_each_kind_of_trouble_and_an_architecture_with_no_agent() {
    let mut sim = Sim::converged(&app("old"), &[("web", 4)]);
    sim.join("web", "aarch64");
    sim.advance(5);
    let backup = sim.backup();
    sim.puppet("web-1").state.as_mut().unwrap().0.digest.0[0] ^= 1;
    sim.puppet("web-2").powered = false;
    sim.restore(&backup);
    sim.advance(40);
    let ids = ["web-3", "web-4", "web-5"].map(|name| sim.node(name).id.clone());
    let world = &mut sim.engine.world;
    world.seen.presence.get_mut(&ids[0]).unwrap().transport = muster_shared::transport::Transport::Tcp;
    world.seen.presence.get_mut(&ids[1]).unwrap().clock_offset = 7200;
    let twin = crate::world::Twin { incumbent: [10, 0, 0, 5].into(), refused: [10, 0, 0, 6].into() };
    world.nodes.update(&ids[2], |node| node.twin = Some(twin));

    let mut checkup = muster_shared::checkup::Checkup::default();
    crate::doctor::fleet::check_records(&mut checkup, world);
    crate::doctor::fleet::check_running(&mut checkup, world);
    for line in [
        "warning  nodes: 1 ahead of the backup: web-1",
        "warning  nodes: 1 offline: web-2",
        "warning  nodes: 1 on TCP: web-3",
        "warning  nodes: 1 with another time than the coordinator's: web-4",
        "FAULT    nodes: 1 cloned: web-5",
        "warning  releases: there is no agent of commit one for aarch64",
        "ok       releases: agent one is there for x86_64",
    ] {
        assert!(checkup.to_string().lines().any(|found| found == line), "no {line:?} in\n{checkup}");
    }
}

#[test]
fn a_pool_that_was_renamed_since_takes_in_a_node_that_knows_only_its_new_name() {
    let mut sim = Sim::converged("[pools.old]\n", &[("old", 2)]);
    let backup = sim.backup();
    let renamed = "[pools.new]\nrenamed_from = 'old'\n";
    sim.roll_out(renamed);
    sim.join("new", "x86_64");
    sim.advance(5);
    sim.restore(&backup);
    sim.advance(5);
    sim.approve("new-3");
    sim.roll_out(renamed);
    assert_eq!((sim.stages(), sim.node("new-3").index), (vec![Stage::Converged; 3], 3));
}

#[test]
fn a_key_that_was_removed_before_the_backup_is_dismissed_unless_it_has_joined_again_since() {
    let mut sim = Sim::converged(&app("old"), &[("web", 2)]);
    sim.puppets.iter_mut().for_each(|puppet| puppet.powered = false);
    sim.advance(2);
    for name in ["web-1", "web-2"] {
        sim.act(|engine, now| engine.remove(name, false, &author(), now)).unwrap();
    }
    let backup = sim.backup();
    let (key, token) = (sim.puppets[0].key, sim.token("web", |_| {}));
    let Admission::Admitted(id) = sim.act(|engine, now| engine.join(key, Some(token), "", now)) else { panic!() };
    (sim.puppets[0].id, sim.puppets[0].powered) = (id, true);
    sim.advance(5);

    sim.restore(&backup);
    sim.puppets[1].powered = true;
    sim.advance(5);
    assert_eq!((sim.puppets[0].dismissed, sim.stages()), (None, vec![Stage::Unapproved]));
    assert!(sim.puppets[1].dismissed.is_some());
}

#[test]
fn it_takes_two_nodes_to_call_off_what_a_state_directory_has_pending() {
    let mut sim = Sim::converged(&app("old"), &[("web", 3)]);
    let token = sim.token("web", |_| {}).hash();
    let snapshot = sim.backup();
    sim.roll_out(&app("new"));
    sim.puppets[1..].iter_mut().for_each(|puppet| puppet.powered = false);
    sim.put_back(&snapshot);
    sim.advance(5);
    sim.puppets[0].session = None;
    sim.advance(5);
    assert!(sim.engine.world.stands_still() && sim.engine.world.join_tokens.contains_key(&token));
    sim.puppets[1].powered = true;
    sim.advance(5);
    assert!(sim.engine.world.join_tokens.is_empty());
}

#[test]
fn no_backend_is_drained_or_let_go_while_its_balancers_are_ahead() {
    let shop = |text: &str, backends: &str| {
        let vip =
            "[pools.lb]\n[vips.front]\npool = 'lb'\naddress = '10.0.0.100/24'\n[vips.front.services.web]\nport = 80";
        format!("{}{vip}\nbackends = {{ pools = [{backends}], port = 8080 }}\n", app(text))
    };
    let mut sim =
        Sim::converged(&(shop("old", "'web', 'spare'") + "[pools.spare]\n"), &[("lb", 2), ("web", 1), ("spare", 1)]);
    let backup = sim.backup();
    sim.roll_out(&(shop("new", "'web', 'spare'") + "[pools.spare]\n"));
    sim.restore(&backup);
    sim.advance(10);
    let id = sim.node("lb-1").id.clone();
    let drained = sim.act(|engine, now| engine.drain("lb-1", &author(), now).map(drop));
    for refused in [drained, sim.act(|engine, now| engine.reboot(&[id], &author(), now))] {
        assert!(refused.unwrap_err().to_string().contains("lb-1 is ahead"));
    }

    let proposal = sim.proposal(&shop("newer", "'web'"));
    sim.submit(proposal, None, false, true).unwrap();
    sim.act(|engine, now| engine.pause(&author(), now)).unwrap();
    sim.advance(600);
    assert!(sim.standing("spare-1").reason.contains("hears of no drain"), "{:?}", sim.standing("spare-1"));
    sim.act(|engine, now| engine.resume(&author(), now)).unwrap();
    sim.until("it to leave", |sim| sim.puppets[3].dismissed.is_some());
    assert_eq!(sim.apps()[..2], ["newer"; 2]);
}
