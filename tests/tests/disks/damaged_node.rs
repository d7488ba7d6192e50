//! A node whose state is damaged, or from a newer agent.

use std::fs;

use muster_tests::{Agent, Build, Coordinator, wait_for};
use nix::sys::signal::{Signal, kill};

use crate::damage::{Damage, file_with};
use crate::{FLEET, STATE, with_motd};

/// A node whose `/etc/motd` has replaced an original.
fn node(fleet: &str) -> (Coordinator, Agent) {
    let coordinator = Coordinator::start();
    coordinator.apply(fleet);
    let mut agent = Agent::new(&Build::current());
    agent.write("/etc/motd", "the original");
    agent.restart_with(&coordinator.join_token("edge", &["--name", "edge-1"]));
    coordinator.wait_until_converged(1);
    (coordinator, agent)
}

fn each_record_is_named_with_the_next_step_and_left_alone(damage: Damage) {
    let (coordinator, mut agent) = node(&with_motd("hello"));
    let ledger = file_with(&agent.path(format!("{STATE}/ledger")), "/etc/motd");
    let ledger = format!("ledger/{}", ledger.file_name().unwrap().display());
    agent.stop();
    for (name, step) in [
        ("identity.json", "join again with a new token"),
        ("join.json", "move it away"),
        ("departure.json", "move it away"),
        ("desired.json", "the state is fetched again"),
        (&ledger, "restore it from a backup"),
        ("directories.json", "move it away"),
        ("slots.json", "move it away and restart the agent"),
        ("pause.json", "muster-agent resume"),
        ("exports.json", "export their records again"),
        ("upgrade.json", "does without it"),
        ("gathered.json", "does without it"),
        ("vips.json", "does without it"),
    ] {
        let path = agent.path(format!("{STATE}/{name}"));
        let (whole, logged) = (fs::read(&path).ok(), agent.log().len());
        let damaged = damage.inflict(&path);
        agent.restart_with("");
        wait_for(&format!("a running agent to name {name}"), || {
            let status = agent.run(&["status"]).stdout;
            let said = format!("{}{status}", &agent.log()[logged..]);
            status.contains("commit")
                && said.lines().any(|line| [name, damage.cause(), step].iter().all(|part| line.contains(part)))
        });
        assert!(agent.stop().success(), "{name}");
        assert!(fs::read(&path).unwrap() == damaged, "{name} was overwritten");
        assert_eq!(agent.read("/etc/motd").unwrap(), "hello", "{name}");
        whole.map_or_else(|| fs::remove_file(&path), |whole| fs::write(&path, whole)).unwrap();
    }
    agent.restart();
    coordinator.apply(FLEET);
    wait_for("the original", || agent.read("/etc/motd").unwrap() == "the original");
}

#[test]
fn records_of_garbage_are_named_and_left_alone() {
    each_record_is_named_with_the_next_step_and_left_alone(Damage::Garbage);
}

#[test]
fn truncated_records_are_named_and_left_alone() {
    each_record_is_named_with_the_next_step_and_left_alone(Damage::Truncated);
}

#[test]
fn newer_records_are_named_and_left_alone() {
    each_record_is_named_with_the_next_step_and_left_alone(Damage::Newer);
}

#[test]
fn a_record_that_has_to_be_replaced_is_kept_under_another_name() {
    let (coordinator, mut agent) = node(FLEET);
    agent.stop();
    let damaged = Damage::Newer.inflict(&agent.path(format!("{STATE}/gathered.json")));
    agent.restart();
    coordinator.apply(&format!("{FLEET}[[exports]]\nkind = 'a'\nname = 'b'\nvalue = 'fresh'"));
    wait_for("a new record", || agent.read(format!("{STATE}/gathered.json")).unwrap().contains("fresh"));
    assert_eq!(agent.read(format!("{STATE}/gathered.json.aside-1")).unwrap().as_bytes(), damaged);
}

#[test]
fn the_coordinator_shows_a_damaged_desired_state_and_moving_it_away_is_all_that_it_takes() {
    let (coordinator, mut agent) = node(&with_motd("hello"));
    agent.stop();
    let path = agent.path(format!("{STATE}/desired.json"));
    Damage::Emptied.inflict(&path);
    agent.restart();
    coordinator.wait_for_node("edge-1", "say why", |node| node.reason.iter().any(|why| why.contains("desired.json")));
    fs::remove_file(path).unwrap();
    coordinator.wait_until_converged(1);
}

#[test]
fn a_damaged_original_is_never_put_in_place_and_one_whose_ledger_entry_is_lost_is_kept() {
    let (coordinator, mut agent) = node(&with_motd("hello"));
    let copy = file_with(&agent.path(format!("{STATE}/originals")), "the original");
    let damaged = Damage::Flipped("orig").inflict(&copy);
    let name = copy.file_name().unwrap().to_str().unwrap();
    coordinator.try_apply(FLEET, &[]).fails(1).says(name).says("restore it from a backup");
    assert_eq!((agent.read("/etc/motd").unwrap().as_str(), fs::read(&copy).unwrap()), ("hello", damaged.clone()));

    coordinator.apply(&with_motd("hello"));
    agent.stop();
    fs::remove_file(file_with(&agent.path(format!("{STATE}/ledger")), "/etc/motd")).unwrap();
    agent.restart();
    wait_for("the earlier copy to be set aside", || {
        fs::read(copy.with_added_extension("aside-1")).is_ok_and(|kept| kept == damaged)
    });
}

#[test]
fn a_damaged_blob_is_fetched_again_whether_a_validator_or_the_write_finds_it() {
    for validate in ["", "validate = ['grep', '-q', 'hello', '{path}']"] {
        let (coordinator, agent) = node(&with_motd("hello"));
        Damage::Flipped("hello").inflict(&file_with(&agent.path(format!("{STATE}/blobs")), "hello"));
        let second = format!("[[files]]\npath = '/second'\ncontent = 'hello'\n{validate}");
        coordinator.try_apply(&(with_motd("hello") + &second), &["--wait", "none"]).ok();
        wait_for("a whole copy", || {
            let blobs = fs::read_dir(agent.path(format!("{STATE}/blobs"))).unwrap().flatten();
            blobs.map(|blob| fs::read(blob.path())).any(|blob| blob.is_ok_and(|blob| blob == b"hello"))
        });
        assert!(agent.read("/second").is_none_or(|found| found == "hello"));
    }
}

#[test]
fn no_command_check_or_validator_outlives_an_agent_that_is_killed() {
    let (coordinator, agent) = node(FLEET);
    let child = agent.pids()[1];
    let hang = |name| format!("sleep 600 & echo $! >{name}; wait");
    let (check, validator) = (hang("check"), hang("validator"));
    let fleet = format!(
        "{FLEET}[[checks]]\nname = 'slow'\ncommand = ['sh', '-c', '{check}']\ninterval = '10m'\ntimeout = '5m'\n\
         [[files]]\npath = '/new'\ncontent = 'new'\nvalidate = ['sh', '-c', '{validator}', '{{path}}']"
    );
    coordinator.try_apply(&fleet, &["--wait", "none"]).ok();
    std::thread::scope(|scope| {
        let exec = scope.spawn(|| coordinator.run(&["exec", "--all", "--timeout", "10m", "sh", "-c", &hang("exec")]));
        let pids = || ["exec", "check", "validator"].map(|name| agent.read(name).filter(|pid| pid.ends_with('\n')));
        wait_for("three shells, each with its child and its warden", || {
            pids().iter().all(Option::is_some) && agent.pids().len() == 2 + 3 * 3
        });
        let lines = pids().map(|pid| format!("/proc/{}/cmdline", pid.unwrap().trim()));
        kill(child, Signal::SIGKILL).unwrap();
        wait_for("them to die", || lines.iter().all(|line| fs::read(line).unwrap_or_default().is_empty()));
        exec.join().unwrap().fails(1);
    });
}
