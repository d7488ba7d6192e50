//! A planted secret reaches the nodes that use it, and nothing else.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use muster_shared::blob::Hash;
use muster_tests::{Agent, Coordinator, run_with_input, wait_for};

const FIRST: &str = "planted-first-7f3a";
const SECOND: &str = "planted-second-91c4";
const KEY: &str = "-----BEGIN OPENSSH PRIVATE KEY-----\nplanted-key-line-55d0\n-----END OPENSSH PRIVATE KEY-----\n";

fn everything_in(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| everything_in(&entry.unwrap().path())).collect(),
        Err(_) if path.is_file() => String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned(),
        Err(_) => String::new(),
    }
}

#[test]
fn a_planted_secret_is_in_no_output_and_in_no_file_of_the_coordinator() {
    let mut coordinator = Coordinator::start();
    let (mut user, mut said) = (Agent::new(coordinator.build()), String::new());
    let mut muster = |coordinator: &Coordinator, words: &str, input: &[u8]| {
        let ran = run_with_input(&mut coordinator.command(&words.split(' ').collect::<Vec<_>>()), input);
        said.extend([&*ran.stdout, &*ran.stderr]);
        ran
    };
    let on_node = user.path("/etc/db.conf").display().to_string();
    let fleet = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.db]\n[pools.other]\n\
         [providers.rack]\nkind = 'static'\nbootstrap_key = 'key'\n[pools.rack]\nprovider = 'rack'\nsize = 0\nmachines = ['127.0.0.1']\n\
         [[files]]\npools = ['db']\npath = '/etc/db.conf'\ntemplate = 'db.j2'\n\
         [[files]]\npools = ['db']\npath = '/etc/keytab'\ncontent = { secret = 'keytab' }\n\
         [[exports]]\npools = ['db']\nkind = 'careless'\nname = 'conf'\nfile = '/etc/keytab-copy'\n";
    coordinator.write("key", KEY);
    coordinator.write("db.j2", "password = {{ secret('db') }}\n");
    coordinator.write("fleet.toml", fleet);

    muster(&coordinator, "plan", b"").fails(1).says("there is no secret keytab");
    muster(&coordinator, &format!("secret set db {FIRST}"), b"").fails(2).says("standard input");
    muster(&coordinator, "secret set db", b"\n").fails(2).says("empty");
    muster(&coordinator, "secret set db", &vec![b'x'; 300_000]).fails(2).says("256.0 KiB");
    muster(&coordinator, "secret set db", format!("{FIRST}\n").as_bytes()).ok();
    muster(&coordinator, "secret set keytab", b"\xff\0planted-bytes\n").ok();
    muster(&coordinator, "apply --yes", b"").ok();

    user.write("/etc/db.conf", "from the package");
    user.write("/etc/keytab-copy", format!("has {FIRST}"));
    user.restart_with(&coordinator.join_token("db", &["--name", "db-1"]));
    let other = Agent::join(&coordinator, "other", "other-1");
    coordinator.wait_until_converged(2);
    let has = |value: &str| wait_for(value, || user.read("/etc/db.conf") == Some(format!("password = {value}\n")));
    has(FIRST);
    assert_eq!(fs::read(user.path("/etc/keytab")).unwrap(), b"\xff\0planted-bytes\n");
    for path in ["/etc/db.conf", "/etc/keytab"] {
        assert_eq!(user.path(path).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{path}");
    }

    muster(&coordinator, "secret set db", SECOND.as_bytes()).says("Revision 2 rolls it out");
    has(SECOND);
    coordinator.wait_until_converged(2);
    muster(&coordinator, "secret remove db", b"").fails(1).says("in use");
    muster(&coordinator, "rollback --yes", b"").says("version 2 -> 1");
    has(FIRST);
    muster(&coordinator, "secret list", b"").says("version 1");

    // Now everything that could give it away.
    coordinator.write("db.j2", "{{ secret('db') | upper }}\n");
    muster(&coordinator, "plan --out saved.json", b"").says("(sensitive content)");
    muster(&coordinator, "plan --json", b"").ok();
    muster(&coordinator, "render fleet.toml db-1 /etc/db.conf", b"").says("(SECRET)");
    coordinator.write("db.j2", "{{ secret('db') | int }}\n");
    muster(&coordinator, "plan", b"").says("template db.j2 line 1");
    coordinator.write("db.j2", "{{ secret('db') }}\n");
    let prints = |path: &str| format!("['sh', '-c', 'cat \"$0\"; exit 1', '{path}']");
    coordinator.write("fleet.toml", fleet.replace("'db.j2'", &format!("'db.j2'\nvalidate = {}", prints("{path}"))));
    muster(&coordinator, "apply --yes", b"").fails(1).says("withheld");
    coordinator.write(
        "fleet.toml",
        format!("{fleet}[[checks]]\npools = ['db']\nname = 'loud'\nfall = 1\ncommand = {}", prints(&on_node)),
    );
    muster(&coordinator, "apply --yes", b"").fails(1).says("check loud fails").says("(secret)");
    muster(&coordinator, "exports list", b"").says("has (secret)");
    muster(&coordinator, &format!("exec --node db-1 -- cat {on_node}"), b"").says("(secret)");
    for words in
        ["status", "nodes", "node show db-1", "events", "history", "rollout status", "secret list", "exports list"]
    {
        muster(&coordinator, words, b"").ok();
        muster(&coordinator, &format!("{words} --json"), b"").ok();
    }
    coordinator.stop();

    let saved = everything_in(&coordinator.fleet_dir().join("saved.json"));
    let (stored, elsewhere) = (everything_in(&coordinator.state_dir()), everything_in(&other.root().join("var")));
    assert!(saved.contains("uploaded") && stored.contains("keytab") && elsewhere.contains("other-1"));
    let contents =
        [FIRST.to_owned(), SECOND.to_owned(), KEY.to_owned(), format!("password = {FIRST}\n"), format!("{SECOND}\n")];
    let mut telltales: Vec<_> = contents.iter().map(|text| format!("{:.12}", Hash::of(text.as_bytes()))).collect();
    telltales.extend(["planted-first", "planted-second", "planted-key", "planted-bytes", "PLANTED"].map(String::from));
    let logs = coordinator.log() + &user.log();
    for (place, text) in [
        ("output", said),
        ("the saved plan", saved),
        ("the store", stored),
        ("a log", logs),
        ("the other node", elsewhere),
    ] {
        telltales.iter().for_each(|telltale| assert!(!text.contains(telltale), "{telltale} is in {place}"));
    }
}
