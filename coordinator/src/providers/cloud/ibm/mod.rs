//! IBM Cloud classic, whose API is SoftLayer's.
//!
//! An order cannot carry tags. So a new guest's domain begins with the marker, until its tags are set.

mod addresses;
mod api;

use std::collections::BTreeMap;
use std::sync::Mutex;

use muster_shared::names::{Name, NodeId};
use serde_json::{Value, json};

use super::http::Http;
use super::marker::{self, Labels, Marker};
use super::reply::Reply;
use super::{CloudError, Found, Group, Order, ProviderId, Result, Server, ServerState, Stop};
use crate::fleet::cloud::{Cloud, Shape};
use api::{checked, complaint, is_gone, items, text};

const GUEST: &str = "mask[id,hostname,domain,provisionDate,primaryIpAddress,primaryBackendIpAddress,datacenter[name],\
    powerState[keyName],status[keyName],activeTransactionCount,activeTransaction[id,transactionStatus[name]],\
    tagReferences[tag[name]]]";
const MARKS_PER_POLL: usize = 20;

pub struct Ibm {
    pub http: Http,
    marker: Marker,
    /// The orders for global IPs that have no note yet.
    orders: Mutex<BTreeMap<Name, addresses::Ordered>>,
}

fn tags(guest: &Value) -> impl Iterator<Item = &str> {
    items(&guest["tagReferences"]).iter().filter_map(|reference| reference["tag"]["name"].as_str())
}

fn state(guest: &Value) -> ServerState {
    let transaction = text(&guest["activeTransaction"]["transactionStatus"]["name"]);
    let is_busy = guest["activeTransaction"].is_object() || guest["activeTransactionCount"].as_u64() > Some(0);
    if guest["status"]["keyName"] == "DISCONNECTED" || transaction.is_some_and(|name| name.contains("RECLAIM")) {
        ServerState::Deleting
    } else if is_busy || text(&guest["provisionDate"]).is_none() {
        ServerState::busy(transaction.unwrap_or("provisioning"))
    } else {
        match text(&guest["powerState"]["keyName"]) {
            Some("RUNNING") => ServerState::Running,
            Some("HALTED") => ServerState::Off,
            other => ServerState::busy(other.unwrap_or("unknown")),
        }
    }
}

impl Ibm {
    pub fn new(http: Http, marker: Marker) -> Self {
        Self { http, marker, orders: Mutex::default() }
    }

    fn domain_prefix(&self) -> String {
        format!("muster-{}-", self.marker.fleet())
    }

    fn node_by_tags(&self, guest: &Value) -> Option<NodeId> {
        let pairs = tags(guest).filter_map(|tag| tag.split_once(':'));
        self.marker.node(&pairs.map(|(key, value)| (key.to_lowercase(), value.to_lowercase())).collect::<Labels>())
    }

    /// The node in a marked domain, and the domain without the marker.
    fn node_by_domain<'a>(&self, guest: &'a Value) -> Option<(NodeId, &'a str)> {
        let (node, domain) = guest["domain"].as_str()?.strip_prefix(&self.domain_prefix())?.split_once('.')?;
        Some((node.parse().ok()?, domain))
    }

    fn ours(&self, guest: &Value) -> Option<Server> {
        let zone = text(&guest["datacenter"]["name"]);
        Some(Server {
            id: ProviderId::new(Cloud::Ibm, guest["id"].as_i64()?)?,
            node: self.node_by_tags(guest).or_else(|| Some(self.node_by_domain(guest)?.0))?,
            name: text(&guest["hostname"]).unwrap_or_default().to_owned(),
            state: state(guest),
            zone: zone.map(str::to_owned),
            region: zone.map(super::region_of),
            public: text(&guest["primaryIpAddress"]).and_then(|ip| ip.parse().ok()),
            private: text(&guest["primaryBackendIpAddress"]).and_then(|ip| ip.parse().ok()),
            network: None,
            host_key: None,
        })
    }

    pub async fn servers(&self) -> Result<Vec<Server>> {
        let guests = self.list("virtualGuests", GUEST).await?;
        let marks: Vec<_> = guests.iter().filter_map(|guest| self.next_mark(guest)).take(MARKS_PER_POLL).collect();
        for (call, parameter) in marks {
            // The guest is found by its domain meanwhile, and the next poll tries again.
            if let Err(error) = self.unless_gone(&call, &[parameter]).await {
                tracing::debug!("cannot mark a guest yet: {error}");
            }
        }
        Ok(guests.iter().filter_map(|guest| self.ours(guest)).collect())
    }

    /// Tags first. The marker leaves the domain only after a listing has shown them.
    fn next_mark(&self, guest: &Value) -> Option<(String, Value)> {
        let (node, domain) = self.node_by_domain(guest)?;
        let (method, parameter) = match (state(guest), self.node_by_tags(guest)) {
            (ServerState::Deleting, _) => return None,
            (_, None) => {
                let ours = self.marker.labels(&[(marker::NODE, node.as_str())]);
                let ours = ours.iter().map(|(key, value)| format!("{key}:{value}"));
                ("setTags", json!(tags(guest).map(str::to_owned).chain(ours).collect::<Vec<_>>().join(",")))
            }
            (ServerState::Running, Some(_)) => ("editObject", json!({ "domain": domain })),
            _ => return None,
        };
        Some((format!("Virtual_Guest/{}/{method}", guest["id"]), parameter))
    }

    pub async fn server(&self, id: &str) -> Result<Found> {
        match self.call(&format!("Virtual_Guest/{id}/getObject"), &[("objectMask", GUEST)], &[]).await? {
            reply if is_gone(&reply) => Ok(Found::Gone),
            reply => {
                let reply = checked(reply)?;
                reply.read::<i64>("/id")?;
                Ok(self.ours(&reply.body).into())
            }
        }
    }

    pub async fn verify(&self, shape: &Shape, zone: &Name) -> Result<()> {
        self.template(shape, zone).await.map(drop)
    }

    /// A template that has passed a dry run. Only there can bad input be told from an order that may have been placed.
    async fn template(&self, shape: &Shape, zone: &Name) -> Result<Value> {
        let mut keys = Vec::new();
        for label in &shape.ssh_keys {
            keys.push(json!({ "id": self.look_up("sshKeys", "label", "SSH key", label).await? }));
        }
        let mut template = json!({
            "hostname": "muster",
            "domain": shape.domain,
            "startCpus": shape.cpus,
            "maxMemory": shape.memory_mb,
            "datacenter": { "name": zone },
            "hourlyBillingFlag": shape.hourly,
            "localDiskFlag": shape.local_disk,
            "operatingSystemReferenceCode": shape.image,
            "networkComponents": [{ "maxSpeed": shape.port_speed.unwrap_or(100) }],
            "sshKeys": keys,
        });
        if let Some(group) = &shape.group {
            template["placementGroupId"] = self.look_up("placementGroups", "name", "placement group", group).await?;
        }
        let dry_run = async {
            let reply = self.call("Virtual_Guest/generateOrderTemplate", &[], std::slice::from_ref(&template)).await?;
            match complaint(&reply) {
                Some(cause) if reply.status != 401 => Err(CloudError::Permanent(reply.says(cause))),
                _ => checked(reply).map(|_| template.clone()),
            }
        };
        self.http.cached(template.to_string(), dry_run).await
    }

    pub async fn create(&self, order: &Order, group: Option<String>) -> Result<Server> {
        let mut template = self.template(&order.shape, &order.zone).await?;
        let domain = order.shape.domain.as_deref().unwrap_or_default();
        template["hostname"] = json!(order.name.as_str().split('.').next());
        template["domain"] = json!(format!("{}{}.{domain}", self.domain_prefix(), order.node));
        if let Some(group) = group {
            template["placementGroupId"] = json!(group.parse::<i64>().ok());
        }
        if let Some(data) = &order.user_data {
            template["userData"] = json!([{ "value": data }]);
        }
        let (reply, pointer) = match template["placementGroupId"].is_null() {
            true => (self.call("Virtual_Guest/createObject", &[], std::slice::from_ref(&template)).await?, "/id"),
            false => (self.order_into_group(&template).await?, "/orderDetails/virtualGuests/0/id"),
        };
        let reply = checked(reply)?;
        template["id"] = reply.read::<i64>(pointer)?.into();
        self.ours(&template).ok_or_else(|| reply.doubt("the new guest has no ID"))
    }

    /// The vendor's client goes this way. Nothing says that `createObject` heeds a group.
    async fn order_into_group(&self, template: &Value) -> Result<Reply> {
        let reply =
            checked(self.call("Virtual_Guest/generateOrderTemplate", &[], std::slice::from_ref(template)).await?)?;
        let mut order = reply.body.clone();
        let guests = order.get_mut("virtualGuests");
        let guest = guests
            .and_then(|all| if all.is_array() { all.get_mut(0) } else { Some(all) })
            .and_then(Value::as_object_mut);
        let guest = guest.ok_or_else(|| reply.doubt("the order holds no guest"))?;
        guest.extend(
            ["placementGroupId", "userData"]
                .iter()
                .filter_map(|&key| Some((key.to_owned(), template.get(key)?.clone()))),
        );
        self.call("Product_Order/placeOrder", &[], &[order]).await
    }

    pub async fn stop(&self, id: &str, how: Stop) -> Result<()> {
        let method = match how {
            Stop::ShutDown => "powerOffSoft",
            Stop::PowerOff => "powerOff",
            Stop::Delete => "deleteObject",
        };
        self.unless_gone(&format!("Virtual_Guest/{id}/{method}"), &[]).await
    }

    pub async fn groups(&self) -> Result<Vec<Group>> {
        let all = self.list("placementGroups", "mask[id,name,guestCount]").await?;
        let ours = all.iter().filter_map(|group| {
            let name = text(&group["name"]).filter(|name| self.marker.names_group(name))?.to_owned();
            // A count that is missing is not zero.
            Some(Group {
                id: group["id"].to_string(),
                name,
                members: group["guestCount"].as_u64().unwrap_or(1) as usize,
            })
        });
        Ok(ours.collect())
    }

    /// The ID of the first of a call's results that fits.
    async fn first(&self, call: &str, mask: &str, fits: impl Fn(&Value) -> bool) -> Result<Option<Value>> {
        let reply = checked(self.call(call, &[("objectMask", mask)], &[]).await?)?;
        Ok(items(&reply.body).iter().find(|one| fits(one)).map(|one| one["id"].clone()))
    }

    pub async fn create_group(&self, name: &str, order: &Order) -> Result<String> {
        let suffix = format!(".{}", order.zone);
        let is_here = |router: &Value| text(&router["hostname"]).is_some_and(|name| name.ends_with(&suffix));
        let router = self.first("Virtual_PlacementGroup/getAvailableRouters", "mask[id,hostname]", is_here).await?;
        let spreads = |rule: &Value| rule["keyName"] == "SPREAD";
        let rule = self.first("Virtual_PlacementGroup_Rule/getAllObjects", "mask[id,keyName]", spreads).await?;
        let (Some(router), Some(rule)) = (router, rule) else {
            return Err(CloudError::Permanent(format!("IBM Cloud has no placement groups in {}", order.zone)));
        };
        let group = json!({ "name": name, "backendRouterId": router, "ruleId": rule });
        let reply = checked(self.call("Virtual_PlacementGroup/createObject", &[], &[group]).await?)?;
        Ok(reply.read::<i64>("/id")?.to_string())
    }

    pub async fn delete_group(&self, id: &str) -> Result<()> {
        self.unless_gone(&format!("Virtual_PlacementGroup/{id}/deleteObject"), &[]).await
    }
}
