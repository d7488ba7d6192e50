//! Reporting without enforcing, letting go, and what this build does not understand.

use ResourceState::{Converged, Differs, Held, Unsupported};
use muster_shared::desired::{HostnameSpec, KEEPALIVED_CONFIG, KeepalivedSpec};
use muster_shared::report::VrrpState;

use super::*;

#[tokio::test]
async fn an_observing_node_tells_each_difference_and_writes_nothing() {
    let mut node = Node::new();
    node.converge(&[&node.file("/leaving", "bye\n")]).await;
    node.sh("echo old | tee changed secret same mode; chmod 600 same mode");
    let files = [
        &node.file_with("/changed", "new\n", "touch triggered"),
        &FileSpec { mode: Some(0o640), ..node.file("/mode", "old\n") },
        &node.file("/same", "old\n"),
        &FileSpec { sensitive: true, ..node.file("/secret", "hunter2\n") },
    ];
    let before = node.footprint();
    let outcome = node.reach(resources(&files), Mode::Observe).await;
    let told: Vec<_> = outcome.resources.iter().map(|s| (s.state, s.message.as_deref(), s.diff.as_deref())).collect();
    let expected = [
        (Differs, Some("its content differs"), Some("@@ -1 +1 @@\n-old\n+new\n")),
        (Differs, Some("it would be removed"), Some("@@ -1 +0,0 @@\n-bye\n")),
        (Differs, Some("its mode is 0600, not 0640"), None),
        (Converged, None, None),
        (Differs, Some("its content differs"), None),
    ];
    assert_eq!(told, expected);
    assert_eq!(node.footprint(), before);

    node.sh("echo new >changed");
    node.until(|outcome| outcome.resources[0].state == Converged).await;
}

#[tokio::test]
async fn what_is_kept_or_let_go_stays_and_is_forgotten() {
    let mut node = Node::new();
    node.sh("echo original | tee kept freed");
    let kept = FileSpec { on_remove: OnRemove::Keep, ..node.file_with("/kept", "ours\n", "echo run >>runs") };
    let freed = [&node.file("/freed", "ours\n"), &node.file("/made/freed", "ours\n")];
    node.converge(&[&kept, freed[0], freed[1]]).await;
    assert!(!node.converge(&freed).await.changed);
    let outcome = node.reach(resources(&freed), Mode::LetGo).await;
    assert!(outcome.resources.is_empty() && outcome.needs.is_empty());
    node.converge(&[]).await;
    let left = node.sh("cat kept freed made/freed runs; cd var/lib/muster-agent; find ledger originals -type f");
    assert_eq!(left, "ours\nours\nours\nrun");
}

#[tokio::test]
async fn what_is_held_or_unknown_keeps_its_last_version() {
    let mut node = Node::new();
    let file = node.file("/a", "last");
    node.converge(&[&file, &node.file("/b", "last")]).await;
    let held = Resource::Held { key: "file:/a".into(), reason: "vars.port is undefined".into() };
    let unknown = Resource::Unknown { key: "file:/b".into(), kind: "file2".into() };
    let outcome = node.reach(vec![held, unknown], Mode::Enforce).await;
    says(&outcome.resources[0], Held, "vars.port");
    says(&outcome.resources[1], Unsupported, "file2");
    assert!(outcome.needs.contains(&file.content));
    node.sh("rm a b");
    node.until_reads("/a", "last").await;
    node.until_reads("/b", "last").await;
}

#[tokio::test]
async fn an_entry_of_a_newer_agent_is_preserved_and_a_damaged_one_stops_everything() {
    let mut node = Node::new();
    let blob = muster_shared::blob::Blob::of(b"rules");
    let needs = serde_json::to_string(&[blob]).unwrap();
    let entry = format!(r#"{{"format":1,"key":"mount","needs":{needs},"entry":{{"good":{{"mount":{{}}}}}}}}"#);
    let path = node.layout.state("ledger/x.json");
    fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, &entry)).unwrap();
    let outcome = node.apply(&[&node.file("/f", "x")]).await;
    assert_eq!((states(&outcome), outcome.needs.contains(&blob)), (vec![Converged, Unsupported], true));
    assert_eq!(fs::read_to_string(&path).unwrap(), entry);

    let mut root = node.stop().await;
    for (text, cause) in [("{", "damaged"), (r#"{"format":2}"#, "format 2")] {
        fs::write(&path, text).unwrap();
        let mut node = Node::on(root);
        let before = node.footprint();
        node.send(Vec::new(), Mode::Enforce, false);
        assert!((&mut node.task).await.unwrap().unwrap_err().to_string().contains(cause));
        assert_eq!(node.footprint(), before);
        root = node.root;
    }
}

#[tokio::test]
async fn an_entry_of_the_first_release_is_still_understood() {
    let mut node = Node::new();
    let content = serde_json::to_string(&node.file("/f", "ours").content).unwrap();
    let entry = format!(
        r#"{{"format":1,"key":"file:/f","needs":[{content}],"entry":{{
            "original":{{"files":{{"/f":{{"shape":{{"symlink":{{"target":"before","uid":0,"gid":0}}}},"copy":"{:064}"}}}}}},
            "good":{{"file":{{"path":"/f","content":{content},"triggers":[],"on_remove":"restore","sensitive":false,"before_packages":false}}}},
            "owed":["daemon_reload",{{"reload":"a.service"}},{{"run":{{"program":"touch","arguments":["ran"]}}}}]}}}}"#,
        0
    );
    let path = node.layout.state(format!("ledger/{:.32}.json", muster_shared::blob::Hash::of(b"file:/f")));
    fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, entry)).unwrap();
    node.converge(&[]).await;
    assert_eq!(node.sh("readlink f; ls ran var/lib/muster-agent/ledger/* 2>/dev/null || :"), "before\nran");
}

#[tokio::test]
async fn a_confined_node_gets_only_files_and_says_what_it_left_out() {
    let mut node = Node::new();
    let config = node.blobs.put(b"vrrp_instance front {\n virtual_ipaddress {\n 192.0.2.100\n }\n}\n").unwrap();
    let wanted = vec![
        Resource::File(FileSpec { triggers: vec![Trigger::Reload("nginx".parse().unwrap())], ..node.file("/f", "x") }),
        Resource::Hostname(HostnameSpec { name: "lb-1".parse().unwrap(), domain: "example.net".parse().ok() }),
        Resource::Keepalived(KeepalivedSpec {
            content: Some(config),
            generated: None,
            on_remove: OnRemove::Restore,
            sensitive: false,
        }),
    ];
    let outcome = node.reach(wanted, Mode::Enforce).await;
    says(&outcome.resources[0], Converged, "a confined agent does not reload nginx");
    says(&outcome.resources[2], Converged, "confined");
    assert_eq!((outcome.vrrp[0].instance.as_str(), outcome.vrrp[0].state), ("front", VrrpState::Unknown));
    assert_eq!(
        node.sh("cat etc/hostname; find etc -type f | sort"),
        format!("lb-1\netc/hostname\n{}", &KEEPALIVED_CONFIG[1..])
    );

    // The path passes from one kind to another.
    assert_eq!(node.converge(&[&node.file(KEEPALIVED_CONFIG, "plain")]).await.vrrp, []);
    assert_eq!(node.read(KEEPALIVED_CONFIG).unwrap(), "plain");
    node.converge(&[]).await;
    assert_eq!(node.sh("ls"), "var");
}
