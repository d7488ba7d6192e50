//! The config of Muster's own HAProxy on one node.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use muster_shared::names::{Name, NodeId};

use crate::fleet::vip::{Service, Verify};

const DEFAULTS: &str = "\
defaults
    mode tcp
    balance leastconn
    option allbackups
    option redispatch 1
    retries 3
    timeout connect 2s
    load-server-state-from-file global
";

/// One service of one VIP.
pub struct Listener<'a> {
    pub vip: &'a Name,
    pub name: &'a Name,
    pub addresses: Vec<IpAddr>,
    pub service: &'a Service,
    /// In a stable order. There may be none.
    pub backends: Vec<Backend>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Backend {
    pub id: NodeId,
    pub name: muster_shared::names::Hostname,
    pub address: IpAddr,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Serving,
    /// Muster is draining it by itself. It gets new connections only while no other backend is up.
    LastResort,
    /// Somebody drained it. It gets no new connection, keeps those that it has, and is still checked.
    Out,
}

pub fn config(listeners: &[Listener<'_>]) -> String {
    let section = |listener: &Listener<'_>| {
        format!("\nlisten {}:{}\n    {}\n", listener.vip, listener.name, listener.lines().join("\n    "))
    };
    [DEFAULTS.to_owned()].into_iter().chain(listeners.iter().map(section)).collect()
}

impl Listener<'_> {
    fn lines(&self) -> Vec<String> {
        let Service { port, check, allow, idle_timeout, .. } = self.service;
        // `transparent` lets a backup bind an address that it does not hold.
        let bind = |address: &IpAddr| format!("bind {} transparent", SocketAddr::new(*address, *port));
        let mut lines: Vec<_> = self.addresses.iter().map(bind).collect();
        for (what, timeout) in [("client", idle_timeout), ("server", idle_timeout), ("check", &check.timeout)] {
            lines.push(format!("timeout {what} {}", millis(*timeout)));
        }
        lines.extend(allow.iter().map(|range| format!("acl allowed src {}", range.trunc())));
        lines.extend((!allow.is_empty()).then(|| "tcp-request connection reject unless allowed".to_owned()));
        // A change that replaces every backend leaves none up until their first checks are in. Clients wait that out.
        let patience = ["inspect-delay 1s", "content accept if { nbsrv gt 0 }", "content accept if WAIT_END"];
        lines.extend(patience.map(|rule| format!("tcp-request {rule}")));
        if let Some(path) = &check.path {
            let host = check.host.as_ref().map(|host| format!(" ver HTTP/1.1 hdr Host {}", word(host)));
            let status = check.status.map_or("200-399".to_owned(), |status| status.to_string());
            lines.push("option httpchk".to_owned());
            lines.push(format!("http-check send meth GET uri {}{}", word(path), host.unwrap_or_default()));
            lines.push(format!("http-check expect status {status}"));
        }
        lines.push(format!("default-server {}", self.server_options().join(" ")));
        lines.extend(self.backends.iter().map(|backend| {
            // Its address is its name too, so that what is known of one never passes to another.
            let address = SocketAddr::new(backend.address, self.service.backend_port);
            let role = match backend.role {
                Role::Serving => "",
                Role::LastResort => " backup",
                Role::Out => " weight 0",
            };
            format!("server {} {address}{role} # {}", address.to_string().replace(['[', ']'], ""), backend.name)
        }));
        lines
    }

    fn server_options(&self) -> Vec<String> {
        let Service { check, backend_port, proxy_protocol, closes_on_down, .. } = self.service;
        let mut options =
            vec![format!("check inter {} rise {} fall {}", millis(check.interval), check.rise, check.fall)];
        let other_port = check.port.filter(|port| port != backend_port);
        options.extend(other_port.map(|port| format!("port {port}")));
        if check.tls {
            let host = check.host.as_deref().map(word);
            let authorities = check.verify.as_ref().map(|verify| match verify {
                Verify::System => "@system-ca".to_owned(),
                Verify::CaFile(path) => word(path.as_str()),
            });
            options.push("check-ssl".to_owned());
            options.extend(host.iter().map(|host| format!("check-sni {host}")));
            options.extend(host.iter().filter(|_| authorities.is_some()).map(|host| format!("verifyhost {host}")));
            options.push(authorities.map_or("verify none".into(), |file| format!("verify required ca-file {file}")));
        }
        if let Some(version) = proxy_protocol {
            options.push(if *version == 1 { "send-proxy" } else { "send-proxy-v2" }.to_owned());
            options.extend(other_port.is_none().then(|| "check-send-proxy".to_owned()));
        }
        options.extend(closes_on_down.then(|| "on-marked-down shutdown-sessions".to_owned()));
        options
    }
}

/// Within what HAProxy's timers hold. To them, 0 means never.
fn millis(duration: Duration) -> String {
    format!("{}ms", duration.as_millis().clamp(1, i32::MAX as u128))
}

/// One word of a line, whatever is in it.
fn word(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !br##"#"'\$"##.contains(&byte);
    text.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("\\x{byte:02x}") }).collect()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::fleet::vip::BackendCheck;

    pub fn service() -> Service {
        let second = Duration::from_secs(1);
        let check = BackendCheck {
            port: Some(8008),
            path: Some("/a#b'$c".into()),
            status: None,
            host: Some("db.example".into()),
            tls: true,
            verify: Some(Verify::CaFile("/etc/our ca.pem".parse().unwrap())),
            interval: second,
            timeout: second,
            rise: 2,
            fall: 3,
        };
        Service {
            port: 443,
            backends: Default::default(),
            backend_port: 8443,
            check,
            allow: vec!["192.0.2.7/24".parse().unwrap()],
            proxy_protocol: Some(2),
            idle_timeout: second * 86_400 * 365,
            drain_timeout: second,
            closes_on_down: true,
        }
    }

    #[test]
    fn a_users_text_stays_one_word_and_a_check_on_another_port_gets_no_proxy_header() {
        let (name, service) = ("db".parse().unwrap(), service());
        let address = "2001:db8::1".parse().unwrap();
        let backend =
            Backend { id: "abcdefabcdef".parse().unwrap(), name: "db-1".parse().unwrap(), address, role: Role::Out };
        let listener =
            Listener { vip: &name, name: &name, addresses: vec![address], service: &service, backends: vec![backend] };
        let text = config(&[listener]);
        for line in [
            "bind [2001:db8::1]:443 transparent",
            "timeout client 2147483647ms",
            "acl allowed src 192.0.2.0/24",
            r"http-check send meth GET uri /a\x23b\x27\x24c ver HTTP/1.1 hdr Host db.example",
            "default-server check inter 1000ms rise 2 fall 3 port 8008 check-ssl check-sni db.example verifyhost db.example \
             verify required ca-file /etc/our\\x20ca.pem send-proxy-v2 on-marked-down shutdown-sessions",
            "server 2001:db8::1:8443 [2001:db8::1]:8443 weight 0 # db-1",
        ] {
            assert!(text.lines().any(|found| found.trim() == line), "{line} is not in {text}");
        }
    }
}
