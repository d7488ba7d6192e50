//! Taking over a machine that is in use, and letting go of it.

use muster_tests::{Agent, Coordinator, wait_for};

fn fleet(enforce: bool, file: &str) -> String {
    format!("name = 'test'\n[pools.edge]\nenforce = {enforce}\n{file}")
}

const CONFIG: &str =
    "[[files]]\npath = '/etc/app.conf'\ncontent = \"workers 8\\n\"\non_change = ['sh', '-c', 'echo >>reloads']\n";

#[test]
fn an_operator_sees_the_diff_before_anything_changes() {
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet(false, CONFIG));
    let mut agent = Agent::new(coordinator.build());
    agent.write("/etc/app.conf", "workers 2\n");
    agent.write("/etc/hostname", "legacy\n");
    agent.restart_with(&coordinator.join_token("edge", &["--name", "edge-1"]));

    wait_for("the diff", || coordinator.run(&["node", "show", "edge-1"]).stdout.contains("+workers 8"));
    coordinator.run(&["node", "show", "edge-1"]).says("-workers 2").says("-legacy");
    assert_eq!(
        [agent.read("/etc/app.conf").unwrap(), agent.read("/etc/hostname").unwrap()],
        ["workers 2\n", "legacy\n"]
    );
    assert_eq!(agent.read("/reloads"), None);

    coordinator.apply(&fleet(true, CONFIG));
    assert_eq!([agent.read("/etc/app.conf").unwrap(), agent.read("/reloads").unwrap()], ["workers 8\n", "\n"]);
}

#[test]
fn a_file_that_is_right_already_is_adopted_and_kept_with_no_reload() {
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet(true, ""));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    agent.write("/etc/app.conf", "workers 8\n");
    coordinator.apply(&fleet(true, &format!("{CONFIG}[[files]]\npath = '/new'\ncontent = 'x'\non_remove = 'keep'")));
    coordinator.apply(&fleet(true, ""));
    assert_eq!([agent.read("/etc/app.conf").unwrap(), agent.read("/new").unwrap()], ["workers 8\n", "x"]);
    assert_eq!(agent.read("/reloads"), None);
}

#[test]
fn a_paused_node_reports_an_emergency_edit_and_undoes_it_only_on_resume() {
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet(true, CONFIG));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    agent.run(&["pause", "--for", "1h"]).ok();
    agent.write("/etc/app.conf", "workers 64\n");
    wait_for("the diff", || coordinator.run(&["node", "show", "edge-1"]).stdout.contains("-workers 64"));
    assert_eq!(agent.read("/etc/app.conf").unwrap(), "workers 64\n");

    agent.run(&["resume"]).ok();
    wait_for("the repair and its reload", || agent.read("/reloads").unwrap() == "\n\n");
    assert_eq!(agent.read("/etc/app.conf").unwrap(), "workers 8\n");
}
