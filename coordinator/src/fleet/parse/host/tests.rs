use super::*;
use crate::fleet::limits::MAX_LISTED;

fn load(text: &str) -> Result<Host, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("name = 'a'\n{text}\n[pools.lb]\n[pools.web]")).unwrap();
    crate::fleet::load(file.path()).map(|bundle| bundle.fleet.host).map_err(|error| error.to_string())
}

#[test]
fn each_mistake_is_named() {
    let too_many = format!("firewall = [{{ ports = {:?} }}]", Vec::from_iter(1..=MAX_LISTED + 1));
    for (text, cause) in [
        ("packages = [{ name = '--purge' }]", "not a package's name"),
        ("packages = [{ name = 'sudo-' }]", "not a package's name"),
        ("packages = [{ name = 'a b' }]", "quotes of its own"),
        ("packages = [{ names = [] }]", "from 1 to 1000"),
        ("packages = [{ name = 'a', version = 1.10 }]", "double quotes"),
        ("packages = [{ name = 'a', version = 'latest' }]", "does not upgrade"),
        ("packages = [{ name = 'a=1', state = 'absent' }]", "has no version"),
        ("packages = [{ names = ['a=1', 'a=2'] }]", "a pinned to 1, and another pinned to 2"),
        (
            "packages = [{ name = 'a' }, { name = 'a', state = 'absent', pools = 'lb' }]",
            "a present, and another absent",
        ),
        ("services = [{ name = 'a' }, { name = 'a.service', state = 'stopped' }]", "running, and another stopped"),
        ("services = [{ name = 'a', state = 'started' }]", "\"running\" or \"stopped\""),
        ("services = [{ name = 'muster-agent' }]", "its own unit"),
        ("sysctls = [{ name = 'net/../../etc/x', value = 1 }]", "not a valid sysctl"),
        ("sysctls = [{ name = 'a.b' }]", "`value` is missing"),
        ("sysctls = [{ name = 'a.b', value = \"1\\nc.d = 2\" }]", "one line"),
        ("sysctls = [{ name = 'a.b', value = 1 }, { values = { 'a/b' = 2 } }]", "a.b to be 1, and another 2"),
        ("firewall = [{ pools = 'lb' }]", "everything in"),
        ("firewall = [{ port = 0 }]", "from 1 to 65535"),
        ("firewall = [{ ports = '9-1' }]", "no port or range"),
        ("firewall = [{ port = 1, protocol = 'gre' }]", "go with ports"),
        ("firewall = [{ port = 1, from = [] }]", "from 1 to 1000"),
        ("firewall = [{ from = 'wbe' }]", "did you mean `web`?"),
        ("firewall = [{ from = '10.0.0.256' }]", "no address, network or pool"),
        ("firewall = [{ from = '10.0.0.5/8' }]", "one address or its network"),
        ("firewall = [{ interface = 'a\" accept' }]", "not an interface"),
        (&too_many, "from 1 to 1000"),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.contains(cause) && error.matches("error:").count() == 1, "{text}:\n{error}");
    }
    load("packages = [{ name = 'a', pools = 'web' }, { name = 'a', state = 'absent', pools = 'lb' }]").unwrap();
}

#[test]
fn a_sysctl_is_the_same_however_it_is_spelled() {
    let expected = SysctlSpec {
        name: "net.ipv4.conf.eth0/100.x".into(),
        value: "1 2".into(),
        file: "/etc/sysctl.d/zz-muster-net.ipv4.conf.eth0+100.x.conf".parse().unwrap(),
    };
    for entry in [
        "name = 'net.ipv4.conf.eth0/100.x', value = '1 2'",
        "name = 'net.ipv4.conf.eth0.100.x', value = \"1\\t 2 \"",
        "name = '/proc/sys/net/ipv4/conf/eth0.100/x', value = [true, 2]",
        "values = { 'net/ipv4/conf/eth0.100/x' = [1, 2] }",
        "values = { net.ipv4.conf.eth0.100.x = '1 2' }",
    ] {
        let host = load(&format!("sysctls = [{{ {entry} }}]")).unwrap();
        assert_eq!(host.settings, [(Default::default(), Resource::Sysctl(expected.clone()))], "{entry}");
    }
}
