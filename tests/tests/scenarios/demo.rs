//! What a newcomer runs first: the demo and the examples.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use muster_tests::{Build, Http, Process, repository, run, wait_for_some};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

use crate::command_line::on_terminal;

const NOBODY: u32 = 65534;

/// The processes that name this directory in their environment or arguments, or that work in it.
fn processes_of(directory: &Path) -> Vec<Pid> {
    let belongs = |pid: &i32| {
        let read = |name| fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
        String::from_utf8_lossy(&["environ", "cmdline"].map(read).concat()).contains(directory.to_str().unwrap())
            || fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(directory))
    };
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(belongs).map(Pid::from_raw).collect()
}

#[test]
fn the_demo_needs_no_root_and_leaves_nothing_behind() {
    let (build, home, elsewhere) =
        (Build::of_commit("demo"), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    // Shows that a process which was left behind would be found.
    let bystander = Process::spawn(Command::new("sleep").arg("600").current_dir(&home), &elsewhere.path().join("log"));
    let mut demo = Command::new(build.coordinator());
    demo.arg("demo").current_dir(&home).env_clear().envs([("TMPDIR", home.path()), ("HOME", home.path())]);
    if geteuid().is_root() {
        std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
        demo.uid(NOBODY).gid(NOBODY);
    }

    let tour = run(&mut demo).ok();
    for shown in ["web-3", "3 of 3 nodes converged", "To keep playing"] {
        assert!(tour.contains(shown), "no {shown:?} in {tour}");
    }
    assert_eq!(processes_of(home.path()), [bystander.pid()]);
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn on_a_terminal_the_demo_stays_up_and_its_link_opens_the_dashboard() {
    let (build, home, elsewhere) = (Build::current(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (mut terminal, screen) = (on_terminal("exec \"$M\" demo"), elsewhere.path().join("screen"));
    let mut demo = Process::spawn(terminal.env("M", build.coordinator()).env("TMPDIR", home.path()), &screen);
    let shown = wait_for_some("the invitation", || {
        Some(String::from_utf8_lossy(&fs::read(&screen).ok()?).into_owned()).filter(|all| all.contains("muster events"))
    });

    let (url, token) = shown.split_whitespace().find_map(|word| word.split_once("/#token=")).expect(&shown);
    assert!(Http::new(url, None).get("/").body.contains("<html"));
    assert_eq!(Http::new(url, Some(token)).get("/v1/status").json()["nodes"]["converged"], 3);
    assert_eq!(Http::new(url, Some(token)).get("/v1/caller").json()["role"], "read");

    kill(demo.family()[1], Signal::SIGINT).unwrap();
    assert!(demo.wait().success());
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn every_example_is_a_valid_fleet() {
    let examples = run(Command::new("find").arg(repository().join("examples")).args(["-name", "fleet.toml"])).ok();
    assert!(examples.contains("demo/fleet.toml"));
    for example in examples.lines() {
        run(Command::new(Build::current().coordinator()).args(["check", example])).ok();
    }
}
