//! What a token of the role `plan` cannot get by proposing a fleet.

use muster_tests::cloud::{Cloud, Simulator};
use muster_tests::{Agent, Coordinator, run};

use crate::motd;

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
