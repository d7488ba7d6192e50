//! Changes by hand.

use super::*;

#[tokio::test]
async fn every_kind_of_change_by_hand_is_put_back_without_waiting_for_a_sweep() {
    let mut node = Node::new();
    node.sh("mkdir -p real/app; ln -s real etc");
    node.converge(&[&node.file("/etc/app/f", "ours")]).await;
    for change in [
        "printf them | dd of=etc/app/f conv=notrunc",
        "chmod 600 etc/app/f",
        "chown 12 etc/app/f",
        "rm etc/app/f",
        "echo theirs >g; mv g etc/app/f",
        "ln -s /dev/null g; mv g etc/app/f",
        "mv etc/app aside",
        "mkdir -p new/app; mv real old; mv -T new real",
        "mkdir other; ln -s other g; mv -T g etc",
        "echo more >>etc/app/f",
    ] {
        let before = node.outcomes.borrow().resources[0].repairs;
        let began = std::time::Instant::now();
        node.sh(change);
        node.until(|outcome| outcome.resources[0].repairs > before).await;
        assert_eq!(
            (node.read("/etc/app/f").unwrap().as_str(), node.stat("/etc/app/f")),
            ("ours", (0o644, 0, 0)),
            "{change}"
        );
        assert!(began.elapsed() < crate::reconcile::SWEEP / 2, "only a sweep noticed {change}");
    }
}

#[tokio::test]
async fn a_trigger_that_fails_after_a_repair_is_reported_and_tried_again() {
    let mut node = Node::new();
    node.converge(&[&node.file_with("/f", "ours", "test ! -e broken")]).await;
    node.sh("touch broken; echo theirs >f");
    node.until(|outcome| states(outcome) == [ResourceState::Failed]).await;
    assert_eq!(node.read("/f").unwrap(), "ours");
    node.sh("rm broken");
    node.until(|outcome| states(outcome) == [ResourceState::Converged]).await;
}
