//! The client that clouds and webhooks share, before a TLS server.

use muster_tests::Coordinator;

use crate::receiver::Receiver;

#[test]
fn credentials_go_only_to_a_server_whose_certificate_is_trusted_and_has_its_name() {
    let (mut coordinator, (server, certificate)) = (Coordinator::start(), Receiver::with_tls());
    let port = server.port;
    let hooks = format!(
        "name = 'test'\nwebhooks.ops.url = 'https://127.0.0.1:{port}/hush'\n\
         webhooks.misnamed.url = 'https://localhost:{port}/hush'\n"
    );
    let cloud = format!(
        "[providers.c]\nkind = 'hetzner'\ntoken.secret = 'c'\nendpoint = 'https://127.0.0.1:{port}/v1'\n\
         join_address = '{}'\n[pools.web]\nprovider = 'c'\nsize = 1\ntype = 'cx22'\nimage = 'debian-12'\nzone = 'fsn1'",
        coordinator.address()
    );
    coordinator.set_secret("c", "cloud-token");
    coordinator.apply(&hooks);
    coordinator.write("cloud.toml", format!("{hooks}{cloud}"));
    let trust = |coordinator: &mut Coordinator, pem: &str| {
        let path = coordinator.write("ca.pem", pem).display().to_string();
        coordinator.environment = vec![("SSL_CERT_FILE", path)];
        coordinator.restart();
    };

    trust(&mut coordinator, &Receiver::with_tls().1);
    coordinator.run(&["webhook", "test", "ops"]).fails(1).says("invalid peer certificate");
    coordinator.run(&["plan", "cloud.toml"]).says("could not be checked").says("invalid peer certificate");
    trust(&mut coordinator, &certificate);
    let misnamed = coordinator.run(&["webhook", "test", "misnamed"]);
    assert!(!misnamed.fails(1).says("not valid for name").stderr.contains("localhost"), "{misnamed}");
    assert!(server.requests().is_empty());

    coordinator.run(&["webhook", "test", "ops"]).ok();
    server.answer_with(401);
    coordinator.run(&["plan", "cloud.toml"]).fails(1).says("the credentials were refused");
    assert_eq!(server.requests().last().unwrap().headers["authorization"], "Bearer cloud-token");
}
