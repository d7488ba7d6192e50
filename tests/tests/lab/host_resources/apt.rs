//! A bare machine gets every kind in one pass, and gives all of it back.

use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, wait_for};

use super::repository::Repository;
use super::{fleet, join};

const UNIT: &str = "[Service]\nExecStart=/usr/bin/app\n[Install]\nWantedBy=multi-user.target\n";
/// Notes what it found at each start.
const APP: &str = "#!/bin/sh
echo $(cat /etc/app.conf /proc/sys/net/core/somaxconn; nft list tables) >>/var/log/app
exec sleep infinity\n";
/// As Debian's do, it enables and starts the service.
const POSTINST: &str = "#!/bin/sh -e\nid app || useradd app\nsystemctl daemon-reload\nsystemctl enable --now app\n";
const SLOW: &str = "#!/bin/sh -e
touch /run/begun; while test -e /run/hang; do echo waiting; sleep 0.1; done; echo once >>/var/log/slow\n";

fn stock(repository: &Repository<'_>) {
    let app = [
        ("lib/systemd/system/app.service", UNIT),
        ("usr/bin/app", APP),
        ("usr/bin/app-check", "#!/bin/sh\ngrep -q ours $1\n"),
        ("etc/app.conf", "packaged\n"),
        ("DEBIAN/conffiles", "/etc/app.conf\n"),
        ("DEBIAN/postinst", POSTINST),
    ];
    repository.add("app", "1", "Depends: app-data", &app);
    repository.add("app-data", "1", "Depends: app", &[]);
    for version in ["1", "2"] {
        repository.add("pinned", version, "", &[("etc/pinned", version), ("DEBIAN/conffiles", "/etc/pinned\n")]);
    }
    repository.add("tool", "1", "Provides: any-tool", &[]);
    repository.add("slow", "1", "", &[("DEBIAN/postinst", SLOW)]);
    repository.add("nftables", "9", "", &[("DEBIAN/postinst", "#!/bin/sh\ncp /opt/nft /usr/sbin\n")]);
    repository.add("fan", "1", "Depends: library", &[]);
    ["library", "theirs", "unwanted"].into_iter().for_each(|name| repository.add(name, "1", "", &[]));
}

/// Those of the repository, with a `!` for one that is held.
fn installed(host: &Host) -> String {
    let listing = host.sh("dpkg-query -Wf '${Maintainer} ${db:Status-Abbrev}${Package}=${Version}\n'");
    let name = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        ["lab", "ii", name] => Some(name.to_owned()),
        ["lab", "hi", name] => Some(format!("{name}!")),
        _ => None,
    };
    listing.lines().filter_map(name).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_bare_machine_converges_in_one_pass_and_only_what_muster_brought_goes_again() {
    let lab = Lab::start(1);
    let (coordinator, host, repository) = (lab.coordinator(&Build::current()), lab.host(1), Repository::serve(&lab));
    stock(&repository);
    host.sh(&format!(
        "cd /etc/apt; rm -f sources.list.d/*; echo '{}' >sources.list; apt-get update; apt-get install -y theirs unwanted pinned
         : >sources.list; rm /var/lib/apt/lists/10.*; echo edited >/etc/pinned; cp /usr/sbin/nft /opt; dpkg --purge nftables
         echo 123 >/proc/sys/net/core/somaxconn",
        repository.source()
    ));
    let with = |pool: &str, packages: &str| {
        fleet(&format!(
            "{pool}
             [[services]]\nname = 'app'
             [[firewall]]\nport = 80
             [[sysctls]]\nname = 'net.core.somaxconn'\nvalue = 777
             [[files]]\npath = '/etc/app.conf'\ncontent = 'ours '\nowner = 'app'\nrestart = 'app'
             validate = ['app-check', '{{path}}']
             [[packages]]\nname = 'unwanted'\nstate = 'absent'
             [[packages]]\nnames = ['app', {packages}]
             [[files]]\npath = '/etc/apt/sources.list.d/lab.list'\ncontent = '{}'\nbefore = 'packages'",
            repository.source()
        ))
    };
    let first = "'any-tool', 'library', 'pinned=1', 'theirs'";

    coordinator.apply(&with("enforce = false", first));
    join(&coordinator, host, "web");
    let told = ["any-tool is not installed", "pinned is 2, not 1", "no unit app.service", "\"123\", not", "not loaded"];
    wait_for("each difference to be told", || {
        let shown = coordinator.run(&["node", "show", "web-1"]).stdout;
        told.iter().all(|difference| shown.contains(difference))
    });
    assert_eq!(installed(host), "pinned=2 theirs=1 unwanted=1");

    // dpkg was cut off, and another program holds the lock of the lists until the agent has run into it.
    host.write("/var/lib/dpkg/updates/0000", "");
    host.write(
        "/opt/lock",
        "import fcntl, time\nfcntl.lockf(f := open('/var/lib/apt/lists/lock', 'w'), fcntl.LOCK_EX)\ntime.sleep(999)",
    );
    host.write(
        "/usr/local/bin/apt-get",
        "#!/bin/sh\n/usr/bin/apt-get \"$@\" && exit\ntest $1 != update || systemctl stop lock\nexit 100\n",
    );
    host.sh("chmod +x /usr/local/bin/apt-get; systemd-run --unit lock python3 /opt/lock");
    wait_for("the lock to be held", || !host.run("/usr/bin/apt-get update").succeeded());
    let plan = coordinator.apply(&with("", first));
    assert!(plan.contains("cannot be undone") && plan.contains("+    tcp dport 80 accept"), "{plan}");
    assert!(!host.is_active("lock"));
    assert_eq!(installed(host), "app=1 app-data=1 library=1 nftables=9 pinned=1! theirs=1 tool=1");
    assert_eq!(
        host.sh("cat /var/log/app /etc/pinned; stat -c %U /etc/app.conf"),
        "ours 777 table inet muster\nedited\napp"
    );

    // Nothing is removed for another's sake, and a failure says what it holds up.
    host.sh("apt-get install -y fan");
    let failing = with("", "'pinned=1', 'theirs'")
        + "\n[[packages]]\nname = 'library'\nstate = 'absent'\n[[sysctls]]\nvalues = { net.ipv4.ip_default_ttl = 99 }";
    coordinator.try_apply(&failing, &[]).fails(1).says("that would remove fan");
    assert_eq!(host.sh("cat /proc/sys/net/ipv4/ip_default_ttl"), "64");

    // A transaction runs to its end without the agent, and the next agent knows whose the package is.
    host.sh("touch /run/hang");
    coordinator.try_apply(&with("", "'pinned=2', 'theirs', 'slow'"), &["--wait", "none"]).ok();
    wait_for("the package to hang", || host.exists("/run/begun"));
    host.sh("systemctl restart muster-agent; rm /run/hang");
    wait_for("the packages", || {
        installed(host) == "app=1 app-data=1 fan=1 library=1 nftables=9 pinned=2! slow=1 theirs=1"
    });
    coordinator.wait_until_converged(1);
    assert_eq!(host.sh("cat /var/log/slow; grep -c . /var/log/app"), "once\n1");

    coordinator.apply(&fleet(""));
    assert_eq!(installed(host), "fan=1 library=1 nftables=9 pinned=2 theirs=1");
    let left = "cat /etc/app.conf /proc/sys/net/core/somaxconn; nft list tables; ls /etc/apt/sources.list.d
        find /etc /run/systemd/system -name '*muster*' ! -name 'muster-agent*'; pgrep -x sleep || :";
    assert_eq!(host.sh(left), "packaged\n123");
}
