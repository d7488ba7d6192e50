//! The real coordinator, and an agent from a later build.

use muster_shared::desired::{Desired, Resource};
use muster_shared::report::{Received, ResourceState, ResourceStatus, Status};
use muster_shared::transport::Transport;
use muster_shared::wire::Message;
use muster_tests::{Coordinator, ScriptedAgent};

const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";
/// A frame of kind 60,000, with a body.
const FROM_A_LATER_BUILD: &[u8] = b"\xea\x60\0\0\0\x05later";

fn file(node: &str, content: &str) -> String {
    format!("[[files]]\nnodes = ['{node}']\npath = '/etc/motd'\ncontent = '{content}'\n")
}

/// Says that the files are in this state, and all else has converged.
fn report(desired: &Desired, files: ResourceState) -> Message {
    let status = |resource: &Resource| {
        let state = if matches!(resource, Resource::File(_)) { files } else { ResourceState::Converged };
        ResourceStatus { key: resource.key(), state, message: None, diff: None, repairs: 0 }
    };
    let about = Some(Received { generation: desired.header.generation, digest: desired.header.digest });
    Message::Status(Status { about, resources: desired.resources.iter().map(status).collect(), ..Status::default() })
}

#[test]
fn an_agent_that_says_unknown_things_stays_managed_and_what_it_does_not_know_is_shown() {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    let (agent, mut session, desired) = ScriptedAgent::enrol(&coordinator, "edge-1", Transport::Quic);

    session.send_bytes(FROM_A_LATER_BUILD);
    agent.assert_refused(&Message::Unknown(60_001), "does not know that request");
    session.send(&report(&desired, ResourceState::Converged));
    coordinator.wait_until_converged(1);

    coordinator.try_apply(&format!("{FLEET}{}", file("edge-1", "hello")), &["--wait", "none"]).ok();
    let desired = session.desired();
    assert_eq!(desired.inline.values().collect::<Vec<_>>(), [b"hello"]);
    session.send(&report(&desired, ResourceState::Unsupported));
    let unsupported = "file:/etc/motd is unsupported by this agent";
    let node = coordinator.wait_for_node("edge-1", "say what it does not know", |node| {
        node.reason.as_ref().is_some_and(|reason| reason.contains(unsupported))
    });
    assert!(node.online && !node.converged);
    coordinator.run(&["nodes"]).says(unsupported);
}
