//! Standard output: JSON when asked for, a reader that leaves, and a full disk.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use muster_tests::{Agent, Build, Coordinator, run, run_with_input, wait_for_some};
use serde_json::Value;

const FLEET: &str = "name = 'prod'\n[pools.edge]\n[[files]]\npath = '/a'\ncontent = 'a'\n
[[exports]]\nkind = 'k'\nname = 'n'\nvalue = 'v'";

/// Each prints something, and can be repeated.
const SHOWING: &str = "check; plan; apply --yes; status; nodes; node show edge-1; pools; pools edge; vips; history; \
    events; rollout status; join-token list; join-token create --pool edge; ca status; exports list; secret list; \
    release list; render fleet.toml edge-1 /a; schema; openapi; man pages; api-token list; ca certificate; exec --all true";

fn fleet_of_one() -> (Coordinator, Agent) {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    (coordinator, agent)
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn start(mut command: Command, stdout: impl Into<Stdio>) -> Child {
    command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::piped()).spawn().unwrap()
}

/// Its status, and its standard error.
fn end_of(mut child: Child) -> (Option<i32>, String) {
    let (status, mut said) = (wait_for_some("the command to end", || child.try_wait().unwrap()), String::new());
    child.stderr.unwrap().read_to_string(&mut said).unwrap();
    (status.code(), said)
}

fn with_no_reader(command: Command) -> (Option<i32>, String) {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    end_of(start(command, writer))
}

fn with_a_full_disk(command: Command) -> (Option<i32>, String) {
    end_of(start(command, File::options().write(true).open("/dev/full").unwrap()))
}

#[test]
fn a_reader_that_leaves_is_no_error_and_a_full_disk_is_one() {
    let (coordinator, agent) = fleet_of_one();
    let of_muster =
        format!("{SHOWING}; --help; --version; completions zsh; nodes --json; events -f; exports watch; demo");
    let of_agent = "status; status --json; export list; resume; --help; --version";
    let muster = |line: &str| coordinator.command(&words(line));
    let agent = |line: &str| agent.command(&words(line));
    for (command, lines) in [(&muster as &dyn Fn(&str) -> Command, of_muster.as_str()), (&agent, of_agent)] {
        for line in lines.split(';') {
            let (code, said) = with_no_reader(command(line));
            assert!(code == Some(0) && (said.is_empty() || said.starts_with("Succeeded")), "{line}: {code:?} {said}");
            let (code, said) = with_a_full_disk(command(line));
            assert!(code == Some(1) && said.contains("cannot write the output: No space"), "{line}: {code:?} {said}");
        }
    }
    assert_eq!(with_no_reader(muster("backup -")), (Some(1), String::new()));
    assert!(with_a_full_disk(muster("backup -")).1.contains("cannot write the output: No space"));

    // The verdict outlasts the reader, and so does the work.
    coordinator.write("fleet.toml", FLEET.replace("'a'", "'b'"));
    assert_eq!(with_no_reader(muster("plan --exit-code")).0, Some(3));
    assert_eq!(with_no_reader(muster("apply --yes")).0, Some(0));
    coordinator.run(&["plan", "--exit-code"]).ok();

    // Nothing more happens in this fleet, so no failed write can tell these that their reader has left.
    for line in ["events --follow --limit 1", "exports watch --json"] {
        let mut follower = start(muster(line), Stdio::piped());
        assert!(BufReader::new(follower.stdout.take().unwrap()).lines().next().is_some(), "{line}");
        assert_eq!(end_of(follower), (Some(0), String::new()), "{line}");
    }
}

#[test]
fn with_json_standard_output_is_json_and_the_exit_status_tells_the_kind_of_failure() {
    let (coordinator, agent) = fleet_of_one();
    let with_json = |line: &str| coordinator.command(&[&["--json"], &words(line)[..]].concat());
    run_with_input(&mut with_json("secret set spare"), "a long enough value").json();
    let token = run(&mut with_json("join-token create --pool edge")).json();
    let acting = format!(
        "api-token create ci --role read; api-token revoke ci; freeze; thaw; secret remove spare; join-token revoke {}; node drain edge-1; \
         node undrain edge-1; node reboot edge-1 --cancel; backup saved; init new.toml; ca rotate; rollback 1 --yes",
        token["id"].as_str().unwrap()
    );
    for line in SHOWING.split(';').chain(acting.split(';')) {
        let printed = run(&mut with_json(line)).json();
        assert!(printed.is_object() || printed.is_array(), "{line}: {printed}");
    }
    for checkup in [run(&mut with_json("doctor")), agent.run(&["doctor", "--json"])] {
        assert!(serde_json::from_str::<Value>(&checkup.stdout).is_ok_and(|found| found.is_array()), "{checkup}");
    }
    assert!(agent.run(&["status", "--json"]).json().is_object());
    assert!(agent.run(&["export", "list", "--json"]).json().is_array());
    assert_eq!(run(&mut with_json("node remove edge-1")).json()["removed"], true);

    coordinator.write("wrong.toml", "nmae = 'prod'");
    for (line, code) in [
        ("node show nobody", 1),
        ("pools none", 1),
        ("init fleet.toml", 1),
        ("nonesuch", 2),
        ("node", 2),
        ("apply --timeout soon", 2),
        ("apply", 2),
        ("check missing.toml", 2),
        ("plan wrong.toml", 2),
        ("completions bash", 2),
    ] {
        let failed = run(&mut with_json(line));
        assert!(failed.fails(code).stdout.is_empty() && !failed.stderr.is_empty(), "{failed}");
    }
}

#[test]
fn a_saved_plan_replaces_nothing_but_an_ordinary_file_that_is_not_the_fleet() {
    let coordinator = Coordinator::start();
    let fleet = coordinator.write("fleet.toml", FLEET);
    let link = coordinator.fleet_dir().join("link");
    std::os::unix::fs::symlink("elsewhere", &link).unwrap();
    for (out, cause) in [("./fleet.toml", "it is the fleet file"), ("link", "not a regular"), ("-", "not a regular")] {
        coordinator.run(&["plan", "--out", out]).fails(2).says(cause);
    }
    assert!(link.is_symlink() && std::fs::read_to_string(fleet).unwrap() == FLEET);

    coordinator.write("old.plan", "from last week");
    coordinator.run(&["plan", "--out", "old.plan"]).ok();
    let applied = coordinator.run(&["apply", "--plan", "old.plan", "--yes", "--wait", "none", "--json"]).json();
    assert_eq!(applied.as_object().unwrap().len(), 4, "{applied}");
    assert!(applied["revision"] == 1 && applied["progress"].is_null() && applied["error"].is_null(), "{applied}");
}

#[test]
fn check_counts_resources_of_every_kind() {
    let more = "[[packages]]\nnames = ['a', 'b']\n[[services]]\nnames = ['a', 'b']\n[[firewall]]\nports = [22]\n\
        [[sysctls]]\nname = 'vm.swappiness'\nvalue = 1\n[[collect]]\ndirectory = '/keys'";
    let mut check = Command::new(Build::current().coordinator());
    let counted = run_with_input(check.args(["check", "/dev/stdin", "--json"]), format!("{FLEET}\n{more}")).json();
    assert_eq!(counted, serde_json::json!({ "fleet": "prod", "pools": 1, "resources": 8 }));
}
