//! Hetzner Cloud.

mod api;
mod objects;

use std::collections::BTreeMap;
use std::sync::Mutex;

use muster_shared::names::Name;
use muster_shared::text;
use reqwest::Method;
use serde_json::{Value, json};

use super::http::{Http, lock};
use super::marker::{self, Marker};
use super::{Address, CloudError, FloatingIp, Found, Group, Order, ProviderId, Result, Server, ServerState, Stop};
use crate::fleet::cloud::Shape;
use api::{checked, code};
use objects::Action;

const ACTIONS_AT_ONCE: usize = 25;

pub struct Hetzner {
    pub http: Http,
    marker: Marker,
    /// A restart forgets these. A create that then fails shows as a server that never gets ready.
    creates: Mutex<BTreeMap<ProviderId, Create>>,
}

enum Create {
    /// The actions that have not finished.
    Running(Vec<i64>),
    Failed(String),
}

impl Hetzner {
    pub fn new(http: Http, marker: Marker) -> Self {
        Self { http, marker, creates: Mutex::default() }
    }

    fn selector(&self) -> String {
        format!("{}={}", marker::FLEET, self.marker.fleet())
    }

    pub async fn servers(&self) -> Result<Vec<Server>> {
        let listed: Vec<objects::Server> = self.list("servers", &[("label_selector", &self.selector())]).await?;
        Ok(listed.into_iter().filter_map(|server| server.ours(&self.marker)).collect())
    }

    /// Corrects a listing by the actions of recent creates. Hetzner may remove a server whose create has failed: that
    /// one stays in the listing, as failed, until it is deleted.
    pub async fn follow_creates(&self, servers: &mut BTreeMap<ProviderId, Server>, gone: &[Server]) -> Result<()> {
        let mut running = Vec::new();
        for (server, create) in lock(&self.creates).iter() {
            if let Create::Running(actions) = create {
                running.extend(actions.iter().map(|action| (server.clone(), *action, action.to_string())));
            }
        }
        for batch in running.chunks(ACTIONS_AT_ONCE) {
            let query: Vec<_> = batch.iter().map(|(.., id)| ("id", id.as_str())).collect();
            let actions: Vec<Action> = checked(self.get("/actions", &query).await?)?.read("/actions")?;
            let mut creates = lock(&self.creates);
            for (server, id, _) in batch {
                let Some(Create::Running(open)) = creates.get_mut(server) else { continue };
                match actions.iter().find(|action| action.id == *id) {
                    Some(action) if action.status == "error" => {
                        let cause = action.error.as_ref().map(|error| format!(": {}: {}", error.code, error.message));
                        let why = text::one_line(&format!("{} failed{}", action.command, cause.unwrap_or_default()));
                        creates.insert(server.clone(), Create::Failed(text::clip(&why, 400)));
                    }
                    Some(action) if action.status != "success" => {}
                    _ => open.retain(|other| other != id),
                }
            }
        }
        lock(&self.creates).retain(|id, create| {
            let last = gone.iter().find(|server| server.id == *id);
            if let (Create::Failed(_), Some(last)) = (&create, last) {
                servers.insert(id.clone(), last.clone());
            }
            let Some(server) = servers.get_mut(id) else { return last.is_none() };
            // The listing is older than the actions, so it may show a new server as off even if they have finished.
            server.state = match create {
                Create::Failed(why) => ServerState::Failed(why.clone()),
                Create::Running(_) if matches!(server.state, ServerState::Busy(_)) => server.state.clone(),
                Create::Running(_) => ServerState::busy("starting"),
            };
            !matches!(create, Create::Running(open) if open.is_empty())
        });
        Ok(())
    }

    pub fn forget_create(&self, id: &ProviderId) {
        lock(&self.creates).remove(id);
    }

    pub async fn server(&self, id: &str) -> Result<Found> {
        let reply = self.get(&format!("/servers/{id}"), &[]).await?;
        if code(&reply) == "not_found" {
            return Ok(Found::Gone);
        }
        Ok(checked(reply)?.read::<objects::Server>("/server")?.ours(&self.marker).into())
    }

    pub async fn verify(&self, shape: &Shape, zone: &Name) -> Result<()> {
        self.look_up("locations", "location", zone.as_str()).await?;
        self.look_up("server_types", "server type", shape.machine_type.as_deref().unwrap_or_default()).await?;
        self.look_up("images", "image", &shape.image).await?;
        self.template(shape, zone).await.map(drop)
    }

    async fn template(&self, shape: &Shape, zone: &Name) -> Result<Value> {
        let mut keys = Vec::new();
        for key in &shape.ssh_keys {
            keys.push(self.look_up("ssh_keys", "SSH key", key).await?);
        }
        let mut body =
            json!({ "server_type": shape.machine_type, "image": shape.image, "location": zone, "ssh_keys": keys });
        if let Some(network) = &shape.network {
            body["networks"] = json!([self.look_up("networks", "network", network).await?]);
        }
        if let Some(group) = &shape.group {
            body["placement_group"] = self.look_up("placement_groups", "placement group", group).await?;
        }
        Ok(body)
    }

    pub async fn create(&self, order: &Order, group: Option<String>) -> Result<Server> {
        let mut body = self.template(&order.shape, &order.zone).await?;
        body["name"] = json!(order.name);
        body["labels"] = json!(self.marker.of_server(order));
        if let Some(group) = group {
            body["placement_group"] = json!(group.parse::<i64>().ok());
        }
        if let Some(data) = &order.user_data {
            body["user_data"] = json!(data);
        }
        let reply = self.post("/servers", &body).await?;
        if code(&reply) == "uniqueness_error" {
            return self.adopt(order).await;
        }
        let reply = checked(reply)?;
        let server = reply.read::<objects::Server>("/server")?.ours(&self.marker);
        let server = server.ok_or_else(|| reply.doubt("the new server lacks its labels"))?;
        let actions = reply.body["next_actions"].as_array().into_iter().flatten().chain([&reply.body["action"]]);
        let actions = actions.filter_map(|action| action["id"].as_i64()).collect();
        lock(&self.creates).insert(server.id.clone(), Create::Running(actions));
        Ok(Server { state: ServerState::busy("initializing"), ..server })
    }

    /// The name is taken: by an earlier try for this node, or by someone else.
    async fn adopt(&self, order: &Order) -> Result<Server> {
        let name = order.name.as_str();
        let named: Vec<objects::Server> = self.list("servers", &[("name", name)]).await?;
        match named.into_iter().find(|server| server.name == name).map(|server| server.ours(&self.marker)) {
            Some(Some(server)) if server.node == order.node => Ok(server),
            Some(Some(other)) => Err(CloudError::passing(format!("{} still has the name {name}", other.id))),
            Some(None) => Err(CloudError::Permanent(format!(
                "a server that is not this fleet's is named {name}; rename it, or change the pool's `hostname`"
            ))),
            None => Err(CloudError::Unknown(format!("Hetzner has a server named {name}, but does not list it yet"))),
        }
    }

    pub async fn stop(&self, id: &str, how: Stop) -> Result<()> {
        match how {
            Stop::ShutDown => self.unless_gone(Method::POST, &format!("/servers/{id}/actions/shutdown")).await,
            Stop::PowerOff => self.unless_gone(Method::POST, &format!("/servers/{id}/actions/poweroff")).await,
            Stop::Delete => self.unless_gone(Method::DELETE, &format!("/servers/{id}")).await,
        }
    }

    pub async fn groups(&self) -> Result<Vec<Group>> {
        let all: Vec<objects::Group> = self.list("placement_groups", &[("label_selector", &self.selector())]).await?;
        let ours = all.into_iter().filter(|group| self.marker.is_on(&group.labels));
        Ok(ours
            .map(|group| Group { id: group.id.to_string(), name: group.name, members: group.servers.len() })
            .collect())
    }

    pub async fn create_group(&self, name: &str, order: &Order) -> Result<String> {
        let body = json!({ "name": name, "type": "spread", "labels": self.marker.of_group(order) });
        Ok(checked(self.post("/placement_groups", &body).await?)?.read::<i64>("/placement_group/id")?.to_string())
    }

    pub async fn delete_group(&self, id: &str) -> Result<()> {
        self.unless_gone(Method::DELETE, &format!("/placement_groups/{id}")).await
    }

    pub async fn addresses(&self) -> Result<Vec<Address>> {
        let all: Vec<objects::FloatingIp> = self.list("floating_ips", &[]).await?;
        Ok(all.into_iter().filter_map(|ip| ip.address(&self.marker)).collect())
    }

    pub async fn create_address(&self, vip: &Name, zone: &Name) -> Result<FloatingIp> {
        let name = format!("muster-{}-{vip}", self.marker.fleet());
        let labels = self.marker.of_address(vip);
        let body = json!({ "type": "ipv4", "home_location": zone, "name": name, "labels": labels });
        let reply = self.post("/floating_ips", &body).await?;
        if code(&reply) == "uniqueness_error" {
            return Err(reply.doubt(&format!("a floating IP named {name} exists, but is not listed as this fleet's")));
        }
        let reply = checked(reply)?;
        let made = reply.read::<objects::FloatingIp>("/floating_ip")?.address(&self.marker);
        Ok(made.ok_or_else(|| reply.doubt("the new floating IP has no address"))?.ip)
    }

    pub async fn release(&self, address: &Address) -> Result<()> {
        let path = format!("/floating_ips/{}", address.ip.id);
        if address.ip.assigned {
            self.unless_gone(Method::POST, &format!("{path}/actions/unassign")).await?;
        }
        self.unless_gone(Method::DELETE, &path).await
    }
}
