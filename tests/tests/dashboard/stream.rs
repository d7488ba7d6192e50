//! `GET /v1/stream` as another program reads it.

use muster_tests::{Coordinator, wait_for, wait_for_some};
use serde_json::{Value, json};

use crate::puppet::{Puppet, failing};

struct Reader {
    runtime: tokio::runtime::Runtime,
    response: reqwest::Response,
    unread: Vec<u8>,
    last_id: u64,
}

impl Reader {
    fn open(coordinator: &Coordinator, token: &str, query: &str, last_id: Option<u64>) -> Self {
        let (runtime, client) = crate::http_client();
        let request = client.get(format!("{}/v1/stream?{query}", coordinator.http_url())).bearer_auth(token);
        let request = last_id.into_iter().fold(request, |request, id| request.header("Last-Event-ID", id));
        let response = runtime.block_on(async { request.send().await }).unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let mut reader = Self { runtime, response, unread: Vec::new(), last_id: 0 };
        assert_eq!(reader.message().unwrap().0, "hello");
        reader
    }

    /// Its type and data, or `None` at the end.
    fn message(&mut self) -> Option<(String, Value)> {
        loop {
            if let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") {
                let message = String::from_utf8(self.unread.drain(..end + 2).collect()).unwrap();
                let field = |name: &str| message.lines().find_map(|line| line.strip_prefix(name));
                self.last_id = field("id: ").map_or(self.last_id, |id| id.parse().unwrap());
                return Some((
                    field("event: ").unwrap().into(),
                    serde_json::from_str(field("data: ").unwrap()).unwrap(),
                ));
            }
            match self.runtime.block_on(self.response.chunk()) {
                Ok(chunk) => self.unread.extend(chunk?),
                Err(error) => panic!("the stream has broken: {error:?}"),
            }
        }
    }

    fn next(&mut self, wanted: &str) -> Value {
        std::iter::from_fn(|| self.message()).find(|(kind, _)| kind == wanted).expect("the stream has ended").1
    }
}

#[test]
fn events_resume_after_a_restart_with_none_lost_or_doubled() {
    let mut coordinator = Coordinator::start_with_http();
    let token = coordinator.api_token("bot", "read");
    let mut reader = Reader::open(&coordinator, &token, "", None);
    coordinator.run(&["freeze"]).ok();
    let frozen = reader.next("event");
    assert_eq!((&frozen["message"], &frozen["id"]), (&json!("fleet frozen"), &json!(reader.last_id)));

    coordinator.run(&["thaw"]).ok();
    coordinator.restart();
    coordinator.apply("name = 'test'");
    let http = coordinator.http(Some(&token));
    let missed = http.get(&format!("/v1/events?after={}", reader.last_id)).json();
    assert_eq!(missed[0]["message"], "fleet thawed");
    for mut again in [
        Reader::open(&coordinator, &token, "after=0", Some(reader.last_id)),
        Reader::open(&coordinator, &token, &format!("after={}", reader.last_id), None),
    ] {
        missed.as_array().unwrap().iter().for_each(|event| assert_eq!(again.next("event"), *event));
    }

    let mut from_before_a_restore = Reader::open(&coordinator, &token, "", Some(u64::MAX));
    coordinator.run(&["freeze"]).ok();
    assert_eq!(from_before_a_restore.next("event")["message"], "fleet frozen");

    http.get("/v1/stream?topics=nodes,knots").fails(400, "there is no topic \"knots\"");
    http.with("last-event-id", "-1").get("/v1/stream").fails(400, "Last-Event-ID");
    assert_eq!(coordinator.http(None).get("/v1/stream").status, 401);
    coordinator.run(&["api-token", "revoke", "bot"]).ok();
    while from_before_a_restore.message().is_some() {}
}

#[test]
fn nodes_come_once_then_only_as_they_change_and_an_idle_fleet_sends_only_pings() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply("name = 'test'\n[pools.web]");
    let puppets = [1, 2].map(|host| Puppet::join(&coordinator, "web", &format!("web-{host}"), host, ""));
    let nodes = coordinator.wait_until_converged(2);
    let token = coordinator.api_token("bot", "read");
    let mut reader = Reader::open(&coordinator, &token, "topics=nodes", None);
    let first = reader.next("nodes");
    assert_eq!((first["changed"].as_array().unwrap().len(), &first["more"]), (2, &json!(false)));
    assert!(nodes.iter().all(|node| first["changed"].as_array().unwrap().contains(&node.json)), "{first}");
    assert_eq!(reader.message().unwrap().0, "ping");

    puppets[1].report(failing("app", "refused"));
    let change = reader.next("nodes");
    assert_eq!(change, json!({"changed": [coordinator.node("web-2").unwrap().json], "removed": [], "more": false}));
    assert_eq!(change["changed"][0]["healthy"], false);

    let http = coordinator.http(Some(&token));
    let minute = wait_for_some("a sample", || http.get("/v1/nodes/web-1/load").json().get(0).cloned());
    assert_eq!((&minute["load"], &minute["memory_used_percent"]), (&json!(1.5), &json!(25)));
    assert_eq!(http.get("/v1/nodes/nobody/load").status, 404);

    drop(puppets);
    coordinator.run(&["node", "remove", "web-1"]).ok();
    while reader.next("nodes")["removed"] != json!([nodes[0].id]) {}
}

#[test]
fn the_stream_beyond_the_limit_is_refused_until_another_ends() {
    let coordinator = Coordinator::start_with_http();
    let (token, (runtime, client)) = (coordinator.api_token("bot", "read"), crate::http_client());
    let request = client.get(format!("{}/v1/stream", coordinator.http_url())).bearer_auth(&token);
    let open = || runtime.block_on(async { request.try_clone().unwrap().send().await }).unwrap();
    let mut streams = Vec::from_iter((0..100).map(|_| open()));
    assert!(streams.iter().all(|stream| stream.status() == 200));
    coordinator.http(Some(&token)).get("/v1/stream").fails(429, "100 streams are open");
    streams.pop();
    wait_for("a place", || open().status() == 200);
}
