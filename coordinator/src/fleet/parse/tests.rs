use std::fs;
use std::os::unix::fs::PermissionsExt;

use muster_shared::desired::{Probe, Resource};

use super::*;

fn load_bytes(fleet: &[u8]) -> Result<Bundle, String> {
    let directory = tempfile::tempdir().unwrap();
    let write = |name: &str, content: &[u8]| fs::write(directory.path().join(name), content).unwrap();
    fs::create_dir_all(directory.path().join("tree/bin")).unwrap();
    write("tree/bin/run", b"#!/bin/sh\r\n");
    fs::set_permissions(directory.path().join("tree/bin/run"), fs::Permissions::from_mode(0o700)).unwrap();
    write("tree/logo", &[0, 255]);
    write("key", b"-----BEGIN OPENSSH PRIVATE KEY-----\r\nhush\r\n");
    write("key.pub", b"ssh-ed25519 AAAA");
    write("broken.j2", b"fine\n{% if %}");
    write("fleet.toml", fleet);
    load(&directory.path().join("fleet.toml"))
        .map_err(|error| error.0.replace(&format!("{}/", directory.path().display()), ""))
}

fn load_text(rest: &str) -> Result<Bundle, String> {
    load_bytes(format!("name = \"prod\"\n{rest}").as_bytes())
}

#[test]
fn an_error_shows_file_line_text_and_the_likely_fix() {
    assert_eq!(
        load_text("[pools.web]\nhostnme = \"web-{index}\"\n").err().unwrap(),
        "error: unknown key `hostnme`
 --> fleet.toml:3:1
  |
3 | hostnme = \"web-{index}\"
  | ^^^^^^^
  |
  = help: did you mean `hostname`?"
    );
}

#[test]
fn each_mistake_is_named() {
    const FILE: &str = "[[files]]\npath = '/a'\ncontent = ''\n";
    const RACK: &str = "[providers.r]\nkind = 'static'\nbootstrap_key = 'key'\n[pools.a]\nprovider = 'r'\n";
    for (text, cause) in [
        (&*format!("{FILE}mode = 644"), "mode = \"0644\""),
        (&format!("{FILE}mode = '999'"), "octal digits"),
        (&format!("{FILE}source = 'tree'"), "exclude each other"),
        (&format!("{FILE}pools = ['wbe']\n[pools.web]"), "did you mean `web`?"),
        (&format!("{FILE}tags = []"), "no node or every node"),
        (&format!("{FILE}validate = ['nginx', '-t']"), "{path}"),
        (&format!("{FILE}on_change = 'systemctl reload x'"), "a command is a list"),
        (&format!("{FILE}reload = '--all'"), "not a valid unit"),
        (&format!("{FILE}{FILE}"), "already gives file:/a"),
        (
            &format!("[[keepalived]]\ncontent = ''\n{}", FILE.replace("/a", "/etc/keepalived/keepalived.conf")),
            "already gives",
        ),
        (&FILE.replace("/a", "etc/a"), "must begin with '/'"),
        (&FILE.replace("/a", "/etc/hostname"), "set `hostname` on the pool"),
        ("[[files]]\npath = '/a'\nsource = 'nowhere'", "relative to the fleet file"),
        ("[[files]]\npath = '/a'\nsource = '/dev/zero'", "neither a file nor a directory"),
        ("[[files]]\npath = '/a'\ntemplate = '/dev/zero'", "larger than 1.0 MiB"),
        ("[[files]]\npath = '/a'\ntemplate = 'broken.j2'", "template broken.j2 line 2"),
        ("[[checks]]\nname = 'a'\nhttp = 'localhost/x'", "not an HTTP URL"),
        ("[[checks]]\nname = 'a'\ntcp = 'localhost'", "HOST:PORT"),
        ("[rollout]\nsoak = 10", "a number and a unit"),
        ("[rollout]\nsoak = 10s", "double quotes"),
        ("[rollout]\nsoak = '1M'", "minutes or months"),
        ("[rollout]\nwaves = [1, '200%']", "not a number of nodes"),
        ("[[rollout.windows]]\nfrom = '1:00'\nuntil = '2:00'\ntime_zone = 'Mars'", "unknown time zone"),
        ("domain = “x”", "curly quotes"),
        ("format = 2", "reads format 1"),
        ("[pools.a]\nsize = 2", "needs a provider"),
        ("[pools.a]\nhostname = 'web'", "same name"),
        ("[pools.a]\nhostname = 'web_{index}'", "not a valid hostname"),
        ("[pools.a]\nhostname = 'w{n}'", "only these placeholders"),
        ("[pools.a]\nhostname = 'w{index}'\n[pools.b]\nhostname = 'w{index}'", "also names its first node w1"),
        ("[pools.a]\nrenamed_from = 'b'\n[pools.b]", "still in this file"),
        (&format!("{RACK}machines = ['::1', '0::1']"), "already listed"),
        (&format!("{RACK}machines = ['-oProxyCommand=x']"), "not an IP address or a DNS name"),
        (&format!("{RACK}machines = ['192.0.2.300']"), "not an IP address or a DNS name"),
        (&format!("{RACK}machines = ['a']\nhostname = '{{zone}}{{index}}'"), "has a zone"),
        (&format!("{RACK}machines = []").replace("'key'", "'key.pub'"), "not a private SSH key"),
        (&format!("vars.a = {}1{}", "[".repeat(40), "]".repeat(40)), "nested 32 deep"),
    ] {
        let error = load_text(text).err().unwrap_or_else(|| panic!("accepted:\n{text}"));
        assert!(error.contains(cause) && error.contains("--> fleet.toml:"), "{text}\n{error}");
        assert_eq!(error.matches("error: ").count() - error.matches("syntax error: ").count(), 1, "{error}");
    }
}

#[test]
fn every_mistake_is_found_in_one_go() {
    let error = load_bytes(b"domain = 1\n[pools.a]\nenforce = 'no'\n[[files]]\npaht = '/a'").err().unwrap();
    assert_eq!(error.matches("error: ").count(), 6, "{error}");
}

#[test]
fn a_directory_becomes_its_files_byte_for_byte() {
    let fleet = load_text("[[files]]\npath = '/srv/'\nsource = 'tree'").unwrap().fleet;
    let files = fleet.entries.iter().map(|entry| match &entry.resource {
        Resource::File(file) => (file.path.as_str(), file.content, file.mode),
        other => panic!("{other:?}"),
    });
    let expected =
        [("/srv/bin/run", Blob::of(b"#!/bin/sh\r\n"), Some(0o755)), ("/srv/logo", Blob::of(&[0, 255]), None)];
    assert_eq!(files.collect::<Vec<_>>(), expected);
}

#[test]
fn a_private_key_travels_apart_from_the_fleet() {
    let bundle =
        load_text("[providers.r]\nkind = 'Static'\nbootstrap_key = 'key'\n[pools.a]\nprovider = 'r'\nmachines = 'A'")
            .unwrap();
    assert!(!serde_json::to_string(&bundle.fleet).unwrap().contains("hush"));
    assert_eq!(bundle.secrets.values().collect::<Vec<_>>(), ["-----BEGIN OPENSSH PRIVATE KEY-----\nhush\n"]);
}

#[test]
fn an_http_check_is_taken_apart_for_the_agent() {
    let fleet = load_text("[[checks]]\nname = 'a'\nhttp = 'https://[::1]/a b?c=d'\nstatus = 204").unwrap().fleet;
    let Resource::Check(check) = &fleet.entries[0].resource else { panic!() };
    assert_eq!(
        check.probe,
        Probe::Http { tls: true, address: "[::1]:443".parse().unwrap(), path: "/a%20b?c=d".into(), status: Some(204) }
    );
}

const VIP: &str = "[providers.r]\nkind = 'static'\nbootstrap_key = 'key'\n[pools.web]\n
[pools.lb]\nprovider = 'r'\nmachines = ['10.0.0.1', '10.0.0.2']\n[vips.front]\npool = 'lb'\n";

#[test]
fn each_mistake_in_a_vip_is_named() {
    let front = format!("{VIP}address = '10.0.0.9/24'\n");
    let service = format!("{front}[vips.front.services.a]\nport = 80\nbackends = {{ pools = ['web'] }}\n");
    let second = "[vips.other]\npool = 'lb'\naddress = ";
    for (text, cause) in [
        (format!("{VIP}address = '10.0.0.2/24'"), "10.0.0.2 is already the own address of a machine in pool lb"),
        (format!("{VIP}address = ['10.0.0.9/24', '10.0.0.9']"), "10.0.0.9 is already an address of VIP front"),
        (format!("{front}{second}'10.0.0.9/32'"), "10.0.0.9 is already an address of VIP front"),
        (format!("{VIP}address = '10.0.0.0/24'"), "no node can hold 10.0.0.0/24"),
        (format!("{VIP}address = '10.0.0.256'"), "is not an IP address"),
        (format!("{VIP}address = []"), "needs one address"),
        (format!("{VIP}address = 'fd00::9/64'\nvrrp_version = 2"), "VRRPv2 has no IPv6"),
        (format!("{VIP}kind = 'floating'"), "only a cloud pool"),
        (front.replace("pool = 'lb'", "pool = 'lbs'"), "there is no pool lbs"),
        (format!("{front}router_id = 7\n{second}'10.0.0.8'\nrouter_id = 7"), "VIP front has router ID 7 too"),
        (
            format!("{front}[[services]]\nname = 'keepalived'"),
            "stops keepalived on these nodes, for VIP front in pool lb",
        ),
        (
            front.replace("'10.0.0.1'", "{ address = '10.0.0.1', tags = 'a' }")
                + "[[services]]\ntags = 'a'\nname = 'keepalived'",
            "for VIP front",
        ),
        ("[[keepalived]]\ncontent = ''\n[[services]]\nname = 'keepalived.service'".into(), "for [[keepalived]]"),
        (format!("{front}[[services]]\nname = 'muster-balancer'"), "stops its balancer"),
        (format!("{front}auth_pass = 'hush'"), "VRRPv3 has no password"),
        (format!("{front}vrrp_version = 2\nauth_pass = 'a }}'"), "no space"),
        (format!("{front}vrrp_version = 2\nadvert_interval = '100ms'"), "whole seconds"),
        (format!("{front}advert_interval = '15ms'"), "steps of 10ms"),
        (format!("{front}interface = \"eth0\\n}}\""), "not the name of an interface"),
        (format!("{front}track = 'ap'\n[[checks]]\nname = 'app'\ntcp = 'a:1'"), "did you mean `app`?"),
        (
            format!("{front}track = 'app'\n[[checks]]\npools = ['web']\nname = 'app'\ntcp = 'a:1'"),
            "does not run in pool lb",
        ),
        (
            format!("{service}[vips.front.services.b]\nport = 80\nbackends = {{ pools = ['web'] }}"),
            "service a of this VIP has port 80 too",
        ),
        (service.replace("['web']", "['wbe']"), "there is no pool wbe"),
        (service.replace("pools = ['web']", "port = 81"), "does not say which nodes"),
        (format!("{service}check = {{ path = '/a b' }}"), "not the path of a URL"),
        (format!("{service}check = {{ status = 200 }}"), "only an HTTP check"),
        (format!("{service}check = {{ verify = true }}"), "only a TLS check"),
        (format!("{service}allow = []"), "nobody or anybody"),
    ] {
        let error = load_text(&text).err().unwrap_or_else(|| panic!("accepted:\n{text}"));
        assert!(error.contains(cause) && error.matches("error:").count() == 1, "{cause}:\n{error}");
    }
}

#[test]
fn a_vip_on_a_pool_of_one_is_a_warning() {
    let fleet = format!("{VIP}address = '10.0.0.9/24'");
    assert_eq!(load_text(&fleet).unwrap().warnings, "");
    let warnings = load_text(&fleet.replace("machines =", "size = 1\nmachines =")).unwrap().warnings;
    assert!(warnings.contains("pool lb has one node, so this VIP has no backup"), "{warnings}");
}

#[test]
fn keepalived_may_be_a_service_where_muster_does_not_run_it() {
    let fleet = format!("{VIP}address = '10.0.0.9/24'\n[[services]]\npools = 'web'\nname = 'keepalived'");
    assert_eq!(load_text(&fleet).unwrap().fleet.host.settings.len(), 1);
}

#[test]
fn one_path_may_have_many_entries_until_two_are_sure_to_meet() {
    let file = |select: &str| format!("[[files]]\npath = '/a'\ncontent = ''\n{select}\n");
    let apart = ["pools = 'a'", "nodes = ['m', 'n']", "tags = 'ofb'", "nodes = 'o'"].map(file).concat();
    let fleet = format!("pools = {{ a.tags = 'ofa', b.tags = 'ofb' }}\n{apart}");
    assert_eq!(load_text(&fleet).unwrap().fleet.entries.len(), 4);
    for meeting in ["", "nodes = 'n'", "pools = 'b'", "tags = 'ofa'"] {
        assert!(load_text(&(fleet.clone() + &file(meeting))).err().unwrap().contains("already gives"), "{meeting}");
    }
}
