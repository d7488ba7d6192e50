//! The command line on a laptop or in a CI job, and several people at once.

use std::fs;

use muster_tests::{Agent, Coordinator, run, run_with_input};
use serde_json::{Value, json};

use crate::motd;

#[test]
fn a_plan_from_a_pull_request_is_applied_elsewhere_after_the_merge_and_the_other_commands_work_too() {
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

    let remote = |arguments: &[&str]| run(&mut coordinator.remote(&admin, arguments));
    remote(&["exec", "--all", "echo", "hello"]).fails(0).says("hello");
    remote(&["doctor"]).says("the coordinator runs").says("store");
    remote(&["exports", "list", "--kind", "a", "--kind", "b", "--pool", "edge"]).ok();
    remote(&["node", "drain", "edge-1"]).ok();
    run_with_input(&mut coordinator.remote(&admin, &["secret", "set", "word"]), "sesame").ok();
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
        let saved: Value =
            serde_json::from_slice(&fs::read(coordinator.fleet_dir().join("saved.plan")).unwrap()).unwrap();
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
