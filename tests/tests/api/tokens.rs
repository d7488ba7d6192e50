//! `muster api-token`.

use std::fs;
use std::io::Read;

use muster_tests::{Coordinator, run, wait_for};

use crate::{Open, motd};

#[test]
fn a_token_is_named_in_the_trail_is_stored_nowhere_and_ends_with_all_that_it_has_open() {
    let coordinator = Coordinator::start_with_http();
    let token = coordinator.api_token("ci", "admin");
    coordinator.run(&["api-token", "create", "ci", "--role", "read"]).fails(1).says("already");
    coordinator.run(&["api-token", "create", "..", "--role", "read"]).fails(1).says("dot");
    let http = coordinator.http(Some(&token)).with("muster-sudo-user", "ada");
    assert_eq!(http.send("POST", "/v1/freeze", "").status, 204);
    assert_eq!(coordinator.status()["frozen_by"], "token:ci");
    let listed = coordinator.run(&["api-token", "list", "--json"]).json();
    assert_eq!((&listed[0]["name"], &listed[0]["role"]), (&"ci".into(), &"admin".into()));

    let digits = token.strip_prefix("muster_api_").unwrap();
    let store = String::from_utf8_lossy(&fs::read(coordinator.state_dir().join("state.redb")).unwrap()).into_owned();
    assert!([store, coordinator.log(), listed.to_string()].iter().all(|text| !text.contains(&digits[..32])));
    let other_digit = if token.ends_with('0') { "1" } else { "0" };
    let mistyped = format!("{}{other_digit}", &token[..token.len() - 1]);
    coordinator.http(Some(&mistyped)).get("/v1/status").fails(401, "mistyped");
    coordinator.http(Some("sesame")).get("/v1/status").fails(401, "no API token");
    coordinator.http(None).get(&format!("/v1/status?access_token={token}")).fails(401, "needs an API token");

    let poll = Open::get(&coordinator, &token, "/v1/events?after=1000000");
    let mut stream = Open::get(&coordinator, &token, "/v1/stream");
    let mut status_line = [0; 12];
    stream.0.read_exact(&mut status_line).unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 200");
    coordinator.run(&["api-token", "revoke", "ci"]).ok();
    http.get("/v1/status").fails(401, "revoked");
    assert!(poll.rest().starts_with("HTTP/1.1 401"));
    assert!(stream.rest().ends_with("0\r\n\r\n"));
    coordinator.run(&["events"]).says("API token ci created, with the role admin").says("API token ci revoked");

    // A new token of the same name does not bring the old one back.
    let brief = coordinator.run(&["api-token", "create", "ci", "--role", "read", "--ttl", "1s"]).ok();
    http.get("/v1/status").fails(401, "revoked");
    wait_for("the token to expire", || coordinator.http(Some(&brief)).get("/v1/caller").body.contains("expired"));
}

#[test]
fn a_token_outlives_a_restart_but_no_restore_which_could_undo_its_revocation() {
    let mut coordinator = Coordinator::start_with_http();
    coordinator.apply(&motd("hello"));
    let token = coordinator.api_token("laptop", "admin");
    coordinator.restart();
    run(&mut coordinator.remote(&token, &["backup", "fleet.backup"])).ok();
    run(&mut coordinator.remote(&token, &["restore", "fleet.backup"])).fails(2).says("on the coordinator's host");

    coordinator.stop();
    fs::remove_dir_all(coordinator.state_dir()).unwrap();
    coordinator.run(&["restore", "fleet.backup"]).fails(0).says("API tokens");
    coordinator.restart();
    run(&mut coordinator.remote(&token, &["status"])).fails(1).says("by a restore");
    coordinator.run(&["events"]).says("revoked: laptop (admin)");
    run(&mut coordinator.remote(&coordinator.api_token("laptop", "read"), &["status"])).ok();
}
