//! What the other tests rely on.

use std::process::Command;

use muster_tests::{Process, wait_for_some};

#[test]
fn a_kill_reaches_even_a_descendant_that_left_the_process_group() {
    let directory = tempfile::tempdir().unwrap();
    let mut script = Command::new("sh");
    script.args(["-c", "sleep 600 & setsid sleep 600 & wait"]);
    let mut process = Process::spawn(&mut script, &directory.path().join("log"));
    let family = wait_for_some("both children", || Some(process.family()).filter(|family| family.len() == 3));

    process.kill();

    for pid in family {
        assert_eq!(std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default(), b"", "{pid} lives");
    }
}
