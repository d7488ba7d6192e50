//! The route table as a whole, and the document that is made from it.

use std::collections::BTreeSet;

use muster_tests::{Coordinator, repository};
use serde_json::{Value, json};

const ROLES: [&str; 3] = ["read", "plan", "admin"];

#[test]
fn every_route_needs_the_role_that_the_current_document_names() {
    let coordinator = Coordinator::start_with_http();
    let tokens = ROLES.map(|role| coordinator.api_token(role, role));
    let document = coordinator.http(Some(&tokens[0])).get("/v1/openapi.json").json();
    let (mut open, mut for_planners) = (Vec::new(), BTreeSet::new());
    for (template, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let (method, path) = (method.to_uppercase(), template.replace(['{', '}'], ""));
            let send = |token: Option<&str>| coordinator.http(token).send(&method, &path, "");
            let Some(role) = operation["security"][0]["token"][0].as_str() else {
                open.push((path.clone(), send(None).status));
                continue;
            };
            send(None).fails(401, "needs an API token");
            let needed = ROLES.iter().position(|known| *known == role).unwrap();
            tokens[..needed].iter().for_each(|token| send(Some(token)).fails(403, &format!("needs the role {role}")));
            assert!(role != "read" || method == "GET", "{method} {path} is open to readers");
            for_planners.extend((role == "plan").then_some(template.as_str()));
            if operation["responses"]["200"]["content"]["text/event-stream"].is_null() {
                let reply = send(Some(&tokens[needed]));
                if reply.status >= 300 {
                    assert!([400, 404, 409, 415].contains(&reply.status), "{method} {path}: {reply:?}");
                    assert!(!reply.body.contains("no such route"), "{method} {path}");
                    reply.fails(reply.status, "");
                }
            }
        }
    }
    assert_eq!(open, [("/healthz".to_owned(), 200)]);
    assert_eq!(
        for_planners,
        ["/v1/blobs/missing", "/v1/blobs/{hash}", "/v1/plan", "/v1/render", "/v1/secret-files"].into()
    );

    let kept: Value = serde_json::from_slice(&std::fs::read(repository().join("docs/openapi.json")).unwrap()).unwrap();
    assert!(kept == document, "the API has changed; run `muster openapi > docs/openapi.json`");
}

#[test]
fn whatever_is_wrong_with_a_request_is_said_in_json() {
    let coordinator = Coordinator::start_with_http();
    let http = coordinator.http(Some(&coordinator.api_token("admin", "admin")));
    http.get("/v1/nothing").fails(404, "no such route");
    http.send("PATCH", "/v1/status", "").fails(405, "method not allowed");
    http.send("POST", "/healthz", "").fails(405, "method not allowed");
    http.get("/v1/events?limit=many").fails(400, "limit");
    http.get("/v1/events?nodes=a").fails(400, "unknown field `nodes`");
    http.post("/v1/reboot", &json!({})).fails(400, "either a node or a pool");
    http.get("/v1/exports?kinds=a").fails(400, "kind, pool");
    http.send("POST", "/v1/plan", "{}").fails(415, "application/json");
    http.clone().with("content-type", "application/json").send("POST", "/v1/plan", "{").fails(400, "EOF");
    http.post("/v1/api-tokens", &json!({ "name": "a", "role": "read", "ttl": 5 })).fails(422, "unknown field `ttl`");
    http.post("/v1/api-tokens", &json!({ "name": "a", "role": "read", "ttl_seconds": u64::MAX })).fails(400, "9999");
    let exec = json!({ "on": { "all": true }, "command": { "program": "true", "arguments": [] }, "timeout_seconds": -1, "parallel": 1 });
    http.post("/v1/exec", &exec).fails(400, "timeout");
    assert_eq!(http.with("x-long", &"a".repeat(70_000)).get("/v1/status").status, 431);
}
