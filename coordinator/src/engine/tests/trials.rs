//! A live change that reloads a service goes to one node first.

use super::exports::{LIST, POOLS, fleet};
use super::sim::{Sim, author};
use crate::plan::standing::Stage;

const RELOADS: &str = "pools = ['lb']\nreload = 'app'\n[[files]]\npath = '/etc/plain'\ntemplate = 'app'\n";
const CHECKED: &str = "[[checks]]\nname = 'app'\ntcp = '127.0.0.1:80'";

fn story(more: &str) -> String {
    fleet(&format!("{RELOADS}{more}"), &LIST.replace("{{ r.node }}=", ""))
}

fn ever_had(sim: &Sim, word: &str) -> Vec<String> {
    sim.names(|puppet| puppet.history.iter().any(|text| text.contains(word)))
}

#[test]
fn one_node_goes_first_and_the_rest_get_what_it_proved() {
    let mut sim = Sim::converged(&story(CHECKED), &[("web", 1), ("lb", 3)]);
    sim.export("web-1", &["key/a=good"]);
    assert_eq!(sim.sent("lb-1", "/etc/app").unwrap(), "good ");
    assert_eq!(
        (sim.sent("lb-2", "/etc/app").unwrap(), sim.sent("lb-2", "/etc/plain").unwrap()),
        ("".into(), "good ".into())
    );
    sim.advance(5);
    assert_eq!(sim.standing("lb-3").reason, "lb-1 is first to try a change that will reload app.service");

    sim.export("web-1", &["key/a=breaks"]);
    sim.advance(300);
    assert_eq!((ever_had(&sim, "good").len(), ever_had(&sim, "breaks")), (3, vec!["lb-1".to_owned()]));
    assert_eq!(sim.standing("lb-2").stage, Stage::Failed);
    assert!(sim.standing("lb-2").reason.contains("failed on lb-1, and is kept from this node: check app fails"));
    assert_eq!(sim.export_events().len(), 1);

    sim.export("web-1", &["key/a=mended"]);
    sim.advance(20);
    assert_eq!((ever_had(&sim, "mended").len(), ever_had(&sim, "breaks").len()), (3, 1));
    assert_eq!(sim.standing("lb-2").stage, Stage::Converged);
    assert!(sim.engine.live.trials.is_empty() && sim.engine.world.trials.first_nodes.is_empty());
}

#[test]
fn a_failed_change_stays_stopped_through_restarts_and_until_a_revision_cures_it() {
    let mut sim = Sim::converged(&story(CHECKED), &[("web", 1), ("lb", 3)]);
    sim.export("web-1", &["key/a=breaks"]);
    for _ in 0..2 {
        sim.restart();
        sim.advance(200);
        assert_eq!(ever_had(&sim, "breaks"), ["lb-1"]);
    }
    sim.apply(&story(&format!("{CHECKED}\n[[files]]\npath = '/etc/unrelated'\ncontent = ''")));
    sim.settle();
    assert_eq!(ever_had(&sim, "breaks"), ["lb-1"]);

    sim.apply(&story(CHECKED).replace("r.value", "r.value | upper"));
    sim.settle();
    sim.advance(30);
    assert_eq!((ever_had(&sim, "BREAKS").len(), ever_had(&sim, "breaks").len()), (3, 1), "{}", sim.trail());
    assert!(["lb-1", "lb-2", "lb-3"].iter().all(|node| sim.standing(node).stage == Stage::Converged));
}

#[test]
fn a_refused_file_stops_it_and_withdrawing_the_record_disturbs_no_other_node() {
    let mut sim = Sim::converged(
        &fleet("pools = ['lb']\nreload = 'app'", "{{ exports() | map(attribute='value') | join }}"),
        &[("web", 1), ("lb", 3)],
    );
    let sent = sim.puppet("lb-2").received;
    sim.export("web-1", &["key/a=invalid"]);
    sim.advance(100);
    assert!(sim.standing("lb-2").reason.contains("line 1 is wrong"));
    sim.export("web-1", &[""; 0]);
    sim.advance(5);
    assert_eq!((sim.puppet("lb-2").received, sim.standing("lb-2").stage), (sent, Stage::Converged));
    assert_eq!(sim.standing("lb-1").stage, Stage::Converged);
}

#[test]
fn a_first_node_that_goes_silent_is_replaced_once_and_one_that_is_removed_always() {
    let mut sim = Sim::converged(&story(""), &[("web", 1), ("lb", 4)]);
    (sim.puppet("lb-1").powered, sim.puppet("lb-2").latency) = (false, 9999);
    sim.export("web-1", &["key/a=new"]);
    sim.advance(600);
    assert!(ever_had(&sim, "new").is_empty() && sim.standing("lb-3").reason.contains("lb-2"));
    sim.act(|engine, now| engine.remove("lb-2", false, &author(), now)).unwrap();
    sim.advance(5);
    sim.puppet("lb-1").powered = true;
    sim.advance(5);
    assert_eq!(ever_had(&sim, "new"), ["lb-1", "lb-3", "lb-4"]);
}

#[test]
fn backends_follow_at_once_while_a_file_is_held_back() {
    let vip = "[vips.front]\npool = 'lb'\naddress = '10.0.1.100/24'\n[vips.front.services.http]\nport = 80\nbackends = { pools = ['web'] }";
    let mut sim = Sim::converged(&story(vip), &[("web", 1), ("lb", 2)]);
    sim.advance(60);
    sim.export("web-1", &["key/a=invalid"]);
    sim.advance(30);
    let held = ["lb-1", "lb-2"].into_iter().find(|node| sim.sent(node, "/etc/app").unwrap().is_empty()).unwrap();
    for _ in 0..3 {
        let sent = sim.puppet(held).received;
        sim.join("web", "x86_64");
        sim.live(sim.puppets.len() - 1);
        assert_eq!((sim.puppet(held).received, sim.sent(held, "/etc/app").unwrap()), (sent + 1, String::new()));
    }
}

#[test]
fn a_change_during_a_wave_that_is_about_something_else_goes_to_one_node() {
    let settings = format!("{CHECKED}\n[rollout]\nwaves = ['100%']");
    let mut sim = Sim::converged(&story(&settings), &[("web", 1), ("lb", 3)]);
    sim.apply(&story(&format!("{settings}\n[[files]]\npath = '/etc/unrelated'\ncontent = ''")));
    assert!(sim.puppets.iter().all(|puppet| sim.engine.world.is_in_wave(&puppet.id)));
    sim.export("web-1", &["key/a=breaks"]);
    sim.advance(200);
    assert_eq!(ever_had(&sim, "breaks"), ["lb-1"], "{}", sim.trail());

    sim.export("web-1", &["key/a=mended"]);
    sim.advance(60);
    assert_eq!(ever_had(&sim, "mended").len(), 3, "{}", sim.trail());
}

#[test]
fn a_change_that_a_restart_finds_without_a_first_node_still_gets_one() {
    for (word, reached, readers_are_away) in [("breaks", 1, false), ("fine", 3, false), ("breaks", 1, true)] {
        let mut sim = Sim::converged(&story(CHECKED), &[("web", 1), ("lb", 3)]);
        if readers_are_away {
            sim.puppets[1..].iter_mut().for_each(|puppet| puppet.powered = false);
            sim.advance(2);
        } else {
            // No file shows this record, but the next one has to wait for a lull.
            sim.export("web-1", &["key/a="]);
            sim.advance(30);
            sim.export("web-1", &["key/b="]);
        }
        sim.export("web-1", &[format!("key/b={word}")]);
        assert!(sim.engine.world.trials.first_nodes.is_empty());
        sim.restart();
        sim.puppets.iter_mut().for_each(|puppet| puppet.powered = true);
        sim.advance(200);
        assert_eq!(ever_had(&sim, word).len(), reached, "{word}, {readers_are_away}");
        assert!(!sim.engine.world.trials.awaits_first_node);
        assert_eq!(sim.standing("lb-3").stage == Stage::Converged, reached == 3);
    }
}

#[test]
fn a_restart_remembers_that_the_first_node_failed_and_what_ailed_it_before() {
    let mut sim = Sim::converged(&story(CHECKED), &[("web", 1), ("lb", 3)]);
    sim.export("web-1", &["key/a=breaks"]);
    sim.advance(20);
    sim.puppet("lb-1").powered = false;
    sim.restart();
    sim.advance(300);
    assert_eq!((ever_had(&sim, "breaks"), sim.export_events().len()), (vec!["lb-1".to_owned()], 1));

    let mut sim = Sim::converged(&story(CHECKED), &[("web", 1), ("lb", 3)]);
    sim.puppets.iter_mut().for_each(|puppet| puppet.sick = true);
    sim.advance(2);
    sim.export("web-1", &["key/a=good"]);
    sim.restart();
    sim.advance(30);
    assert_eq!(ever_had(&sim, "good").len(), 3);
}

#[test]
fn a_keepalived_template_stays_held_back_through_a_restart() {
    let story = format!("{POOLS}[[keepalived]]\npools = ['lb']\ntemplate = 'conf'\n--- conf\n# {LIST}");
    let mut sim = Sim::converged(&story, &[("web", 1), ("lb", 3)]);
    let have_it = |sim: &Sim| {
        sim.names(|puppet| {
            let state = &puppet.state.as_ref().unwrap().1;
            state.blobs().any(|blob| state.contents.get(&blob.hash).is_some_and(|text| text.ends_with(b"=new ")))
        })
    };
    sim.puppet("lb-1").latency = 20;
    sim.export("web-1", &["key/a=new"]);
    sim.restart();
    sim.advance(10);
    assert_eq!(have_it(&sim), ["lb-1"]);
    sim.advance(30);
    assert_eq!(have_it(&sim).len(), 3);
}
