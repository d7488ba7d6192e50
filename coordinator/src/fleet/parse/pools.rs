//! `[providers.NAME]` and `[pools.NAME]`.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::names::{Hostname, Name};

use super::machines::{access, machine};
use super::reader::{Item, Table};
use super::sources::Sources;
use super::values::{tags, vars};
use super::{cloud, rollout};
use crate::fleet::cloud::{Cloud, CloudPool};
use crate::fleet::limits::{MAX_MACHINES, MAX_POOLS};
use crate::fleet::{Access, MachineId, Pattern, Policy, Pool, Rack, Slots};

enum Provider {
    /// What its machines have in common. Each fills in its own address.
    Static(Access),
    Cloud(cloud::Provider),
    /// Its error is noted, and it cannot be told which keys its pools may have.
    Invalid,
}

/// What one pool may not share with another.
#[derive(Default)]
struct Taken {
    machines: BTreeMap<MachineId, Name>,
    first_hostnames: BTreeMap<Hostname, Name>,
    old_names: BTreeSet<Name>,
    /// Machines so far, listed or ordered.
    count: usize,
}

impl Taken {
    fn count_in(&mut self, item: &Item<'_>, machines: usize) -> Option<()> {
        self.count += machines;
        let why = format!("a fleet can have {MAX_MACHINES} machines at most");
        if self.count > MAX_MACHINES { item.fail(why, "") } else { Some(()) }
    }
}

pub fn pools(root: &Table<'_>, policy: &Policy, sources: &mut Sources) -> BTreeMap<Name, Pool> {
    let providers = root.named("providers");
    let providers: BTreeMap<_, _> = providers
        .iter()
        .filter_map(|item| {
            let name = item.name()?;
            let provider = provider(item, &name, sources).unwrap_or(Provider::Invalid);
            Some((name, provider))
        })
        .collect();
    let domain = root.get("domain").and_then(|item| item.raw().as_str()).map(str::trim);
    let items = root.named("pools");
    if let Some(excess) = items.get(MAX_POOLS) {
        excess.reject(format!("a fleet can have {MAX_POOLS} pools at most"), "");
        return BTreeMap::new();
    }
    let mut taken = Taken::default();
    let mut pools = BTreeMap::new();
    for item in &items {
        let (Some(name), Some(table)) = (item.name(), item.table()) else { continue };
        let control_plane = table.read("control_plane", Item::flag).unwrap_or(false);
        let (rack, cloud) = match provider_of(&table, &providers) {
            Some((provider, Provider::Static(common))) => (rack(&table, &name, provider, common, &mut taken), None),
            Some((_, Provider::Cloud(provider))) => {
                let context = cloud::Context { pool: &name, control_plane, domain };
                let cloud = cloud::pool(&table, provider, &context, sources);
                (None, cloud.filter(|cloud| taken.count_in(item, cloud.size).is_some()))
            }
            Some((_, Provider::Invalid)) => {
                cloud::overlook_pool(&table);
                (None, None)
            }
            None => (None, None),
        };
        let hostname = match table.get("hostname") {
            Some(item) => item.text().and_then(|text| item.accept(Pattern::new(text))).map(|pattern| (item, pattern)),
            None => cloud.as_ref().map(|_| (item.clone(), Pattern::fallback())),
        };
        let hostname = hostname
            .and_then(|(item, given)| pattern(&item, given, &name, (rack.as_ref(), cloud.as_ref()), &mut taken));
        let protect = table.read("protect", |item| match item.flag()? {
            false if control_plane => {
                item.fail("a control plane is always protected", "remove `protect`, or `control_plane`")
            }
            protect => Some(protect),
        });
        let own_policy = table.read("rollout", Item::table);
        let mut rollout = own_policy.as_ref().map_or_else(|| policy.clone(), |own| rollout::policy(own, policy));
        rollout.max_unavailable = table.read("max_unavailable", rollout::share).or(rollout.max_unavailable);
        let pool = Pool {
            hostname,
            rack,
            cloud,
            tags: tags(&table),
            vars: vars(&table),
            enforce: table.read("enforce", Item::flag).unwrap_or(true),
            protect: protect.unwrap_or(control_plane),
            renamed_from: table.read("renamed_from", |item| match item.parse::<Name>()? {
                old if items.iter().any(|pool| pool.key() == old.as_str()) || !taken.old_names.insert(old.clone()) => {
                    item.fail(format!("pool {old} is still in this file, or was renamed twice"), "")
                }
                old => Some(old),
            }),
            rollout,
            own_waves: own_policy.is_some_and(|own| own.get("waves").is_some()),
        };
        pools.insert(name, pool);
    }
    pools
}

fn provider(item: &Item<'_>, name: &Name, sources: &mut Sources) -> Option<Provider> {
    let table = item.table()?;
    let kinds = [
        ("static", None),
        ("hetzner", Some(Cloud::Hetzner)),
        ("cloudscale", Some(Cloud::Cloudscale)),
        ("ibm", Some(Cloud::Ibm)),
    ];
    Some(match table.require("kind", "\"static\"").and_then(|kind| kind.one_of(&kinds)) {
        Some(None) => Provider::Static(access(&table, sources)),
        Some(Some(cloud)) => Provider::Cloud(cloud::provider(&table, name, cloud, sources)),
        None => {
            cloud::overlook_provider(&table);
            Provider::Invalid
        }
    })
}

fn provider_of<'a>(table: &Table<'_>, providers: &'a BTreeMap<Name, Provider>) -> Option<(&'a Name, &'a Provider)> {
    let (provider, size, listed) = (table.get("provider"), table.get("size"), table.get("machines"));
    let Some(item) = provider else {
        let stray = size.or(listed)?;
        cloud::overlook_pool(table);
        let help = "add provider = \"...\"; without one, machines join with a token";
        return stray.fail(format!("`{}` needs a provider", stray.key()), help);
    };
    let found = item.parse::<Name>().and_then(|provider| {
        providers.get_key_value(&provider).or_else(|| {
            let help = item.closest(provider.as_str(), providers.keys().map(Name::as_str));
            item.fail(format!("there is no provider {provider}"), help.unwrap_or(format!("add [providers.{provider}]")))
        })
    });
    if found.is_none() {
        cloud::overlook_pool(table);
    }
    found
}

fn rack(table: &Table<'_>, pool: &Name, provider: &Name, common: &Access, taken: &mut Taken) -> Option<Rack> {
    let (mut machines, listed) = (Vec::new(), table.require("machines", "[\"192.0.2.11\"]")?);
    taken.count_in(&listed, listed.raw().as_array().map_or(1, |all| all.len()))?;
    for item in listed.list() {
        let Some(machine) = machine(&item, common) else { continue };
        if let Some(other) = taken.machines.insert(machine.access.machine(), pool.clone()) {
            item.reject(
                format!("{} is already listed in pool {other}", machine.access.machine()),
                "list each machine once",
            );
        }
        machines.push(machine);
    }
    let size = table.read("size", |item| {
        let size = item.number(0..=MAX_MACHINES)?;
        if size > machines.len() {
            item.warn(format!("pool {pool} lists only {} machines", machines.len()), "add machines, or lower the size");
        }
        Some(size)
    });
    Some(Rack { provider: provider.clone(), size: size.unwrap_or(machines.len()), machines, index: Default::default() })
}

fn pattern(
    item: &Item<'_>,
    pattern: Pattern,
    pool: &Name,
    (rack, cloud): (Option<&Rack>, Option<&CloudPool>),
    taken: &mut Taken,
) -> Option<Pattern> {
    if !pattern.uses("{index}") && !pattern.uses("{serial}") && rack.is_none_or(|rack| rack.size > 1) {
        return item.fail("every node of this pool would get the same name", "add {index}, like \"web-{index}\"");
    }
    let zones: BTreeSet<_> = match (rack, cloud) {
        (Some(rack), _) => rack.machines.iter().map(|machine| machine.zone.as_ref()).collect(),
        (_, Some(cloud)) => cloud.zones.iter().map(Some).collect(),
        _ => [None].into(),
    };
    for zone in zones {
        if zone.is_none() && pattern.uses("{zone}") {
            return item
                .fail("not every machine of this pool has a zone", "give each { address = \"...\", zone = \"a\" }");
        }
        let slots = Slots { pool: pool.as_str(), zone: zone.map_or("", Name::as_str), index: 1, serial: 1 };
        let first = item.accept(pattern.expand(slots))?;
        if pattern.expand(Slots { index: 99_999, serial: 99_999, ..slots }).is_err() {
            return item.fail("this leaves no room for larger numbers in the 63 characters of a hostname", "");
        }
        let other = taken.first_hostnames.insert(first.clone(), pool.clone());
        if let Some(other) = other.filter(|other| other != pool && !pattern.uses("{serial}")) {
            return item.fail(format!("pool {other} also names its first node {first}"), "add {pool}, or use {serial}");
        }
    }
    Some(pattern)
}
