//! `[vips.NAME]` and its services.

use super::shapes::*;

pub fn tables() -> Tables {
    let vip = [
        required("pool", name(), "Up to five of its nodes are the peers."),
        key("address", some(text()), "One like \"192.0.2.100/24\", or several that move together."),
        key("kind", words(["lan", "floating", "alias"]), "How the address moves. Required in a cloud.").or("lan"),
        key("adopt", text(), "The name or address of a floating IP that you have."),
        key("interface", text(), "By default, the one whose network has the address."),
        key("router_id", number(1..=255), "By default, one that no other VIP of the fleet has."),
        key("advert_interval", duration(), "By default \"100ms\", or \"1s\" with VRRPv2."),
        key("vrrp_version", number(2..=3), "Version 2 has no IPv6.").or(3),
        key("auth_pass", secret(), "VRRPv2 only: text, or { secret = \"name\" }. Eight characters count."),
        key("multicast", flag(), "Adverts go to the VRRP group, and not to each peer.").or(false),
        key("prefer", text(), "A node that takes the VIP back whenever it is healthy."),
        key("track", several(name()), "Names of [[checks]]. A peer on which one fails gives way."),
        key("on_master", command(), "A command for a peer that has taken the VIP."),
        key("on_backup", command(), "A command for a peer that has become a backup."),
        key("services", named(one("vip_service")), "TCP ports whose connections are balanced over nodes, by name."),
    ];
    let version = any_of([flag(), words(["v1", "v2"]), number(1..=2)]);
    let service = [
        required("port", port(), "The TCP port on each of the VIP's addresses."),
        required("backends", one("backends"), "The nodes that get its connections."),
        key("check", one("backend_check"), "How backends are checked; by default, with a connection."),
        key("allow", some(text()), "Source addresses and ranges; by default, anybody."),
        key("proxy_protocol", version, "Speak the PROXY protocol to backends; true is \"v2\".").or(false),
        key("idle_timeout", duration(), "A connection that is silent for so long is closed.").or("1h"),
        key("drain_timeout", duration(), "How long a drain waits for a backend's connections to end.").or("30s"),
        key("on_down", words(["keep", "close"]), "What becomes of a failed backend's connections.").or("keep"),
    ];
    let verify = any_of([flag(), node_path()]);
    let check = [
        key("path", matching("^/"), "Makes it an HTTP GET."),
        key("status", number(100..=599), "The status that passes; by default, 200 to 399."),
        key("port", port(), "If not the backend's own."),
        key("tls", flag(), "Check over TLS.").or(false),
        key("verify", verify, "true for the system's authorities, or the path of a CA file on the peers.").or(false),
        key("host", text(), "The name for the Host header and SNI, which a verified certificate must have."),
        key("interval", duration(), "How often it runs.").or("1s"),
        key("timeout", duration(), "How long one try may take.").or("2s"),
        key("rise", number(1..=1000), "Successes in a row that bring a backend up.").or(2),
        key("fall", number(1..=1000), "Failures in a row that take a backend down.").or(2),
    ];
    vec![
        ("vip", table(vip)),
        ("vip_service", table(service)),
        ("backends", selecting([key("port", port(), "The backends' port, if not the service's.")])),
        ("backend_check", table(check)),
    ]
}
