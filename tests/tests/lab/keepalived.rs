//! A user's own keepalived config, and the states that keepalived has with it.

use muster_tests::lab::Lab;
use muster_tests::{Build, Coordinator, wait_for};

use crate::files::{FLEET, join};
use crate::site::{VIP, uninstall};

const CONFIG: &str = "/etc/keepalived/keepalived.conf";
const PART: &str = "/etc/keepalived/conf.d/front.conf";

/// It takes both of keepalived's FIFOs for itself, and keeps the instances in an included file.
const MAIN: &str = "global_defs {
    vrrp_version 3
    notify_fifo /run/all.fifo
    vrrp_notify_fifo /run/vrrp.fifo
}
track_file drain {
    file /run/drain
    init_file 0
}
vrrp_sync_group all {
    group {
        front
        back
    }
    track_file {
        drain weight 0
    }
}
include conf.d/*.conf
";

fn instances(priority: u8) -> String {
    let instance = |name: &str, id: u8, address: &str| {
        format!(
            "vrrp_instance {name} {{\n interface eth0\n virtual_router_id {id}\n priority {priority}\n advert_int 0.5\n\
             virtual_ipaddress {{\n {address}/24\n }}\n}}\n"
        )
    };
    instance("front", 51, VIP) + &instance("back", 52, "10.77.0.101")
}

fn fleet(main: &str) -> String {
    let part = |node: &str, priority| {
        let content = instances(priority);
        format!("[[files]]\nnodes = ['{node}']\npath = '{PART}'\ncontent = '''{content}'''\nreload = ['keepalived']\n")
    };
    format!("{FLEET}[[keepalived]]\ncontent = '''{main}'''\n{}{}", part("lb-1", 200), part("lb-2", 100))
}

#[track_caller]
fn wait_for_states(coordinator: &Coordinator, states: [&str; 2]) {
    wait_for(&format!("`muster vips` to show {states:?}"), || {
        let vips = coordinator.run(&["vips", "--json"]).json();
        let peers = vips[0]["peers"].as_array().cloned().unwrap_or_default();
        peers.iter().map(|peer| peer["state"].as_str().unwrap()).eq(states)
    });
}

/// Holds the package manager's lock until the agent has run into it.
const OTHER_APT: &str = r#"
    systemd-run --unit other-apt -p Type=notify -p NotifyAccess=all python3 -c "import fcntl, os, time
lock = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(lock, fcntl.LOCK_EX); os.system('systemd-notify --ready')
while not os.path.exists('/run/apt-tried'): time.sleep(0.1)
time.sleep(3)"
    printf '#!/bin/sh\ntouch /run/apt-tried\nexec /usr/bin/apt-get "$@"\n' >/usr/local/bin/apt-get; chmod +x /usr/local/bin/apt-get
"#;

#[test]
fn a_running_keepalived_is_adopted_a_missing_one_installed_and_both_are_followed_and_given_back() {
    let lab = Lab::start(2);
    let (adopted, bare, coordinator) = (lab.host(1), lab.host(2), lab.coordinator(&Build::current()));
    adopted.write(CONFIG, MAIN);
    adopted.write(PART, instances(200));
    adopted.sh("systemctl enable --now keepalived");
    wait_for("the hand-written config to hold the VIP", || adopted.holds(VIP));
    let pid = adopted.property("keepalived", "MainPID");
    let reloads = || adopted.journal("keepalived").matches("Reloaded keepalived").count();
    uninstall(bare, "keepalived");
    bare.sh(OTHER_APT);

    coordinator.apply(&fleet(MAIN));
    join(&coordinator, adopted, "lb-1");
    join(&coordinator, bare, "lb-2");
    wait_for_states(&coordinator, ["master", "backup"]);
    assert_eq!((reloads(), bare.sh("systemctl is-enabled keepalived").as_str()), (0, "enabled"));
    assert!(
        !coordinator.show("lb-1")["facts"]["addresses"].as_array().unwrap().iter().any(|address| address["ip"] == VIP)
    );

    let typo = MAIN.replace("vrrp_version", "vrrp_verison");
    coordinator.try_apply(&fleet(&typo), &[]).fails(1).says("Unknown keyword 'vrrp_verison'");
    assert_eq!([adopted.read(CONFIG).unwrap(), bare.read(CONFIG).unwrap()], [MAIN, MAIN]);
    let changed = format!("# changed\n{MAIN}");
    coordinator.apply(&fleet(&changed));
    assert_eq!((adopted.read(CONFIG).unwrap(), reloads()), (changed, 1));

    // No address moves in the first of these.
    bare.sh("echo 1 >/run/drain");
    wait_for_states(&coordinator, ["master", "fault"]);
    bare.sh("systemctl stop muster-agent; echo 0 >/run/drain; systemctl start muster-agent");
    wait_for_states(&coordinator, ["master", "backup"]);
    bare.sh("systemctl stop keepalived");
    wait_for("keepalived to be started again", || bare.is_active("keepalived"));
    assert!(!adopted.journal("keepalived").split_once("MASTER STATE").unwrap().1.contains("BACKUP STATE"));
    adopted.sh("echo 1 >/run/drain");
    wait_for_states(&coordinator, ["fault", "master"]);
    adopted.sh("echo 0 >/run/drain");
    wait_for_states(&coordinator, ["master", "backup"]);
    bare.sh("/root/muster-agent pause --for 1h; systemctl stop keepalived");
    wait_for_states(&coordinator, ["master", "stopped"]);
    bare.sh("/root/muster-agent resume");
    wait_for_states(&coordinator, ["master", "backup"]);

    coordinator.apply(FLEET);
    assert_eq!([adopted.read(CONFIG).unwrap(), adopted.property("keepalived", "MainPID")], [MAIN, &pid]);
    assert!(adopted.holds(VIP) && adopted.run("systemctl is-enabled keepalived").succeeded());
    assert!(!bare.is_active("keepalived") && !bare.run("systemctl is-enabled keepalived").succeeded());
    assert!(!bare.exists(CONFIG) && !bare.exists(PART));
}
