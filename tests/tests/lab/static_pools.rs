//! Claiming, repairing and releasing the machines of a static pool, with the real agent.

use std::time::Duration;

use muster_tests::lab::{COORDINATOR_PORT, Host, Lab};
use muster_tests::{Build, Coordinator, Node, Process, holds_for, wait_for};
use serde_json::{Value, json};

const MARKER: &str = "/etc/muster/claim.json";
const IDENTITY: &str = "/var/lib/muster-agent/identity.json";
const AGENT: &str = "muster-agent.service";

/// `provider` holds further keys of the provider, and `machines` the elements of a TOML array.
fn fleet(provider: &str, size: usize, machines: &str) -> String {
    format!(
        "name = 'prod'
         [providers.rack]
         kind = 'static'
         bootstrap_key = 'bootstrap'
         {provider}
         [pools.lb]
         provider = 'rack'
         size = {size}
         machines = [{machines}]
         hostname = 'lb-{{index}}'
         [[files]]
         path = '/etc/motd'
         content = 'managed'"
    )
}

fn marker(host: &Host) -> Value {
    serde_json::from_str(&host.read(MARKER).expect("the machine has no marker")).unwrap()
}

fn assert_claimed_as(host: &Host, node: &Node) {
    assert_eq!((&marker(host)["fleet"], &marker(host)["node"]), (&json!("prod"), &json!(node.id)));
    assert_eq!(host.hostname(), node.name);
    assert_eq!(host.read("/etc/motd").unwrap(), "managed");
    assert!(host.is_active(AGENT));
}

/// "ADDRESS STATE" for each machine that `muster pools lb` lists.
fn machines(coordinator: &Coordinator, options: &[&str]) -> Vec<String> {
    let listed = coordinator.run(&[&["pools", "lb", "--json"], options].concat()).json();
    let describe = |machine: &Value| ["address", "state"].map(|field| machine[field].as_str().unwrap()).join(" ");
    listed["machines"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn an_empty_coordinator_leaves_the_rack_alone_and_a_restored_one_finds_a_later_claim() {
    let lab = Lab::start(2);
    let (mut coordinator, [first, second]) =
        (lab.coordinator(&Build::current()), [1, 2].map(|number| lab.host(number)));
    let [one, two] = [1, 2].map(|size| fleet("", size, "'10.77.0.11', '10.77.0.12'"));
    coordinator.apply(&one);
    coordinator.run(&["backup", "one"]).ok();
    first
        .run("muster-agent doctor")
        .fails(0)
        .says("its service starts at boot")
        .says("all that its desired state needs");
    let empty = |coordinator: &mut Coordinator| {
        coordinator.stop();
        let mut clear = std::process::Command::new("find");
        muster_tests::run(clear.arg(coordinator.state_dir()).args(["-mindepth", "1", "-delete"])).ok();
    };

    empty(&mut coordinator);
    let before = (marker(first), first.read(IDENTITY), second.footprint());
    coordinator.restart();
    coordinator.try_apply(&one, &["--allow-destroy"]).fails(1).says("wrong state directory");
    first
        .run("systemctl disable muster-agent; muster-agent doctor")
        .fails(1)
        .says("not start at boot")
        .says("another CA");
    assert_eq!((marker(first), first.read(IDENTITY), second.footprint()), before);

    // Root restores, and the coordinator is not root.
    let restore = |coordinator: &mut Coordinator, nodes: usize| {
        empty(coordinator);
        coordinator.run(&["restore", "one"]).ok();
        coordinator.restart();
        wait_for("the nodes to call", || coordinator.nodes().iter().filter(|node| node.online).count() == nodes);
    };
    restore(&mut coordinator, 1);
    coordinator.apply(&two);
    let started = second.property(AGENT, "InvocationID");
    restore(&mut coordinator, 2);
    wait_for("the claim to be found", || machines(&coordinator, &["--claimed"]).len() == 2);
    coordinator.run(&["node", "approve", "lb-2"]).ok();
    coordinator.apply(&two);
    assert_claimed_as(second, &coordinator.wait_until_converged(2)[1]);
    assert_eq!(second.property(AGENT, "InvocationID"), started);
}

#[test]
fn only_free_machines_are_claimed_and_each_other_has_its_reason() {
    let lab = Lab::start(3);
    let coordinator = lab.coordinator(&Build::current());
    let [foreign, damaged, free] = [1, 2, 3].map(|number| lab.host(number));
    let theirs = json!({ "format": 1, "fleet": "staging", "ca": "ab".repeat(32), "node": "0123456789ab" });
    foreign.write(MARKER, theirs.to_string());
    damaged.write(MARKER, "{\"format\":1,\"fle");
    let before = [foreign, damaged].map(Host::footprint);
    let fleet = fleet("", 2, "'10.77.0.19', '10.77.0.11', '10.77.0.12', '10.77.0.13'");

    let apply = coordinator.try_apply(&fleet, &[]);
    apply.fails(1).says("no machines left in pool lb");
    for (machine, reason) in [("10.77.0.19", "unreachable"), ("10.77.0.11", "another fleet"), ("10.77.0.12", "marker")]
    {
        let mut lines = apply.stdout.lines().chain(apply.stderr.lines());
        assert!(lines.any(|line| line.contains(machine) && line.contains(reason)), "{machine}: {apply}");
    }
    assert_claimed_as(free, &coordinator.wait_until_converged(1)[0]);
    assert_eq!([foreign, damaged].map(Host::footprint), before);

    let all = ["10.77.0.19 unavailable", "10.77.0.11 unavailable", "10.77.0.12 unavailable", "10.77.0.13 claimed"];
    assert_eq!(machines(&coordinator, &[]), all);
    assert_eq!(machines(&coordinator, &["--claimed"]), all[3..]);

    damaged.sh("rm -r /etc/muster");
    coordinator.apply(&fleet);
    assert_claimed_as(damaged, &coordinator.node("lb-2").unwrap());
    assert_eq!((free.hostname().as_str(), &foreign.footprint()), ("lb-1", &before[0]));
}

#[test]
fn a_pool_behind_a_jump_host_grows_and_shrinks_through_a_sudo_user() {
    let lab = Lab::start(3);
    let coordinator = lab.coordinator(&Build::current());
    let [first, second, bastion] = [1, 2, 3].map(|number| lab.host(number));
    for host in [first, second] {
        host.add_sudo_user("deploy", "/bin/bash");
        host.sh("rm -r /root/.ssh");
        let not_from_bastion = format!("ip6 saddr != {} tcp dport 22 reject", bastion.address_v6());
        filter(host, "input", &format!("meta nfproto ipv4 tcp dport 22 reject; {not_from_bastion}"));
    }
    bastion.add_sudo_user("ops", "/bin/bash");
    bastion.sh("rm /etc/sudoers.d/ops");
    let (bare, motd) = ([second, bastion].map(Host::footprint), second.read("/etc/motd"));
    let provider = "user = 'deploy'\nssh_jump = 'ops@10.77.0.13'\njoin_address = '[fd77::1]:7447'";
    let of_size = |size| fleet(provider, size, "'fd77::11', 'fd77::12'");

    coordinator.apply(&of_size(1));
    assert_claimed_as(first, &coordinator.node("lb-1").unwrap());
    let keys = first.read("/home/deploy/.ssh/authorized_keys").unwrap();
    assert!(keys.starts_with(&lab.public_key()) && keys.lines().count() == 2, "{keys}");
    assert_eq!([second, bastion].map(Host::footprint), bare);

    coordinator.apply(&of_size(2));
    let released = coordinator.node("lb-2").unwrap();
    assert_claimed_as(second, &released);

    // Only the maintenance key is left to release it with.
    let keys = "/home/deploy/.ssh/authorized_keys";
    second.sh(&format!("sed -i 's/^.* lab$/#&/' {keys}"));
    coordinator.try_apply(&of_size(1), &["--allow-destroy"]).ok();
    second.sh(&format!("sed -i 's/^#//' {keys}"));
    assert_eq!([second, bastion].map(Host::footprint), bare);
    assert_eq!((second.hostname().as_str(), second.read("/etc/motd")), ("unnamed-2", motd));
    assert!(!second.is_active(AGENT));
    assert_claimed_as(first, &coordinator.wait_until_converged(1)[0]);

    coordinator.apply(&of_size(2));
    let again = coordinator.node("lb-2").unwrap();
    assert_claimed_as(second, &again);
    assert_ne!(again.id, released.id);
}

#[test]
fn a_lost_agent_is_put_back_with_its_identity_unless_the_host_key_changed() {
    let lab = Lab::start(3);
    let coordinator = lab.coordinator(&Build::current());
    let host = lab.host(1);
    let with_key = |key: &str| {
        fleet("", 3, &format!("{{ address = '10.77.0.11', host_key = '{key}' }}, '10.77.0.12', '10.77.0.13'"))
    };
    let pinning = fleet("", 3, "'10.77.0.11', '10.77.0.12', '10.77.0.13'");

    let bare = host.footprint();
    coordinator.try_apply(&with_key(&lab.host(2).host_key()), &[]).fails(1).says("host key changed");
    assert_eq!(host.footprint(), bare);
    coordinator.apply(&pinning);
    let node = coordinator.node(&host.hostname()).unwrap();
    let key =
        || serde_json::from_str::<Value>(&host.read(IDENTITY).unwrap()).unwrap()["key"].as_str().unwrap().to_owned();
    let first_key = key();
    let is_back = || {
        wait_for("the agent to be put back", || host.is_active(AGENT));
        let back = coordinator.wait_for_node(&node.name, "be back", |node| node.online && node.converged);
        assert_claimed_as(host, &back);
        assert_eq!((&back.id, &key(), coordinator.nodes().len()), (&node.id, &first_key, 3));
    };

    host.sh(
        "systemctl disable --now muster-agent; rm /usr/local/bin/muster-agent /etc/systemd/system/muster-agent.service",
    );
    is_back();

    // With two of three away, the fault may be the coordinator's own, and it keeps its hands off.
    let (name, other) = (&node.name, lab.host(2));
    for host in [host, other] {
        host.sh("systemctl stop muster-agent");
    }
    coordinator.wait_for_node(name, "show as offline", |node| !node.online);
    holds_for(Duration::from_secs(25), "both are left alone", || !host.is_active(AGENT) && !other.is_active(AGENT));
    other.sh("systemctl start muster-agent");
    is_back();

    host.sh(
        "cd /etc/ssh; rm ssh_host_*; ssh-keygen -q -t ed25519 -N '' -f ssh_host_ed25519_key; systemctl restart ssh",
    );
    host.sh("systemctl stop muster-agent");
    let names_the_cause = |node: &Node| node.reason.as_ref().is_some_and(|reason| reason.contains("host key changed"));
    coordinator.wait_for_node(&node.name, "name its changed host key", names_the_cause);
    assert!(!host.is_active(AGENT));
    coordinator.apply(&with_key(&host.host_key()));
    is_back();
}

#[test]
fn a_reinstalled_machine_is_the_same_node_with_a_new_key_also_after_a_rotation() {
    let lab = Lab::start(1);
    let (coordinator, host) = (lab.coordinator(&Build::current()), lab.host(1));
    coordinator.apply(&fleet("", 1, "'10.77.0.11'"));
    let (node, claim) = (coordinator.node("lb-1").unwrap(), marker(host));
    let key = || host.read(IDENTITY).map(|text| serde_json::from_str::<Value>(&text).unwrap()["key"].clone());
    let comes_back_without = |old_key: Option<Value>| {
        wait_for("a new key", || key().is_some_and(|key| Some(key) != old_key));
        assert_claimed_as(host, &coordinator.wait_until_converged(1)[0]);
        assert_eq!((&coordinator.node("lb-1").unwrap().id, &marker(host)), (&node.id, &claim));
    };
    coordinator.run(&["ca", "rotate"]).ok();

    let old_key = key();
    host.sh(&format!("systemctl stop {AGENT}; rm {IDENTITY}"));
    comes_back_without(old_key);

    let old_key = key();
    host.write("/root/.ssh/authorized_keys", lab.public_key());
    host.sh(
        "cd /etc/ssh; rm ssh_host_*; ssh-keygen -q -t ed25519 -N '' -f ssh_host_ed25519_key; systemctl restart ssh
         systemctl disable --now muster-agent; hostname fresh
         rm -r /etc/muster /etc/motd /var/lib/muster-agent /usr/local/bin/muster-agent /etc/systemd/system/muster-agent.service",
    );
    let names_the_cause = |node: &Node| node.reason.as_ref().is_some_and(|reason| reason.contains("host key changed"));
    coordinator.wait_for_node("lb-1", "name its changed host key", names_the_cause);
    coordinator.apply(&fleet("", 1, &format!("{{ address = '10.77.0.11', host_key = '{}' }}", host.host_key())));
    comes_back_without(old_key);
}

#[test]
fn a_coordinator_killed_in_mid_claim_finishes_the_same_claim() {
    let lab = Lab::start(3);
    let mut coordinator = lab.coordinator(&Build::current());
    let [unmarked, unjoined, spare] = [1, 2, 3].map(|number| lab.host(number));
    let bare = spare.footprint();

    // One claim is held just before its marker, and the other just before its join.
    let mut hold = unmarked.command("flock");
    let hold =
        Process::spawn(hold.args(["/run/muster-claim.lock", "sleep", "600"]), &coordinator.write("hold.log", ""));
    wait_for("the lock to be held", || !unmarked.run("flock -n /run/muster-claim.lock true").succeeded());
    filter(unjoined, "output", &format!("th dport {COORDINATOR_PORT} drop"));
    coordinator.try_apply(&fleet("", 2, "'10.77.0.11', '10.77.0.12', '10.77.0.13'"), &["--wait", "none"]).ok();
    wait_for("both claims to be under way at once", || {
        unmarked.run("pgrep -f '^flock -w'").succeeded() && unjoined.exists("/etc/systemd/system/muster-agent.service")
    });
    let intended = marker(unjoined);
    coordinator.kill();

    drop(hold);
    unjoined.sh("nft flush ruleset");
    coordinator.restart();
    coordinator.wait_until_converged(2);
    for (host, name) in [(unmarked, "lb-1"), (unjoined, "lb-2")] {
        assert_claimed_as(host, &coordinator.node(name).unwrap());
        wait_for("the upload to be cleared away", || host.sh("ls -A /usr/local/bin") == "muster-agent");
        assert_eq!(host.read("/root/.ssh/authorized_keys").unwrap().lines().count(), 2);
    }
    assert_eq!((marker(unjoined), spare.footprint()), (intended, bare));
    let keys_on_disk = format!("grep -rl 'OPENSSH PRIVATE KEY' {}", coordinator.state_dir().display());
    wait_for("no private key to lie on the coordinator's disk", || lab.run(&keys_on_disk).stdout.is_empty());
}

fn filter(host: &Host, hook: &str, rules: &str) {
    host.sh(&format!("nft 'table inet test {{ chain {hook} {{ type filter hook {hook} priority 0; {rules}; }}; }}'"));
}
