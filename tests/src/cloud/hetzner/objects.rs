//! How Hetzner shows its things.

use std::time::Instant;

use serde_json::{Value, json};

use crate::cloud::state::{Address, Group, Phase, Server, State};
use crate::cloud::{Cloud, NETWORK, NETWORK_ID, PUBLIC_KEY, SSH_KEY};

const DATE: &str = "2026-01-01T00:00:00+00:00";

#[derive(Clone, Copy)]
pub struct Action {
    pub id: i64,
    pub command: &'static str,
    pub resource: i64,
    pub due: Instant,
    pub fails: bool,
}

impl Action {
    /// The reply that starts an action never shows it as finished.
    pub fn show(&self, may_be_done: bool) -> Value {
        let is_done = may_be_done && self.due <= Instant::now();
        let error = (is_done && self.fails).then(|| json!({ "code": "action_failed", "message": "Action failed" }));
        let status = if error.is_some() {
            "error"
        } else if is_done {
            "success"
        } else {
            "running"
        };
        let kind = if self.command.ends_with("floating_ip") { "floating_ip" } else { "server" };
        json!({
            "id": self.id, "command": self.command, "status": status, "progress": if is_done { 100 } else { 0 },
            "started": DATE, "finished": is_done.then_some(DATE), "error": error,
            "resources": [{ "id": self.resource, "type": kind }],
        })
    }
}

fn location(name: &str) -> Value {
    json!({ "id": 1 + i64::from(name != Cloud::Hetzner.zones()[0]), "name": name, "network_zone": "eu-central" })
}

pub fn server(state: &State, server: &Server) -> Value {
    let status = match server.phase {
        Phase::Creating => "initializing",
        // The API does not see a guest shutting down.
        Phase::Running | Phase::Stopping => "running",
        Phase::Off => "off",
        Phase::Deleting | Phase::Gone => "deleting",
    };
    let private = server.private.filter(|_| server.phase != Phase::Creating).map(|ip| {
        json!({ "network": NETWORK_ID, "ip": ip, "alias_ips": server.aliases, "mac_address": "86:00:00:00:00:01" })
    });
    let floating = state.addresses.iter().filter(|address| address.holder == Some(server.id)).map(|address| address.id);
    json!({
        "id": server.id, "name": server.name, "status": status, "created": DATE, "labels": server.labels,
        "locked": server.phase == Phase::Creating, "location": location(&server.zone),
        "server_type": { "id": 1, "name": server.machine_type }, "image": { "id": 1, "name": server.image },
        "placement_group": state.groups.iter().find(|one| Some(one.id) == server.group).map(|one| group(state, one)),
        "public_net": {
            "ipv4": { "id": server.id, "ip": server.public, "blocked": false, "dns_ptr": "" },
            "ipv6": { "id": server.id, "ip": "::/64", "blocked": false, "dns_ptr": [] },
            "floating_ips": floating.collect::<Vec<_>>(),
        },
        "private_net": private.as_slice(),
    })
}

pub fn address(address: &Address) -> Value {
    json!({
        "id": address.id, "name": address.name, "ip": address.ip, "type": "ipv4", "server": address.holder,
        "home_location": location(Cloud::Hetzner.zones()[0]), "labels": address.labels, "created": DATE,
    })
}

pub fn group(state: &State, group: &Group) -> Value {
    json!({ "id": group.id, "name": group.name, "type": "spread", "labels": group.labels, "servers": state.members(group.id) })
}

pub fn all(state: &State, plural: &str, as_listed: bool) -> Option<Vec<Value>> {
    let named = |names: [&str; 2]| (1..).zip(names).map(|(id, name)| json!({ "id": id, "name": name })).collect();
    Some(match plural {
        "servers" if as_listed => state.listed_servers().map(|one| server(state, one)).collect(),
        "servers" => state.present().map(|one| server(state, one)).collect(),
        "floating_ips" if as_listed => state.listed_addresses().map(address).collect(),
        "floating_ips" => state.addresses.iter().map(address).collect(),
        "placement_groups" => state.groups.iter().map(|one| group(state, one)).collect(),
        "actions" => state.actions.iter().map(|action| action.show(true)).collect(),
        "locations" => Cloud::Hetzner.zones().map(location).into(),
        "server_types" => named(Cloud::Hetzner.types()),
        "images" => named(Cloud::Hetzner.images()),
        "networks" => vec![json!({ "id": NETWORK_ID, "name": NETWORK, "ip_range": "127.2.0.0/16", "labels": {} })],
        "ssh_keys" => ["someone", SSH_KEY]
            .iter()
            .zip(41..)
            .map(|(name, id)| json!({ "id": id, "name": name, "public_key": PUBLIC_KEY, "labels": {} }))
            .collect(),
        _ => return None,
    })
}
