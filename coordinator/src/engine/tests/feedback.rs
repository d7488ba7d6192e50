//! Exports that come from the files made from them.

use super::exports::fleet;
use super::sim::Sim;
use crate::plan::standing::Stage;

const SUM: &str = "{{ 1 + exports(kind='n') | map(attribute='value') | map('int') | sum % 9973 }}";

fn exporting(source: &str, template: &str, nodes: usize) -> Sim {
    Sim::converged(&fleet(&format!("[[exports]]\nkind = 'n'\nname = 'n'\n{source}"), template), &[("web", nodes)])
}

/// Each second, each node exports this function of its file and the time. Gives how often the first one's file changed.
fn run(sim: &mut Sim, seconds: u64, value: impl Fn(&str, u64) -> String) -> usize {
    let before = sim.puppets[0].history.len();
    for _ in 0..seconds {
        for node in sim.names(|_| true) {
            let (clock, app) = (sim.clock, sim.puppet(&node).app.clone());
            sim.export(&node, &[format!("n/n={}", value(&app, clock))]);
        }
        sim.advance(1);
    }
    sim.puppets[0].history.len() - before
}

#[test]
fn a_circle_is_reported_and_stopped_be_it_direct_round_several_nodes_or_through_a_command() {
    let ring = SUM.replace("kind='n'", "node='web-' ~ (node.index % 3 + 1)");
    for (source, template, nodes) in [
        ("file = '/etc/app'", SUM, 1),
        ("file = '/etc/app'", &ring, 3),
        ("command = ['cat', '/etc/app']\ninterval = '1s'", SUM, 1),
        ("command = ['cat', '/etc/app']\ninterval = '1s'", SUM, 3),
    ] {
        let mut sim = exporting(source, template, nodes);
        let rounds = run(&mut sim, 60, |app, _| app.to_owned());
        assert!((5..40).contains(&rounds), "{source} on {nodes}: {rounds} rounds");
        assert_eq!(run(&mut sim, 120, |app, _| app.to_owned()), 0, "{source} on {nodes}");
        let (node, event) = sim.export_events()[0].split_once(": ").map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
        assert!(event.contains("feed their own input"));
        assert_eq!((sim.standing(&node).stage, sim.standing(&node).reason), (Stage::Failed, event));

        sim.apply(&fleet("", "7"));
        sim.settle();
        assert_eq!(sim.standing(&node).stage, Stage::Converged);
    }
}

#[test]
fn feedback_that_settles_is_left_alone() {
    let mut sim =
        exporting("file = '/etc/app'", "{{ [5, 1 + exports() | map(attribute='value') | map('int') | sum] | min }}", 1);
    run(&mut sim, 30, |app, _| app.to_owned());
    assert_eq!((sim.puppets[0].app.as_str(), sim.export_events()), ("5", vec![]));
}

#[test]
fn a_record_that_changes_by_the_clock_is_no_circle_although_its_node_reads_it() {
    for (nodes, period) in [(1, 1), (3, 1), (3, 5)] {
        let mut sim = exporting(&format!("command = ['date']\ninterval = '{period}s'"), SUM, nodes);
        run(&mut sim, 40 * period, |_, clock| (clock / period).to_string());
        assert!(
            run(&mut sim, 10 * period, |_, clock| (clock / period).to_string()) >= 10,
            "{nodes} nodes, every {period} s"
        );
        assert_eq!(sim.export_events(), [""; 0], "{nodes} nodes, every {period} s");
    }
}
