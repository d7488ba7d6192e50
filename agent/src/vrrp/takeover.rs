//! Refuses to replace a running, hand-written config where that would drop an address or make two masters.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use muster_shared::text::some_of;

use super::config::Config;
use super::instance::Instance;

/// `is_ours`: the running config came from `[[keepalived]]`, so what the new one lacks was removed on purpose.
pub fn check(running: &Config, new: &Config, is_ours: bool) -> Result<()> {
    const KEEP: &str = "keep it with [[keepalived]], or remove it by hand";
    let drops_servers = running.has_virtual_servers && !new.has_virtual_servers;
    ensure!(is_ours || !drops_servers, "keepalived runs a virtual_server that the new config lacks; {KEEP}");
    for old in running.instances.iter().filter(|old| !old.is_generated) {
        let name = &old.name;
        let heirs: Vec<_> = new.instances.iter().filter(|heir| old.ips().any(|ip| heir.has(ip))).collect();
        match (heirs.iter().find(|heir| heir.is_generated), heirs.iter().any(|heir| !heir.is_generated)) {
            (Some(heir), true) => bail!("the instance {name} in [[keepalived]] has an address of [vips.{}]", heir.name),
            (Some(heir), false) => {
                let steps = steps(old, heir);
                ensure!(
                    steps.is_empty(),
                    "the running instance {name} cannot be taken over without an outage; in [vips.{}], {}",
                    heir.name,
                    steps.join("; ")
                );
            }
            (None, is_kept) => ensure!(
                is_kept || is_ours || new.instances.iter().any(|heir| heir.name == *name && !heir.is_generated),
                "keepalived runs the instance {name}, which the new config lacks; give its address to a VIP, {KEEP}"
            ),
        }
    }
    Ok(())
}

/// What the user must do for the two to be one instance to a reload, and to understand each other's adverts.
fn steps(old: &Instance, new: &Instance) -> Vec<String> {
    let mut steps = Vec::new();
    let mut set = |differs: bool, key: &str, value: Option<String>| {
        steps.extend(value.filter(|_| differs).map(|value| format!("set {key} = {value}")));
    };
    set(old.version != new.version, "vrrp_version", old.version.map(|version| version.to_string()));
    set(old.router_id != new.router_id, "router_id", old.router_id.map(|id| id.to_string()));
    set(old.peers.is_empty() != new.peers.is_empty(), "multicast", Some(old.peers.is_empty().to_string()));
    let interval = old.interval_millis.map(|millis| format!("\"{millis}ms\""));
    set(old.interval_millis != new.interval_millis, "advert_interval", interval);
    set(old.interface != new.interface, "interface", old.interface.as_ref().map(|name| format!("\"{name}\"")));
    let advertised = |instance: &Instance| -> BTreeSet<_> {
        instance.addresses.iter().filter(|address| address.is_advertised).map(|address| address.ip).collect()
    };
    let addresses: Vec<_> = old.addresses.iter().map(|address| format!("\"{}\"", address.text)).collect();
    let differs = advertised(old) != advertised(new) || old.ips().any(|ip| !new.has(ip));
    set(differs, "address", Some(format!("[{}]", addresses.join(", "))));
    if old.password != new.password {
        steps
            .push(if old.password.is_some() { "set auth_pass to its password" } else { "remove auth_pass" }.to_owned());
    }
    if !old.peers.is_empty() && !new.peers.is_empty() {
        let is_left_out = |peer: &&_| !new.peers.contains(peer) && Some(**peer) != old.source;
        let left_out: Vec<_> = old.peers.iter().filter(is_left_out).collect();
        if !left_out.is_empty() {
            steps.push(format!("its unicast_peer {} must be a node of the pool first", some_of(&left_out)));
        }
        if let (Some(was), Some(will_be)) = (old.source, new.source)
            && was != will_be
        {
            steps.push(format!("adverts will come from {will_be}, not {was}, so set unicast_src_ip by hand first"));
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Layout;

    const OWN: &str = "vrrp_instance old {\n interface eth0\n version 2\n virtual_router_id 51\n advert_int 1.000\n\
                       authentication {\n auth_pass hunter2\n }\n unicast_src_ip 192.0.2.1\n unicast_peer { 192.0.2.2 }\n\
                       virtual_ipaddress {\n 192.0.2.100/24\n }\n}\n";

    fn generated() -> String {
        OWN.replace("old {", "front {\n track_file { muster.drain }")
    }

    fn refusal(running: &str, new: &str, is_ours: bool) -> String {
        let [running, new] = [running, new].map(|text| Config::of(&Layout::new(None), text.as_bytes()));
        check(&running, &new, is_ours).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn each_difference_names_its_key_and_none_tells_the_password() {
        assert_eq!(refusal(OWN, &generated(), false), "");
        for (from, to, advice) in [
            ("version 2", "version 3", "set vrrp_version = 2"),
            ("id 51", "id 7", "set router_id = 51"),
            ("1.000", "0.100", "set advert_interval = \"1000ms\""),
            ("eth0", "eth1", "set interface = \"eth0\""),
            ("hunter2", "other", "set auth_pass to its password"),
            ("unicast_peer { 192.0.2.2 }", "", "set multicast = false"),
            ("192.0.2.2 ", "192.0.2.3 ", "its unicast_peer 192.0.2.2 must be a node of the pool first"),
            ("192.0.2.1\n", "192.0.2.9\n", "set unicast_src_ip by hand first"),
            ("100/24", "100/24\n 192.0.2.101", "set address = [\"192.0.2.100/24\"]"),
        ] {
            let (new, said) = (generated().replace(from, to), refusal(OWN, &generated().replace(from, to), true));
            assert!(said.ends_with(advice) && !said.contains("hunter2"), "{said}");
            assert_eq!(refusal(&generated(), &new, true), "", "the coordinator orders changes to its own instances");
        }
    }

    #[test]
    fn only_what_came_from_the_fleet_file_may_go() {
        let elsewhere = generated().replace("2.100", "2.200");
        assert!(refusal(OWN, &elsewhere, false).contains("runs the instance old, which the new config lacks"));
        assert!(refusal("virtual_server 192.0.2.1 80 {\n}", &elsewhere, false).contains("virtual_server"));
        assert_eq!(refusal(OWN, &elsewhere, true) + &refusal(OWN, &format!("{OWN}{elsewhere}"), false), "");
        assert!(refusal(OWN, &format!("{OWN}{}", generated()), true).contains("has an address of [vips.front]"));
    }
}
