//! SoftLayer's dialect.

mod mask;

use std::time::SystemTime;

use serde_json::{Value, json};

use super::dispatch::{Answer, Dialect};
use super::http::{Request, Response, list};
use super::state::{Address, Labels, Phase, Server, State};
use super::{Call, Cloud, PUBLIC_KEY, SSH_KEY};
use mask::Mask;

pub const DIALECT: Dialect = Dialect { classify, answer, refuse };
const DATE: &str = "2026-01-01T00:00:00-06:00";
const KEY_ID: i64 = 42;
const GLOBAL_IP_PRICE: i64 = 15;
/// An address's record, billing item and order have IDs of their own: its subnet's, and these added.
const RECORD: i64 = 1_000_000;
const BILLING_ITEM: i64 = 2_000_000;
const ORDER: i64 = 3_000_000;

/// The service, the ID and the method.
fn target(request: &Request) -> (&str, Option<i64>, &str) {
    let path = request.path.trim_end_matches(".json").trim_start_matches("/SoftLayer_");
    let parts: Vec<_> = path.split('/').collect();
    let id = parts.get(1).and_then(|id| id.parse().ok());
    let by_verb = match request.method.as_str() {
        "DELETE" => "deleteObject",
        "POST" => "createObject",
        _ => "getObject",
    };
    (parts[0], id, parts.get(1 + usize::from(id.is_some())).unwrap_or(&by_verb))
}

fn classify(request: &Request) -> Call {
    match target(request) {
        (_, _, "getVirtualGuests") => Call::ListServers,
        ("Virtual_Guest", _, "getObject") => Call::ReadServer,
        ("Virtual_Guest", _, "createObject") => Call::Create,
        ("Virtual_Guest", _, "deleteObject") => Call::Delete,
        (_, _, "setTags" | "editObject" | "editNote") => Call::Mark,
        (_, _, "powerOffSoft") => Call::ShutDown,
        (_, _, "powerOff") => Call::PowerOff,
        ("Virtual_PlacementGroup", _, "createObject") => Call::CreateGroup,
        (_, _, "getGlobalIpRecords") | ("Network_Subnet" | "Network_Subnet_IpAddress_Global", _, "getObject") => {
            Call::ReadAddresses
        }
        (_, _, "placeOrder") if request.body["parameters"][0]["virtualGuests"].is_array() => Call::Create,
        (_, _, "placeOrder") => Call::CreateAddress,
        (_, _, "route" | "clearRoute") => Call::MoveAddress,
        (_, _, "cancelService") => Call::ReleaseAddress,
        _ => Call::Other,
    }
}

fn error(status: u16, code: &str, text: &str) -> Response {
    Response::json(status, json!({ "error": text, "code": format!("SoftLayer_Exception_{code}") }))
}

fn public(text: &str) -> Response {
    error(500, "Public", text)
}

fn refuse(status: u16) -> Response {
    match status {
        401 => error(401, "Public", "Access Denied. "),
        403 => error(500, "PermissionDenied", "You do not have permission to do this."),
        404 => error(404, "ObjectNotFound", "Unable to find object."),
        429 => error(429, "WebService_RateLimitExceeded", "Rate limit exceeded."),
        _ => error(status, "Public", "Internal Error"),
    }
}

fn guest(state: &State, server: &Server) -> Value {
    let transaction = match server.phase {
        Phase::Creating if server.since.elapsed() < state.quirks.boot_time / 2 => None,
        Phase::Creating => Some("CLOUD_CONFIGURE"),
        Phase::Deleting => Some("RECLAIM_WAIT"),
        _ => None,
    };
    let is_made = server.phase != Phase::Creating;
    let tags: Vec<_> = server.tags.iter().map(|tag| json!({ "id": 1, "tag": { "id": 1, "name": tag } })).collect();
    json!({
        "id": server.id, "hostname": server.name, "domain": server.domain, "createDate": DATE,
        "provisionDate": if is_made { Some(DATE) } else { state.quirks.odd_shapes.then_some("") },
        "primaryIpAddress": is_made.then_some(server.public),
        "primaryBackendIpAddress": server.private.filter(|_| is_made),
        "placementGroupId": server.group,
        "datacenter": { "id": 1, "name": server.zone },
        "powerState": { "keyName": if server.phase == Phase::Off { "HALTED" } else { "RUNNING" } },
        "status": { "keyName": if server.exists() { "ACTIVE" } else { "DISCONNECTED" } },
        "activeTransaction": transaction.map(|name| json!({ "id": 1, "transactionStatus": { "name": name } })),
        "activeTransactionCount": usize::from(transaction.is_some()),
        "tagReferences": tags,
    })
}

fn destination(state: &State, address: &Address) -> Option<Value> {
    let server = state.servers.iter().find(|server| Some(server.id) == address.holder)?;
    Some(json!({ "id": server.id, "ipAddress": server.public }))
}

fn subnet(state: &State, address: &Address) -> Value {
    let note = Some(&address.name).filter(|note| !note.is_empty());
    json!({ "id": address.id, "networkIdentifier": address.ip, "note": note, "endPointIpAddress": destination(state, address) })
}

fn record(state: &State, address: &Address) -> Value {
    let ordered = humantime::format_rfc3339_seconds(SystemTime::now() - address.created.elapsed()).to_string();
    let order_item = json!({ "id": 1, "order": { "id": address.id + ORDER } });
    json!({
        "id": address.id + RECORD,
        "ipAddress": { "id": 1, "ipAddress": address.ip, "subnetId": address.id, "subnet": subnet(state, address) },
        "destinationIpAddress": destination(state, address),
        "billingItem": { "id": address.id + BILLING_ITEM, "createDate": ordered, "orderItem": order_item },
    })
}

fn answer(state: &mut State, request: &Request) -> Answer {
    let (service, id, method) = target(request);
    let mut result = call(state, (service, id.unwrap_or_default(), method), &request.body["parameters"])?;
    let (is_odd, mut total) = (state.quirks.odd_shapes, None);
    if let Value::Array(all) = &mut result {
        let filter = request.parameter("objectFilter").filter(|_| !state.quirks.ignore_filters);
        let filter: Value = filter.and_then(|filter| serde_json::from_str(filter).ok()).unwrap_or_default();
        let property = method[3..4].to_lowercase() + &method[4..];
        all.retain(|one| mask::passes(one, &filter[&property]));
        total = Some(all.len()).filter(|_| !is_odd);
        let limit = request.parameter("resultLimit").and_then(|limit| limit.split_once(','));
        if let Some((Ok(offset), Ok(size))) = limit.map(|(offset, size)| (offset.parse(), size.parse())) {
            *all = all.drain(..).skip(offset).take(state.quirks.page_size.min(size)).collect();
        }
    }
    // The vendor's client counts on the related objects in these without asking for them.
    let mask = Mask::parse(request.parameter("objectMask").unwrap_or_default());
    let shown = if ["getItems", "generateOrderTemplate", "placeOrder"].contains(&method) {
        result
    } else {
        mask.apply(&result, is_odd)
    };
    let response = Response::json(if method == "createObject" { 201 } else { 200 }, shown);
    Ok(total.into_iter().fold(response, |response, total| response.with("SoftLayer-Total-Items", total)))
}

fn call(state: &mut State, target: (&str, i64, &str), parameters: &Value) -> Result<Value, Response> {
    let (first, zones) = (&parameters[0], Cloud::Ibm.zones());
    let address = |id: i64| state.addresses.iter().find(|address| address.id == id).cloned().ok_or_else(|| refuse(404));
    Ok(match target {
        ("Account", _, "getVirtualGuests") => state.listed_servers().map(|one| guest(state, one)).collect(),
        ("Account", _, "getGlobalIpRecords") => state.listed_addresses().map(|one| record(state, one)).collect(),
        ("Account", _, "getOrders") => (state.addresses.iter().rev())
  .map(|address| {
     let (id, date) = (address.id + ORDER, record(state, address)["billingItem"]["createDate"].clone());
     json!({ "id": id, "status": "APPROVED", "createDate": date, "items": [{ "id": 1, "categoryCode": "global_ipv4" }] })
  }).collect(),
("Account", _, "getSshKeys") => json!([{ "id": KEY_ID, "label": SSH_KEY, "key": PUBLIC_KEY }]),
        ("Account", _, "getPlacementGroups") => (state.groups.iter())
            .map(|group| json!({ "id": group.id, "name": group.name, "guestCount": state.members(group.id).len() }))
            .collect(),
        ("Virtual_Guest", _, "generateOrderTemplate") => {
  check(state, first)?;
  json!({ "quantity": 1, "virtualGuests": [without(first, &["userData", "placementGroupId"])] })
}
("Virtual_Guest", _, "createObject") => create(state, &without(first, &["placementGroupId"]))?,
("Product_Order", _, "placeOrder") if first["virtualGuests"].is_array() => {
  json!({ "orderId": ORDER, "orderDetails": { "virtualGuests": [create(state, &first["virtualGuests"][0])?] } })
}
        ("Virtual_Guest", id, method) => act_on_guest(state, id, method, first)?,
        ("Virtual_PlacementGroup_Rule", _, "getAllObjects") => json!([{ "id": 1, "keyName": "SPREAD", "name": "SPREAD" }]),
        ("Virtual_PlacementGroup", _, "getAvailableRouters") => {
            (1..).zip(zones).map(|(id, zone)| json!({ "id": id, "hostname": format!("bcr01a.{zone}") })).collect()
        }
        ("Virtual_PlacementGroup", _, "createObject") => {
            let zone = (1..).zip(zones).find(|(id, _)| first["backendRouterId"] == *id && first["ruleId"] == 1);
            let ((_, zone), name) = zone.zip(first["name"].as_str()).ok_or_else(|| public("Invalid placement group."))?;
            json!({ "id": state.create_group(name, zone, Labels::new()).id, "name": name })
        }
        ("Virtual_PlacementGroup", id, "deleteObject") if state.members(id).is_empty() => {
            state.groups.remove(state.groups.iter().position(|group| group.id == id).ok_or_else(|| refuse(404))?);
            true.into()
        }
        ("Product_Package", 0, "getItems") => [("static_sec_ip_addresses", "4", 14), ("global_ipv4", "0", GLOBAL_IP_PRICE)]
            .map(|(code, capacity, price)| {
                json!({ "id": price, "capacity": capacity, "itemCategory": { "categoryCode": code }, "prices": [{ "id": price }] })
            })
            .into_iter()
            .collect(),
        ("Product_Order", _, "placeOrder") => {
            let is_subnet = first["complexType"] == "SoftLayer_Container_Product_Order_Network_Subnet";
            if !is_subnet || first["packageId"] != 0 || first["prices"][0]["id"] != GLOBAL_IP_PRICE {
                return Err(error(500, "Order_Item_Invalid", "The price is not valid for this order."));
            }
            json!({ "orderId": state.create_address("", Labels::new(), None).id + ORDER })
        }
        ("Network_Subnet_IpAddress_Global", id, "getObject") => record(state, &address(id - RECORD)?),
        ("Network_Subnet", id, "getObject") => subnet(state, &address(id)?),
        ("Network_Subnet", id, "editNote") => {
            address(id)?;
            let found = state.addresses.iter_mut().find(|address| address.id == id).unwrap();
            found.name = first.as_str().unwrap_or_default().to_owned();
            true.into()
        }
        ("Network_Subnet", id, method @ ("route" | "clearRoute")) => {
            let address = address(id)?;
            let is_address = *first == "SoftLayer_Network_Subnet_IpAddress";
            let to = state.present().find(|server| is_address && json!(server.public) == parameters[1]).map(|server| server.id);
            if to.is_none() && method == "route" {
                return Err(public("The destination cannot be routed to."));
            } else if address.moving.is_some() {
                return Err(error(500, "NotReady", "The subnet is not ready: a route change is under way."));
            } else if address.holder != to {
                state.route(id, to);
            }
            (address.holder != to).into()
        }
        ("Billing_Item", id, "cancelService") => {
            let id = address(id - BILLING_ITEM)?.id;
            state.addresses.retain(|address| address.id != id);
            true.into()
        }
        (service, _, method) => return Err(public(&format!("Function (\"{method}\") is not a valid method of {service}."))),
    })
}

fn without(template: &Value, ignored: &[&str]) -> Value {
    let fields = template.as_object().into_iter().flatten().filter(|(key, _)| !ignored.contains(&key.as_str()));
    fields.map(|(key, value)| (key.clone(), value.clone())).collect()
}

fn check(state: &State, template: &Value) -> Result<(), Response> {
    let required = ["hostname", "domain", "startCpus", "maxMemory", "hourlyBillingFlag", "localDiskFlag"];
    if let Some(field) = required.iter().find(|field| template[field].is_null()) {
        return Err(error(500, "MissingCreationProperty", &format!("Property '{field}' must be set.")));
    }
    let zone = template["datacenter"]["name"].as_str().unwrap_or_default();
    let image = template["operatingSystemReferenceCode"].as_str().unwrap_or_default();
    let has_room = |id| state.groups.iter().any(|one| one.id == id && one.zone == zone) && state.members(id).len() < 5;
    let checks = [
        ("datacenter.name", Cloud::Ibm.zones().contains(&zone)),
        ("operatingSystemReferenceCode", Cloud::Ibm.images().contains(&image)),
        ("sshKeys", list(&template["sshKeys"]).iter().all(|key| key["id"] == KEY_ID)),
        ("placementGroupId", template["placementGroupId"].as_i64().is_none_or(has_room)),
    ];
    match checks.iter().find(|(_, holds)| !holds) {
        Some((field, _)) => {
            let value = template.pointer(&format!("/{}", field.replace('.', "/"))).unwrap_or(&Value::Null);
            let code = if state.quirks.odd_shapes { "Public" } else { "InvalidValue" };
            Err(error(500, code, &format!("Invalid value {value} provided for '{field}'.")))
        }
        None if state.is_at_quota() => Err(error(500, "Order_InvalidQuantity", "Instance limit reached.")),
        None => Ok(()),
    }
}

fn create(state: &mut State, template: &Value) -> Result<Value, Response> {
    check(state, template)?;
    let text = |pointer: &str| template.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
    let server = state.create(&text("/hostname").unwrap(), &text("/datacenter/name").unwrap(), true);
    (server.domain, server.image) = (text("/domain").unwrap(), text("/operatingSystemReferenceCode").unwrap());
    server.machine_type = format!("{}x{}", template["startCpus"], template["maxMemory"]);
    (server.user_data, server.group) = (text("/userData/0/value"), template["placementGroupId"].as_i64());
    server.ssh_keys = list(&template["sshKeys"]).len();
    let server = server.clone();
    Ok(guest(state, &server))
}

fn act_on_guest(state: &mut State, id: i64, method: &str, first: &Value) -> Result<Value, Response> {
    let refuses_delete = state.quirks.busy_refuses_delete;
    let server = state.server(id).ok_or_else(|| refuse(404))?;
    let is_busy = matches!(server.phase, Phase::Creating | Phase::Deleting);
    match method {
        "getObject" => {
            let server = server.clone();
            return Ok(guest(state, &server));
        }
        "setTags" => {
            let survives = |c: char| c.is_ascii_alphanumeric() || " _-.:,".contains(c);
            let tags = first.as_str().unwrap_or_default().to_lowercase().replace(|c| !survives(c), "");
            server.tags = tags.split(',').map(str::trim).filter(|tag| !tag.is_empty()).map(str::to_owned).collect();
        }
        "editObject" => server.domain = first["domain"].as_str().unwrap_or(&server.domain).to_owned(),
        _ if is_busy && (method != "deleteObject" || refuses_delete) => {
            return Err(public("There is currently an outstanding transaction for this server."));
        }
        "deleteObject" => server.enter(Phase::Deleting),
        "powerOff" => server.enter(Phase::Off),
        "powerOffSoft" => state.shut_down(id),
        _ => return Err(public(&format!("Function (\"{method}\") is not a valid method."))),
    }
    Ok(true.into())
}
