//! cloudscale.ch.

use std::net::IpAddr;

use muster_shared::names::Name;
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::http::Http;
use super::marker::{self, Labels, Marker};
use super::reply::{Effect, Reply};
use super::{Address, CloudError, FloatingIp, Found, Group, Order, ProviderId, Result, Server, ServerState, Stop};
use crate::fleet::cloud::{Cloud, Shape};

pub struct Cloudscale {
    pub http: Http,
    pub marker: Marker,
}

#[derive(Deserialize)]
struct RawServer {
    uuid: String,
    name: String,
    status: String,
    tags: Labels,
    #[serde(default)]
    zone: Value,
    interfaces: Option<Vec<Value>>,
    ssh_host_keys: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RawAddress {
    network: String,
    server: Option<Value>,
    tags: Labels,
}

#[derive(Deserialize)]
struct RawGroup {
    uuid: String,
    name: String,
    servers: Vec<Value>,
    tags: Labels,
}

impl RawServer {
    fn ours(self, marker: &Marker) -> Option<Server> {
        let address = |kind: &str| {
            let interfaces = self.interfaces.iter().flatten().filter(|interface| interface["type"] == kind);
            let addresses = interfaces.filter_map(|interface| interface["addresses"].as_array()).flatten();
            addresses.filter_map(|one| one["address"].as_str()?.parse::<IpAddr>().ok()).min_by_key(IpAddr::is_ipv6)
        };
        let is_key =
            |key: &&String| key.split(' ').count() == 2 && key.bytes().all(|b| b == b' ' || b.is_ascii_graphic());
        let keys = self.ssh_host_keys.iter().flatten().filter(is_key);
        let zone = self.zone["slug"].as_str();
        Some(Server {
            id: ProviderId::new(Cloud::Cloudscale, &self.uuid)?,
            node: marker.node(&self.tags)?,
            state: match self.status.as_str() {
                "running" => ServerState::Running,
                "stopped" => ServerState::Off,
                other => ServerState::busy(other),
            },
            zone: zone.map(str::to_owned),
            region: zone.map(super::region_of),
            public: address("public"),
            private: address("private"),
            network: None,
            host_key: keys.min_by_key(|key| !key.starts_with("ssh-ed25519 ")).cloned(),
            name: self.name,
        })
    }
}

impl RawAddress {
    fn address(mut self, marker: &Marker) -> Option<Address> {
        let address: IpAddr = self.network.split('/').next()?.parse().ok()?;
        let made_for = marker.vip(&self.tags);
        let ip = FloatingIp {
            id: address.to_string(),
            address,
            name: self.tags.remove("name"),
            made_for,
            assigned: self.server.is_some(),
        };
        Some(Address { ip, billing_item: None })
    }
}

fn cause(reply: &Reply) -> String {
    let fields = reply.body.as_object().into_iter().flatten().map(|(field, said)| {
        let said = said.as_str().map_or_else(|| said.to_string(), str::to_owned);
        if field == "detail" { said } else { format!("{field}: {said}") }
    });
    fields.collect::<Vec<_>>().join("; ")
}

fn checked(reply: Reply) -> Result<Reply> {
    if reply.is_success() { Ok(reply) } else { Err(reply.failure(&cause(&reply))) }
}

/// A 404 from something else on the way is not the cloud's word.
fn is_gone(reply: &Reply) -> bool {
    reply.status == 404 && reply.body["detail"].is_string()
}

impl Cloudscale {
    async fn list<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<T>> {
        checked(self.http.send(Effect::Reads, Method::GET, path, query, None).await?)?.read("")
    }

    async fn tagged<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        self.list(path, &[(&format!("tag:{}", marker::FLEET), self.marker.fleet())]).await
    }

    async fn post(&self, path: &str, body: &Value) -> Result<Reply> {
        checked(self.http.send(Effect::Changes, Method::POST, path, &[], Some(body)).await?)
    }

    async fn unless_gone(&self, method: Method, path: &str) -> Result<()> {
        match self.http.send(Effect::Changes, method, path, &[], None).await? {
            reply if is_gone(&reply) => Ok(()),
            // The call has no input, so it is the thing's state that is wrong, as while a server is changing.
            reply if reply.status == 400 => Err(CloudError::passing(reply.says(&cause(&reply)))),
            reply => checked(reply).map(drop),
        }
    }

    /// The one thing under `path` that fits.
    async fn look_up(&self, path: &str, what: String, fits: impl Fn(&Value) -> bool) -> Result<Value> {
        let look = async {
            let mut found: Vec<Value> = self.list(path, &[]).await?;
            found.retain(&fits);
            if found.len() > 1 {
                return Err(CloudError::Permanent(format!("cloudscale has more than one {what}; give its UUID")));
            }
            found.pop().ok_or_else(|| CloudError::Permanent(format!("cloudscale has no {what}")))
        };
        self.http.cached(what.clone(), look).await
    }

    async fn uuid(&self, path: &str, what: &str, wanted: &str, zone: &Name) -> Result<Value> {
        let fits =
            |one: &Value| (one["uuid"] == wanted || one["name"] == wanted) && one["zone"]["slug"] == zone.as_str();
        Ok(self.look_up(path, format!("{what} {wanted:?} in zone {zone}"), fits).await?["uuid"].clone())
    }

    pub async fn servers(&self) -> Result<Vec<Server>> {
        let listed: Vec<RawServer> = self.tagged("/servers").await?;
        Ok(listed.into_iter().filter_map(|server| server.ours(&self.marker)).collect())
    }

    pub async fn server(&self, id: &str) -> Result<Found> {
        match self.http.send(Effect::Reads, Method::GET, &format!("/servers/{id}"), &[], None).await? {
            reply if is_gone(&reply) => Ok(Found::Gone),
            reply => Ok(checked(reply)?.read::<RawServer>("")?.ours(&self.marker).into()),
        }
    }

    pub async fn verify(&self, shape: &Shape, zone: &Name) -> Result<()> {
        let has_zone =
            |region: &Value| region["zones"].as_array().into_iter().flatten().any(|one| one["slug"] == zone.as_str());
        self.look_up("/regions", format!("zone {zone}"), has_zone).await?;
        let flavor = shape.machine_type.as_deref().unwrap_or_default();
        self.look_up("/flavors", format!("flavor {flavor:?}"), |one| one["slug"] == flavor).await?;
        // An account's own images are not in this list.
        if !shape.image.starts_with("custom:") {
            self.look_up("/images", format!("image {:?}", shape.image), |one| one["slug"] == shape.image).await?;
        }
        self.template(shape, zone).await.map(drop)
    }

    async fn template(&self, shape: &Shape, zone: &Name) -> Result<Value> {
        let mut body =
            json!({ "flavor": shape.machine_type, "image": shape.image, "zone": zone, "ssh_keys": shape.ssh_keys });
        if let Some(size) = shape.volume_size_gb {
            body["volume_size_gb"] = size.into();
        }
        if let Some(network) = &shape.network {
            let network = self.uuid("/networks", "network", network, zone).await?;
            body["interfaces"] = json!([{ "network": "public" }, { "network": network }]);
        }
        if let Some(group) = &shape.group {
            body["server_groups"] = json!([self.uuid("/server-groups", "server group", group, zone).await?]);
        }
        Ok(body)
    }

    pub async fn create(&self, order: &Order, group: Option<String>) -> Result<Server> {
        let mut body = self.template(&order.shape, &order.zone).await?;
        body["name"] = json!(order.name);
        body["tags"] = json!(self.marker.of_server(order));
        if let Some(group) = group {
            body["server_groups"] = json!([group]);
        }
        if let Some(data) = &order.user_data {
            body["user_data"] = json!(data);
        }
        let reply = self.post("/servers", &body).await?;
        reply.read::<RawServer>("")?.ours(&self.marker).ok_or_else(|| reply.doubt("the new server lacks its tags"))
    }

    pub async fn stop(&self, id: &str, how: Stop) -> Result<()> {
        match how {
            Stop::ShutDown => self.unless_gone(Method::POST, &format!("/servers/{id}/stop")).await,
            // There is no harder stop, and deleting needs none.
            Stop::PowerOff => Ok(()),
            Stop::Delete => self.unless_gone(Method::DELETE, &format!("/servers/{id}")).await,
        }
    }

    pub async fn groups(&self) -> Result<Vec<Group>> {
        let all: Vec<RawGroup> = self.tagged("/server-groups").await?;
        let ours = all.into_iter().filter(|group| self.marker.is_on(&group.tags));
        Ok(ours.map(|group| Group { id: group.uuid, name: group.name, members: group.servers.len() }).collect())
    }

    pub async fn create_group(&self, name: &str, order: &Order) -> Result<String> {
        let tags = self.marker.of_group(order);
        let body = json!({ "name": name, "type": "anti-affinity", "zone": order.zone, "tags": tags });
        self.post("/server-groups", &body).await?.read("/uuid")
    }

    pub async fn delete_group(&self, id: &str) -> Result<()> {
        self.unless_gone(Method::DELETE, &format!("/server-groups/{id}")).await
    }

    pub async fn addresses(&self) -> Result<Vec<Address>> {
        let all: Vec<RawAddress> = self.list("/floating-ips", &[]).await?;
        Ok(all.into_iter().filter_map(|ip| ip.address(&self.marker)).collect())
    }

    /// It is global, since each zone is a region of its own and a VIP's peers may be in several.
    pub async fn create_address(&self, vip: &Name, _zone: &Name) -> Result<FloatingIp> {
        let body = json!({ "ip_version": 4, "type": "global", "tags": self.marker.of_address(vip) });
        let reply = self.post("/floating-ips", &body).await?;
        let made = reply.read::<RawAddress>("")?.address(&self.marker);
        Ok(made.ok_or_else(|| reply.doubt("the new floating IP has no address"))?.ip)
    }

    pub async fn release(&self, address: &Address) -> Result<()> {
        self.unless_gone(Method::DELETE, &format!("/floating-ips/{}", address.ip.address)).await
    }
}
