//! Escape sequences from a node reach neither the operator's terminal nor the log.

use muster_shared::desired::Resource;
use muster_shared::exports::Record;
use muster_shared::report::*;
use muster_shared::task::TaskResult;
use muster_shared::wire::{Greeting, Join, Message};
use muster_tests::{Process, ScriptedAgent, wait_for};

use crate::*;

/// ESC, BEL, backspace, carriage return, DEL, two C1 controls, bidirectional controls and a line separator.
const STEERING: [char; 12] = [
    '\x1b', '\x07', '\x08', '\r', '\x7f', '\u{9b}', '\u{9d}', '\u{202e}', '\u{2066}', '\u{200f}', '\u{61c}', '\u{2028}',
];

fn hostile(field: &str) -> String {
    format!("<{field}>{}[2J", String::from_iter(STEERING))
}

fn reports(about: Received, resources: &[Resource]) -> Vec<Message> {
    let some = |field| Some(hostile(field));
    let facts = Facts {
        hostname: hostile("hostname"),
        os: hostile("os"),
        os_id: hostile("os_id"),
        os_version: hostile("os_version"),
        kernel: hostile("kernel"),
        boot_id: hostile("boot_id"),
        addresses: vec![Address { interface: hostile("interface"), ip: [10, 0, 0, 1].into(), prefix: 8 }],
        ..Facts::default()
    };
    let resource = |key, state| ResourceStatus { key, state, message: some("message"), diff: some("diff"), repairs: 1 };
    let mut resources = Vec::from_iter(resources.iter().map(|own| resource(own.key(), ResourceState::Differs)));
    resources.push(resource(hostile("key"), ResourceState::Failed));
    let name = || "web".parse().unwrap();
    let status = Status {
        about: Some(about),
        failure: some("failure"),
        resources,
        checks: vec![CheckStatus { name: name(), state: CheckState::Failing, message: some("check") }],
        vrrp: vec![VrrpStatus {
            instance: hostile("instance"),
            router_id: Some(1),
            addresses: vec![[10, 0, 0, 9].into()],
            state: VrrpState::Master,
            drainable: false,
            problem: some("problem"),
            repairs: 0,
        }],
        backends: vec![BackendStatus {
            vip: name(),
            service: name(),
            address: ([10, 0, 0, 2], 80).into(),
            up: false,
            message: some("backend"),
            connections: None,
        }],
        ..Status::default()
    };
    let disks = vec![Disk { mount: hostile("mount"), total_bytes: 2, available_bytes: 1 }];
    let failed =
        FailedRelease { commit: "bad".parse().unwrap(), binary: about.digest, asked_in: 1, cause: hostile("cause") };
    let record = |kind: &str| Record { kind: kind.into(), name: hostile("name"), value: hostile("value") };
    vec![
        Message::Facts(facts),
        Message::Sample(Sample { disks, ..Sample::default() }),
        Message::Upgrade(Upgrade {
            busy: some("busy"),
            obstacle: some("obstacle"),
            failed: Some(failed),
            on_trial: false,
        }),
        Message::Exports(vec![record(&hostile("refused"))]),
        Message::Exports(vec![record("<kind>\u{202e}")]),
        Message::Status(Status { busy: some("busy"), ..Status::default() }),
        Message::Status(status),
    ]
}

#[test]
fn nothing_that_a_node_says_can_steer_a_terminal() {
    for over in BOTH {
        let coordinator = coordinator(&format!("enforce = false\n{}", file("edge-1", "hello")));
        let followers = [&["events", "--follow"][..], &["exports", "watch"]].map(|words| {
            [&[][..], &["--json"]].map(|format| {
                let log = coordinator.fleet_dir().join(format!("{}{}", words[0], format.len()));
                (Process::spawn(coordinator.command(words).args(format), &log), log)
            })
        });
        let mut agent = ScriptedAgent::connect_over(&coordinator.join_token("edge", &["--name", "edge-1"]), over);
        agent.reconnect_with(&agent.join());
        let greeting = Greeting { version: hostile("version"), ..ScriptedAgent::greeting(&coordinator) };
        let mut session = agent.open(&Message::Greeting(greeting));
        session.receive();
        session.send(&Message::Facts(Facts::default()));
        session.send(&Message::Status(Status::default()));
        let desired = session.desired();
        let about = Received { generation: desired.header.generation, digest: desired.header.digest };
        reports(about, &desired.resources).iter().for_each(|report| session.send(report));
        session.flush();

        let unnamed = ScriptedAgent::connect_over(&coordinator.join_token("edge", &["--approve"]), over);
        unnamed.open(&Message::Join(Join { hostname: hostile("joining"), ..unnamed.application() })).receive();

        let mut shown = String::new();
        let mut keep = |ran: muster_tests::Ran| {
            assert_ne!(ran.code, Some(2), "{ran}");
            shown += &(ran.stdout + &ran.stderr);
        };
        coordinator.write("fleet.toml", format!("{FLEET}{}", file("edge-1", "hello")));
        for format in ["", " --json"] {
            let run = |line: &str| coordinator.run(&Vec::from_iter(line.replace('_', format).split(' ')));
            let looks = ["status_", "nodes_", "node show edge-1_", "pools_", "vips_", "exports list_", "events_"];
            looks.into_iter().chain(["plan fleet.toml_", "rollout status_"]).for_each(|line| keep(run(line)));
            for (line, failure) in
                [("exec_ --node edge-1 true", true), ("node logs edge-1_", true), ("node logs edge-1_", false)]
            {
                keep(std::thread::scope(|scope| {
                    let command = scope.spawn(|| run(line));
                    let number = loop {
                        if let Message::Task((number, _)) = session.receive() {
                            break number;
                        }
                    };
                    let result = TaskResult {
                        exit_code: (!failure).then_some(0),
                        failure: failure.then(|| hostile("task")),
                        stdout: hostile("stdout").into(),
                        stderr: hostile("stderr").into(),
                        truncated: false,
                    };
                    session.send(&Message::TaskDone((number, result)));
                    command.join().unwrap()
                }));
            }
        }
        agent.connection.close(hostile("farewell"));
        coordinator.wait_for_node("edge-1", "go", |node| !node.online);
        for words in [&["nodes"][..], &["nodes", "--json"], &["node", "show", "edge-1"]] {
            keep(coordinator.run(words));
        }
        for (logs, last) in followers.iter().zip(["<farewell>", "<value>"]) {
            for (_, log) in logs {
                wait_for("the follower", || std::fs::read_to_string(log).unwrap().contains(last));
                shown += &std::fs::read_to_string(log).unwrap();
            }
        }
        shown += &coordinator.log();

        let steering = shown.split('\n').find(|line| line.contains(STEERING));
        assert_eq!(steering, None);
        let fields = "hostname os kernel interface mount version key message diff failure check instance problem \
                      kind name value refused task stdout stderr farewell";
        let unseen = Vec::from_iter(fields.split(' ').filter(|field| !shown.contains(&format!("<{field}>"))));
        assert!(unseen.is_empty(), "never shown, and so not tested: {unseen:?}");
    }
}
