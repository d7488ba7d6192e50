//! The nodes as one revision sees them: their tags and variables, and how templates and balancers are shown them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use minijinja::Value;
use minijinja::value::Serde;
use muster_shared::names::Name;
use serde_json::json;

use super::{Member, Members, pool_in};
use crate::fleet::{Fleet, Pool, Selector, Vars};
use crate::plan::template::Rosters;
use crate::plan::vip;
use crate::plan::vip::haproxy::{Backend, Role};
use crate::world::{Revision, Unsealed};

#[derive(Debug)]
pub struct Catalogue {
    pub fleet: Arc<Fleet>,
    /// What templates see that is the same for every node.
    pub globals: Value,
    pub secrets: Unsealed,
    pub rosters: Mutex<BTreeMap<Name, Value>>,
    pub addresses: Mutex<BTreeMap<Name, Vec<IpAddr>>>,
}

impl Catalogue {
    pub fn new(revision: &Revision, floating: &vip::FloatingIps, secrets: Unsealed) -> Self {
        let fleet = &revision.fleet;
        Self {
            globals: value(json!({
            "fleet": { "name": fleet.name, "domain": fleet.domain },
            "vips": vip::render::for_templates(revision, floating),
            })),
            fleet: fleet.clone(),
            secrets,
            rosters: Mutex::default(),
            addresses: Mutex::default(),
        }
    }

    pub fn tags(&self, member: &Member, pool: &Pool) -> BTreeSet<Name> {
        self.fleet.tags_of(pool, member.machine.as_ref(), &member.name).cloned().collect()
    }

    /// All addresses of a pool's nodes, sorted.
    pub fn addresses_of(&self, pool: &Name, members: &Members) -> Vec<IpAddr> {
        let gather = || {
            let members = members.values().filter(|member| member.is_in(&self.fleet, pool));
            members.flat_map(Member::all_addresses).collect::<BTreeSet<_>>().into_iter().collect()
        };
        let mut known = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
        known.entry(pool.clone()).or_insert_with(gather).clone()
    }

    pub fn backends(&self, select: &Selector, members: &Members) -> Vec<Backend> {
        let is_selected = |member: &&Member| {
            let pool = pool_in(&self.fleet, &member.pools).filter(|_| member.facts.is_some());
            pool.is_some_and(|(name, pool)| {
                select.covers(name, pool) || select.selects(name, &self.tags(member, pool), &member.name)
            })
        };
        let mut selected: Vec<_> = members.values().filter(is_selected).collect();
        selected.sort_by_key(|member| (member.pools.first(), member.index));
        let backend = |member: &Member| {
            Some(Backend {
                id: member.id.clone(),
                name: member.name.clone(),
                address: member.addresses.main()?,
                role: member.role,
            })
        };
        selected.into_iter().filter_map(backend).collect()
    }

    pub fn vars(&self, member: &Member) -> Vars {
        let of_pool = pool_in(&self.fleet, &member.pools).map(|(_, pool)| &pool.vars);
        let of_node = self.fleet.nodes.get(&member.name).map(|node| &node.vars);
        let mut vars = self.fleet.vars.clone();
        [of_pool, of_node].into_iter().flatten().for_each(|closer| overlay(&mut vars, closer));
        vars
    }

    /// A node as templates see it.
    pub fn describe(&self, member: &Member) -> serde_json::Value {
        let pool = pool_in(&self.fleet, &member.pools);
        let address = member.addresses.main();
        let facts = member.facts.as_ref();
        let interface = facts.and_then(|facts| facts.addresses.iter().find(|own| Some(own.ip) == address));
        let domain = self.fleet.domain.as_ref().filter(|_| !member.name.as_str().contains('.'));
        json!({ "id": member.id,
            "name": member.name,
            "fqdn": domain.map_or_else(|| member.name.to_string(), |domain| format!("{}.{domain}", member.name)),
            "pool": pool.map(|(name, _)| name),
            "index": member.index,
            "drained": member.role != Role::Serving,
            "zone": member.zone,
            "tags": pool.map(|(_, pool)| self.tags(member, pool)),
            "vars": self.vars(member),
            "address": address,
            "interface": interface.map(|own| &own.interface),
            "addresses": member.addresses,
            "facts": facts.map(|facts| json!({
                "arch": member.arch,
                "os": facts.os,
                "os_id": facts.os_id,
                "os_version": facts.os_version,
                "kernel": facts.kernel,
                "cpus": facts.cpus,
                "memory_bytes": facts.memory_bytes,
                "addresses": facts.addresses, })), })
    }
}

/// Tables are merged key by key; anything else is replaced.
fn overlay(vars: &mut Vars, closer: &Vars) {
    for (key, value) in closer {
        match (vars.get_mut(key), value) {
            (Some(serde_json::Value::Object(outer)), serde_json::Value::Object(inner)) => overlay(outer, inner),
            _ => drop(vars.insert(key.clone(), value.clone())),
        }
    }
}

/// Leaves out what is not known, so that using it is an error and never the word "none" in a config file.
pub fn value(mut json: serde_json::Value) -> Value {
    fn prune(json: &mut serde_json::Value) {
        if let Some(object) = json.as_object_mut() {
            object.retain(|_, value| !value.is_null());
            object.values_mut().for_each(prune);
        }
    }
    prune(&mut json);
    Serde(json).into()
}

#[derive(Debug)]
pub struct Snapshot {
    pub catalogue: Arc<Catalogue>,
    pub members: Members,
}

impl Rosters for Snapshot {
    fn roster(&self, pool: &Name) -> Option<Value> {
        let fleet = &self.catalogue.fleet;
        fleet.pools.get(pool)?;
        let mut rosters = self.catalogue.rosters.lock().ok()?;
        let roster = rosters.entry(pool.clone()).or_insert_with(|| {
            let mut members: Vec<_> = self.members.values().filter(|member| member.is_in(fleet, pool)).collect();
            members.sort_by_key(|member| member.index);
            members.into_iter().map(|member| value(self.catalogue.describe(member))).collect::<Vec<_>>().into()
        });
        Some(roster.clone())
    }
}
