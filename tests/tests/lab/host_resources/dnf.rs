//! The real dnf and rpm, on a Debian host that has lost its apt-get.

use muster_tests::Build;
use muster_tests::lab::Lab;

use super::{fleet, join};

const SPEC: &str =
    "Name: pinned\nVersion: %v\nRelease: 1\nSummary: x\nLicense: x\nBuildArch: noarch\n%description\n%files\n";

#[test]
fn dnf_installs_pins_and_removes_only_what_it_may() {
    let lab = Lab::start(1);
    let (coordinator, host) = (lab.coordinator(&Build::current()), lab.host(1));
    let others = [("tool", "Provides: any-tool"), ("library", ""), ("fan", "Requires: library"), ("unwanted", "")];
    let others = others.map(|(name, more)| {
        format!("%package -n {name}\nSummary: x\n{more}\n%description -n {name}\n%files -n {name}\n")
    });
    host.write("/srv/1.spec", SPEC.to_owned() + &others.concat());
    host.write("/srv/2.spec", SPEC);
    host.sh(
        "cd /srv; for v in 1 2; do rpmbuild --quiet -bb -D \"v $v\" -D '_rpmdir /srv' $v.spec; done; createrepo_c -q .
         rpm -i noarch/pinned-2* noarch/unwanted*; rm /usr/bin/apt-get
         printf '[main]\\nenabled=0\\n' >/etc/dnf/plugins/local.conf; echo 12 >/etc/dnf/vars/releasever",
    );
    let installed = || {
        host.sh("echo $(rpm -qa --qf '%{NAME}=%{VERSION}\n' | sort; grep '^[a-z]' /etc/dnf/plugins/versionlock.list)")
    };
    let with = |names: &str| {
        fleet(&format!(
            "[[packages]]\nnames = [{names}]\n[[packages]]\nname = 'unwanted'\nstate = 'absent'
             [[files]]\npath = '/etc/yum.repos.d/lab.repo'\nbefore = 'packages'
             content = \"[lab]\\nname=lab\\nbaseurl=file:///srv\\ngpgcheck=0\\n\""
        ))
    };
    coordinator.apply(&fleet(""));
    join(&coordinator, host, "web");
    coordinator.wait_until_converged(1);

    coordinator.apply(&with("'any-tool', 'library', 'pinned=1'"));
    assert_eq!(installed(), "library=1 pinned=1 tool=1 pinned-0:1-1.*");
    host.sh("rpm -i /srv/noarch/fan*");
    coordinator.apply(&with("'pinned=2-1'"));
    assert_eq!(installed(), "fan=1 library=1 pinned=2 pinned-0:2-1.*");
    coordinator.apply(&fleet(""));
    assert_eq!(installed(), "fan=1 library=1 pinned=2");
}
