//! What a token of the role `plan` cannot get by proposing a fleet.

use muster_tests::cloud::{Cloud, Simulator};
use muster_tests::{Agent, Coordinator, run};
use serde_json::{Value, json};

use crate::{motd, saved_plan};

#[test]
fn a_planner_has_no_secret_sent_to_an_endpoint_that_no_admin_has_applied() {
    let (coordinator, cloud) = (Coordinator::start_with_http(), Simulator::start(Cloud::Hetzner));
    coordinator.set_secret("c", cloud.cloud.token());
    let provider = format!("{}join_address = '{}'\n", cloud.provider("c"), coordinator.address());
    let fleet = |size| format!("name = 'test'\n{provider}{}", cloud.pool("web", "c", size));
    let planner = coordinator.api_token("pr", "plan");
    coordinator.write("fleet.toml", fleet(1));

    let planned = run(&mut coordinator.remote(&planner, &["plan"]));
    planned.fails(0).says(&format!("sends the credentials of c to {}", cloud.endpoint()));
    assert!(cloud.requests().is_empty());

    coordinator.apply(&fleet(0));
    coordinator.write("fleet.toml", fleet(1).replace(cloud.cloud.types()[0], "unheard-of"));
    run(&mut coordinator.remote(&planner, &["plan"])).fails(1).says("unheard-of");
}

#[test]
fn no_template_prints_a_secret_into_a_plan_and_uploads_have_an_end() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&motd("hello"));
    let _agent = Agent::join(&coordinator, "edge", "edge-1");
    coordinator.set_secret("word", "sesame");
    let planner = coordinator.api_token("pr", "plan");
    let mut fleet = motd("hello");
    for (name, template) in [
        ("shown", "{{ secret('word') | reverse }}"),
        ("as-a-key", "{{ vars[secret('word') | reverse] }}"),
        ("as-a-name", "{{ secret(secret('word') | reverse) }}"),
    ] {
        coordinator.write(name, template);
        fleet += &format!("[[files]]\npath = '/{name}'\ntemplate = '{name}'\n");
    }
    coordinator.write("fleet.toml", fleet);
    let planned = run(&mut coordinator.remote(&planner, &["plan"]));
    planned.fails(0).says("(sensitive content)").says("2 held back");
    let rendered = run(&mut coordinator.remote(&planner, &["render", "fleet.toml", "edge-1", "/shown"])).ok();
    assert!(!format!("{planned}{rendered}").contains("emases"), "{planned}{rendered}");

    let http = coordinator.http(Some(&planner));
    let upload = |number: usize| http.send("POST", "/v1/secret-files", &format!("key number {number}"));
    (0..100).map(upload).find(|reply| reply.status != 200).unwrap().fails(429, "a day");
    assert_eq!(upload(0).status, 200, "what is there already costs nothing");
}

#[test]
fn a_planner_cannot_test_guesses_at_a_part_of_a_secret_and_its_plan_is_still_good_to_apply() {
    let template = |name: &str| format!("[[files]]\npath = '/{name}'\ntemplate = '{name}'\n");
    let [sesame, barley] = ["sesame", "barley"].map(|word| {
        let coordinator = Coordinator::start_with_http();
        coordinator.set_secret("word", word);
        coordinator.write("kept", "{{ secret('word') }}");
        coordinator.write("compared", "{{ secret('word') }}");
        let files = template("kept") + &template("compared");
        coordinator.apply(&(motd("hello") + &files));
        let _agent = Agent::join(&coordinator, "edge", "edge-1");

        coordinator.write("compared", "{{ secret('word') }}{% if secret('word')[0] == 's' %}!{% endif %}");
        coordinator.write("failing", "{% if secret('word')[0] == 's' %}\n{{ yes }}\n{% else %}\n{{ no }}{% endif %}");
        let guess = "[[files]]\npath = '/a_b_sesa…'\ncontent = 'sesa…'\nvalidate = ['true', '{path}', 'sesa…']\n";
        coordinator.write("fleet.toml", motd("hello") + &files + &template("failing") + guess);
        let planner = coordinator.api_token("pr", "plan");
        let mut told = String::new();
        for arguments in [&["plan", "--out", "saved.plan"][..], &["render", "fleet.toml", "edge-1", "/a_b_sesa…"]] {
            told += &run(&mut coordinator.remote(&planner, arguments)).ok();
        }
        let for_an_admin = coordinator.run(&["plan"]).ok();
        coordinator.run(&["apply", "--plan", "saved.plan", "--yes", "--wait", "none"]).ok();
        (told, for_an_admin)
    });
    assert_eq!(sesame.0, barley.0);
    assert!(sesame.0.contains("file:/failing") && !sesame.0.contains("file:/kept"), "{}", sesame.0);
    assert!(sesame.1.contains("file:/compared") && !barley.1.contains("file:/compared"), "{sesame:?}{barley:?}");
}

/// The JSON pointer of each value in it.
fn places(value: &Value, at: &str) -> Vec<String> {
    let parts: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, field)| (name.clone(), field)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        _ => Vec::new(),
    };
    parts.iter().flat_map(|(name, part)| places(part, &format!("{at}/{name}"))).chain([at.to_owned()]).collect()
}

#[test]
fn a_fleet_that_no_command_line_would_send_does_not_end_the_coordinator() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&motd("hello"));
    let _agent = Agent::join(&coordinator, "edge", "edge-1");
    coordinator.write("key", "-----BEGIN PRIVATE KEY-----\n");
    let more = "[providers.r]\nkind = 'static'\nbootstrap_key = 'key'\n\
                [pools.rack]\nprovider = 'r'\nmachines = ['127.0.0.1']\n\
                [vips.front]\npool = 'edge'\naddress = '192.0.2.100/24'\n";
    coordinator.write("fleet.toml", motd("goodbye") + more);
    coordinator.run(&["plan", "--out", "saved.plan"]).ok();
    let (proposal, mut planned) = (saved_plan(&coordinator)["proposal"].take(), 0);
    let http = coordinator.http(Some(&coordinator.api_token("pr", "plan")));
    for place in places(&proposal, "") {
        let extremes = match proposal.pointer(&place).unwrap() {
            Value::Number(_) => vec![json!(0), json!(u64::MAX)],
            Value::Array(_) => vec![json!([])],
            Value::Object(_) => vec![json!({})],
            Value::String(_) => vec![json!("")],
            _ => continue,
        };
        for extreme in extremes {
            let mut crafted = proposal.clone();
            *crafted.pointer_mut(&place).unwrap() = extreme;
            let reply = http.post("/v1/plan", &crafted);
            assert!(reply.status < 500, "{place}: {reply:?}");
            planned += usize::from(reply.status == 200);
        }
    }
    assert!(planned > 10 && coordinator.status()["rollout"]["revision"] == 1);
}
