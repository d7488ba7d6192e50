//! The nodes as other tools want them: targets for Prometheus, and hosts for an inventory.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;

use axum::Json;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use jiff::Timestamp;
use muster_shared::names::{Arch, Commit, Hostname, Name, NodeId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::openapi::{Input, Operation};
use super::{Answer, Failure, Role, Route, Shared};
use crate::fleet::Selector;
use crate::world::{Moment, Node, World};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/targets", Role::Read, "list_targets", "Lists nodes for Prometheus's HTTP discovery", targets),
        Route::get("/v1/inventory", Role::Read, "get_inventory", "Lists nodes with their tags and facts", inventory),
    ]
}

/// A node is listed if it matches any of these, and with none, every node. Each may be repeated.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Selection {
    pool: BTreeSet<Name>,
    tag: BTreeSet<Name>,
}

#[derive(Deserialize, JsonSchema)]
struct TargetsQuery {
    /// The port to scrape on each node.
    port: NonZeroU16,
    /// Which of a node's addresses. By default the private one, or else the public one.
    address: Option<AddressKind>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum AddressKind {
    Private,
    Public,
}

#[derive(Serialize, JsonSchema)]
struct TargetGroup {
    targets: [String; 1],
    labels: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct InventoryView {
    /// All of the fleet's, whichever nodes were asked for.
    pub pools: BTreeSet<Name>,
    pub hosts: Vec<HostView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct HostView {
    pub id: NodeId,
    pub name: Hostname,
    pub pool: Name,
    pub index: u32,
    pub zone: Option<Name>,
    pub tags: BTreeSet<Name>,
    pub online: bool,
    /// Null while it is online, and while nothing is known of it, as just after a coordinator has started.
    #[schemars(with = "Option<Moment>")]
    pub offline_since: Option<Timestamp>,
    pub drained: bool,
    pub private_address: Option<IpAddr>,
    pub public_address: Option<IpAddr>,
    /// How Muster logs in to it, if it does.
    pub ssh: Option<SshView>,
    /// The rest is the node's own word.
    pub commit: Commit,
    pub arch: Arch,
    pub os_id: String,
    pub os_version: String,
    pub kernel: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SshView {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub jump: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Selection {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let Query(pairs) = Query::<Vec<(String, String)>>::try_from_uri(&parts.uri).map_err(Failure::bad_request)?;
        let mut selection = Self::default();
        for (key, value) in pairs {
            let names = match key.as_str() {
                "pool" => &mut selection.pool,
                "tag" => &mut selection.tag,
                "port" | "address" => continue,
                // A slip would otherwise select the whole fleet.
                _ => return Err(Failure::bad_request(format!("{key:?} is no parameter; select by pool and tag"))),
            };
            names.insert(value.parse::<Name>().map_err(Failure::bad_request)?);
        }
        Ok(selection)
    }
}

impl Input for Selection {
    fn describe(operation: &mut Operation) {
        <Query<Self> as Input>::describe(operation);
    }
}

/// Offline nodes too, so that those who watch them find out. A node is listed once it is approved and has reported.
fn hosts(world: &World, Selection { pool: pools, tag: tags }: Selection) -> Vec<HostView> {
    let select = Selector { pools, tags, nodes: BTreeSet::new() };
    let Some(fleet) = world.fleet() else { return Vec::new() };
    let host = |node: &Node| {
        let (build, facts) = (node.build.as_ref()?, node.facts.as_ref()?);
        let access = node.claim.as_ref().map(|claim| &claim.access);
        let pool = fleet.pools.get(&node.pool)?;
        let machine = access.map(|access| access.machine());
        let mask = &world.seen.mask;
        Some(HostView {
            id: node.id.clone(),
            name: node.name.clone(),
            pool: node.pool.clone(),
            index: node.index,
            zone: node.zone().cloned(),
            tags: fleet.tags_of(pool, machine.as_ref(), &node.name).cloned().collect(),
            online: world.seen.presence.contains_key(&node.id),
            offline_since: node.absence.as_ref().map(|absence| absence.since),
            drained: node.upkeep.drain.is_some(),
            private_address: node.addresses.private,
            public_address: node.addresses.public,
            ssh: access.map(|access| SshView {
                host: access.host.clone(),
                port: access.port,
                user: access.user.clone(),
                jump: access.jump.clone(),
            }),
            commit: build.commit.clone(),
            arch: build.arch.clone(),
            os_id: mask.hide(&facts.os_id),
            os_version: mask.hide(&facts.os_version),
            kernel: mask.hide(&facts.kernel),
        })
    };
    let chosen = world.nodes.values().filter(|node| node.approved && node.is_selected(fleet, &select));
    let mut hosts: Vec<_> = chosen.filter_map(host).collect();
    hosts.sort_by(|a, b| (&a.pool, a.index).cmp(&(&b.pool, b.index)));
    hosts
}

async fn inventory(State(daemon): Shared, selection: Selection) -> Answer<InventoryView> {
    let inventory = daemon.engine.read(move |engine, _| InventoryView {
        pools: engine.world.fleet().into_iter().flat_map(|fleet| fleet.pools.keys().cloned()).collect(),
        hosts: hosts(&engine.world, selection),
    });
    Ok(Json(inventory.await?))
}

async fn targets(
    State(daemon): Shared,
    Query(query): Query<TargetsQuery>,
    selection: Selection,
) -> Answer<Vec<TargetGroup>> {
    let hosts = daemon.engine.read(move |engine, _| hosts(&engine.world, selection)).await?;
    Ok(Json(hosts.iter().filter_map(|host| target(host, query.address, query.port.get())).collect()))
}

fn target(host: &HostView, kind: Option<AddressKind>, port: u16) -> Option<TargetGroup> {
    let address = match kind {
        Some(AddressKind::Private) => host.private_address,
        Some(AddressKind::Public) => host.public_address,
        None => host.private_address.or(host.public_address),
    };
    // With a comma on either side of each, one pattern finds a tag wherever it stands.
    let tags = host.tags.iter().fold(",".to_owned(), |list, tag| format!("{list}{tag},"));
    let labels = [
        ("node", host.name.to_string()),
        ("id", host.id.to_string()),
        ("pool", host.pool.to_string()),
        ("zone", host.zone.as_ref().map_or(String::new(), Name::to_string)),
        ("tags", tags),
        ("drained", host.drained.to_string()),
    ];
    Some(TargetGroup {
        targets: [SocketAddr::new(address?, port).to_string()],
        labels: labels.map(|(name, value)| (format!("__meta_muster_{name}"), value)).into(),
    })
}
