//! A `[providers.NAME]` that is a cloud, and the keys of its pools.

pub mod credentials;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_shared::names::{Domain, Name};
use reqwest::Url;

use super::machines;
use super::reader::{Item, Table};
use super::sources::Sources;
use crate::fleet::cloud::{Account, Cloud, CloudPool, Shape};
use crate::fleet::limits::MAX_MACHINES;
use crate::outbound;
use crate::world::MAX_SECRET;
use credentials::credentials;

/// The keys of a pool that not every cloud has.
const OWN_KEYS: [(&str, &[Cloud]); 9] = [
    ("type", &[Cloud::Hetzner, Cloud::Cloudscale]),
    ("network", &[Cloud::Hetzner, Cloud::Cloudscale]),
    ("volume_size_gb", &[Cloud::Cloudscale]),
    ("cpus", &[Cloud::Ibm]),
    ("memory_mb", &[Cloud::Ibm]),
    ("domain", &[Cloud::Ibm]),
    ("local_disk", &[Cloud::Ibm]),
    ("hourly", &[Cloud::Ibm]),
    ("port_speed_mbps", &[Cloud::Ibm]),
];

pub struct Provider {
    cloud: Cloud,
    /// `None` if it has an error.
    account: Option<Account>,
    /// The zones that it lists, and whether each takes a control plane.
    zones: BTreeMap<Name, bool>,
}

pub fn provider(table: &Table<'_>, name: &Name, cloud: Cloud, sources: &mut Sources) -> Provider {
    let (key, vip_key, default_endpoint) = match cloud {
        Cloud::Hetzner => ("token", "vip_token", "https://api.hetzner.cloud/v1"),
        Cloud::Cloudscale => ("token", "vip_token", "https://api.cloudscale.ch/v1"),
        Cloud::Ibm => ("credentials", "vip_credentials", "https://api.softlayer.com/rest/v3.1"),
    };
    let own = table.require(key, &format!("{{ secret = \"{name}\" }}"));
    let own = own.and_then(|item| credentials(&item, cloud, sources));
    let vip_credentials = table.read(vip_key, |item| credentials(item, cloud, sources));
    let endpoint = table.read("endpoint", endpoint).unwrap_or_else(|| default_endpoint.to_owned());
    let poll_interval = table.read("poll_interval", |item| item.duration(Duration::from_millis(50)));
    let ready_timeout = table.read("ready_timeout", |item| item.duration(Duration::from_secs(1)));
    let shutdown_timeout = table.read("shutdown_timeout", |item| item.duration(Duration::ZERO));
    let join_address = table.read("join_address", Item::parse);
    let mut zones = BTreeMap::new();
    match table.get("zones") {
        Some(item) if item.raw().is_table() => {
            for zone in item.named() {
                let takes = zone.table().and_then(|zone| zone.read("control_plane", Item::flag)).unwrap_or(true);
                match zone.key().to_ascii_lowercase().parse() {
                    Ok(name) => drop(zones.insert(name, takes)),
                    Err(error) => zone.reject(error, ""),
                }
            }
        }
        Some(item) => zones.extend(item.set(Item::parse_lowercase).into_iter().map(|zone| (zone, true))),
        None => {}
    }
    let account = own.map(|credentials| Account {
        name: name.clone(),
        cloud,
        endpoint,
        credentials,
        vip_credentials,
        poll_interval: poll_interval.unwrap_or(Duration::from_secs(5)),
        ready_timeout: ready_timeout.unwrap_or(Duration::from_secs(600)),
        shutdown_timeout: shutdown_timeout.unwrap_or(Duration::from_secs(120)),
        join_address,
    });
    Provider { cloud, account, zones }
}

fn endpoint(item: &Item<'_>) -> Option<String> {
    let is_plain = |url: &Url| {
        url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none()
    };
    let url = Url::parse(item.text()?).ok().filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url));
    let url =
        url.or_else(|| item.fail("this is not the URL of an API", "write it like \"https://api.example.net/v1\""))?;
    if outbound::is_exposed(&url) {
        item.warn("the credentials travel unencrypted to this endpoint", "use https");
    }
    Some(url.as_str().trim_end_matches('/').to_owned())
}

fn word(item: &Item<'_>) -> Option<String> {
    match item.raw().as_integer() {
        Some(_) => item.number(1..=i64::MAX).map(|id| id.to_string()),
        None => match item.text()? {
            text if (1..=255).contains(&text.len()) && !text.contains(char::is_control) => Some(text.to_owned()),
            _ => item.fail(format!("`{}` must be a name of 1 to 255 characters on one line, or an ID", item.key()), ""),
        },
    }
}

/// cloudscale stores no keys, so it is given the key itself.
fn public_key(item: &Item<'_>, sources: &mut Sources) -> Option<String> {
    let is_key =
        |text: &str| !text.contains('\n') && text.split_whitespace().nth(1).is_some_and(|key| key.starts_with("AAAA"));
    let text = match item.text()? {
        text if is_key(text) => text.to_owned(),
        _ => sources.text(item, MAX_SECRET as u64)?.trim().to_owned(),
    };
    if is_key(&text) {
        Some(text)
    } else {
        item.fail("this is not a public SSH key", "name a .pub file, or paste its line")
    }
}

pub struct Context<'a> {
    pub pool: &'a Name,
    pub control_plane: bool,
    /// The fleet's.
    pub domain: Option<&'a str>,
}

pub fn pool(table: &Table<'_>, provider: &Provider, context: &Context<'_>, sources: &mut Sources) -> Option<CloudPool> {
    let size = table.require("size", "3").and_then(|item| item.number(0..=MAX_MACHINES));
    if let Some(item) = table.get("machines") {
        item.reject("a cloud pool makes its own machines", "remove this, and give a `size`");
    }
    let zones = zones(table, provider, context);
    let shape = shape(table, provider.cloud, context, sources);
    let user_data = table.read("user_data", |item| sources.secret(item));
    let ssh = table.read("ssh", |item| {
        if user_data.is_some() {
            item.reject("`ssh` is for an image that runs no user data, but this pool has `user_data`", "remove one");
        } else if table.get("ssh_keys").is_none() {
            item.reject("Muster cannot log in to a machine that has no key", "add the key to `ssh_keys`");
        }
        let mut access = machines::access(&item.table()?, sources);
        access.join_address = access.join_address.or(provider.account.as_ref()?.join_address.clone());
        Some(access)
    });
    Some(CloudPool { account: provider.account.clone()?, size: size?, zones: zones?, shape: shape?, user_data, ssh })
}

fn zones(table: &Table<'_>, provider: &Provider, context: &Context<'_>) -> Option<BTreeSet<Name>> {
    let pool = context.pool;
    let (item, mut zones) = match (table.get("zone"), table.get("zones")) {
        (Some(zone), unused) => {
            unused.inspect(|item| item.warn("`zone` wins, so these are not used", ""));
            (zone.clone(), BTreeSet::from([zone.parse_lowercase()?]))
        }
        (None, Some(item)) => {
            let parsed: Vec<_> = item.list().iter().map(Item::parse_lowercase).collect();
            (item, parsed.into_iter().collect::<Option<_>>()?)
        }
        (None, None) => (table.item().clone(), provider.zones.keys().cloned().collect()),
    };
    if zones.is_empty() {
        let example = match provider.cloud {
            Cloud::Hetzner => "\"fsn1\", \"nbg1\"",
            Cloud::Cloudscale => "\"lpg1\"",
            Cloud::Ibm => "\"fra02\", \"fra04\"",
        };
        return item.fail(format!("pool {pool} has no zone"), format!("add zones = [{example}]"));
    }
    zones.retain(|zone| !context.control_plane || provider.zones.get(zone) != Some(&false));
    if zones.is_empty() {
        let why = format!("pool {pool} has no eligible zone: it is a control plane, and each of its zones refuses one");
        return item.fail(why, "add a zone that does not say control_plane = false");
    }
    Some(zones)
}

fn shape(table: &Table<'_>, cloud: Cloud, context: &Context<'_>, sources: &mut Sources) -> Option<Shape> {
    for (key, clouds) in OWN_KEYS.iter().filter(|(_, clouds)| !clouds.contains(&cloud)) {
        if let Some(item) = table.get(key) {
            let owners = clouds.iter().map(Cloud::to_string).collect::<Vec<_>>().join(" and ");
            item.reject(format!("`{key}` is a key for {owners}, and this pool is at {cloud}"), "remove it");
        }
    }
    let (example_type, example_image) = match cloud {
        Cloud::Hetzner => ("\"cx22\"", "\"debian-12\""),
        Cloud::Cloudscale => ("\"flex-4-2\"", "\"debian-12\""),
        Cloud::Ibm => ("", "\"DEBIAN_LATEST\""),
    };
    let image = table.require("image", example_image).and_then(|item| word(&item));
    let mut shape = Shape { group: table.read("placement_group", word), ..Shape::default() };
    if cloud == Cloud::Cloudscale {
        let keys = table.require("ssh_keys", "[\"keys/ops.pub\"]").map(|item| item.list()).unwrap_or_default();
        shape.ssh_keys = keys.iter().filter_map(|item| public_key(item, sources)).collect();
        shape.volume_size_gb = table.read("volume_size_gb", |item| item.number(1..=1_000_000));
    } else {
        shape.ssh_keys = table.list("ssh_keys").iter().filter_map(word).collect();
    }
    if cloud == Cloud::Ibm {
        shape.cpus = table.require("cpus", "2").and_then(|item| item.number(1..=1024));
        shape.memory_mb = table.require("memory_mb", "4096").and_then(|item| item.number(1024..=4 << 20));
        shape.local_disk = table.read("local_disk", Item::flag).unwrap_or(false);
        shape.hourly = table.read("hourly", Item::flag).unwrap_or(true);
        shape.port_speed = table.read("port_speed_mbps", |item| item.number(10..=100_000));
        shape.domain = match (table.get("domain"), context.domain) {
            (None, Some(domain)) => Some(domain.to_ascii_lowercase()),
            _ => Some(table.require("domain", "\"example.net\"")?.parse_lowercase::<Domain>()?.to_string()),
        };
    } else {
        shape.machine_type = table.require("type", example_type).and_then(|item| word(&item));
        shape.network = table.read("network", word);
    }
    Some(Shape { image: image?, ..shape })
}

/// Where the kind of provider is in doubt, the keys that some kind has are no further errors.
pub fn overlook_pool(table: &Table<'_>) {
    let common = ["zone", "zones", "image", "placement_group", "ssh_keys", "user_data", "ssh"];
    common.into_iter().chain(OWN_KEYS.map(|(key, _)| key)).for_each(|key| _ = table.get(key));
}

pub fn overlook_provider(table: &Table<'_>) {
    let keys = "token vip_token credentials vip_credentials endpoint poll_interval ready_timeout shutdown_timeout \
        join_address zones bootstrap_key port user ssh_jump ssh_jump_host_key authorized_keys_path";
    keys.split(' ').for_each(|key| _ = table.get(key));
}
