//! A real machine's journal and reboot, and its first boot with Muster's user data.

use muster::bootstrap::{Sha256, user_data};
use muster_shared::token::JoinToken;
use muster_shared::wire::Message;
use muster_tests::lab::{CONTROL, CONTROL_V6, COORDINATOR_PORT, Lab};
use muster_tests::{Build, StandIn, run_with_input, wait_for};

/// Its only data source is a directory, so it never looks for a metadata service.
const CLOUD_CONFIG: &str = "\
datasource_list: [NoCloud]
network: {config: disabled}
cloud_init_modules: [write_files]
cloud_final_modules: [scripts-user]
system_info: {distro: debian}
";
const CLOUD_INIT_UNIT: &str = "\
[Unit]
After=network.target
[Install]
WantedBy=multi-user.target
[Service]
Type=oneshot
ExecStart=cloud-init init --local
ExecStart=cloud-init init
ExecStart=cloud-init modules --mode final
";
const MULTIPART: &str = "\
Content-Type: multipart/mixed; boundary=\"b\"
MIME-Version: 1.0

--b
Content-Type: text/x-shellscript

#!/bin/sh
echo nested >/root/own
--b--
";

#[test]
fn user_data_boots_a_host_into_the_fleet_beside_the_pools_own_and_its_journal_can_be_read() {
    let (lab, build) = (Lab::start(1), Build::current());
    let (coordinator, host) = (lab.coordinator(&build), lab.host(1));
    let fleet = "name = 'test'\n[pools.web]\n[[files]]\npath = '/etc/motd'\ncontent = 'private'\n";
    coordinator.apply(&format!("{fleet}[agent]\nexec = false"));
    let sum = Sha256::of(&std::fs::read(build.agent()).unwrap());
    let agents = [(std::env::consts::ARCH, sum), ("other", Sha256::of(b""))];
    let agents = agents.map(|(arch, sum)| (arch.parse().unwrap(), sum)).into();
    let mut token: JoinToken = coordinator.join_token("web", &["--name", "web-1"]).parse().unwrap();
    // The first address leads to something else than the coordinator, and what comes from there must not run.
    token.addresses.insert(0, "127.0.0.1:22".parse().unwrap());

    run_with_input(host.command("tar").args(["-C", "/", "-x"]), crate::hostname::cloud_init()).ok();
    host.write("/etc/cloud/cloud.cfg", CLOUD_CONFIG);
    host.write("/etc/systemd/system/cloud-init.service", CLOUD_INIT_UNIT);
    let seed = |instance: &str, own: &str| {
        host.write("/var/lib/cloud/seed/nocloud/meta-data", format!("instance-id: {instance}\n"));
        host.write("/var/lib/cloud/seed/nocloud/user-data", user_data(&token, &agents, Some(own)).unwrap());
    };
    seed("one", "#cloud-config\nwrite_files: [{path: /root/own, content: Zürich}]\n");
    host.sh("systemctl enable cloud-init");
    host.reboot();
    coordinator.wait_for_node("web-1", "join and converge", |node| node.online && node.converged);
    assert_eq!(host.read("/root/own").unwrap(), "Zürich");
    wait_for("cloud-init to end", || host.property("cloud-init", "ActiveState") == "inactive");
    for (instance, own) in [("nested", MULTIPART), ("script", "#!/bin/sh\necho script >/root/own")] {
        seed(instance, own);
        host.sh("rm -r /usr/local/bin/muster-agent /run/cloud-init; systemctl start cloud-init");
        assert_eq!(host.sh("cat /root/own; ls /usr/local/bin"), format!("{instance}\nmuster-agent"));
    }

    // A machine without curl, over IPv6.
    token.addresses[1] = format!("[{CONTROL_V6}]:{COORDINATOR_PORT}").parse().unwrap();
    token.addresses.truncate(2);
    host.write("/root/join", user_data(&token, &agents, None).unwrap());
    for gone in ["curl", "python3"] {
        let ran = host.run(&format!("rm /usr/bin/{gone}; sh /root/join"));
        ran.fails(0).says("no agent with the right hash came from 127.0.0.1:22").says("as web-1 of fleet test");
    }
    host.without_libgcc(|| host.run("sh /root/join")).fails(1).says("cannot run here").says("libgcc_s.so.1");
    host.run("ls -d /var/lib/muster-join.*").fails(2);

    let get =
        |paths: &str| lab.sh(&format!("curl -sw ' %{{http_code}}' 'http://{CONTROL}:{COORDINATOR_PORT}/{paths}'"));
    let private = format!("agent/{{{},{}}}", Sha256::of(b"private"), muster_shared::blob::Hash::of(b"private"));
    assert_eq!(get(&private), " 404 404");
    assert!(get("[1-60]").contains("429"));

    host.sh("systemd-run --wait --unit said printf 'one\\ntwo\\nthree\\n'");
    let logs = |options: &[&str]| coordinator.run(&[&["node", "logs", "web-1"], options].concat()).ok();
    wait_for("the unit's lines", || logs(&["--unit", "said"]).contains("]: three"));
    assert!(logs(&["--unit", "muster-agent"]).contains("connected to") && !logs(&["-u", "said"]).contains("connected"));
    assert_eq!(logs(&["-n", "2"]).lines().count(), 2);
}

#[test]
fn an_order_to_reboot_is_followed_once_and_never_under_root() {
    let lab = Lab::start(1);
    let host = lab.host(1);
    let [real, confined] = [(); 2].map(|()| lab.inside(|| StandIn::start_on(CONTROL.parse().unwrap())));
    host.upload(&Build::current().agent(), "/root/muster-agent");
    host.sh(&format!("MUSTER_JOIN={} /root/muster-agent install", real.token.reveal()));
    host.sh(&format!(
        "systemd-run --unit confined -E MUSTER_JOIN={} muster-agent run --root /srv",
        confined.token.reveal()
    ));
    let boot_id = || host.sh("cat /proc/sys/kernel/random/boot_id");
    let (first, order) = (boot_id(), Message::Reboot(boot_id()).encode().unwrap());

    confined.wait_for("the first status", |heard| !heard.statuses.is_empty());
    confined.send(order.clone());
    wait_for("the refusal", || host.journal("confined").contains("because this agent runs under --root"));
    assert_eq!(boot_id(), first);

    real.send(order.clone());
    real.wait_for("the machine to come back", |heard| heard.greetings.len() == 2);
    let second = boot_id();
    assert_ne!(second, first);
    real.send(order);
    wait_for("the refusal", || host.journal("muster-agent").contains("meant for an earlier boot"));
    assert_eq!(boot_id(), second);
}
