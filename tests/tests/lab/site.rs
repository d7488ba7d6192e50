//! What the tests of VIPs share: hosts with a backend each, and what `muster vips` says.

use std::io::{Read, Write};
use std::net::TcpStream;

use muster_tests::lab::{Host, Lab};
use muster_tests::{Coordinator, PATIENCE, wait_for};
use serde_json::Value;

pub const VIP: &str = "10.77.0.100";
pub const FRONT: &str = "10.77.0.100:80";
pub const HEAD: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.lb]\n[pools.web]\n";

pub fn start_backend(host: &Host) {
    host.write("/root/backend.py", include_str!("backend.py"));
    let unit = "[Service]\nType=notify\nNotifyAccess=all\nExecStart=python3 /root/backend.py\n\
                [Install]\nWantedBy=multi-user.target\n";
    host.write("/etc/systemd/system/backend.service", unit);
    host.sh("systemctl enable --now backend");
}

/// Repacks installed packages into an apt repository on the host itself, and then purges them.
pub fn uninstall(host: &Host, packages: &str) {
    host.sh(&format!(
        r#"mkdir -p /srv/repo; cd /srv/repo
        for name in {packages}; do
            mkdir -p ../$name/DEBIAN
            dpkg -L $name | grep -vx '/\.\|/lib' | tar -c --no-recursion -T - 2>/dev/null | tar -x -C ../$name
            dpkg -s $name | sed '/^Status:/d; /^Conffiles:/d; /^ \//d' >../$name/DEBIAN/control
            for part in postinst prerm postrm conffiles; do cp /var/lib/dpkg/info/$name.$part ../$name/DEBIAN/$part; done
            dpkg-deb -Znone -b ../$name $name.deb
            echo "Filename: ./$name.deb\nSize: $(stat -c %s $name.deb)" >>Packages
            {{ echo "SHA256: $(sha256sum $name.deb | cut -d' ' -f1)"; cat ../$name/DEBIAN/control; echo; }} >>Packages
        done
        rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] file:/srv/repo ./' >/etc/apt/sources.list
        dpkg --purge {packages}"#
    ));
}

/// Null if there is no such VIP.
pub fn vip(coordinator: &Coordinator, name: &str) -> Value {
    let all = coordinator.run(&["vips", "--json"]).json();
    all.as_array().unwrap().iter().find(|vip| vip["name"] == name).cloned().unwrap_or_default()
}

/// The states of the peers, in the order of their names.
#[track_caller]
pub fn wait_for_states(coordinator: &Coordinator, name: &str, states: &[&str]) {
    wait_for(&format!("the peers of {name} to be {states:?}"), || {
        let mut peers = vip(coordinator, name)["peers"].as_array().cloned().unwrap_or_default();
        peers.sort_by_key(|peer| peer["node"].to_string());
        peers.iter().map(|peer| &peer["state"]).eq(states)
    });
}

/// Until the backends of a service of `front` that are up are exactly these.
#[track_caller]
pub fn wait_for_backends(coordinator: &Coordinator, service: &str, nodes: &[&str]) {
    wait_for(&format!("{service} to have {nodes:?} up"), || {
        let services = vip(coordinator, "front")["services"].as_array().cloned().unwrap_or_default();
        let backends = services.iter().filter(|found| found["name"] == service);
        let backends: Vec<_> = backends.flat_map(|found| found["backends"].as_array().unwrap()).collect();
        let mut up: Vec<_> =
            backends.iter().filter(|it| it["up"] == true).map(|it| it["node"].as_str().unwrap()).collect();
        up.sort();
        !backends.is_empty() && backends.iter().all(|backend| !backend["up"].is_null()) && up == nodes
    });
}

/// Until keepalived has nothing against the host: it has started, and what it tracks is well.
#[track_caller]
pub fn wait_until_fit(host: &Host) {
    wait_for("the host to be fit", || {
        let files =
            "cd /run/muster-vrrp; test -e muster.holder.front; ! grep -s '[1-9]' muster.un* muster.stalled | grep .";
        host.run(&format!("test $(ps -o etimes= -p $(systemctl show -P MainPID keepalived)) -ge 2; {files}"))
            .succeeded()
    });
}

/// A request that has begun, and that ends when the test says so.
pub struct LongRequest(TcpStream);

impl LongRequest {
    pub fn begin(lab: &Lab, address: &str) -> Self {
        let mut stream = lab.inside(|| TcpStream::connect(address).unwrap());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"GET / HTTP/1.0\r\n").unwrap();
        Self(stream)
    }

    /// Gives the body.
    #[track_caller]
    pub fn finish(mut self) -> String {
        let mut answer = String::new();
        self.0.write_all(b"\r\n").and_then(|()| self.0.read_to_string(&mut answer)).unwrap();
        answer.split_once("\r\n\r\n").expect("the connection was closed").1.trim().to_owned()
    }

    #[track_caller]
    pub fn wait_until_closed(mut self) {
        let read = self.0.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "it stayed open: {read:?}");
    }
}
