//! `muster exec`.

use muster_shared::blob::Hash;
use muster_shared::exports::Record;
use muster_shared::task::TaskResult;
use muster_shared::wire::{Greeting, Message};
use muster_tests::{Agent, Coordinator, ScriptedAgent, run_with_input, wait_for, wait_for_some};
use serde_json::json;

const FLEET: &str = "name = 'test'\n[pools.web]\n[pools.db]\ntags = ['disk']\n[nodes.web-2]\ntags = ['disk']\n";

#[test]
fn a_command_runs_once_on_the_chosen_nodes_and_their_answers_are_grouped_bounded_and_harmless() {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    run_with_input(&mut coordinator.command(&["secret", "set", "password"]), "hunter2-hunter2").ok();
    let [web_1, mut web_2, db_1] =
        [("web", "web-1"), ("web", "web-2"), ("db", "db-1")].map(|(pool, name)| Agent::join(&coordinator, pool, name));
    let exec = |choice: &str, script: &str| {
        coordinator.run(&Vec::from_iter(["exec"].into_iter().chain(choice.split(' ')).chain(["sh", "-c", script])))
    };

    assert_eq!(exec("--tag disk --node db-1", "echo x >>ran; cat ran").ok(), "db-1, web-2: exit status 0\n  x");
    let ran = exec("--all", "cat ran");
    ran.fails(1).says("db-1, web-2: exit status 0\n  x\nweb-1: exit status 1\n! cat: ran").says("2 of 3 nodes");
    exec("--parallel 9", "true").fails(2).says("--all");
    exec("--pool web --tag none", "touch ran").fails(1).says("no node has the tag none");
    assert_eq!(web_1.read("/ran"), None);
    let alone = format!("mkdir {0} && sleep 0.05 && rmdir {0}", web_1.path("/turn").display());
    exec("--all --parallel 1", &alone).ok();

    let hostile = r"printf '\033[2J\302\233 hunter2-hunter2'";
    assert_eq!(exec("--node db-1", hostile).ok(), "db-1: exit status 0\n  \\u{1b}[2J\\u{9b} (secret)");
    let ran = exec("--node db-1 --json", hostile);
    assert!(ran.stdout.is_ascii());
    let stdout = "\x1b[2J\u{9b} (secret)";
    let group =
        json!({"nodes": ["db-1"], "exit_code": 0, "failure": null, "stdout": stdout, "stderr": "", "truncated": false});
    assert_eq!(ran.json(), json!([group]));
    let long = exec("--node db-1 --json", "yes | head -c 65526; yes hunter2-hunter2 | head -c 999999").json();
    assert!(long[0]["truncated"] == true && long[0]["stdout"].as_str().unwrap().ends_with("y\n(secret)…"));
    let events = coordinator.run(&["events"]).ok();
    assert!(events.contains("exec on db-1, web-1, web-2: sh -c 'cat ran'"), "{events}");
    assert!([events, coordinator.log(), db_1.log()].iter().all(|text| !text.contains("hunter2")));
    exec("--node db-1 --timeout 200ms", "sleep 600").fails(1).says("db-1: did not finish within 200ms");

    // A command that is running holds up no report, dies with its agent, and is not sent again.
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| exec("--node web-2", "echo $$ >>pid; exec sleep 600"));
        let pid = wait_for_some("the command", || web_2.read("/pid").filter(|pid| pid.ends_with('\n')));
        assert!(coordinator.run(&["events"]).ok().contains("exec sleep 600"));
        coordinator.apply(&format!("{FLEET}[[files]]\npath = '/etc/motd'\ncontent = 'hello'"));
        web_2.stop();
        slow.join().unwrap().fails(1).says("link was lost");
        let line = format!("/proc/{}/cmdline", pid.trim());
        wait_for("the command to die", || std::fs::read(&line).unwrap_or_default().is_empty());
        exec("--pool web", "true").fails(1).says("web-1: exit status 0\nweb-2: offline");
        web_2.restart();
        coordinator.wait_until_converged(3);
        assert_eq!(exec("--node web-2", "wc -l <pid").ok(), "web-2: exit status 0\n  1");
    });

    coordinator.apply(&format!("{FLEET}[agent]\nexec = false"));
    exec("--all", "true").fails(1).says("exec = false");
    coordinator.run(&["node", "logs", "web-1"]).fails(1).says("under --root");
}

#[test]
fn a_node_is_told_of_a_bad_set_of_exports_and_cannot_answer_at_any_length() {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    let mut agent = ScriptedAgent::connect(&coordinator.join_token("web", &["--name", "web-1"]));
    agent.reconnect_with(&agent.join());
    let (commit, arch) = (coordinator.build().commit().parse().unwrap(), std::env::consts::ARCH.parse().unwrap());
    let greeting = Greeting::new(commit, String::new(), arch, Hash::of(b""));
    let mut session = agent.open(&Message::Greeting(greeting));
    assert!(matches!(session.receive(), Message::Welcome(_)));
    session.send(&Message::Exports(vec![Record { kind: String::new(), name: "n".into(), value: "v".into() }]));
    assert_eq!(session.receive(), Message::ExportsRefused("the kind of an export cannot be empty".into()));

    std::thread::scope(|scope| {
        let exec = scope.spawn(|| coordinator.run(&["exec", "--all", "true"]));
        let Message::Task((number, _)) = session.receive() else { panic!("no task came") };
        let result =
            TaskResult { stdout: vec![b'x'; 1 << 20], ..TaskResult::failed("no\nweb-2: exit status 0".into()) };
        session.send(&Message::TaskDone((number, result)));
        let ran = exec.join().unwrap();
        assert!(ran.fails(1).says("web-1: no web-2: exit status 0 (output cut short)").stdout.len() < 66_000);
    });
}
