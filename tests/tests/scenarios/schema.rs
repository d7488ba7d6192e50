//! The fleet file's JSON Schema, in a real validator.

use std::fs;
use std::process::Command;

use muster_tests::{Build, repository, run, run_with_input};
use serde_json::json;

/// For each fleet file, what is wrong with it, or null.
fn judged(fleets: &[String]) -> Vec<Option<String>> {
    let schema = run(Command::new(Build::current().coordinator()).arg("schema")).json();
    let mut validator = Command::new("/usr/bin/python3");
    validator.arg("-c").arg(include_str!("schema/validate.py"));
    let verdicts = run_with_input(&mut validator, json!({ "schema": schema, "fleets": fleets }).to_string()).json();
    let verdicts: Vec<_> = serde_json::from_value(verdicts).unwrap();
    assert_eq!(verdicts.len(), fleets.len());
    verdicts
}

#[test]
fn the_schema_in_the_docs_is_current() {
    let stored = fs::read_to_string(repository().join("docs/fleet.schema.json")).unwrap();
    let printed = run(Command::new(Build::current().coordinator()).arg("schema")).ok();
    assert!(stored.trim_end() == printed, "run `muster schema > docs/fleet.schema.json`");
}

#[test]
fn a_validator_accepts_every_fleet_in_the_repository() {
    let examples = run(Command::new("find").arg(repository().join("examples")).args(["-name", "fleet.toml"])).ok();
    assert!(examples.contains("demo/fleet.toml"));
    let own = ["coordinator/src/fleet/parse/everything.toml", "coordinator/src/cli/starter.toml"];
    let paths: Vec<_> = examples.lines().chain(own).map(|path| repository().join(path)).collect();
    let fleets: Vec<_> = paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    for (path, verdict) in paths.iter().zip(judged(&fleets)) {
        assert_eq!(verdict, None, "{}", path.display());
    }
}

#[test]
fn a_validator_finds_the_usual_mistakes_and_so_does_the_parser() {
    const FILE: &str = "[[files]]\npath = '/a'\ncontent = ''\n";
    let mistakes = [
        ("[pool.web]".to_owned(), "'pool' was unexpected"),
        ("[pools.web]\nhostnme = 'web-{index}'".to_owned(), "'hostnme' was unexpected"),
        ("[pools.'my web']".to_owned(), "'my web' does not match"),
        ("[pools.web]\nsize = 2".to_owned(), "'provider' is a dependency of 'size'"),
        ("[pools.web]\nenforce = 'no'".to_owned(), "not of type 'boolean'"),
        ("[providers.c]\nkind = 'hetzner'".to_owned(), "'token' is a required property"),
        ("[providers.c]\nkind = 'aws'\ntoken = { secret = 'a' }".to_owned(), "'aws' is not one of"),
        ("[rollout]\nsoak = 10".to_owned(), "10 is not of type 'string'"),
        ("[rollout]\nsoak = '10'".to_owned(), "'10' does not match"),
        ("[rollout]\nwaves = [1, '200%']".to_owned(), "'200%' does not match"),
        (format!("{FILE}mode = 644"), "644 is not of type 'string'"),
        (format!("{FILE}template = 'a.j2'"), "is valid under each of"),
        (format!("{FILE}on_change = 'systemctl reload a'"), "not of type 'array'"),
        (format!("{FILE}on_remove = 'delete'"), "'delete' is not one of"),
        (format!("{FILE}tags = []"), "[] is too short"),
        (FILE.replace("/a", "etc/a"), "'etc/a' does not match"),
        ("[[files]]\npath = '/a'".to_owned(), "'content' is a required property"),
        ("[[checks]]\nname = 'a'\ntcp = 'localhost'".to_owned(), "'localhost' does not match"),
        ("[[firewall]]\nports = [70000]".to_owned(), "greater than the maximum of 65535"),
        ("[vips.front]\naddress = '192.0.2.1/24'".to_owned(), "'pool' is a required property"),
    ];
    let named = mistakes.into_iter().map(|(text, cause)| (format!("name = 'x'\n{text}"), cause));
    let (fleets, causes): (Vec<_>, Vec<_>) = named.chain([("format = 1".to_owned(), "'name' is a required")]).unzip();
    for ((fleet, cause), verdict) in fleets.iter().zip(causes).zip(judged(&fleets)) {
        assert!(verdict.as_ref().is_some_and(|verdict| verdict.contains(cause)), "{fleet}\n{verdict:?}");
        run_with_input(Command::new(Build::current().coordinator()).args(["check", "/dev/stdin"]), fleet)
            .fails(2)
            .says("--> /dev/stdin:");
    }
}
