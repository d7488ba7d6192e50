//! Files and the systemd units that read them.

use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, Coordinator, wait_for};

pub const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '100ms'\n[pools.edge]\n";

/// Installs the agent as a service, and waits until the node has converged.
pub fn join(coordinator: &Coordinator, host: &Host, name: &str) {
    host.upload(&coordinator.build().agent(), "/root/muster-agent");
    host.sh(&format!("/root/muster-agent install --join {}", coordinator.join_token("edge", &["--name", name])));
    coordinator.wait_for_node(name, "join and converge", |node| node.online && node.converged);
}

/// Notes what it loads. It refuses to reload "bad", and dies just after starting with "fatal".
const UNIT: &str = r#"
[Service]
ExecStart=/bin/sh -c 'echo start $$(cat /etc/app/*) >>/run/loads; grep -r fatal /etc/app || exec sleep infinity; exit 1'
ExecReload=/bin/sh -c 'echo reload $$(cat /etc/app/*) >>/run/loads; ! grep -r bad /etc/app'
"#;

fn fleet(a: &str, b: &str, boot: &str, description: &str) -> String {
    format!(
        "{FLEET}[[files]]\npath = '/etc/systemd/system/app.service'\ncontent = '''[Unit]\nDescription={description}{UNIT}'''
         restart = ['app']
         [[files]]\npath = '/etc/app/a'\ncontent = '{a}'\nreload = ['app']\nowner = 'www-data'\ngroup = 'adm'\nmode = '0640'
         on_change = ['sh', '-c', 'while test -e /run/hang; do touch /run/hanging; sleep 0.05; done']
         [[files]]\npath = '/etc/app/b'\ncontent = '{b}'\nreload = ['app.service']
         [[files]]\npath = '/etc/app/boot'\ncontent = '{boot}'\nrestart = ['app.service']
         [[checks]]\nname = 'ssh'\nunit = 'ssh.service'\ninterval = '500ms'\ntimeout = '30s'\n"
    )
}

#[test]
fn a_service_follows_its_files_and_is_saved_from_bad_ones() {
    let lab = Lab::start(1);
    let (host, coordinator) = (lab.host(1), lab.coordinator(&Build::current()));
    coordinator.apply(&fleet("1", "1", "1", "first"));
    join(&coordinator, host, "app-1");
    let loads = || host.sh("cat /run/loads; : >/run/loads");
    assert_eq!(loads(), "start 111");
    assert_eq!(host.sh("stat -c '%U:%G %a' /etc/app/a"), "www-data:adm 640");

    let pid = host.property("app", "MainPID");
    coordinator.apply(&fleet("2", "2", "1", "first"));
    assert_eq!((loads().as_str(), host.property("app", "MainPID")), ("reload 221", pid));

    coordinator.try_apply(&fleet("3", "bad", "1", "first"), &[]).fails(1).says("reload of app.service failed");
    assert_eq!(loads(), "reload 3bad1\nstart 221");
    coordinator.try_apply(&fleet("3", "3", "fatal", "first"), &[]).fails(1).says("app.service did not stay up");
    assert_eq!((loads().as_str(), host.is_active("app")), ("start 33fatal\nstart 221", true));

    coordinator.apply(&fleet("2", "2", "1", "second"));
    assert_eq!([loads(), host.property("app", "Description")], ["start 221", "second"]);

    // The agent dies with the file written and the reload still to come.
    host.sh("touch /run/hang");
    coordinator.try_apply(&fleet("4", "2", "1", "second"), &["--wait", "none"]).ok();
    wait_for("the command before the reload", || host.exists("/run/hanging"));
    host.sh("systemctl kill --signal=STOP muster-agent; rm /run/hang; test ! -s /run/loads; systemctl kill --signal=KILL muster-agent");
    wait_for("the reload", || host.read("/run/loads").unwrap() == "reload 421\n");
    coordinator.wait_until_converged(1);
    wait_for("the rollout to end", || coordinator.try_apply(&fleet("4", "2", "1", "second"), &[]).succeeded());
    assert_eq!(loads(), "reload 421");

    host.sh("systemctl stop app");
    coordinator.apply(&fleet("5", "2", "1", "second"));
    coordinator.run(&["node", "show", "app-1"]).says("app.service was not running");
    assert!(!host.is_active("app"));

    host.sh("systemctl stop ssh");
    coordinator.wait_for_node("app-1", "notice that a unit is down", |node| !node.healthy);

    coordinator.apply(FLEET);
    assert_eq!([loads(), host.property("app", "LoadState")], ["", "not-found"]);
    assert!(!host.exists("/etc/app"));
}
