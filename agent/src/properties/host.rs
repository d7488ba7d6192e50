//! All that the agent reads from other programs: keepalived, HAProxy, HTTP servers, apt, rpm, and files in `/etc`.

use std::io::{self, Read, Write};

use muster_shared::report::{VrrpState, VrrpStatus};

use crate::floating::http;
use crate::host::accounts;
use crate::host::packages::{apt, dnf};
use crate::layout::Layout;
use crate::vrrp::balancer::{files, socket};
use crate::vrrp::config::Config;
use crate::vrrp::{dump, fifo};
use crate::{facts, health, resources};

const STATS: &str = "Pid: 7\nUptime_sec: 3\ndescription: abc\n\n\
                     # pxname,svname,scur,status,check_status,check_code,last_chk,check_desc,addr,\n";

pub fn seeds() -> Vec<Vec<u8>> {
    let dump = format!(
        "------< VRRP Topology >------\n VRRP Instance = front\n   VRRP Version = 3\n   State = MASTER\n   \
         Interface = eth0\n   Using src_ip = 192.0.2.1 (from configuration)\n   Virtual Router ID = 51\n   \
         Advert interval = 1 sec\n   Password = hush\n   Preempt = enabled\n   Virtual IP (1):\n     \
         192.0.2.100/24 dev eth0@br0 scope global\n   Unicast Peer :\n     192.0.2.2 min_ttl 0\n   Tracked files :\n     \
         ours, weight 0\n------< VRRP Track files >------\n Track file = ours\n   File = {}\n     front, weight -9\n\
         ------< Interfaces >------\n",
        muster_shared::desired::DRAIN_FILE
    );
    [
        &dump,
        "INSTANCE \"front\" MASTER_RX_LOWER_PRI 245\n",
        "$ID=51\nglobal_defs { vrrp_strict }\ntrack_file t { file \"/run/t\" }\ninclude conf.d/*.conf\n\
         vrrp_instance front\n{\n virtual_router_id ${ID} ! low\n advert_int 0.100\n unicast_peer { 192.0.2.2 }\n \
         authentication { auth_pass hush }\n virtual_ipaddress {\n  192.0.2.100/24 dev eth0\n }\n}\nvirtual_server a 1",
        &format!("{STATS}a:b,one,2,DOWN 1/2,L7STS,503,\"no, \"\"not\"\"\",Wrong status,[::1]:80,\n"),
        "listen front:https\n  bind 192.0.2.100:443 transparent\n",
        "HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 429 No\r\nRetry-After: 7\r\nContent-Length: 4\r\n\r\nBody",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\nB\r\n3\r\nody\r\n0\r\n\r\n",
        "nginx\t1.22.1-9\thold\tinstalled\thttpd (= 1), httpd-cgi\nnginx-0:1.22-9.*\n",
        "Remv a:i386 [1]\nInst b [1] (2 x [all])\nInst c (2 x [all]) []\n",
        "127.0.0.1 localhost\r\n127.0.1.1\told # set by Muster\n192.0.2.1 LB-1 # lb-1.example.net\n::1 localhost",
        "# ours\nID=debian\nVERSION_ID=\"12\"\nPRETTY_NAME='Debian 12'\n",
        "webmaster:x:7:7::/:\nweb:x:4321:1::/:\n",
        "20010db8000000000000000000000002 02 40 00 01 eth0\n",
    ]
    .map(Vec::from)
    .into()
}

pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    keepalived(&text);
    haproxy(&text);
    replies(bytes);
    packages(&text);
    hosts(bytes);
    etc(&text);
}

fn keepalived(text: &str) {
    let dumped = |text: &str| dump::parse(text).map(|all| all.iter().map(|one| one.status()).collect::<Vec<_>>());
    if let Some(instances) = dumped(text) {
        assert!(instances.len() <= text.matches("VRRP Instance = ").count());
        // Whenever it is read while it is being written, it says all or nothing.
        let half = dumped(&text[..text.floor_char_boundary(text.len() * 3 / 4)]);
        assert!(half.is_none_or(|half| half == instances));
    }

    let line = text.lines().next().unwrap_or_default();
    if let Some(fifo::Event::Entered(name, _) | fifo::Event::MastersMet(name)) = fifo::parse(line) {
        assert!(line.starts_with(&format!("INSTANCE \"{name}\" ")));
    }
    let entered = fifo::Event::Entered(line.to_owned(), VrrpState::Backup);
    assert_eq!(fifo::parse(&format!("INSTANCE \"{line}\" BACKUP 100")), Some(entered));

    // Under a root that does not exist, no `include` finds a file.
    let layout = Layout::new(Some("/dev/null/root".into()));
    let declared = |text: &str| -> Vec<VrrpStatus> {
        Config::of(&layout, text.as_bytes()).instances.iter().map(|instance| instance.status()).collect()
    };
    if text.contains("vrrp_") {
        assert_eq!(declared(&text.replace('\n', "\n\n\t# vrrp_instance old {\n ")), declared(text));
    }
}

fn haproxy(text: &str) {
    if let Some(stats) = socket::parse(text) {
        assert!(stats.servers.len() < text.lines().count());
        assert!(
            stats.servers.iter().all(|server| server.verdict.len() <= 203 && !(server.is_up() && server.is_rising()))
        );
    }
    // A backend chooses this cell, and HAProxy quotes it.
    let said = text.replace('"', "\"\"").replace('\n', " ");
    let stats = socket::parse(&format!("{STATS}a:b,one,2,DOWN,L7STS,503,\"{said}\",Wrong status,[::1]:80,\n")).unwrap();
    let [server] = &stats.servers[..] else { panic!("a backend added or hid a server") };
    assert!(!server.is_up() && server.connections == 2 && server.address.port() == 80);
    assert!(files::bound_addresses(text).count() <= text.matches("bind").count());
    assert!(files::vips(text).iter().all(|vip| text.contains(&format!("listen {vip}:"))));
}

/// A server that says these bytes, whatever it is asked.
struct Saying<'a>(&'a [u8]);

impl Read for Saying<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Saying<'_> {
    fn write(&mut self, request: &[u8]) -> io::Result<usize> {
        Ok(request.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn replies(bytes: &[u8]) {
    let (front, back) = bytes.split_at(bytes.len() * 3 / 4);
    let whole = http::parse(bytes, true).ok().flatten();
    assert!(whole.as_ref().is_none_or(|reply| reply.body.len() < bytes.len() && !(100..200).contains(&reply.status)));
    if let Ok(early @ Some(_)) = http::parse(front, false) {
        assert_eq!(early, whole, "the answer depends on how it was cut into packets");
    }
    let chunk = |part: &[u8]| [format!("{:X}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat();
    let chunks: Vec<_> = [front, back].into_iter().filter(|part| !part.is_empty()).flat_map(chunk).collect();
    for answer in [
        [format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", bytes.len()).as_bytes(), bytes].concat(),
        [&b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"[..], &chunks, b"0\r\n"].concat(),
    ] {
        assert_eq!(http::parse(&answer, false).unwrap().unwrap().body, bytes);
        assert_eq!(http::parse(&answer[..answer.len() - 1], true).unwrap(), None);
    }
    if let Ok(status) = health::probe::get(Saying(bytes), &"localhost:80".parse().unwrap(), "/") {
        assert!(bytes.starts_with(b"HTTP/") && !matches!(status, 100 | 102..200));
    }
}

fn packages(text: &str) {
    let (line, locks) = text.split_once('\n').unwrap_or((text, ""));
    for found in apt::parse(line).into_iter().chain(dnf::parse(line, Some(locks))) {
        assert!(line.starts_with(&format!("{}\t", found.name)) && !found.versions.is_empty());
        assert!(found.provides.iter().all(|name| !name.is_empty() && !name.contains(char::is_whitespace)));
    }
    let forecast = apt::forecast(text);
    assert!(forecast.comes.iter().all(|name| text.contains(&format!("Inst {name}"))));
    assert!(forecast.comes.iter().chain(&forecast.goes).all(|name| !name.contains([' ', ':', '\n'])));
}

fn hosts(before: &[u8]) {
    use resources::hostname::hosts::hosts_with;
    let names = ["lb-1.example.net", "lb-1"].map(str::to_owned);
    let named = hosts_with(before, &names);
    assert_eq!(hosts_with(&named, &names), named, "a second pass changed it");
    assert_eq!(hosts_with(&named, &[]), hosts_with(before, &[]), "somebody else's line changed");
    let text = String::from_utf8_lossy(&named).to_ascii_lowercase();
    let mut lines = text.lines().map(|line| line.split('#').next().unwrap().split_whitespace().skip(1));
    assert!(lines.any(|aliases| names.iter().all(|name| aliases.clone().any(|alias| alias == name))));
}

fn etc(text: &str) {
    let id = facts::release_value(text, "ID");
    assert!(!id.contains('\n') && text.contains(id));
    assert_eq!(facts::release_value(&format!("VERSION_ID=1\nID=\"alma\"\r\n{text}"), "ID"), "alma");
    if let Some(name) = facts::static_hostname(text) {
        assert_eq!(facts::static_hostname(&format!("{name}\n")), Some(name));
    }
    if let Some(id) = accounts::find(text, "web") {
        let mut entries = text.lines().map(|line| line.split(':').collect::<Vec<_>>());
        assert!(entries.any(|fields| fields[0] == "web" && fields.get(2).is_some_and(|own| own.parse() == Ok(id))));
        assert_ne!(id, u32::MAX, "to chown, this means no change");
    }
    assert!(facts::addresses::passing_addresses(text).len() <= text.lines().count());
}
