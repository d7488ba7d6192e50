//! What is the same for every cloud: ownership checks, whole listings, and Muster's own groups.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Mutex;

use muster_shared::names::{Name, NodeId};

use super::cloudscale::Cloudscale;
use super::hetzner::Hetzner;
use super::http::{Http, lock};
use super::ibm::Ibm;
use super::marker::Marker;
use super::{Address, CloudError, FloatingIp, Found, Group, Order, ProviderId, Result, Server, ServerState, Stop};
use crate::fleet::cloud::{Account, Cloud, CloudPool};

/// One account's client. Share it: it paces all requests together.
pub struct Client {
    api: Api,
    cloud: Cloud,
    marker: Marker,
    /// Servers that were there at the last look.
    known: Mutex<BTreeMap<ProviderId, Server>>,
    /// Held from the choice of a group until the server is in it.
    grouping: tokio::sync::Mutex<()>,
}

enum Api {
    Hetzner(Hetzner),
    Cloudscale(Cloudscale),
    Ibm(Ibm),
}

/// Each cloud has these methods, under the same names.
macro_rules! ask {
    ($client:ident . $($call:tt)+) => {
        match &$client.api {
            Api::Hetzner(api) => api.$($call)+.await,
            Api::Cloudscale(api) => api.$($call)+.await,
            Api::Ibm(api) => api.$($call)+.await,
        }
    };
}

impl Client {
    /// `fleet` is the 12 hex digits that mark this fleet's things.
    pub fn new(account: &Account, credentials: &str, fleet: &str) -> Result<Self> {
        let marker = Marker::new(fleet);
        let marker = marker.ok_or_else(|| CloudError::Permanent(format!("{fleet:?} is not a fleet's marker")))?;
        let http = Http::new(account, credentials)?;
        let api = match account.cloud {
            Cloud::Hetzner => Api::Hetzner(Hetzner::new(http, marker.clone())),
            Cloud::Cloudscale => Api::Cloudscale(Cloudscale { http, marker: marker.clone() }),
            Cloud::Ibm => Api::Ibm(Ibm::new(http, marker.clone())),
        };
        Ok(Self { api, cloud: account.cloud, marker, known: Mutex::default(), grouping: Default::default() })
    }

    /// All of this fleet's servers. Two may be for one node, if a create was sent twice.
    pub async fn servers(&self) -> Result<Vec<Server>> {
        let known = lock(&self.known).clone();
        let listed = ask!(self.servers())?;
        let mut servers: BTreeMap<_, _> = listed.into_iter().map(|server| (server.id.clone(), server)).collect();
        // A listing may lag, and its pages may shift while they are read. Only the server's own address says "gone".
        let mut gone = Vec::new();
        for (id, last) in known {
            if let Entry::Vacant(entry) = servers.entry(id) {
                match self.server(entry.key()).await? {
                    Some(server) => _ = entry.insert(server),
                    None => gone.push(last),
                }
            }
        }
        if let Api::Hetzner(hetzner) = &self.api {
            hetzner.follow_creates(&mut servers, &gone).await?;
        }
        let mut known = lock(&self.known);
        gone.iter().for_each(|server| drop(known.remove(&server.id)));
        known.extend(servers.clone());
        Ok(servers.into_values().collect())
    }

    /// `None`: it is gone, or does not carry this fleet's marker.
    pub async fn server(&self, id: &ProviderId) -> Result<Option<Server>> {
        Ok(match self.find(id).await? {
            Found::Ours(server) => Some(*server),
            Found::Gone | Found::Foreign => None,
        })
    }

    async fn find(&self, id: &ProviderId) -> Result<Found> {
        if id.cloud() != self.cloud {
            return Err(CloudError::Permanent(format!("{id} is not a server of {}", self.cloud)));
        }
        ask!(self.server(id.id()))
    }

    /// Checks all that can be known before anything is created.
    pub async fn verify(&self, pool: &CloudPool) -> Result<()> {
        for zone in &pool.zones {
            ask!(self.verify(&pool.shape, zone))?;
        }
        Ok(())
    }

    /// Sends the order once. After [`CloudError::Unknown`], look for the server before ordering again.
    pub async fn create(&self, order: &Order) -> Result<Server> {
        let created = if order.apart && order.shape.group.is_none() {
            let _grouping = self.grouping.lock().await;
            let group = self.group_with_room(order).await.map_err(CloudError::before_the_order)?;
            ask!(self.create(order, Some(group)))
        } else {
            ask!(self.create(order, None))
        };
        match &created {
            Ok(server) => drop(lock(&self.known).insert(server.id.clone(), server.clone())),
            // What was looked up may have been deleted and made again.
            Err(CloudError::Permanent(_)) => ask!(self.http.forget()),
            Err(_) => {}
        }
        created
    }

    async fn group_with_room(&self, order: &Order) -> Result<String> {
        let room = match self.cloud {
            Cloud::Hetzner => 10,
            Cloud::Cloudscale => 4,
            Cloud::Ibm => 5,
        };
        let groups: Vec<Group> = ask!(self.groups())?;
        let mut number = 0;
        loop {
            let name = self.marker.group(&order.pool, &order.zone, number);
            match groups.iter().filter(|group| group.name == name).max_by_key(|group| group.members) {
                Some(group) if group.members < room => return Ok(group.id.clone()),
                Some(_) => number += 1,
                None => return ask!(self.create_group(&name, order)),
            }
        }
    }

    /// Deletes Muster's own groups that are empty.
    pub async fn tidy(&self) -> Result<()> {
        let _grouping = self.grouping.lock().await;
        for group in ask!(self.groups())?.iter().filter(|group| group.members == 0) {
            ask!(self.delete_group(&group.id))?;
        }
        Ok(())
    }

    /// Asks the guest to shut down. It may not listen.
    pub async fn shut_down(&self, id: &ProviderId, node: &NodeId) -> Result<()> {
        self.stop(id, node, Stop::ShutDown).await
    }

    pub async fn power_off(&self, id: &ProviderId, node: &NodeId) -> Result<()> {
        self.stop(id, node, Stop::PowerOff).await
    }

    /// Starts the deletion. It is done when [`Self::servers`] no longer has the server.
    pub async fn delete(&self, id: &ProviderId, node: &NodeId) -> Result<()> {
        self.stop(id, node, Stop::Delete).await?;
        if let Api::Hetzner(hetzner) = &self.api {
            hetzner.forget_create(id);
        }
        Ok(())
    }

    async fn stop(&self, id: &ProviderId, node: &NodeId, how: Stop) -> Result<()> {
        match self.find(id).await? {
            Found::Gone => Ok(()),
            Found::Ours(server) if server.node == *node => match server.state {
                ServerState::Deleting => Ok(()),
                ServerState::Off if how != Stop::Delete => Ok(()),
                _ => ask!(self.stop(id.id(), how)),
            },
            _ => Err(CloudError::Permanent(format!(
                "{id} does not carry the marker of node {node}, so it is left alone"
            ))),
        }
    }

    /// The floating IPs that Muster made for this fleet.
    pub async fn floating_ips(&self) -> Result<Vec<FloatingIp>> {
        let all: Vec<Address> = ask!(self.addresses())?;
        Ok(all.into_iter().map(|address| address.ip).filter(|ip| ip.made_for.is_some()).collect())
    }

    /// Anyone's floating IP, by address or name: at cloudscale its tag `name`, and at IBM Cloud its subnet's note.
    pub async fn find_floating_ip(&self, wanted: &str) -> Result<Option<FloatingIp>> {
        let mut found: Vec<Address> = ask!(self.addresses())?;
        found.retain(|one| one.ip.answers_to(wanted));
        if found.len() > 1 {
            let why = format!("{} has {} floating IPs named {wanted:?}; give the address", self.cloud, found.len());
            return Err(CloudError::Permanent(why));
        }
        Ok(found.pop().map(|address| address.ip))
    }

    /// Gives the VIP's address if it has one already, so it can be repeated.
    pub async fn create_floating_ip(&self, vip: &Name, zone: &Name) -> Result<FloatingIp> {
        match self.floating_ips().await?.into_iter().find(|ip| ip.made_for.as_ref() == Some(vip)) {
            Some(ip) => Ok(ip),
            None => ask!(self.create_address(vip, zone)),
        }
    }

    pub async fn release_floating_ip(&self, ip: &FloatingIp) -> Result<()> {
        let all: Vec<Address> = ask!(self.addresses())?;
        match all.iter().find(|now| now.ip.id == ip.id && now.ip.address == ip.address) {
            None => Ok(()),
            Some(now) if now.ip.made_for.is_some() && now.ip.made_for == ip.made_for => ask!(self.release(now)),
            Some(_) => Err(CloudError::Permanent(format!("Muster did not make {}, so it is left alone", ip.address))),
        }
    }
}
