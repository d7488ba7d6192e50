//! A node that a change has cut off from its coordinator saves itself.

use std::time::Duration;

use muster_tests::{Agent, Build, Coordinator, Relay, holds_for, wait_for};

const RULES: &str = "/etc/firewall";

fn fleet(rules: &str, confirm_timeout: &str) -> String {
    let rollout = format!("[rollout]\nsoak = '0s'\nconfirm_timeout = '{confirm_timeout}'");
    format!("name = 'test'\n{rollout}\n[pools.edge]\n[[files]]\npath = '{RULES}'\ncontent = '{rules}'\n")
}

/// A node whose managed file is its firewall: while that says "closed", no new connection gets through.
fn behind_firewall() -> (Relay, Coordinator, Agent) {
    let (relay, coordinator) = Relay::with_coordinator(&Build::current());
    coordinator.apply(&fleet("open", "60s"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    let rules = agent.path(RULES);
    relay.block_new_flows_when(move || std::fs::read(&rules).is_ok_and(|rules| rules == b"closed"));
    (relay, coordinator, agent)
}

#[track_caller]
fn wait_for_rules(agent: &Agent, rules: &str) {
    wait_for(&format!("the firewall to be {rules}"), || agent.read(RULES).as_deref() == Some(rules));
}

#[test]
fn a_change_that_blocks_new_connections_is_undone_and_blamed_although_the_open_one_survives() {
    let (_relay, coordinator, agent) = behind_firewall();
    coordinator.try_apply(&fleet("closed", "2s"), &[]).fails(1).says("edge-1").says("cut this node off");
    assert_eq!(agent.read(RULES).unwrap(), "open");
    coordinator.apply(&fleet("open, and mended", "60s"));
    assert_eq!(agent.read(RULES).unwrap(), "open, and mended");
}

#[test]
fn a_file_that_cuts_the_node_off_is_undone_although_it_would_be_kept_on_removal() {
    let (_relay, coordinator, agent) = behind_firewall();
    coordinator.apply("name = 'test'\n[pools.edge]\n");
    agent.write(RULES, "the machine's own");
    let kept = fleet("closed", "2s") + "on_remove = 'keep'\n";
    coordinator.try_apply(&kept, &[]).fails(1).says("cut this node off");
    assert_eq!(agent.read(RULES).unwrap(), "the machine's own");
}

#[test]
fn a_node_that_loses_power_while_cut_off_still_undoes_the_change() {
    let (_relay, coordinator, mut agent) = behind_firewall();
    coordinator.try_apply(&fleet("closed", "5s"), &["--wait", "none"]).ok();
    wait_for_rules(&agent, "closed");
    agent.kill();
    agent.restart_with("");
    wait_for_rules(&agent, "open");
    wait_for("the link", || agent.run(&["status", "--json"]).json()["connected"] == true);
}

#[test]
fn an_outage_during_the_trial_is_not_blamed_on_the_change() {
    let (relay, mut coordinator, agent) = behind_firewall();
    relay.block_new_flows_when(|| true);
    coordinator.try_apply(&fleet("harmless", "4s"), &["--wait", "none"]).ok();
    wait_for_rules(&agent, "harmless");
    coordinator.kill();
    wait_for_rules(&agent, "open");

    // The worst moment for it to end: the undo seems to have brought the link back.
    relay.block_new_flows_when(|| false);
    coordinator.restart();
    wait_for_rules(&agent, "harmless");
    coordinator.wait_until_converged(1);
}

#[test]
fn an_outage_at_any_other_time_undoes_nothing() {
    let (_relay, mut coordinator, mut agent) = behind_firewall();
    coordinator.apply(&fleet("harmless", "2s"));
    coordinator.kill();
    let stays = |agent: &Agent| {
        holds_for(Duration::from_secs(4), "the change stays", || agent.read(RULES).unwrap() == "harmless")
    };
    stays(&agent);
    agent.kill();
    agent.restart_with("");
    stays(&agent);
}

#[test]
fn a_change_that_fails_at_first_and_cuts_the_node_off_later_is_undone_alone() {
    let (relay, coordinator) = Relay::with_coordinator(&Build::current());
    let rest = "validate = ['sh', '-c', 'test -e ready', '{path}']\n[[files]]\npath = '/other'\ncontent = 'stays'\n";
    coordinator.apply(&(fleet("closed", "2s") + rest));
    let agent = Agent::start(&Build::current(), &coordinator.join_token("edge", &["--name", "edge-1"]));
    let rules = agent.path(RULES);
    relay.block_new_flows_when(move || std::fs::read(&rules).is_ok_and(|rules| rules == b"closed"));
    wait_for("the rest to be confirmed", || {
        let stored = agent.read("/var/lib/muster-agent/desired.json");
        stored.is_some_and(|stored| stored.contains("/other") && stored.contains(r#""trial":null"#))
    });
    agent.write("/ready", "");
    wait_for_rules(&agent, "closed");
    wait_for("the undo", || agent.read(RULES).is_none());
    assert_eq!(agent.read("/other").unwrap(), "stays");
}
