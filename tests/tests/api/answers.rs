//! What a lived-in fleet answers, beside the document and beside what a reader may know.

use std::process::Command;

use muster_tests::{Agent, Coordinator, run_with_input, wait_for};
use serde_json::{Value, json};

const SECRET: &str = "open-sesame";
const FLEET: &str = "name = 'test'\nrollout.soak = '0s'\n[pools.edge]\n[pools.watched]\nenforce = false\n\
    [[files]]\npath = '/key'\ncontent.secret = 'word'\n[[files]]\npath = '/reversed'\ntemplate = 'reversed.j2'\n\
    [[files]]\npath = '/motd'\ncontent = 'hello'\n[[exports]]\nkind = 'leak'\nname = 'key'\nfile = '/key'\n\
    [[checks]]\nname = 'up'\ncommand = ['true']\n\
    [vips.front]\npool = 'watched'\naddress = '192.0.2.100/24'\nvrrp_version = 2\nauth_pass.secret = 'vrrp'\n\
    [vips.front.services.web]\nport = 80\nbackends = { pools = ['edge'], port = 8080 }\n";

fn lived_in() -> (Coordinator, [Agent; 2]) {
    let coordinator = Coordinator::start_with_http();
    coordinator.set_secret("word", SECRET);
    coordinator.set_secret("vrrp", "barleyok");
    coordinator.write("reversed.j2", "{{ secret('word') | reverse }}");
    coordinator.apply(FLEET);
    let edge = Agent::join(&coordinator, "edge", "edge-1");
    let watched = Agent::start(coordinator.build(), &coordinator.join_token("watched", &["--name", "watched-1"]));
    wait_for("a diff and an export", || {
        coordinator.run(&["node", "show", "watched-1"]).stdout.contains("+hello")
            && coordinator.run(&["exports", "list"]).ok().contains("leak")
    });
    (coordinator, [edge, watched])
}

/// Each with its method and the template of its path, those that only look first and those that remove last.
fn operations(document: &Value) -> Vec<(String, &str, &Value)> {
    let paths = document["paths"].as_object().unwrap();
    let of_method = |method: &'static str| {
        paths.iter().filter_map(move |(path, all)| Some((method.to_uppercase(), path.as_str(), all.get(method)?)))
    };
    ["get", "put", "post", "delete"].into_iter().flat_map(of_method).collect()
}

fn is_endless(operation: &Value) -> bool {
    !operation["responses"]["200"]["content"]["text/event-stream"].is_null()
}

fn path_to(template: &str, node: &str) -> String {
    let name = if template.starts_with("/v1/nodes") { node } else { "spare" };
    let path = template.replace("{name}", name).replace("{number}", "1");
    path.replace("/logs", "/logs?lines=1").replace("/targets", "/targets?port=9100")
}

#[test]
fn a_reader_finds_no_secret_and_no_token_in_any_answer() {
    let (coordinator, _agents) = lived_in();
    let (reader, join_token) = (coordinator.api_token("reader", "read"), coordinator.join_token("edge", &[]));
    coordinator.run(&["exec", "--all", "echo", SECRET]).ok();
    let http = coordinator.http(Some(&reader));
    let (document, mut all) = (http.get("/v1/openapi.json").json(), String::new());
    for (method, template, operation) in operations(&document) {
        if operation["security"][0]["token"][0] == "read" && !is_endless(operation) {
            for node in ["edge-1", "watched-1"] {
                let reply = http.send(&method, &path_to(template, node), "");
                assert_eq!(reply.status, 200, "{template}: {reply:?}");
                all += &reply.body;
            }
        }
    }
    assert!(all.contains("+hello") && all.contains("echo (secret)") && all.contains(r#""value":"(secret)""#));
    for hidden in [SECRET, "emases", "barleyok", &reader, &join_token, "PRIVATE KEY"] {
        assert!(!all.contains(hidden), "{hidden} is in {all}");
    }
}

#[test]
fn each_request_and_each_answer_is_as_the_document_says() {
    let (coordinator, _agents) = lived_in();
    let http = coordinator.http(Some(&coordinator.api_token("admin", "admin")));
    let spare = coordinator.run(&["join-token", "create", "--pool", "edge", "--json"]).json();
    coordinator.write("fleet.toml", FLEET.replace("hello", "goodbye"));
    coordinator.run(&["plan", "--out", "saved.plan"]).ok();
    coordinator.run(&["freeze"]).ok();
    let proposal = crate::saved_plan(&coordinator)["proposal"].take();
    let request = |id: &str| match id {
        "apply" => json!({ "proposal": proposal, "base_revision": 1 }),
        "plan" => proposal.clone(),
        "render" => json!({ "fleet": proposal["fleet"], "node": "edge-1", "path": "/motd" }),
        "create_api_token" => json!({ "name": "spare", "role": "read", "ttl_seconds": 3600 }),
        "create_join_token" => json!({ "pool": "edge", "ttl_seconds": 60, "uses": 1 }),
        "find_missing_blobs" => json!([{ "hash": "0".repeat(64), "size": 1 }]),
        "reboot" | "cancel_reboot" => json!({ "node": "edge-1" }),
        "exec" => {
            let command = json!({ "program": "true", "arguments": [] });
            json!({ "on": { "all": true }, "command": command, "timeout_seconds": 60, "parallel": 1 })
        }
        other => panic!("this test has no request for {other}"),
    };

    let document = http.get("/v1/openapi.json").json();
    let (mut cases, mut refused) = (Vec::new(), Vec::new());
    for (method, template, operation) in operations(&document).into_iter().filter(|(.., it)| !is_endless(it)) {
        let id = operation["operationId"].as_str().unwrap();
        let hash = muster_shared::blob::Hash::of(b"content").to_string();
        let path = path_to(template, "edge-1").replace("{hash}", &hash).replace("{id}", spare["id"].as_str().unwrap());
        let reply = match operation["requestBody"]["content"].get("application/json") {
            Some(content) => {
                cases.push(json!([format!("the request of {id}"), content["schema"], request(id)]));
                http.post(&path, &request(id))
            }
            None => http.send(&method, &path, if operation["requestBody"].is_null() { "" } else { "content" }),
        };
        let described = operation["responses"].get(reply.status.to_string()).unwrap_or_else(|| {
            assert!(reply.status >= 400, "{id} has no status {}", reply.status);
            refused.push(id);
            &document["components"]["responses"]["Failure"]
        });
        let Some(media) = reply.headers.get("content-type") else {
            assert!(described["content"].is_null() && reply.body.is_empty(), "{id}: {reply:?}");
            continue;
        };
        let media = media.to_str().unwrap().split(';').next().unwrap();
        let content = described["content"].get(media).unwrap_or_else(|| panic!("{id} does not give {media}"));
        if media == "application/json" {
            cases.push(json!([id, content["schema"], serde_json::from_str::<Value>(&reply.body).unwrap()]));
        }
    }
    let mut validator = Command::new("/usr/bin/python3");
    validator.arg("-c").arg(include_str!("validate.py"));
    assert_eq!(run_with_input(&mut validator, json!({ "document": document, "cases": cases }).to_string()).ok(), "");
    // These find nothing to work on when their turn comes, so only their refusals are checked.
    let idle = [
        "add_release",
        "approve_node",
        "cancel_replace",
        "forget_machine",
        "pause_rollout",
        "reboot",
        "replace_node",
        "test_webhook",
    ];
    refused.retain(|id| !idle.contains(id));
    assert_eq!(refused, [""; 0]);
}

#[test]
fn events_can_be_read_page_by_page_and_by_a_nodes_id() {
    let (coordinator, _agents) = lived_in();
    let http = coordinator.http(Some(&coordinator.api_token("reader", "read")));
    let ids = |query: &str| {
        let events = http.get(&format!("/v1/events?{query}")).json();
        Vec::from_iter(events.as_array().unwrap().iter().map(|event| event["id"].as_u64().unwrap()))
    };
    assert_eq!((ids("after=0&limit=2"), ids("after=2&limit=2")), (vec![1, 2], vec![3, 4]));
    assert!(matches!(ids("limit=1")[..], [latest] if latest > 4));
    assert_eq!(ids(&format!("node={}", coordinator.node("edge-1").unwrap().id))[0], ids("node=Edge-1")[0]);
}
