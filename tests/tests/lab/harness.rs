//! What the other tests rely on.

use std::path::Path;

use muster_tests::lab::{Host, Lab};
use muster_tests::wait_for;

#[test]
fn a_host_behaves_like_a_machine_and_leaves_nothing_behind() {
    let lab = Lab::start(1);
    let host = lab.host(1);
    let answers = |address: &str| lab.run(&format!("timeout 2 bash -c ': </dev/tcp/{address}/22'")).succeeded();
    wait_for("sshd over both IP versions", || answers(&host.address()) && answers(&host.address_v6()));

    host.cut();
    let probe = lab.probe(&format!("{}:22", host.address()));
    assert_eq!(probe.stop().answered, 0);
    host.mend();
    wait_for("the mended cable to work", || answers(&host.address()));

    host.write("/etc/kept/file", "on disk");
    for restart in [Host::reboot, Host::lose_power] {
        host.sh("touch /run/lost; ip address add 10.77.0.100/24 dev eth0");
        assert!(host.holds("10.77.0.100"));
        restart(host);
        assert_eq!(host.read("/etc/kept/file").as_deref(), Some("on disk"));
        assert!(!host.exists("/run/lost") && !host.holds("10.77.0.100"));
        wait_for("sshd after the restart", || answers(&host.address()));
    }

    let (name, key) = (lab.name().to_owned(), lab.key_file());
    drop(lab);
    assert!(!key.parent().unwrap().exists() && !Path::new("/run/netns").join(&name).exists());
    assert!(!std::fs::read_to_string("/proc/self/mounts").unwrap().contains(&name));
}
