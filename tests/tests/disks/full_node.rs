//! A node whose disk is full.

use muster_shared::report::ResourceState;
use muster_tests::{Agent, Build, Coordinator, Disk, Relay, StandIn, wait_for};

use crate::{NO_SPACE, STATE};

/// The disk comes last, so that it is unmounted before its directory is removed.
pub fn on_own_disk(token: &str) -> (Agent, Disk) {
    let mut agent = Agent::new(&Build::current());
    let disk = Disk::at(&agent.root());
    agent.restart_with(token);
    (agent, disk)
}

#[track_caller]
fn converge(stand_in: &StandIn) {
    stand_in.wait_for("convergence", |heard| {
        heard.verdict().is_some_and(|status| {
            status.failure.is_none() && status.resources.iter().all(|it| it.state == ResourceState::Converged)
        })
    });
}

#[test]
fn a_change_says_what_it_lacks_spoils_nothing_and_goes_through_by_itself_when_there_is_room() {
    let stand_in = StandIn::start();
    let (agent, disk) = on_own_disk(&stand_in.token.reveal());
    let mut held = "x".repeat(1 << 20);
    stand_in.want(vec![stand_in.file("/file", &held)], None);
    converge(&stand_in);

    for (free, size, words) in [
        (512 << 10, 10, ["reserve", NO_SPACE]),
        (0, 20, ["cannot store the desired state", NO_SPACE]),
        (1 << 20, 2 << 20, ["blobs", "no space left"]),
        (7 << 20, 4 << 20, ["cannot write /file", NO_SPACE]),
    ] {
        disk.leave(free);
        let content = "y".repeat(size);
        stand_in.want(vec![stand_in.file("/file", &content)], None);
        stand_in.wait_for(&format!("a report of {words:?}"), |heard| {
            heard.statuses.last().is_some_and(|status| words.iter().all(|word| format!("{status:?}").contains(word)))
        });
        assert!(agent.read("/file").unwrap() == held, "{words:?}");
        disk.make_room();
        converge(&stand_in);
        assert!(agent.read("/file").unwrap() == content, "{words:?}");
        held = content;
    }
}

#[test]
fn the_reserve_never_takes_the_last_of_the_disk() {
    let stand_in = StandIn::start();
    let (agent, disk) = on_own_disk(&stand_in.token.reveal());
    stand_in.want(vec![stand_in.file("/file", "x".repeat(1 << 20))], None);
    converge(&stand_in);
    let reserve = || agent.path(format!("{STATE}/reserve")).metadata().unwrap().len();
    let before = reserve();

    // It has to grow by 1 MiB, which would just fit.
    disk.leave((1 << 20) + (128 << 10));
    stand_in.want(vec![stand_in.file("/file", "small")], None);
    stand_in.wait_for("the change to wait", |heard| {
        assert_eq!(reserve(), before);
        heard.statuses.last().is_some_and(|status| format!("{status:?}").contains("it waits for room"))
    });
    assert_eq!(reserve(), before);
}

#[test]
fn the_agent_starts_on_a_full_disk_and_puts_files_back_and_its_commands_say_why_they_fail() {
    let stand_in = StandIn::start();
    let (mut agent, disk) = on_own_disk(&stand_in.token.reveal());
    stand_in.want(vec![stand_in.file("/etc/motd", "hello")], None);
    converge(&stand_in);
    agent.run(&["export", "set", "kind", "name", "before"]).ok();
    agent.kill();
    agent.write("/etc/motd", "");
    disk.fill();
    agent.restart_with("");
    wait_for("the file to be put back", || agent.read("/etc/motd").unwrap() == "hello");

    wait_for("the rest of the reserve to be back", || {
        agent.path(format!("{STATE}/reserve")).metadata().is_ok_and(|file| file.len() > 200 << 10)
    });
    disk.fill();
    agent.run(&["pause"]).fails(1).says("pause.json").says(NO_SPACE);
    agent.run(&["export", "set", "kind", "name", "after"]).fails(1).says("exports.json").says(NO_SPACE);
    agent.run(&["export", "list"]).says("before");
}

#[test]
fn a_join_on_a_full_disk_keeps_its_token_and_ends_when_there_is_room() {
    let coordinator = Coordinator::start();
    coordinator.apply(crate::FLEET);
    let mut agent = Agent::new(&Build::current());
    let disk = Disk::at(&agent.root());
    // For the token alone.
    agent.write("/etc/hostname", "edge-1\n");
    disk.leave(4096);
    agent.restart_with(&coordinator.join_token("edge", &[]));
    wait_for("the agent to say why", || agent.log().contains(NO_SPACE));
    disk.make_room();
    coordinator.wait_until_converged(1);
}

/// The new version is smaller than the old, and its trigger takes all the room that there is.
fn fleet(coordinator: &Coordinator, content: &str, trigger_ends: &str) -> String {
    coordinator.write("rules", content);
    let script = format!("grep -q closed rules || exit 0; cat /dev/zero >>filler; {trigger_ends}");
    format!(
        "name = 'test'\n[rollout]\nsoak = '0s'\nconfirm_timeout = '2s'\n[pools.edge]
        [[files]]\npath = '/rules'\nsource = 'rules'\non_change = ['sh', '-c', '{script}']\n"
    )
}

#[test]
fn a_triggered_file_is_put_back_on_a_full_disk_whether_its_trigger_fails_or_it_cuts_the_node_off() {
    for (trigger_ends, why) in [("exit 1", "on_change failed"), ("exit 0", "undid revision 2")] {
        let (relay, coordinator) = Relay::with_coordinator(&Build::current());
        let open = "open\n".repeat(100_000);
        coordinator.apply(&fleet(&coordinator, &open, trigger_ends));
        let (agent, disk) = on_own_disk(&coordinator.join_token("edge", &[]));
        coordinator.wait_until_converged(1);
        relay.block_new_flows_when(|| true);

        disk.leave(2 << 20);
        coordinator.try_apply(&fleet(&coordinator, "closed", trigger_ends), &["--wait", "none"]).ok();
        wait_for("the undo", || agent.log().contains(why) && agent.read("/rules").unwrap() == open);
        assert!(agent.path("/filler").metadata().unwrap().len() > 1 << 20);
    }
}

#[test]
fn a_firewall_that_cuts_the_node_off_is_undone_on_a_full_disk() {
    const RULES: &str = "/etc/muster/firewall.nft";
    let fleet =
        |rules: &str| format!("name = 'test'\n[rollout]\nsoak = '0s'\nconfirm_timeout = '8s'\n[pools.edge]\n{rules}\n");
    for before in ["", "[[firewall]]\nport = 4441"] {
        let (relay, coordinator) = Relay::with_coordinator(&Build::current());
        coordinator.try_apply(&fleet(before), &["--wait", "none"]).ok();
        let (agent, disk) = on_own_disk(&coordinator.join_token("edge", &[]));
        coordinator.wait_until_converged(1);
        let rules = agent.read(RULES);
        relay.block_new_flows_when(|| true);

        coordinator.try_apply(&fleet("[[firewall]]\nport = 4442"), &["--wait", "none"]).ok();
        wait_for("the new rules", || agent.run(&["status"]).stdout.contains("confirming that revision"));
        disk.fill();
        assert!(agent.read(RULES).unwrap().contains("4442"));
        wait_for("the old rules", || agent.read(RULES) == rules);
    }
}
