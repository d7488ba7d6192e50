//! `muster inventory`: the fleet as Ansible's inventory scripts give it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::Args;
use muster_shared::names::Name;
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::client::Client;
use super::output;
use crate::api::discovery::{HostView, InventoryView};

#[derive(Args)]
pub struct Inventory {
    /// Print the groups, and the variables of every host; the default
    #[arg(long, conflicts_with = "host")]
    list: bool,
    /// Print the variables of one host
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Only the nodes of this pool; may be repeated, and mixed with --tag
    #[arg(long = "pool", value_name = "POOL")]
    pools: Vec<Name>,
    /// Only the nodes with this tag
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<Name>,
}

pub async fn run(client: &Client, Inventory { host, pools, tags, list: _ }: Inventory) -> Result<()> {
    let selection = pools.iter().map(|pool| ("pool", pool)).chain(tags.iter().map(|tag| ("tag", tag)));
    let request = client.request(Method::GET, &["inventory"])?.query(&Vec::from_iter(selection));
    let mut inventory: InventoryView = client.send(request).await?;
    for pool in &pools {
        ensure!(inventory.pools.contains(pool), "there is no pool {pool}; `muster pools` lists them");
    }
    if !pools.is_empty() || !tags.is_empty() {
        inventory.pools.retain(|pool| pools.contains(pool));
    }
    let Some(name) = host else { return output::json(&list(&inventory)?) };
    let host = inventory.hosts.iter().find(|host| host_name(host).eq_ignore_ascii_case(name.trim()));
    output::json(&variables(host.with_context(|| format!("the inventory has no host {name:?}"))?))
}

/// Ansible has groups of these two names, and warns of a host that shares one.
fn host_name(host: &HostView) -> String {
    match host.name.as_str() {
        name @ ("all" | "ungrouped") => format!("{name}_{}", host.id),
        name => name.to_owned(),
    }
}

/// By Ansible's name for each: the name that it stands for, and its hosts.
#[derive(Default)]
struct Groups<'a>(BTreeMap<String, (&'a str, Vec<String>)>);

impl<'a> Groups<'a> {
    /// Two names that differ only in what Ansible forbids are refused, or a play for one would run on both.
    fn hosts(&mut self, kind: &str, name: &'a str) -> Result<&mut Vec<String>> {
        let group = format!("{kind}_{}", name.replace(['-', '.'], "_"));
        let (first, hosts) = self.0.entry(group.clone()).or_insert((name, Vec::new()));
        ensure!(*first == name, "the {kind}s {first} and {name} would both be Ansible's group {group}; rename one");
        Ok(hosts)
    }
}

fn list(InventoryView { pools, hosts }: &InventoryView) -> Result<Value> {
    let mut groups = Groups::default();
    let states = ["online", "offline", "unknown", "drained"].map(|state| ("muster", state));
    for (kind, name) in pools.iter().map(|pool| ("pool", pool.as_str())).chain(states) {
        groups.hosts(kind, name)?;
    }
    for host in hosts {
        let link = match (host.online, host.offline_since) {
            (true, _) => "online",
            (false, Some(_)) => "offline",
            (false, None) => "unknown",
        };
        let own = [("pool", host.pool.as_str()), ("muster", link)];
        let tags = host.tags.iter().map(|tag| ("tag", tag.as_str()));
        let zone = host.zone.iter().map(|zone| ("zone", zone.as_str()));
        for (kind, name) in own.into_iter().chain(tags).chain(zone).chain(host.drained.then_some(("muster", "drained")))
        {
            groups.hosts(kind, name)?.push(host_name(host));
        }
    }
    let mut list: Map<_, _> =
        groups.0.into_iter().map(|(name, (_, hosts))| (name, json!({ "hosts": hosts }))).collect();
    let hostvars: Map<_, _> = hosts.iter().map(|host| (host_name(host), variables(host))).collect();
    list.insert("_meta".to_owned(), json!({ "hostvars": hostvars }));
    Ok(list.into())
}

/// Ansible runs any other text of an inventory as a template, on the operator's machine. Names can hold no brace.
fn literal(text: &str) -> Value {
    json!({ "__ansible_unsafe": text })
}

fn variables(host: &HostView) -> Value {
    let ssh = host.ssh.as_ref();
    let address = host.private_address.or(host.public_address).map(|address| address.to_string());
    let mut variables = json!({
        "ansible_host": ssh.map(|ssh| ssh.host.clone()).or(address),
        "ansible_port": ssh.map(|ssh| ssh.port).filter(|port| *port != 22),
        "muster_id": host.id,
        "muster_pool": host.pool,
        "muster_index": host.index,
        "muster_zone": host.zone,
        "muster_tags": host.tags,
        "muster_online": host.online,
        "muster_drained": host.drained,
        "muster_private_address": host.private_address,
        "muster_public_address": host.public_address,
        "muster_ssh_user": ssh.map(|ssh| literal(&ssh.user)),
        "muster_ssh_jump": ssh.and_then(|ssh| ssh.jump.as_deref()).map(literal),
        "muster_commit": host.commit,
        "muster_arch": host.arch,
        "muster_os_id": literal(&host.os_id),
        "muster_os_version": literal(&host.os_version),
        "muster_kernel": literal(&host.kernel),
    });
    // A null would be taken for a value, and would defeat `default()`.
    variables.as_object_mut().into_iter().for_each(|variables| variables.retain(|_, value| !value.is_null()));
    variables
}
