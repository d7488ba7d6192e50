//! The hostname, against everything else that wants to set it.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, run, run_with_input, wait_for};

use crate::files::{FLEET, join};

/// Its only data source is a directory, so it never looks for a metadata service.
const CLOUD_CONFIG: &str = "\
datasource_list: [NoCloud]
network: {config: disabled}
preserve_hostname: false
manage_etc_hosts: true
cloud_init_modules: [set_hostname, update_hostname, update_etc_hosts]
system_info: {distro: debian}
";

/// Debian's cloud-init, unpacked once for each machine. No other test wants it in the lab's image.
pub fn cloud_init() -> Vec<u8> {
    let archive = Path::new("/var/cache/muster-lab/cloud-init.tar");
    let lock = File::create(archive.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !archive.exists() {
        let scratch = tempfile::tempdir_in(archive.parent().unwrap()).unwrap();
        let script = "unshare --mount mmdebstrap --quiet --variant=extract --include=cloud-init bookworm tree
                      tar -C tree -cf draft usr/bin/cloud-init usr/lib/python3/dist-packages etc/cloud/templates
                      mv draft \"$0\"";
        run(Command::new("sh").args(["-ec", script]).arg(archive).current_dir(&scratch)).ok();
    }
    fs::read(archive).unwrap()
}

fn install_cloud_init(host: &Host) {
    run_with_input(host.command("tar").args(["-C", "/", "-x"]), cloud_init()).ok();
    host.write("/etc/cloud/cloud.cfg", CLOUD_CONFIG);
    host.write("/var/lib/cloud/seed/nocloud/user-data", "#cloud-config\n{}\n");
    host.write("/var/lib/cloud/seed/nocloud/meta-data", "instance-id: one\nlocal-hostname: from-cloud\n");
    host.write(
        "/etc/systemd/system/cloud-init.service",
        "[Unit]\nBefore=ssh.service muster-agent.service\n[Install]\nWantedBy=multi-user.target\n\
         [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=cloud-init init --local\nExecStart=cloud-init init\n",
    );
    host.sh("mkdir /etc/cloud/cloud.cfg.d; systemctl enable --now cloud-init");
}

#[test]
fn a_name_holds_against_cloud_init_and_hostnamed_and_the_old_one_comes_back() {
    let lab = Lab::start(1);
    let (host, coordinator) = (lab.host(1), lab.coordinator(&Build::current()));
    install_cloud_init(host);
    assert_eq!(host.hostname(), "from-cloud");
    let hosts = host.read("/etc/hosts").unwrap();

    coordinator.apply(&format!("domain = 'lab.test'\n{FLEET}"));
    join(&coordinator, host, "lb-1");
    let names = || host.sh("echo $(hostname) $(hostname -f) $(cat /etc/hostname) $(hostnamectl --static)");
    assert_eq!(names(), "lb-1 lb-1.lab.test lb-1 lb-1");
    assert_eq!(host.run("grep -v 'set by Muster' /etc/hosts").stdout, hosts);

    for meddling in ["hostname by-dhcp", "hostnamectl set-hostname by-hand", "sed -i /Muster/d /etc/hosts"] {
        host.sh(meddling);
        let script = "echo $(hostname) $(hostname -f) $(cat /etc/hostname)";
        wait_for(&format!("{meddling} to be undone"), || host.run(script).stdout.trim() == "lb-1 lb-1.lab.test lb-1");
    }

    // With no agent to repair anything, and a new instance ID, on which cloud-init does everything again.
    host.sh("systemctl disable muster-agent; sed -i s/one/two/ /var/lib/cloud/seed/nocloud/meta-data");
    host.reboot();
    assert_eq!(host.sh("cat /var/lib/cloud/data/instance-id"), "two");
    assert_eq!(names(), "lb-1 lb-1.lab.test lb-1 lb-1");

    coordinator.wait_for_node("lb-1", "be missed", |node| !node.online);
    host.sh("systemctl enable --now muster-agent");
    coordinator.wait_until_converged(1);
    host.sh("/root/muster-agent uninstall");
    assert_eq!([host.hostname(), host.read("/etc/hosts").unwrap()], ["from-cloud", &hosts]);
    assert_eq!(host.sh("cat /etc/hostname; ls /etc/cloud/cloud.cfg.d"), "from-cloud");
}

#[test]
fn a_machine_that_has_its_name_is_not_touched_and_hosts_can_be_a_file_of_the_fleet() {
    let lab = Lab::start(1);
    let (host, coordinator) = (lab.host(1), lab.coordinator(&Build::current()));
    host.sh("mkdir -p /etc/cloud/cloud.cfg.d; echo 127.0.0.1 localhost >/etc/hosts");
    let state = || host.sh("stat -c '%i %z' /etc/hostname /etc/hosts /etc/cloud/cloud.cfg.d");
    let before = state();
    coordinator.apply(FLEET);
    join(&coordinator, host, "unnamed-1");
    assert_eq!(state(), before);

    let named = format!("domain = 'lab.test'\n{FLEET}");
    coordinator.apply(&format!("{named}[[files]]\npath = '/etc/hosts'\ncontent = '127.0.0.1 mine'"));
    assert_eq!(host.read("/etc/hosts").unwrap(), "127.0.0.1 mine");
    coordinator.apply(&named);
    assert_eq!(host.sh("hostname -f"), "unnamed-1.lab.test");
}
