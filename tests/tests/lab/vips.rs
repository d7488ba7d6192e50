//! Generated VIPs, with a client sending requests throughout and a watch for two masters.

use muster_tests::lab::{Host, Lab, Pace};
use muster_tests::{Build, holds_for, wait_for};

use crate::site::{FRONT, HEAD, VIP, start_backend, uninstall, vip, wait_for_states, wait_until_fit};

const CONFIG: &str = "/etc/keepalived/keepalived.conf";
const SERVICE: &str = "[vips.front.services.web]\nport = 80\nbackends = { pools = ['lb'], port = 8080 }\n\
                       check = { interval = '200ms' }\n";
/// Longer than a peer takes to preempt.
const A_WHILE: std::time::Duration = std::time::Duration::from_secs(1);

fn hooks(host: &Host) -> String {
    host.read("/run/hooks").unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_vip_outlives_a_cut_cable_a_reboot_and_the_death_of_each_program() {
    let lab = Lab::start(2);
    let (one, two, mut coordinator) = (lab.host(1), lab.host(2), lab.coordinator(&Build::current()));
    lab.hosts().iter().for_each(start_backend);
    uninstall(two, "keepalived haproxy");
    coordinator.apply(&format!(
        "{HEAD}[vips.front]\npool = 'lb'\naddress = ['{VIP}/24', 'fd77::100/64']\n\
         on_master = ['sh', '-c', 'while test -e /run/slow; do sleep 0.05; done; echo $MUSTER_VIP+ >>/run/hooks']\n\
         on_backup = ['sh', '-c', 'echo $MUSTER_VIP- >>/run/hooks; ! cat /run/complaint']\n{SERVICE}"
    ));
    one.join(&coordinator, "lb", "lb-1");
    wait_for_states(&coordinator, "front", &["master"]);
    let [client, v6] = [FRONT, "[fd77::100]:80"].map(|address| lab.client(address, Pace::PATIENT));
    let masters = lab.masters(VIP);
    let _ = (client.take(), v6.take());

    two.join(&coordinator, "lb", "lb-2");
    wait_for_states(&coordinator, "front", &["master", "backup"]);
    coordinator.wait_until_converged(2);
    wait_until_fit(two);
    let _ = v6.unharmed();
    assert_eq!((client.unharmed(), masters.holders()), (vec!["lb-1".into(), "lb-2".into()], vec![1]));
    assert!(!two.is_active("haproxy") && !two.run("systemctl is-enabled haproxy").succeeded());
    assert!(!coordinator.show("lb-1")["facts"]["addresses"].to_string().contains("100"));

    // A killed agent moves nothing, and its successor runs no hook again.
    one.sh("systemctl kill --signal=KILL muster-agent");
    coordinator
        .wait_for_node("lb-1", "have a new agent", |_| one.journal("muster-agent").matches("connected to").count() > 1);
    wait_for_states(&coordinator, "front", &["master", "backup"]);
    client.unharmed();
    assert_eq!((masters.holders(), hooks(one), hooks(two)), (vec![1], "front- front+".into(), "front-".into()));

    // A killed HAProxy hands over by itself, and the healed first in line does not take the VIP back.
    one.sh("systemctl stop muster-agent; kill -9 $(systemctl show -P MainPID muster-balancer)");
    wait_for("lb-2 to take over", || two.holds(VIP));
    one.sh("systemctl start muster-agent");
    wait_until_fit(one);
    holds_for(A_WHILE, "lb-2 keeps it", || two.holds(VIP));
    let _ = (client.take(), v6.take());
    assert_eq!(masters.holders(), [1, 2]);

    // A keepalived that had no time to let go. lb-1's on_master is slow, and the on_backup after it waits its turn.
    one.sh("touch /run/slow; echo broken >/run/complaint");
    two.sh("systemctl kill --signal=STOP keepalived; systemctl kill --signal=KILL keepalived");
    wait_for_states(&coordinator, "front", &["master", "backup"]);
    wait_until_fit(two);
    client.take();
    assert!(!two.holds(VIP) && masters.take().holders == [2, 1]);

    // A hung HAProxy is given up, and later replaced.
    one.sh("systemctl kill --signal=STOP muster-balancer");
    wait_for_states(&coordinator, "front", &["backup", "master"]);
    assert_eq!(hooks(one), "front- front+ front-");
    wait_for("that to show", || vip(&coordinator, "front")["problem"] == "lb-1: its balancer is down");
    one.sh("rm /run/slow");
    wait_for("the failed hook to show", || {
        vip(&coordinator, "front")["problem"].to_string().contains("status 1: broken")
    });
    assert_eq!(hooks(one), "front- front+ front- front+ front-");
    wait_until_fit(one);
    client.take();
    assert_eq!(masters.holders(), [1, 2]);

    // With the coordinator stopped: a reboot of the holder, and a cut cable.
    coordinator.stop();
    two.reboot();
    wait_until_fit(two);
    client.take();
    assert_eq!(masters.holders(), [2, 1]);
    one.cut();
    wait_for("lb-2 to take over", || two.holds(VIP));
    let _ = (client.take(), v6.take());
    assert_eq!(masters.holders(), [1, 2]);
    coordinator.restart();

    // A partition in which the client has learnt the MAC address of the master that will lose.
    one.mend();
    wait_for_states(&coordinator, "front", &["backup", "master"]);
    two.sh("nft add table ip cut; nft add chain ip cut out '{ type filter hook output priority 0; }'
            nft add rule ip cut out ip protocol 112 drop; nft add chain ip cut in '{ type filter hook input priority 0; }'
            nft add rule ip cut in ip protocol 112 drop");
    wait_for("two masters to show", || vip(&coordinator, "front")["problem"].to_string().contains("are all master"));
    lab.sh(&format!("ip neighbour replace {VIP} lladdr 02:77:00:00:00:11 dev br0 nud reachable"));
    two.sh("nft delete table ip cut");
    wait_for_states(&coordinator, "front", &["backup", "master"]);
    assert!(lab.sh(&format!("ip neighbour show {VIP}")).contains("02:77:00:00:00:12"));
    let _ = (client.take(), masters.take());

    // An address that somebody puts on the backup goes, and one that somebody takes from the master comes back.
    one.sh(&format!("ip address add {VIP}/32 dev eth0"));
    wait_for("the stray address to go", || !one.holds(VIP));
    two.sh(&format!("ip address delete {VIP}/24 dev eth0"));
    client.take();

    // With every balancer down, somebody holds it all the same.
    lab.hosts().iter().for_each(|host| _ = host.sh("systemctl stop muster-agent muster-balancer"));
    masters.take();
    // The last holder may take it back, and the two hosts are not asked at the same moment.
    holds_for(A_WHILE, "one of them holds it", || (0..3).any(|_| one.holds(VIP) != two.holds(VIP)));
}

#[test]
fn an_ipv6_vip_follows_its_pool_its_checks_and_the_users_preference() {
    const VIP: &str = "fd77::100";
    let lab = Lab::start(3);
    let (one, two, three, coordinator) = (lab.host(1), lab.host(2), lab.host(3), lab.coordinator(&Build::current()));
    let fleet = |more: &str| {
        format!(
            "{HEAD}[[checks]]\nname = 'app'\ncommand = ['sh', '-c', 'while test -e /slow; do sleep 0.05; done; ! test -e /run/sick']\n\
             interval = '100ms'\ntimeout = '5m'\n[vips.front]\npool = 'lb'\naddress = '{VIP}/64'\ntrack = ['app']\n{more}"
        )
    };
    coordinator.apply(&fleet(""));
    one.join(&coordinator, "lb", "lb-1");
    wait_for_states(&coordinator, "front", &["master"]);
    let (probe, masters) = (lab.probe(&format!("[{VIP}]:22")), lab.masters(VIP));
    two.join(&coordinator, "lb", "lb-2");
    three.join(&coordinator, "lb", "lb-3");
    wait_for_states(&coordinator, "front", &["master", "backup", "backup"]);
    lab.hosts().iter().for_each(wait_until_fit);
    assert_eq!(masters.holders(), [1]);

    // A check that has no verdict after a restart of the agent leaves things as they were.
    one.sh("touch /slow; systemctl restart muster-agent");
    holds_for(A_WHILE * 2, "lb-1 keeps it", || one.holds(VIP));
    one.sh("rm /slow");
    assert_eq!(probe.stop().failed, 0);

    // A handover may lose the one packet that is on its way.
    let probe = lab.probe(&format!("[{VIP}]:22"));
    let sicken = |host: &Host| {
        host.sh("touch /run/sick");
        wait_for("the check to fail", || host.read("/run/muster-vrrp/muster.unfit.front").unwrap() == "1\n");
    };
    [two, one].into_iter().for_each(sicken);
    wait_for_states(&coordinator, "front", &["backup", "backup", "master"]);
    sicken(three);
    holds_for(A_WHILE, "somebody holds it although every check fails", || three.holds(VIP));
    lab.hosts().iter().rev().for_each(|host| _ = (host.sh("rm /run/sick"), wait_until_fit(host)));
    assert_eq!(masters.holders(), [1, 3]);
    assert!(probe.stop().failed <= 1);

    let probe = lab.probe(&format!("[{VIP}]:22"));
    coordinator.wait_until_converged(3);
    coordinator.apply(&fleet("prefer = 'lb-2'"));
    wait_for_states(&coordinator, "front", &["backup", "master", "backup"]);
    assert_eq!(masters.holders(), [3, 2]);
    assert!(probe.stop().failed <= 1);

    // After a boot, no verdict counts as failing.
    two.sh("touch /slow");
    two.reboot();
    wait_for("keepalived", || two.is_active("keepalived"));
    holds_for(A_WHILE * 3, "lb-2 waits for its check", || !two.holds(VIP));
    two.sh("rm /slow");
    wait_for_states(&coordinator, "front", &["backup", "master", "backup"]);
    masters.holders();

    let probe = lab.probe(&format!("[{VIP}]:22"));
    coordinator.run(&["node", "remove", "lb-3"]).ok();
    wait_for("lb-3 to be left as it was", || !three.exists(CONFIG) && !three.exists("/var/lib/muster-vrrp"));
    wait_for_states(&coordinator, "front", &["backup", "master"]);
    assert!(!three.is_active("keepalived") && !three.exists("/etc/systemd/system/keepalived.service.d"));
    assert_eq!((masters.holders(), probe.stop().failed), (vec![2], 0));
}

fn hand_written(name: &str, id: u8, address: &str, more: &str) -> String {
    format!(
        "vrrp_instance {name} {{\n interface eth0\n virtual_router_id {id}\n{more}\n\
         virtual_ipaddress {{\n {address}\n }}\n}}\n"
    )
}

#[test]
fn a_hand_written_pair_is_taken_over_with_no_outage_and_then_shares_its_nodes() {
    let lab = Lab::start(2);
    let (one, two, coordinator) = (lab.host(1), lab.host(2), lab.coordinator(&Build::current()));
    // One instance with keepalived's defaults and a password, and one with unicast.
    let original = |priority: u8, peer: &Host| {
        let more = format!("priority {priority}\nauthentication {{\nauth_type PASS\nauth_pass s3cret\n}}");
        let unicast = format!("priority {priority}\nunicast_peer {{\n{}\n}}", peer.address());
        hand_written("VI_1", 51, &format!("{VIP}/24"), &more) + &hand_written("VI_2", 53, "10.77.0.102/24", &unicast)
    };
    for (host, config) in [(two, original(150, one)), (one, original(100, two))] {
        host.write(CONFIG, config);
        host.sh("systemctl enable --now keepalived");
    }
    coordinator.apply(HEAD);
    one.join(&coordinator, "lb", "lb-1");
    two.join(&coordinator, "lb", "lb-2");
    ["VI_1", "VI_2"].into_iter().for_each(|name| wait_for_states(&coordinator, name, &["backup", "master"]));
    assert!(!coordinator.show("lb-2")["facts"]["addresses"].to_string().contains(VIP));
    let (probe, masters, pid) =
        (lab.probe(&format!("{VIP}:22")), lab.masters(VIP), two.property("keepalived", "MainPID"));

    let (side_probe, side_masters) = (lab.probe("10.77.0.102:22"), lab.masters("10.77.0.102"));

    let side = "[vips.side]\npool = 'lb'\naddress = '10.77.0.102/24'\nvrrp_version = 2\n";
    let front = format!("{HEAD}{side}[vips.front]\npool = 'lb'\naddress = '{VIP}/24'\n");
    let refused = coordinator.try_apply(&front, &[]);
    refused.fails(1).says("set vrrp_version = 2").says("set multicast = true").says("set auth_pass to its password");
    assert_eq!([one.read(CONFIG).unwrap(), two.read(CONFIG).unwrap()], [original(100, two), original(150, one)]);
    coordinator.set_secret("vrrp", "s3cret");
    let front = format!("{front}vrrp_version = 2\nmulticast = true\nauth_pass = {{ secret = 'vrrp' }}\n");
    assert!(!coordinator.apply(&front).contains("s3cret"));
    ["front", "side"].into_iter().for_each(|name| wait_for_states(&coordinator, name, &["backup", "master"]));
    wait_for("the takeover to end", || {
        lab.hosts().iter().all(|host| !host.read(CONFIG).unwrap().contains("nopreempt"))
    });
    assert_eq!([two.sh(&format!("stat -c %a {CONFIG}")), two.property("keepalived", "MainPID")], ["600", &pid]);

    // The user's own instance beside it, with a FIFO, strict mode and an address that keepalived does not look after.
    let own = hand_written("own", 52, "10.77.0.101/24 no_track", "advert_int 0.1\nstrict_mode off\nnopreempt");
    let globals = "global_defs {\n vrrp_strict\n vrrp_version 3\n vrrp_notify_fifo /run/own.fifo\n}\n";
    coordinator.apply(&format!("{front}[[keepalived]]\nnodes = ['lb-2']\ncontent = '''{globals}{own}'''\n"));
    wait_for_states(&coordinator, "own", &["master"]);
    two.sh("test -p /run/own.fifo; ip address delete 10.77.0.101/24 dev eth0");
    wait_for("the lost address to be put back", || two.holds("10.77.0.101"));
    wait_for("the repair to be told", || coordinator.run(&["events"]).ok().contains("put right"));

    coordinator.apply(&front);
    assert!(!two.holds("10.77.0.101"));
    assert_eq!((masters.holders(), probe.stop().failed), (vec![2], 0));
    assert_eq!((side_masters.holders(), side_probe.stop().failed), (vec![2], 0));
}
