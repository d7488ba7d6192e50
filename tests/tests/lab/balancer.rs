//! Muster's own HAProxy.

use std::time::Duration;

use muster_tests::lab::{CONTROL, Lab, Pace};
use muster_tests::{Build, holds_for, wait_for};

use crate::site::{FRONT, HEAD, LongRequest, VIP, start_backend, vip, wait_for_backends};

const UNIT: &str = "muster-balancer";
const USERS_OWN: &str = "frontend own\n mode http\n timeout client 5s\n bind :9000\n http-request return status 200\n";

/// `api` is checked as a Kubernetes API would be, and `db` as Patroni is.
fn fleet(idle_seconds: u32, more: &str) -> String {
    let service = |name: &str, port: u16, backend: u16, check: &str| {
        format!(
            "[vips.front.services.{name}]\nport = {port}\nbackends = {{ pools = ['web'], port = {backend} }}\n\
             idle_timeout = '{idle_seconds}s'\ncheck = {{ interval = '500ms', timeout = '10s', {check} }}\n"
        )
    };
    let tls = "path = '/unless/sick', tls = true, verify = '/root/ca.pem', host =";
    [
        format!("{HEAD}[vips.front]\npool = 'lb'\naddress = '{VIP}/24'\n"),
        service("web", 80, 8080, "path = '/unless/sick'"),
        service("api", 6443, 8443, &format!("{tls} 'api.test'")),
        service("impostor", 6444, 8443, &format!("{tls} 'other.test'")),
        service("db", 5432, 8080, "port = 8443, tls = true, path = '/if/primary', status = 200")
            + "on_down = 'close'\n",
        service("proxied", 81, 8081, "path = '/'") + &format!("proxy_protocol = true\nallow = ['{CONTROL}']\n"),
        more.to_owned(),
    ]
    .concat()
}

#[test]
fn backends_follow_their_pool_and_their_checks_and_no_change_drops_a_connection() {
    let lab = Lab::start(3);
    let (lb, one, two, coordinator) = (lab.host(1), lab.host(2), lab.host(3), lab.coordinator(&Build::current()));
    let key = rcgen::generate_simple_self_signed(["api.test".to_owned()]).unwrap();
    lb.write("/root/ca.pem", pem("CERTIFICATE", key.cert.der()));
    for host in [one, two] {
        host.write(
            "/root/backend.pem",
            pem("CERTIFICATE", key.cert.der()) + &pem("PRIVATE KEY", &key.signing_key.serialize_der()),
        );
        start_backend(host);
    }
    one.sh("touch /run/primary");
    lb.write("/etc/haproxy/haproxy.cfg", USERS_OWN);
    lb.sh("systemctl start haproxy");
    let users_own = || {
        lb.sh("curl -sf localhost:9000; pgrep -P $(systemctl show -P MainPID haproxy); cat /etc/haproxy/haproxy.cfg")
    };
    let before = users_own();

    coordinator.apply(&fleet(600, ""));
    lb.join(&coordinator, "lb", "lb-1");
    one.join(&coordinator, "web", "web-1");
    wait_for_backends(&coordinator, "web", &["web-1"]);
    let [web, db] = [FRONT, "10.77.0.100:5432"].map(|address| lab.client(address, Pace::PATIENT));
    let _ = (web.take(), db.take());
    let (long, transaction) = (LongRequest::begin(&lab, FRONT), LongRequest::begin(&lab, "10.77.0.100:5432"));

    // A replica joins, and gets nothing from `db` through any number of reloads.
    two.join(&coordinator, "web", "web-2");
    wait_for_backends(&coordinator, "web", &["web-1", "web-2"]);
    (601..604).for_each(|seconds| _ = coordinator.apply(&fleet(seconds, "")));
    lb.sh("systemctl reload muster-balancer");
    assert_eq!((web.unharmed().join(" "), db.unharmed().join(" ")), ("web-1 web-2".into(), "web-1".into()));
    assert!(coordinator.wait_until_converged(3).iter().all(|node| node.healthy));

    // Why the replica is down stays in view while its next check waits for an answer.
    let says_why = || vip(&coordinator, "front")["services"].to_string().contains("503");
    wait_for("the replica's status to be shown", says_why);
    two.sh("touch /run/slow");
    holds_for(Duration::from_secs(2), "the replica's status is shown", says_why);
    two.sh("rm /run/slow");

    wait_for_backends(&coordinator, "api", &["web-1", "web-2"]);
    wait_for_backends(&coordinator, "impostor", &[]);
    lb.sh(&format!("curl -sf --cacert /root/ca.pem --resolve api.test:6443:{VIP} https://api.test:6443"));
    assert_eq!(LongRequest::begin(&lab, "10.77.0.100:81").finish(), CONTROL);
    assert!(one.run(&format!("curl -s {VIP}")).succeeded() && !one.run(&format!("curl -s {VIP}:81")).succeeded());

    // A switchover closes what a replaced worker still has open to the old primary, and only that.
    one.sh("rm /run/primary");
    two.sh("touch /run/primary");
    transaction.wait_until_closed();
    wait_for_backends(&coordinator, "db", &["web-2"]);
    assert_eq!(long.finish(), "web-1");

    one.sh("touch /run/sick");
    two.sh("systemctl stop muster-agent");
    wait_for_backends(&coordinator, "web", &["web-2"]);
    coordinator.wait_for_node("web-2", "be offline", |node| !node.online);
    let _ = (web.unharmed(), db.take());
    assert_eq!((web.unharmed(), db.unharmed()), (vec!["web-2".into()], vec!["web-2".into()]));
    two.sh("systemctl start muster-agent");
    one.sh("rm /run/sick");

    let taken = "[vips.front.services.ssh]\nport = 22\nbackends = { pools = ['web'], port = 8080 }\n";
    coordinator.try_apply(&fleet(603, taken), &[]).fails(1).says("another program listens on port 22");
    coordinator.apply(&fleet(603, ""));
    web.unharmed();

    // With no agent, too, a new HAProxy sends nothing to a backend that it has not checked.
    lb.sh("systemctl stop muster-agent; systemctl restart muster-balancer");
    assert_eq!(db.take().answers.into_keys().collect::<Vec<_>>(), ["web-2"]);
    lb.sh("systemctl start muster-agent");
    wait_for_backends(&coordinator, "web", &["web-1", "web-2"]);
    web.take();

    coordinator.run(&["node", "remove", "web-1"]).ok();
    wait_for_backends(&coordinator, "web", &["web-2"]);
    wait_for("web-1 to get no more", || web.unharmed() == ["web-2"]);

    let probe = lab.probe(&format!("{VIP}:22"));
    coordinator.apply(&format!("{HEAD}[vips.front]\npool = 'lb'\naddress = '{VIP}/24'\n"));
    let left = lb.sh("find /etc /run -name '*muster-balancer*' -o -name muster.unbalanced -o -name muster.stalled");
    assert_eq!((left.as_str(), lb.is_active(UNIT), probe.stop().failed), ("", false, 0));
    assert_eq!(users_own(), before);
}

fn pem(label: &str, der: &[u8]) -> String {
    use base64::Engine;
    format!(
        "-----BEGIN {label}-----\n{}\n-----END {label}-----\n",
        base64::engine::general_purpose::STANDARD.encode(der)
    )
}
