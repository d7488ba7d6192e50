//! The command line on a laptop or in a CI job, and several people at once.

use muster_tests::{Agent, Build, Coordinator, run, run_with_input};
use serde_json::json;

use crate::{motd, saved_plan};

#[test]
fn a_plan_from_a_pull_request_is_applied_elsewhere_after_the_merge() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&motd("old"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    let (planner, admin) = (coordinator.api_token("pr", "plan"), coordinator.api_token("merge", "admin"));
    let large = "0123456789".repeat(300_000);
    coordinator.write("large", &large);
    coordinator.write("fleet.toml", motd("new") + "[[files]]\npath = '/large'\nsource = 'large'");

    let elsewhere = tempfile::tempdir().unwrap();
    let saved = elsewhere.path().join("saved.plan");
    run(coordinator.remote(&planner, &["plan", "--exit-code", "--out"]).arg(&saved)).fails(3).says("+new");
    let apply =
        |token| run(coordinator.remote(token, &["apply", "--plan", "saved.plan", "--yes"]).current_dir(&elsewhere));
    apply(&planner).fails(1).says("needs the role admin, and token:pr has the role plan");
    apply(&admin).ok();
    assert_eq!((agent.read("/etc/motd").as_deref(), agent.read("/large")), (Some("new"), Some(large)));
    apply(&admin).fails(1).says("stale: revision 2 by token:merge came first");
    run(&mut coordinator.remote(&planner, &["doctor"])).fails(1).says("needs the role admin");
    // The refusal arrives although the upload has not ended.
    run(&mut coordinator.remote(&planner, &["release", "add", "large"])).fails(1).says("needs the role admin");
}

#[test]
fn each_wrong_setting_is_named_and_the_token_is_never_shown() {
    let mut coordinator = Coordinator::start_with_http();
    let (token, url) = (coordinator.api_token("laptop", "read"), coordinator.http_url());
    for (variable, value, code, message) in [
        ("MUSTER_TOKEN", "", 2, "MUSTER_TOKEN is not"),
        ("MUSTER_TOKEN", &token[..40], 2, "cut short"),
        ("MUSTER_SERVER", &token, 2, "belongs in MUSTER_TOKEN"),
        ("MUSTER_SERVER", &url.replace("127.0.0.1", "0.0.0.0"), 2, "unencrypted"),
        ("MUSTER_SERVER", &url.replace("://", &format!("://a:{token}@")), 2, "https://HOST:PORT"),
        ("MUSTER_STATE_DIR", "state", 2, "unset one of them"),
    ] {
        let ran = run(coordinator.remote(&token, &["status"]).env(variable, value));
        assert!(!ran.fails(code).says(message).stderr.contains(&token[11..40]), "{ran}");
    }
    // A proxy would get the token in plain. Nothing listens where this one is said to be.
    run(coordinator.remote(&format!("{token}\n"), &["status"]).env("http_proxy", "http://127.0.0.1:1")).ok();
    coordinator.stop();
    run(&mut coordinator.remote(&token, &["doctor"])).fails(1).says(&format!("cannot reach the coordinator at {url}"));
}

#[test]
fn of_two_changes_that_start_from_one_state_the_second_is_refused_and_told_who_came_first() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&motd("first"));
    let _agent = Agent::join(&coordinator, "edge", "edge-1");
    let tokens = ["ada", "bo"].map(|name| coordinator.api_token(name, "admin"));
    let [ada, bo] = tokens.each_ref().map(|token| coordinator.http(Some(token)));
    let proposal = |text| {
        coordinator.write("fleet.toml", motd(text));
        coordinator.run(&["plan", "--out", "saved.plan"]).ok();
        let saved = saved_plan(&coordinator);
        (saved["proposal"].clone(), saved["plan"]["fingerprint"].clone())
    };
    let ((adas, _), (bos, bos_fingerprint)) = (proposal("ada"), proposal("bo"));
    ada.post("/v1/apply", &json!({ "proposal": adas })).fails(400, "base_revision");

    // The rollout stays open, so that the next apply would cut it short.
    coordinator.run(&["freeze"]).ok();
    assert_eq!(ada.post("/v1/apply", &json!({ "proposal": adas, "base_revision": 1 })).json()["revision"], 2);
    for late in [bos.clone(), json!({ "rollback": 1 })] {
        bo.post("/v1/apply", &json!({ "proposal": late, "base_revision": 1 })).fails(409, "2 by token:ada came first");
    }
    bo.post("/v1/apply", &json!({ "proposal": bos, "fingerprint": bos_fingerprint })).fails(409, "stale");
    // A request that is sent again, because its answer was lost, overwrites nothing.
    assert_eq!(ada.post("/v1/apply", &json!({ "proposal": adas, "base_revision": 1 })).json()["revision"], 2);
    let later = run(&mut coordinator.remote(&tokens[1], &["apply", "--yes", "--wait", "none"]));
    later.fails(0).says("supersedes revision 2 by token:ada");

    assert_eq!(ada.send("PUT", "/v1/secrets/word?base_version=0", "sesame").json()["version"], 1);
    bo.send("PUT", "/v1/secrets/word?base_version=0", "barley").fails(409, "token:ada has set secret word");
}

#[test]
fn of_eight_applies_at_the_same_moment_one_is_taken() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&motd("first"));
    let mut applies = Vec::from_iter((0..8).map(|person| {
        let (token, file) = (coordinator.api_token(&format!("p{person}"), "admin"), format!("{person}.plan"));
        coordinator.write("fleet.toml", motd(&person.to_string()));
        coordinator.run(&["plan", "--out", &file]).ok();
        coordinator.remote(&token, &["apply", "--plan", &file, "--yes"])
    }));
    let ran: Vec<_> = std::thread::scope(|scope| {
        let threads = Vec::from_iter(applies.iter_mut().map(|apply| scope.spawn(move || run(apply))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let first = ran.iter().position(|ran| ran.succeeded()).unwrap();
    for (_, late) in ran.iter().enumerate().filter(|(person, _)| *person != first) {
        late.fails(1).says(&format!("revision 2 by token:p{first} came first"));
    }
}

#[test]
fn the_commands_work_over_tls_and_the_trail_names_their_token() {
    let mut coordinator = Coordinator::new(&Build::current());
    coordinator.serve_http("0.0.0.0");
    coordinator.write("ca.pem", coordinator.run(&["ca", "certificate"]).ok());
    let token = coordinator.api_token("laptop", "admin");
    let remote = |line: &str| {
        let mut command = coordinator.remote(&token, &Vec::from_iter(line.split(' ')));
        run_with_input(command.env("MUSTER_CA_FILE", "ca.pem"), "sesame")
    };
    coordinator.write("fleet.toml", motd("first"));
    coordinator.write("second.toml", motd("second"));
    remote("apply --yes").ok();
    let join_token = remote("join-token create --pool edge --name edge-1 --approve").ok();
    let _agent = Agent::start(coordinator.build(), &join_token);
    coordinator.wait_for_node("edge-1", "call", |node| node.online);
    let spare = remote("join-token create --pool edge --json").json();
    std::fs::copy(coordinator.build().agent(), coordinator.fleet_dir().join("agent")).unwrap();

    let changes = "node approve edge-1; apply --yes; freeze; apply second.toml --yes --wait none; rollout pause; \
        rollout resume; rollout abort; thaw; apply second.toml --yes; rollback 1 --yes; node drain edge-1; \
        node undrain edge-1; exec --all true; secret set word; secret remove word; release add agent; ca rotate; \
        api-token create ci --role read; api-token revoke ci; backup fleet.backup";
    let looks = "status; nodes; node show edge-1; pools; pools edge; vips; history; events; rollout status; plan; \
        render fleet.toml edge-1 /etc/motd; exports list --kind a --kind b --pool edge; inventory --list; \
        secret list; release list; join-token list; api-token list; ca status; ca certificate";
    for line in changes.split("; ").chain(looks.split("; ")) {
        remote(line).ok();
    }
    remote("doctor").says("the coordinator runs").says("store");
    remote(&format!("join-token revoke {}", spare["id"].as_str().unwrap())).ok();
    remote("node remove edge-1").ok();

    let events = remote("events --json --limit 1000").json();
    let events = events.as_array().unwrap().iter().skip_while(|event| event["author"] != "token:laptop");
    let (own, others): (Vec<_>, Vec<_>) = events.partition(|event| event["author"] == "token:laptop");
    assert!(others.iter().all(|event| event["author"].is_null()), "{others:?}");
    let own = Vec::from_iter(own.iter().map(|event| event["message"].as_str().unwrap())).join("\n");
    let said = "approved; frozen; paused; resumed; abort; thaw; rollback; drain; exec on; word set; word removed; \
        added; CA; ci created; ci revoked; backup";
    said.split("; ").for_each(|word| assert!(own.contains(word), "{word} is not in {own}"));
}
