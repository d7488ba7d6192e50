//! How each cloud is asked where an address is, and told to move it. Every move begins by looking.

use std::net::IpAddr;
use std::time::Duration;

use muster_shared::desired::{FloatingSpec, Route};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::api::{Api, Fault};
use crate::link::backoff::Backoff;

/// With these pauses, a minute or two.
const ACTION_POLLS: usize = 25;
const FIRST_POLL: Duration = Duration::from_millis(300);
const LONGEST_POLL: Duration = Duration::from_secs(5);

/// A server's aliases are replaced as one list, so two VIPs that moved side by side would undo each other.
static ALIASES: Mutex<()> = Mutex::const_new(());

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// The cloud says that this server has the address.
    Here,
    /// It has been asked for, and only another look shows whether it has come.
    Asked,
}

/// Shows that the credentials work and the address exists, and changes nothing.
pub async fn check(spec: &FloatingSpec) -> Result<(), Fault> {
    let api = Api(spec);
    // No address has this ID. A read-only token is turned away before that is noticed.
    let hetzner_write = api.try_writing("PUT", "/floating_ips/0");
    match &spec.route {
        Route::Hetzner { floating_ip, .. } => hetzner_holder(&api, *floating_ip).await.map(drop)?,
        Route::HetznerAlias { network, server, .. } => own_aliases(&api, *server, *network).await.map(drop)?,
        Route::Cloudscale { floating_ip, .. } => {
            let path = format!("/floating-ips/{floating_ip}");
            api.get(&path).await?;
            return api.try_writing("PATCH", &path).await;
        }
        Route::Ibm { subnet, .. } => return ibm_destination(&api, *subnet).await.map(drop),
    }
    hetzner_write.await
}

pub async fn claim(spec: &FloatingSpec) -> Result<Standing, Fault> {
    let api = &Api(spec);
    match &spec.route {
        Route::Hetzner { floating_ip, server } => claim_hetzner(api, *floating_ip, *server).await,
        Route::HetznerAlias { network, alias, server, peers } => {
            claim_alias(api, *network, *alias, *server, peers).await
        }
        Route::Cloudscale { floating_ip, server } => {
            let path = format!("/floating-ips/{floating_ip}");
            if api.get(&path).await?["server"]["uuid"] == **server {
                return Ok(Standing::Here);
            }
            api.call("PATCH", &path, Some(json!({"server": server}))).await.map(|_| Standing::Asked)
        }
        Route::Ibm { subnet, target } => claim_ibm(api, *subnet, *target).await,
    }
}

async fn hetzner_holder(api: &Api<'_>, id: i64) -> Result<Option<i64>, Fault> {
    let answer = api.get(&format!("/floating_ips/{id}")).await?;
    let address = answer["floating_ip"].as_object().ok_or_else(|| Fault::new("the answer has no floating IP"))?;
    Ok(address.get("server").and_then(Value::as_i64))
}

async fn claim_hetzner(api: &Api<'_>, id: i64, server: i64) -> Result<Standing, Fault> {
    if hetzner_holder(api, id).await? == Some(server) {
        return Ok(Standing::Here);
    }
    let path = |action| format!("/floating_ips/{id}/actions/{action}");
    let assign = async || act(api, &path("assign"), Some(json!({"server": server}))).await;
    match assign().await {
        // Hetzner may refuse a direct move.
        Err(fault) if fault.code == "floating_ip_assigned" => {
            match hetzner_holder(api, id).await? {
                Some(holder) if holder == server => return Ok(Standing::Here),
                Some(_) => act(api, &path("unassign"), None).await?,
                None => {}
            }
            assign().await?;
        }
        assigned => assigned?,
    }
    Ok(Standing::Asked)
}

/// Starts a Hetzner action, and waits for its end.
async fn act(api: &Api<'_>, path: &str, body: Option<Value>) -> Result<(), Fault> {
    let (mut answer, mut pauses) = (api.call("POST", path, body).await?, Backoff::new(FIRST_POLL, LONGEST_POLL));
    for _ in 0..ACTION_POLLS {
        let action = &answer["action"];
        match (action["status"].as_str(), action["id"].as_i64()) {
            (Some("success"), _) => return Ok(()),
            (Some("error"), _) | (_, None) => {
                let code = action["error"]["code"].as_str().unwrap_or("no cause is given");
                return Err(Fault {
                    code: code.to_owned(),
                    ..Fault::new(format!("POST {path}: the action failed: {code:.60}"))
                });
            }
            (_, Some(id)) => {
                sleep(pauses.pause()).await;
                answer = api.get(&format!("/actions/{id}")).await?;
            }
        }
    }
    Err(Fault::new(format!("POST {path}: the action does not end")))
}

/// `None` if the server is not in the network.
async fn aliases(api: &Api<'_>, server: i64, network: i64) -> Result<Option<Vec<Value>>, Fault> {
    let answer = api.get(&format!("/servers/{server}")).await?;
    let mut networks = answer["server"]["private_net"].as_array().into_iter().flatten();
    Ok(networks
        .find(|net| net["network"] == network)
        .map(|net| net["alias_ips"].as_array().cloned().unwrap_or_default()))
}

async fn own_aliases(api: &Api<'_>, server: i64, network: i64) -> Result<Vec<Value>, Fault> {
    aliases(api, server, network)
        .await?
        .ok_or_else(|| Fault::new(format!("server {server} is not in network {network}")))
}

async fn claim_alias(
    api: &Api<'_>,
    network: i64,
    alias: IpAddr,
    server: i64,
    peers: &[i64],
) -> Result<Standing, Fault> {
    let (_alone, alias) = (ALIASES.lock().await, Value::from(alias.to_string()));
    let set = async |server: i64, list: Vec<Value>| {
        let body = json!({"network": network, "alias_ips": list});
        act(api, &format!("/servers/{server}/actions/change_alias_ips"), Some(body)).await
    };
    let mut own = own_aliases(api, server, network).await?;
    if own.contains(&alias) {
        return Ok(Standing::Here);
    }
    let mut unfreed = None;
    for &peer in peers.iter().filter(|peer| **peer != server) {
        let freed = match aliases(api, peer, network).await {
            Ok(Some(list)) if list.contains(&alias) => {
                set(peer, list.into_iter().filter(|ip| *ip != alias).collect()).await
            }
            other => other.map(drop),
        };
        // A peer that is gone or broken may not be the one that has it.
        match freed {
            Err(fault) if fault.rest.is_some() => return Err(fault),
            Err(fault) if fault.status != 404 => unfreed = Some(fault),
            _ => {}
        }
    }
    // Another master may have taken one of this server's aliases meanwhile.
    own = own_aliases(api, server, network).await?;
    own.retain(|ip| *ip != alias);
    own.push(alias);
    match set(server, own).await {
        Ok(()) => Ok(Standing::Asked),
        Err(fault) => Err(unfreed.filter(|_| fault.rest.is_none()).unwrap_or(fault)),
    }
}

async fn ibm_destination(api: &Api<'_>, subnet: i64) -> Result<Option<IpAddr>, Fault> {
    let path = "/SoftLayer_Account/getGlobalIpRecords.json?objectMask=mask%5BipAddress%2CdestinationIpAddress%5D";
    let answer = api.get(path).await?;
    // A list of one may come as a bare object.
    let records = answer.as_array().map_or(std::slice::from_ref(&answer), Vec::as_slice);
    let record = records.iter().find(|record| record["ipAddress"]["subnetId"] == subnet);
    let record = record.ok_or_else(|| Fault::new(format!("the account shows no global IP with subnet {subnet}")))?;
    Ok(record["destinationIpAddress"]["ipAddress"].as_str().and_then(|ip| ip.parse().ok()))
}

async fn claim_ibm(api: &Api<'_>, subnet: i64, target: IpAddr) -> Result<Standing, Fault> {
    if ibm_destination(api, subnet).await? == Some(target) {
        return Ok(Standing::Here);
    }
    let body = json!({"parameters": ["SoftLayer_Network_Subnet_IpAddress", target]});
    match api.call("POST", &format!("/SoftLayer_Network_Subnet/{subnet}/route.json"), Some(body)).await {
        Ok(Value::Bool(false)) => Ok(Standing::Here),
        Ok(_) => Ok(Standing::Asked),
        // An earlier change is under way.
        Err(fault) if fault.code.ends_with("NotReady") || fault.message.contains("not ready") => Ok(Standing::Asked),
        Err(fault) => Err(fault),
    }
}
