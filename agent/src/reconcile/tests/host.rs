//! The order of steps, host resources under `--root`, and what one change among many files costs.

use ResourceState::{Converged, Differs, Failed, Pending};
use muster_shared::desired::{FirewallSpec, PackageState, PackagesSpec, ServiceSpec, SysctlSpec};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::*;

fn of_each_kind() -> Vec<Resource> {
    let file = "/etc/sysctl.d/a.conf".parse().unwrap();
    vec![
        Resource::Firewall(FirewallSpec { ruleset: "not for nft\n".into() }),
        Resource::Packages(PackagesSpec { packages: [("no-such-package".into(), PackageState::Present)].into() }),
        Resource::Service(ServiceSpec { unit: "no-such.service".parse().unwrap(), running: Some(true), enabled: None }),
        Resource::Sysctl(SysctlSpec { name: "no.such".into(), value: "1".into(), file }),
    ]
}

#[tokio::test]
async fn a_confined_node_leaves_the_machine_alone_and_says_so() {
    let mut node = Node::new();
    assert_eq!(states(&node.reach(of_each_kind(), Mode::Observe).await), [Differs, Converged, Converged, Differs]);
    assert_eq!(node.sh("ls"), "var");
    let outcome = node.reach(of_each_kind(), Mode::Enforce).await;
    outcome.resources.iter().for_each(|status| says(status, Converged, "a confined agent does not"));
    assert_eq!(node.sh("tail -qn1 etc/sysctl.d/a.conf etc/muster/firewall.nft"), "no.such = 1\nnot for nft");
    node.converge(&[]).await;
    assert_eq!(node.sh("ls"), "var");
}

#[tokio::test]
async fn an_early_file_comes_first_and_goes_last_even_if_it_shares_a_trigger() {
    let mut node = Node::new();
    node.sh("touch hang; mkdir conf");
    let trigger = "echo $(ls conf) >>runs; while test -e hang; do sleep 0.02; done";
    let early = FileSpec { before_packages: true, ..node.file_with("/conf/z", "", trigger) };
    node.send(resources(&[&early, &node.file_with("/conf/a", "", trigger)]), Mode::Enforce, false);
    let outcome = node.until(|outcome| outcome.resources[0].message.is_some()).await;
    says(&outcome.resources[0], Pending, "it waits for file:/conf/z");
    node.sh("rm hang");
    node.verdict().await;
    node.converge(&[]).await;
    assert_eq!(node.read("/runs").unwrap(), "z\na z\nz\n\n");
}

#[tokio::test]
async fn a_second_name_for_a_managed_file_is_refused_and_the_original_survives() {
    let mut node = Node::new();
    node.sh("mkdir -p usr/lib; ln -s usr/lib lib; echo original >usr/lib/x");
    let [second, first] = ["/lib/x", "/usr/lib/x"].map(|path| node.file_with(path, path, "true"));
    node.converge(&[&first]).await;
    let mut node = Node::on(node.stop().await);
    says(&node.apply(&[&first, &second]).await.resources[0], Failed, "/lib/x is the same file as /usr/lib/x");
    assert_eq!(node.read("/lib/x").unwrap(), "/usr/lib/x");
    node.converge(&[&second]).await;

    let new = [node.file("/lib/new/y", "1"), node.file("/usr/lib/new/y", "2")];
    let outcome = node.apply(&[&new[0], &new[1]]).await;
    assert!([[Converged, Failed], [Failed, Converged]].iter().any(|either| states(&outcome) == either), "{outcome:?}");
    node.converge(&[]).await;
    assert_eq!(node.sh("cat lib/*"), "original");
}

#[tokio::test]
async fn a_trigger_that_outlives_its_agent_ends_before_it_runs_again() {
    let mut node = Node::new();
    let log = node.path("/log");
    let log = log.display();
    let file = node.file_with("/f", "x", &format!("echo begin >>{log}; test -e slow && sleep 1; echo end >>{log}"));
    node.sh("touch slow");
    node.send(resources(&[&file]), Mode::Enforce, false);
    node.until_reads("/log", "begin\n").await;
    let mut survivor = Node::on(node.image());
    survivor.sh("rm slow");
    survivor.converge(&[&file]).await;
    node.verdict().await;
    assert_eq!(node.read("/log").unwrap(), "begin\nend\nbegin\nend\n");
}

#[tokio::test]
async fn a_change_to_one_of_many_files_opens_no_other_and_drift_is_still_put_back() {
    for triggers in [Vec::new(), vec![Trigger::Run(shell("true"))]] {
        let mut node = Node::new();
        // Files that are in place already raise no events that would have them looked at once more.
        node.sh("mkdir many; cd many; for n in $(seq 0 19); do printf old >$n; done");
        let file =
            |node: &Node, n, text| FileSpec { triggers: triggers.clone(), ..node.file(&format!("/many/{n}"), text) };
        let mut files: Vec<_> = (0..20).map(|n| file(&node, n, "old")).collect();
        node.converge(&Vec::from_iter(&files)).await;

        let spy = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        spy.add_watch(&node.path("/many"), AddWatchFlags::IN_OPEN).unwrap();
        files[7] = file(&node, 7, "new");
        node.converge(&Vec::from_iter(&files)).await;
        let events = std::iter::from_fn(|| spy.read_events().ok()).flatten();
        let opened: Vec<u32> = events.filter_map(|event| event.name?.to_str()?.parse().ok()).collect();
        assert!(!opened.is_empty() && opened.iter().all(|n| *n == 7), "{opened:?}");

        node.sh("echo edited >many/3");
        let repaired = node.until(|outcome| outcome.resources.iter().any(|status| status.repairs == 1));
        tokio::time::timeout(Duration::from_secs(30), repaired).await.expect("it took a sweep");
        assert_eq!(node.read("/many/3").unwrap(), "old");
    }
}

#[tokio::test]
async fn a_large_group_is_whole_when_it_is_validated_and_goes_back_as_one() {
    let mut node = Node::new();
    let file = |node: &Node, path: &str| node.file_with(path, "x", "echo ran >>runs");
    let mut files: Vec<_> = (10..74).map(|n| file(&node, &format!("/many/{n}"))).collect();
    files.push(FileSpec { validate: Some(shell("test $(ls many | wc -l) = 64")), ..file(&node, "/main") });
    node.sh("mkdir -p many/50");
    let outcome = node.apply(&Vec::from_iter(&files)).await;
    says(&outcome.resources[0], Failed, "it changes together with file:/many/50");
    assert_eq!(node.read("/runs"), None);
    node.sh("rmdir many/50");
    node.send(resources(&Vec::from_iter(&files)), Mode::Enforce, true);
    assert_eq!(states(&node.verdict().await), [Converged; 65]);
    assert_eq!(node.read("/runs").unwrap(), "ran\n");
}
