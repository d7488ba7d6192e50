//! Validation, triggers, reverts and crashes.

use ResourceState::{Converged, Failed, Pending, Reverted};
use muster_shared::blob::Blob;
use muster_shared::desired::{CheckSpec, Probe};
use muster_shared::report::CheckState;

use super::*;

/// A service that notes what it loaded, and refuses a file that says "bad".
const LOAD: &str = "echo $(cat conf/*) >>loads; ! grep -r bad conf";

#[tokio::test]
async fn a_trigger_runs_once_for_a_change_and_never_without_one() {
    let mut node = Node::new();
    let [a, b] = ["a", "b"].map(|name| node.file_with(&format!("/conf/{name}"), name, LOAD));
    assert!(node.converge(&[&a, &b]).await.changed);
    let before = node.footprint();
    assert!(!node.converge(&[&a, &b]).await.changed);
    let mut node = Node::on(node.stop().await);
    assert!(!node.converge(&[&a, &b]).await.changed);
    assert_eq!(node.footprint(), before, "an idle or restarted agent wrote something");

    node.converge(&[&a]).await;
    assert_eq!(node.read("/loads").unwrap(), "ab\na\n");
}

#[tokio::test]
async fn a_failed_trigger_takes_its_whole_group_back_until_something_changes() {
    let mut node = Node::new();
    let [a1, a2, b1, bad, b2, c] = [("a", "a1"), ("a", "a2"), ("b", "b1"), ("b", "bad"), ("b", "b2"), ("c", "c")]
        .map(|(name, content)| node.file_with(&format!("/conf/{name}"), content, LOAD));
    node.converge(&[&a1, &b1]).await;

    let outcome = node.apply(&[&a2, &bad, &c, &node.file("/other", "x")]).await;
    assert_eq!(states(&outcome), [Reverted, Reverted, Reverted, Converged]);
    says(&outcome.resources[0], Reverted, "on_change failed: sh exited with status 1: conf/b:bad");
    assert!(outcome.needs.contains(&a1.content) && outcome.needs.contains(&a2.content));
    assert_eq!(node.read("/loads").unwrap(), "a1b1\na2badc\na1b1\n");

    let mut node = Node::on(node.stop().await);
    assert_eq!(states(&node.apply(&[&a2, &bad, &c]).await), [Reverted; 3]);
    node.sh(": >loads; echo edited >conf/a");
    node.until(|outcome| outcome.resources[0].repairs == 1).await;
    assert_eq!(node.read("/loads").unwrap(), "a1b1\n");

    node.send(resources(&[&a2, &bad, &c]), Mode::Enforce, true);
    assert_eq!(states(&node.verdict().await), [Reverted; 3]);
    assert!(!node.converge(&[&a2, &b2, &c]).await.needs.contains(&a1.content));
    assert_eq!(node.read("/loads").unwrap(), "a1b1\na2badc\na1b1\na2b2c\n");
}

#[tokio::test]
async fn a_first_version_that_fails_gives_the_path_back_to_its_owner() {
    let mut node = Node::new();
    node.sh("mkdir conf; printf mine >conf/a");
    let bad = node.file_with("/conf/a", "bad", LOAD);
    assert_eq!(states(&node.apply(&[&bad]).await), [Reverted]);
    node.sh("printf edited >conf/a");
    node.converge(&[]).await;
    assert_eq!(node.sh("cat loads conf/a; ls var/lib/muster-agent/ledger"), "bad\nmine\nedited");
}

#[tokio::test]
async fn a_removal_that_breaks_the_service_is_undone() {
    let mut node = Node::new();
    node.converge(&[&node.file_with("/needed", "x", "test -e needed")]).await;
    assert_eq!(states(&node.apply(&[]).await), [Reverted]);
    assert_eq!(node.read("/needed").unwrap(), "x");
}

#[tokio::test]
async fn a_validator_sees_the_candidate_among_its_neighbours_and_a_refusal_changes_nothing() {
    let mut node = Node::new();
    let validate = shell("cd $(dirname {path}); test -e part; test -e ../loads; ! grep -H bad {path}");
    node.sh("touch loads");
    let main = |content| FileSpec { validate: Some(validate.clone()), ..node.file_with("/conf/main", content, LOAD) };
    let (good, bad) = (main("good"), main("bad"));
    node.converge(&[&good, &node.file_with("/conf/part", "1", LOAD)]).await;

    let part = node.file_with("/conf/part", "2", LOAD);
    let outcome = node.apply(&[&bad, &part]).await;
    says(&outcome.resources[0], Failed, "nothing was replaced: sh exited with status 1: /conf/main:bad");
    says(&outcome.resources[1], Failed, "it changes together with file:/conf/main");
    assert!(!outcome.changed);
    assert_eq!(node.sh("cat loads conf/*"), "good1\ngood1");

    let outcome = node.apply(&[&FileSpec { sensitive: true, ..bad }, &part]).await;
    says(&outcome.resources[0], Failed, "withheld");
    assert!(!format!("{outcome:?}").contains(":bad"));
}

#[tokio::test]
async fn a_file_is_validated_again_when_one_that_it_may_include_changes() {
    let mut node = Node::new();
    let validate = Some(shell("! grep typo $(dirname {path})/part"));
    let main = FileSpec { validate, ..node.file_with("/conf/main", "main", LOAD) };
    node.converge(&[&main, &node.file_with("/conf/part", "1", LOAD)]).await;
    let outcome = node.apply(&[&main, &node.file_with("/conf/part", "typo", LOAD)]).await;
    says(&outcome.resources[1], Failed, "status 1: typo");
    assert_eq!(node.sh("cat loads conf/part"), "main1\n1");
}

#[tokio::test]
async fn a_crash_does_not_get_an_included_file_past_the_validator() {
    let mut node = Node::new();
    let validate = Some(shell("while test -e hang; do echo >hanging; sleep 0.02; done; ! grep typo conf/part"));
    let main = FileSpec { validate, ..node.file_with("/conf/main", "main", LOAD) };
    node.converge(&[&main, &node.file_with("/conf/part", "1", LOAD)]).await;
    node.sh("touch hang");
    let files = [&main, &node.file_with("/conf/part", "typo", LOAD)];
    node.send(resources(&files), Mode::Enforce, false);
    node.until_reads("/hanging", "\n").await;
    let mut survivor = Node::on(node.image());
    node.sh("rm hang");
    survivor.sh("rm hang");
    node.verdict().await;

    says(&survivor.apply(&files).await.resources[1], Failed, "status 1: typo");
    assert_eq!(survivor.sh("grep -c typo loads || :; cat conf/part"), "0\n1");
}

#[tokio::test]
async fn a_validator_never_gives_away_a_sensitive_file_that_it_includes() {
    let mut node = Node::new();
    let validate = Some(shell("! grep hunter2 $(dirname {path})/part"));
    let [main, next] =
        ["1", "2"].map(|text| FileSpec { validate: validate.clone(), ..node.file_with("/conf/main", text, LOAD) });
    node.converge(&[&main, &node.file_with("/conf/part", "1", LOAD)]).await;
    let secret = FileSpec { sensitive: true, ..node.file_with("/conf/part", "hunter2", LOAD) };
    for main in [&main, &next] {
        let outcome = node.apply(&[main, &secret]).await;
        says(&outcome.resources[1], Failed, "withheld");
        assert!(!format!("{outcome:?}").contains("hunter2"));
    }
}

#[tokio::test]
async fn a_trigger_that_a_crash_cut_off_runs_at_the_next_start_and_can_still_revert() {
    for (content, state, loads) in [("new", Converged, "old\nnew\n"), ("bad", Reverted, "old\nbad\nold\n")] {
        let mut node = Node::new();
        let trigger = format!("while test -e hang; do echo >hanging; sleep 0.02; done; {LOAD}");
        node.converge(&[&node.file_with("/conf/a", "old", &trigger)]).await;
        node.sh("touch hang");
        let next = node.file_with("/conf/a", content, &trigger);
        node.send(resources(&[&next]), Mode::Enforce, false);
        node.until_reads("/hanging", "\n").await;
        let mut survivor = Node::on(node.image());
        node.sh("rm hang");
        survivor.sh("rm hang");
        node.verdict().await;

        assert_eq!(states(&survivor.apply(&[&next]).await), [state]);
        assert_eq!(survivor.read("/loads").unwrap(), loads);
    }
}

#[tokio::test]
async fn a_trigger_that_stops_the_agent_each_time_is_given_up() {
    let mut node = Node::new();
    node.sh("touch hang");
    let file = node.file_with("/f", "x", "echo >>runs; while test -e hang; do sleep 0.02; done");
    for runs in 1..=4 {
        node.send(resources(&[&file]), Mode::Enforce, false);
        node.until_reads("/runs", &"\n".repeat(runs)).await;
        let survivor = Node::on(node.image());
        node.sh("rm hang");
        node.verdict().await;
        node = survivor;
    }
    says(&node.apply(&[&file]).await.resources[0], Reverted, "the agent was stopped each time");
    assert_eq!(node.read("/f"), None);
}

#[tokio::test]
async fn triggers_that_hang_block_no_other_file_and_a_new_target_cleans_up_after_them() {
    let mut node = Node::new();
    node.sh("touch hang");
    let hanging =
        (0..6).map(|n| node.file_with(&format!("/h{n}"), "x", &format!("while test -e hang; do sleep 0.1{n}; done")));
    let mut files: Vec<_> = hanging.collect();
    files.push(node.file_with("/quick", "x", "true"));
    node.send(resources(&Vec::from_iter(&files)), Mode::Enforce, false);
    let outcome = node.until(|outcome| outcome.resources[6].state == Converged).await;
    assert_eq!((outcome.applied, outcome.busy.unwrap().as_str()), (false, "applying file:/h0"));

    node.send(Vec::new(), Mode::Enforce, false);
    node.sh("rm hang");
    assert_eq!(node.verdict().await.resources, []);
    assert_eq!(node.sh("ls"), "var");
}

#[tokio::test]
async fn a_group_waits_for_content_that_has_not_arrived() {
    let mut node = Node::new();
    let late = FileSpec { content: Blob::of(b"late"), ..node.file_with("/conf/a", "", LOAD) };
    let files = [&late, &node.file_with("/conf/b", "b", LOAD), &node.file("/other", "x")];
    node.send(resources(&files), Mode::Enforce, false);
    let outcome = node.until(|outcome| outcome.busy.as_deref() == Some("fetching file:/conf/a")).await;
    assert_eq!(states(&outcome), [Pending, Pending, Converged]);
    assert!(outcome.needs.contains(&late.content) && !node.path("/conf").exists());

    node.blobs.set_obstacle(late.content.hash, Some("the disk is full".into()));
    says(&node.verdict().await.resources[0], Failed, "the disk is full");
    node.blobs.put(b"late").unwrap();
    node.until(|outcome| states(outcome) == [Converged; 3]).await;
    assert_eq!(node.read("/loads").unwrap(), "lateb\n");
}

#[tokio::test]
async fn content_that_the_disk_has_spoilt_is_never_put_in_place() {
    let mut node = Node::new();
    let file = node.file("/f", "right");
    fs::write(node.blobs.path(file.content.hash), "wrong").unwrap();
    says(&node.apply(&[&file]).await.resources[0], Failed, "damaged");
    assert!(node.read("/f").is_none() && !node.blobs.has(file.content));
    node.blobs.put(b"right").unwrap();
    node.until_reads("/f", "right").await;
}

#[tokio::test]
async fn a_change_is_not_done_until_the_checks_have_seen_it() {
    let mut node = Node::new();
    let check = Resource::Check(CheckSpec {
        name: "app".parse().unwrap(),
        probe: Probe::Command(shell("grep -q good conf || { echo sick; exit 1; }")),
        interval: Duration::from_secs(3600),
        timeout: PATIENCE,
        rise: 1,
        fall: 1,
    });
    for (content, state) in [("good", CheckState::Passing), ("bad", CheckState::Failing), ("good", CheckState::Passing)]
    {
        let outcome = node.reach(vec![check.clone(), Resource::File(node.file("/conf", content))], Mode::Enforce).await;
        assert_eq!(outcome.checks[0].state, state);
    }
}
