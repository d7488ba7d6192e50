//! What people save and paste, all the way from the operator's files to a node's; and the journal.

mod journal;

use std::fs;
use std::process::Command;

use muster_tests::{Agent, Build, Coordinator, run, run_with_input, wait_for};

fn as_windows_saves(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn typed_files_are_read_as_text_and_managed_content_stays_byte_for_byte() {
    let coordinator = Coordinator::start();
    let sources = [
        ("marked", "\u{feff}a\r\nb\r \t\n\n".into()),
        ("utf16", as_windows_saves("Zürich\n")),
        ("latin1", b"Z\xfcrich".to_vec()),
        ("zu\u{308}rich ü", "Zu\u{308}rich\u{a0}{{ no }}".into()),
        ("binary", (0..=255).cycle().take(300_000).collect()),
        ("empty", Vec::new()),
    ];
    sources.iter().for_each(|(name, bytes)| _ = coordinator.write(format!("tree/{name}"), bytes));
    coordinator.write("motd.j2", as_windows_saves("\t{{ vars.site }} \n{{ secret('line') }}|\n"));
    let fleet = r#"name = "prod"
        vars.site = "Zürich"
        [pools.edge]
        [[files]]
        path = "/tree"
        source = "tree"
        [[files]]
        path = "/one"
        source = "tree/utf16"
        [[files]]
        path = "/content"
        content = "\uFEFF a\r\n\tu\u0308\u00A0\u0000 "
        [[files]]
        path = "/motd"
        template = "motd.j2"
        [[files]]
        path = "/key"
        content = { secret = "key" }
    "#;
    coordinator.write("fleet.toml", as_windows_saves(fleet));
    coordinator.set_secret("line", "\u{feff}pass word\r\n");
    coordinator.set_secret("key", "first\r\nsecond\r\n");
    run_with_input(&mut coordinator.command(&["secret", "set", "wide"]), as_windows_saves("token")).says("like UTF-16");
    coordinator.run(&["apply", "fleet.toml", "--yes"]).ok();

    let agent = Agent::join(&coordinator, "edge", "edge-1");
    let on_node = |path: &str| fs::read(agent.root().join(path)).unwrap();
    for (name, bytes) in &sources {
        assert_eq!(on_node(&format!("tree/{name}")), *bytes, "{name}");
    }
    assert_eq!(on_node("one"), sources[1].1);
    assert_eq!(on_node("content"), "\u{feff} a\r\n\tu\u{308}\u{a0}\0 ".as_bytes());
    assert_eq!(on_node("motd"), "\tZürich \npass word|\n".as_bytes());
    assert_eq!(on_node("key"), b"first\r\nsecond\r\n");

    // The same fleet from another editor is no change.
    coordinator.write("fleet.toml", fleet);
    coordinator.write("motd.j2", "\t{{ vars.site }} \n{{ secret('line') }}|\n");
    coordinator.run(&["plan", "fleet.toml", "--exit-code"]).ok();
}

#[test]
fn a_pasted_token_joins_by_option_by_variable_and_by_file() {
    let coordinator = Coordinator::start();
    coordinator.apply("name = 'prod'\n[pools.edge]");
    let token = |name: &str| {
        let token = coordinator.join_token("edge", &["--name", name]);
        format!(" \"{}\n{}\"\u{200b}\n", &token[..50], &token[50..])
    };
    let file = coordinator.write("token", as_windows_saves(&token("file")));
    let mut agents = vec![Agent::start(coordinator.build(), &token("variable").replace('\n', "\r\n"))];
    for arguments in [["--join", &token("option")], ["--join-file", file.to_str().unwrap()]] {
        let mut agent = Agent::new(coordinator.build());
        agent.restart_with_options(&arguments);
        agents.push(agent);
    }
    wait_for("all three to join", || coordinator.nodes().iter().filter(|node| node.online).count() == 3);
    let mut names: Vec<_> = coordinator.nodes().into_iter().map(|node| node.name).collect();
    names.sort();
    assert_eq!(names, ["file", "option", "variable"]);
}

#[test]
fn a_ca_file_a_token_and_a_saved_plan_work_after_an_editor_has_saved_them() {
    let mut coordinator = Coordinator::new(&Build::current());
    coordinator.serve_http("0.0.0.0");
    let (token, ca) = (coordinator.api_token("ci", "admin"), coordinator.run(&["ca", "certificate"]).ok());
    let marked = |text: &str| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).into_bytes();
    let ways = [marked, as_windows_saves];
    for (revision, saved) in (1..).zip(ways) {
        coordinator.write("fleet.toml", format!("name = 'prod'\nvars.site = 'Zürich {revision}'"));
        coordinator.run(&["plan", "--out", "fleet.plan"]).ok();
        let plan = fs::read_to_string(coordinator.fleet_dir().join("fleet.plan")).unwrap();
        coordinator.write("fleet.plan", saved(&plan));
        coordinator.write("ca.pem", saved(&ca));
        let mut apply =
            coordinator.remote(&format!("\u{feff}{token}\r"), &["apply", "--plan", "fleet.plan", "--yes", "--json"]);
        assert_eq!(run(apply.env("MUSTER_CA_FILE", "ca.pem")).json()["revision"], revision);
    }
}

#[test]
fn no_warning_or_error_shows_a_secret_that_the_fleet_file_spells_out() {
    let check = |tables: &str| {
        let mut check = Command::new(Build::current().coordinator());
        run_with_input(check.args(["check", "/dev/stdin"]), format!("name = 'x'\npools.lb = {{}}\n{tables}"))
    };
    let vip = "[vips.front]\npool = 'lb'\naddress = '192.0.2.1/24'\nauth_pass = 'hush-hush-hush'";
    for (tables, cause) in [
        ("[webhooks.ops]\nurl = 'http://192.0.2.1/hush'", "unencrypted"),
        ("webhooks.ops = { url = 'https://192.0.2.1/hush', lost_after = 1 }", "must be a duration"),
        (vip, "VRRPv3 has no password"),
        (&format!("{vip}\nvrrp_version = 2"), "only the first 8"),
    ] {
        let checked = check(tables);
        assert!(!checked.says(cause).stderr.contains("hush"), "{checked}");
    }
}

#[test]
fn a_command_refuses_input_that_has_no_end_or_is_too_large() {
    let coordinator = Coordinator::start();
    run(Command::new("mkfifo").arg(coordinator.fleet_dir().join("pipe"))).ok();
    fs::File::create(coordinator.fleet_dir().join("huge")).unwrap().set_len(1 << 40).unwrap();
    coordinator.run(&["check", "/dev/zero"]).fails(2).says("larger than 16.0 MiB");
    for (file, cause) in [("pipe", "nothing was written to it"), ("huge", "larger than 256.0 MiB")] {
        coordinator.run(&["apply", "--plan", file, "--yes"]).fails(2).says(cause);
        coordinator.run(&["release", "add", file]).fails(1).says(cause);
    }
    let set = |size| run_with_input(&mut coordinator.command(&["secret", "set", "large"]), "x".repeat(size));
    set(256 << 10).ok();
    set((256 << 10) + 1).fails(2).says("256.0 KiB at most");
}

#[test]
fn a_fleet_file_may_come_through_a_pipe() {
    let mut shell = Command::new("sh");
    shell.args(["-c", "echo 'name = \"piped\"' | \"$0\" check /dev/stdin"]).arg(Build::current().coordinator());
    assert!(run(&mut shell).ok().contains("is valid: fleet piped"));
}
