//! Keys, state and sockets are closed to other local users.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_tests::{Agent, Ran, copy_executable, run};

use crate::*;

fn as_nobody(command: &mut Command) -> Ran {
    assert!(nix::unistd::geteuid().is_root(), "this test needs root");
    run(command.uid(65534).gid(65534).current_dir("/").env("LC_ALL", "C"))
}

fn everything_in(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| [everything_in(&path), vec![path]].concat()).collect()
}

fn open_to_all(directory: &Path) {
    fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
}

#[track_caller]
fn assert_closed(directory: &Path, among_them: &[&str]) {
    let paths = everything_in(directory);
    assert!(among_them.iter().all(|name| paths.contains(&directory.join(name))), "{paths:?}");
    let script = "for path; do if test -r $path || test -w $path; then echo $path; fi; done";
    let parent = directory.parent().unwrap();
    let open = as_nobody(Command::new("sh").args(["-c", script, "sh"]).arg(parent).args(paths)).ok();
    assert_eq!(open, parent.to_str().unwrap());
}

#[test]
fn another_user_can_read_no_key_or_state_and_use_no_socket_on_either_side() {
    let mut coordinator = start();
    coordinator.set_secret("db", "hunter2-hunter2");
    coordinator.write("db.j2", "{{ secret('db') }}");
    coordinator.apply(&format!("{FLEET}[[files]]\npath = '/etc/db'\ntemplate = 'db.j2'\n"));
    // As an operator's `mkdir` would leave them.
    let mut agent = Agent::new(coordinator.build());
    let (state, agents_state) = (coordinator.state_dir(), agent.path("/var/lib/muster-agent"));
    fs::create_dir_all(&agents_state).unwrap();
    agents_state.ancestors().take(5).for_each(open_to_all);
    open_to_all(&state);
    coordinator.restart();
    agent.restart_with(&coordinator.join_token("edge", &[]));
    coordinator.wait_until_converged(1);

    assert_closed(&agents_state, &["identity.json", "desired.json", "control.sock"]);
    assert_closed(&state, &["state.key", "state.redb", "admin.sock"]);
    as_nobody(Command::new("cat").arg(agent.path("/etc/db"))).fails(1).says("Permission denied");

    let programs = tempfile::tempdir().unwrap();
    open_to_all(programs.path());
    let copy = |from: PathBuf| {
        let to = programs.path().join(from.file_name().unwrap());
        copy_executable(&from, &to);
        Command::new(to)
    };
    let mut nodes = copy(coordinator.build().coordinator());
    as_nobody(nodes.arg("nodes").env("MUSTER_STATE_DIR", &state)).fails(1).says("admin.sock");
    as_nobody(copy(coordinator.build().agent()).args(["pause", "--root"]).arg(agent.root())).fails(1);
    assert!(agent.run(&["status", "--json"]).json()["paused_until"].is_null());
}
