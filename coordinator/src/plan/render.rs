//! From a revision and the live inputs to one node's desired state.

mod catalogue;
mod contents;
mod entries;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use muster_shared::blob::{Blob, Hash};
use muster_shared::desired::{HostnameSpec, Release, Resource, ResourceKey};
use muster_shared::names::{Arch, Hostname, Name, NodeId};
use muster_shared::report::Facts;
use muster_shared::wire;

use self::catalogue::Catalogue;
use self::entries::Entries;
use super::collect::Collected;
use super::exports::{Index, Input, LeftOut, Records};
use super::memo::Memo;
use super::resources::{Latest, Prepared, Resources};
use super::template::Templates;
use super::vip::haproxy::Role;
use super::{host, naming, vip};
use crate::fleet::{Fleet, MachineId, Pool, Selector};
use crate::world::{Addresses, DrainCause, Node, Revision, Roster, Traffic, is_local_interface};

/// A desired state, but for its generation.
#[derive(Debug, Clone, Default)]
pub struct Rendered {
    pub enforce: bool,
    pub confirm_timeout: Duration,
    pub agent: Option<Release>,
    pub resources: Resources,
    /// What templates gave. All other contents are in the blob store.
    pub contents: BTreeMap<Hash, Arc<[u8]>>,
    /// The pools whose members its VIPs depend on. It hears of their changes at once.
    pub reads: BTreeSet<Name>,
    /// What else it depends on. It hears of those changes a burst at a time.
    pub inputs: BTreeSet<Input>,
    pub left_out: Vec<Arc<[LeftOut]>>,
    /// The secrets that its templates asked for.
    pub secrets: BTreeSet<Name>,
    pub traffic: Arc<Traffic>,
}

impl Rendered {
    pub fn digest(&self) -> Hash {
        let resources = self.resources.0.iter().map(|prepared| prepared.digest);
        wire::digest_of_digests(self.enforce, self.confirm_timeout, self.agent.as_ref(), resources)
    }

    /// All that the node may fetch.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.resources.iter().filter_map(Resource::content).chain(self.agent.as_ref().and_then(|agent| agent.binary))
    }
}

/// The part of a node's record that a render can depend on.
#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    pub name: Hostname,
    pub id: NodeId,
    pub role: Role,
    pub hosting: Option<crate::world::Hosting>,
    sets_hostname: bool,
    reports_only: bool,
    pools: Vec<Name>,
    index: u32,
    machine: Option<MachineId>,
    ssh_port: Option<u16>,
    zone: Option<Name>,
    arch: Option<Arch>,
    pub addresses: Addresses,
    pub facts: Option<Facts>,
}

impl Member {
    pub fn of(node: &Node) -> Self {
        let claim = node.claim.as_ref();
        Self {
            name: node.name.clone(),
            id: node.id.clone(),
            role: match node.upkeep.drain_cause() {
                None => Role::Serving,
                Some(DrainCause::Operator) => Role::Out,
                Some(_) => Role::LastResort,
            },
            sets_hostname: naming::sets_hostname(node),
            reports_only: node.reports_only,
            pools: node.pool_names().cloned().collect(),
            index: node.index,
            machine: claim.map(|claim| claim.access.machine()),
            ssh_port: claim.map(|claim| claim.access.port),
            zone: node.zone().cloned(),
            hosting: node.hosting.clone(),
            arch: node.build.as_ref().map(|build| build.arch.clone()),
            addresses: node.addresses,
            // A reboot or a change of name by hand must not re-render anything.
            facts: node.facts.clone().map(|facts| Facts { boot_id: String::new(), hostname: String::new(), ..facts }),
        }
    }

    fn is_in(&self, fleet: &Fleet, pool: &Name) -> bool {
        pool_in(fleet, &self.pools).is_some_and(|(name, _)| name == pool)
    }

    /// Those that its traffic to other nodes may come from.
    fn all_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let reported = self.facts.iter().flat_map(|facts| &facts.addresses);
        let reported = reported.filter(|address| !is_local_interface(&address.interface)).map(|address| address.ip);
        reported.chain(self.addresses.private).chain(self.addresses.public)
    }
}

/// The pool that goes by the first of these names that the fleet knows.
pub fn pool_in<'a, 'n>(fleet: &'a Fleet, names: impl IntoIterator<Item = &'n Name>) -> Option<(&'a Name, &'a Pool)> {
    names.into_iter().find_map(|name| fleet.pools.get_key_value(name))
}

type Members = Arc<BTreeMap<NodeId, Member>>;

/// Renders, and remembers what many nodes share.
#[derive(Default)]
pub struct Renderer {
    members: Members,
    vips: vip::render::Live,
    scopes: BTreeMap<u64, Scope>,
    /// Of every node, whether or not they count.
    records: BTreeMap<NodeId, Records>,
    exports: Arc<Index>,
    /// Each with the node that made it.
    changes: Vec<(NodeId, Input)>,
    /// Templates get stand-ins for secrets.
    is_blind: bool,
}

/// What is remembered about one revision.
struct Scope {
    catalogue: Arc<Catalogue>,
    entries: Entries,
    latest: Latest,
    templates: Templates,
    memos: HashMap<String, Memo>,
    /// By the number of the `[[collect]]` entry.
    collected: HashMap<usize, (BTreeSet<Input>, Collected)>,
}

impl Renderer {
    /// One that knows the same of the nodes, and gives templates stand-ins for secrets.
    pub fn blinded(&self) -> Self {
        let (members, vips, exports) = (self.members.clone(), self.vips.clone(), self.exports.clone());
        Self { members, vips, exports, is_blind: true, ..Self::default() }
    }

    /// Takes note of a node's record, or of its end. Gives the pools whose rosters have changed.
    pub fn observe(&mut self, id: &NodeId, node: Option<&Node>) -> BTreeSet<Name> {
        // A claimed machine is listed before it joins, so that the first config of each peer already names the others.
        let listed = node.filter(|node| node.is_managed() || (node.claim.is_some() && node.addresses.main().is_some()));
        let new = listed.map(Member::of);
        if self.members.get(id) == new.as_ref() {
            return BTreeSet::new();
        }
        let mut pools: BTreeSet<_> = new.iter().flat_map(|member| member.pools.clone()).collect();
        let members = Arc::make_mut(&mut self.members);
        let old = match new {
            Some(member) => members.insert(id.clone(), member),
            None => members.remove(id),
        };
        pools.extend(old.into_iter().flat_map(|member| member.pools));
        self.note(id, pools.iter().cloned().map(Input::Pool).collect());
        self.index(id);
        for scope in self.scopes.values_mut() {
            if let Ok(mut rosters) = scope.catalogue.rosters.lock() {
                rosters.retain(|pool, _| !pools.contains(pool));
            }
            if let Ok(mut addresses) = scope.catalogue.addresses.lock() {
                addresses.retain(|pool, _| !pools.contains(pool));
            }
        }
        pools
    }

    /// The revision is the one whose dialect is in force.
    pub fn observe_roster(&mut self, vip: &Name, roster: Option<(&Roster, &Revision)>) {
        match roster {
            Some((roster, revision)) => self.vips.rosters.insert(vip.clone(), (roster.clone(), revision.clone())),
            None => self.vips.rosters.remove(vip),
        };
    }

    /// Any template may name a floating IP, so every node is to be rendered again.
    pub fn observe_floating(&mut self, floating: &vip::FloatingIps) {
        self.vips.floating = floating.clone();
        self.scopes.clear();
    }

    pub fn forget_revisions(&mut self, keep: impl Fn(u64) -> bool) {
        self.scopes.retain(|number, _| keep(*number));
    }

    pub fn render(&mut self, revision: &Revision, member: &Member) -> Rendered {
        let fleet = &revision.fleet;
        let Some((pool_name, pool)) = pool_in(fleet, &member.pools) else {
            // Its pool is younger than this revision, which so has nothing for it.
            return Rendered {
                enforce: !member.reports_only,
                confirm_timeout: fleet.rollout.confirm_timeout,
                ..Rendered::default()
            };
        };
        let scope = self
            .scopes
            .entry(revision.number)
            .or_insert_with(|| Scope::new(revision, &self.vips.floating, self.is_blind));
        let mut rendered = Rendered {
            enforce: pool.enforce && !member.reports_only,
            confirm_timeout: pool.rollout.confirm_timeout,
            agent: member.arch.as_ref().map(|arch| revision.release(arch)),
            ..Rendered::default()
        };
        if member.sets_hostname {
            rendered
                .resources
                .push(Resource::Hostname(HostnameSpec { name: member.name.clone(), domain: fleet.domain.clone() }));
        }
        let tags = scope.catalogue.tags(member, pool);
        let mut contested: HashMap<ResourceKey, usize> = HashMap::new();
        let selecting = scope.entries.selecting(pool_name, &tags, &member.name);
        rendered.resources.0.reserve_exact(selecting.len());
        for place in selecting {
            let (entry, given) = (&fleet.entries[place], scope.entries.prepared[place].clone());
            if scope.entries.is_contested[place] {
                if let Some(&earlier) = contested.get(&given.key) {
                    let reason = "two entries of the fleet file give this to the node".to_owned();
                    rendered.resources.0[earlier] = Prepared::new(Resource::Held { key: given.key.clone(), reason });
                    continue;
                }
                contested.insert(given.key.clone(), rendered.resources.0.len());
            }
            let filled = match (&entry.template, &entry.secret) {
                (Some(template), _) => {
                    let output = scope.output(template, member, &self.members, &self.exports);
                    Some(rendered.templated(&entry.resource, &output))
                }
                (None, Some(secret)) => {
                    let content = revision.secrets.bytes(secret).map(|bytes| (Blob::of(bytes), bytes.clone()));
                    Some(rendered.filled(&entry.resource, content, true))
                }
                (None, None) => None,
            };
            rendered.resources.0.push(filled.map_or(given, |resource| scope.latest.share(resource)));
        }
        for (number, entry) in fleet.collects.iter().enumerate() {
            if entry.select.selects(pool_name, &tags, &member.name) {
                scope.collect(number, entry, &self.exports, &mut rendered);
            }
        }
        let reads = RefCell::new(BTreeSet::new());
        let addresses_of = |pool: &Name| {
            reads.borrow_mut().insert(pool.clone());
            scope.catalogue.addresses_of(pool, &self.members)
        };
        let of_host = host::render(&host::Site {
            fleet,
            pool: pool_name,
            is_selected: &|select| select.selects(pool_name, &tags, &member.name),
            addresses_of: &addresses_of,
            ssh_port: member.ssh_port,
        });
        rendered.resources.0.extend(of_host.into_iter().map(|resource| scope.latest.share(resource)));
        rendered.inputs.extend(reads.into_inner().into_iter().map(Input::Pool));
        let read = RefCell::new(BTreeSet::new());
        let backends = |select: &Selector| {
            let by_pool_alone = select.tags.is_empty() && select.nodes.is_empty();
            read.borrow_mut()
                .extend(fleet.pools.keys().filter(|pool| !by_pool_alone || select.pools.contains(*pool)).cloned());
            scope.catalogue.backends(select, &self.members)
        };
        vip::render::add(
            &vip::render::Site { revision, member, pool: pool_name, live: &self.vips, backends: &backends },
            &mut rendered,
        );
        rendered.reads.extend(read.into_inner());
        rendered
    }
}

impl Scope {
    fn new(revision: &Revision, floating: &vip::FloatingIps, is_blind: bool) -> Self {
        let fleet = &revision.fleet;
        let secrets = if is_blind { revision.stand_ins() } else { revision.secrets.clone() };
        let catalogue = Arc::new(Catalogue::new(revision, floating, secrets));
        Self {
            catalogue,
            entries: Entries::of(&fleet.entries),
            latest: Latest::default(),
            templates: Templates::new(&fleet.templates),
            memos: HashMap::new(),
            collected: HashMap::new(),
        }
    }
}
