//! cloudscale's dialect.

use serde_json::{Value, json};

use super::dispatch::{Answer, Dialect};
use super::http::{Request, Response, labels, list};
use super::state::{Address, Group, Phase, Server, State};
use super::{Call, Cloud, NETWORK, NETWORK_ID};

pub const DIALECT: Dialect = Dialect { classify, answer, refuse };
const ZONES: [&str; 2] = Cloud::Cloudscale.zones();

pub fn uuid(id: i64) -> String {
    format!("c10d5ca1-e000-4000-8000-{id:012x}")
}

fn number(uuid: &Value) -> Option<i64> {
    i64::from_str_radix(uuid.as_str()?.strip_prefix("c10d5ca1-e000-4000-8000-")?, 16).ok()
}

fn classify(request: &Request) -> Call {
    match (request.method.as_str(), &request.parts()[..]) {
        ("GET", ["servers"]) => Call::ListServers,
        ("GET", ["servers", _]) => Call::ReadServer,
        ("POST", ["servers"]) => Call::Create,
        ("POST", ["servers", _, "stop"]) => Call::ShutDown,
        ("DELETE", ["servers", _]) => Call::Delete,
        ("POST", ["server-groups"]) => Call::CreateGroup,
        ("GET", ["floating-ips", ..]) => Call::ReadAddresses,
        ("POST", ["floating-ips"]) => Call::CreateAddress,
        ("PATCH", ["floating-ips", _]) => Call::MoveAddress,
        ("DELETE", ["floating-ips", _]) => Call::ReleaseAddress,
        _ => Call::Other,
    }
}

fn detail(status: u16, text: &str) -> Response {
    Response::json(status, json!({ "detail": text }))
}

fn refuse(status: u16) -> Response {
    match status {
        401 => detail(401, "Invalid token."),
        403 => detail(403, "You do not have permission to perform this action."),
        404 => detail(404, "Not found."),
        429 => detail(429, "Request was throttled.").with("Retry-After", 1),
        _ => detail(status, "A server error occurred."),
    }
}

fn invalid(state: &State, field: &str, why: &str) -> Response {
    Response::json(400, if state.quirks.odd_shapes { json!({ field: [why] }) } else { json!({ field: why }) })
}

fn network(zone: &str) -> Value {
    let id = NETWORK_ID + i64::from(zone != ZONES[0]);
    json!({ "uuid": uuid(id), "name": NETWORK, "zone": { "slug": zone }, "subnets": [], "tags": {} })
}

fn server(state: &State, server: &Server) -> Value {
    let status = match server.phase {
        Phase::Running => "running",
        Phase::Off => "stopped",
        _ => "changing",
    };
    let v4 = |ip| json!({ "version": 4, "address": ip, "prefix_length": 16 });
    let v6 = json!({ "version": 6, "address": "::1", "prefix_length": 64 });
    let public = json!({ "type": "public", "network": { "uuid": uuid(1) }, "addresses": [v6, v4(server.public)] });
    let private =
        server.private.map(|ip| json!({ "type": "private", "network": network(&server.zone), "addresses": [v4(ip)] }));
    let has_keys = server.phase != Phase::Creating;
    let groups = state.groups.iter().filter(|group| Some(group.id) == server.group);
    json!({
        "uuid": uuid(server.id), "name": server.name, "status": status, "tags": server.labels,
        "zone": { "slug": server.zone }, "flavor": { "slug": server.machine_type },
        "image": { "slug": server.image, "default_username": "debian" },
        "server_groups": groups.map(|group| json!({ "uuid": uuid(group.id), "name": group.name })).collect::<Vec<_>>(),
        "interfaces": std::iter::once(public).chain(private).collect::<Vec<_>>(),
        "ssh_host_keys": has_keys.then_some(["ssh-rsa AAAAB3NzaC1yc2E=", server.host_key.as_str()]),
    })
}

fn address(address: &Address) -> Value {
    let server = address.moving.map_or(address.holder, |(to, _)| to).map(|id| json!({ "uuid": uuid(id) }));
    json!({
        "network": format!("{}/32", address.ip), "ip_version": 4, "type": "global", "region": null,
        "server": server, "tags": address.labels,
    })
}

fn group(state: &State, group: &Group) -> Value {
    let servers: Vec<_> = state.members(group.id).into_iter().map(|id| json!({ "uuid": uuid(id) })).collect();
    json!({
        "uuid": uuid(group.id), "name": group.name, "type": "anti-affinity", "zone": { "slug": group.zone },
        "servers": servers, "tags": group.labels,
    })
}

fn all(state: &State, request: &Request, plural: &str) -> Answer {
    let slugs = |slugs: [&str; 2]| slugs.map(|slug| json!({ "slug": slug })).into();
    let mut all: Vec<Value> = match plural {
        "servers" => state.listed_servers().map(|one| server(state, one)).collect(),
        "floating-ips" => state.listed_addresses().map(address).collect(),
        "server-groups" => state.groups.iter().map(|one| group(state, one)).collect(),
        "networks" => ZONES.map(network).into(),
        "regions" => ZONES.map(|zone| json!({ "slug": zone[..3], "zones": [{ "slug": zone }] })).into(),
        "flavors" => slugs(Cloud::Cloudscale.types()),
        "images" => slugs(Cloud::Cloudscale.images()),
        _ => return Err(refuse(404)),
    };
    for (key, value) in request.query.iter().filter(|_| !state.quirks.ignore_filters) {
        if let Some(key) = key.strip_prefix("tag:") {
            all.retain(|one| one["tags"][key].as_str().is_some_and(|has| value.is_empty() || has == value));
        }
    }
    Ok(Response::json(200, all.into()))
}

fn answer(state: &mut State, request: &Request) -> Answer {
    let body = &request.body;
    let target = |state: &mut State| match number(&body["server"]).filter(|id| state.server(*id).is_some()) {
        None if body.get("server").is_some() => Err(invalid(state, "server", "No such server.")),
        target => Ok(target),
    };
    match (request.method.as_str(), &request.parts()[..]) {
        ("GET", [plural]) => all(state, request, plural),
        ("POST", ["servers"]) => create(state, body),
        (method, ["servers", id, rest @ ..]) => {
            let found = number(&json!(id)).and_then(|id| state.server(id)).ok_or_else(|| refuse(404))?.clone();
            match (method, rest) {
                ("GET", []) => return Ok(Response::json(200, server(state, &found))),
                _ if found.is_busy() && (method != "DELETE" || state.quirks.busy_refuses_delete) => {
                    return Err(detail(400, "The server is changing."));
                }
                ("POST", ["stop"]) => state.shut_down(found.id),
                ("DELETE", []) => state.server(found.id).unwrap().enter(Phase::Deleting),
                _ => return Err(refuse(404)),
            }
            Ok(Response::empty())
        }
        ("POST", ["floating-ips"]) => {
            if body["ip_version"] != 4 || (body["type"] == "global" && body.get("region").is_some()) {
                return Err(invalid(state, "ip_version", "Give a version, and no region for a global address."));
            }
            let holder = target(state)?;
            Ok(Response::json(201, address(&state.create_address("", labels(&body["tags"]), holder))))
        }
        (method, ["floating-ips", ip]) => {
            let found =
                state.addresses.iter().find(|one| one.ip.to_string() == *ip).ok_or_else(|| refuse(404))?.clone();
            match method {
                "GET" => return Ok(Response::json(200, address(&found))),
                "DELETE" => state.addresses.retain(|one| one.id != found.id),
                "PATCH" => target(state)?.into_iter().for_each(|server| state.route(found.id, Some(server))),
                _ => return Err(refuse(404)),
            }
            Ok(Response::empty())
        }
        ("POST", ["server-groups"]) => {
            let name = body["name"].as_str().filter(|_| body["type"] == "anti-affinity");
            let name = name.ok_or_else(|| invalid(state, "type", "Give a name and a type."))?;
            let made = state.create_group(name, body["zone"].as_str().unwrap_or(ZONES[0]), labels(&body["tags"]));
            Ok(Response::json(201, group(state, &made)))
        }
        ("DELETE", ["server-groups", id]) => {
            let found = state.groups.iter().position(|one| uuid(one.id) == *id).ok_or_else(|| refuse(404))?;
            if !state.members(state.groups[found].id).is_empty() {
                return Err(detail(400, "The group is not empty."));
            }
            state.groups.remove(found);
            Ok(Response::empty())
        }
        _ => Err(refuse(404)),
    }
}

fn create(state: &mut State, body: &Value) -> Answer {
    let choice = |field: &str, choices: [&'static str; 2]| {
        let found = choices.into_iter().find(|choice| body[field] == *choice);
        found.ok_or_else(|| invalid(state, field, &format!("{} is not a valid choice.", body[field])))
    };
    let (flavor, image) = (choice("flavor", Cloud::Cloudscale.types())?, choice("image", Cloud::Cloudscale.images())?);
    let zone = if body["zone"].is_null() { ZONES[0] } else { choice("zone", ZONES)? };
    let name = body["name"].as_str().ok_or_else(|| invalid(state, "name", "This field is required."))?;
    let keys = list(&body["ssh_keys"]);
    if keys.is_empty() || !keys.iter().all(|key| key.as_str().is_some_and(|key| key.contains(" AAAA"))) {
        return Err(invalid(state, "ssh_keys", "Give whole public keys."));
    }
    let networks: Vec<_> = list(&body["interfaces"]).iter().filter(|one| one["network"] != "public").collect();
    if networks.iter().any(|one| one["network"] != network(zone)["uuid"]) {
        return Err(invalid(state, "interfaces", "No such network in this zone."));
    }
    let group = list(&body["server_groups"]).first().map(|uuid| number(uuid).unwrap_or_default());
    let has_room = |id| state.groups.iter().any(|one| one.id == id && one.zone == zone) && state.members(id).len() < 4;
    if !group.is_none_or(has_room) {
        return Err(invalid(state, "server_groups", "No such group in this zone, or it is full."));
    }
    if state.is_at_quota() {
        return Err(detail(400, "Server limit reached."));
    }
    let made = state.create(name, zone, !networks.is_empty());
    (made.machine_type, made.image, made.labels) = (flavor.to_owned(), image.to_owned(), labels(&body["tags"]));
    (made.group, made.ssh_keys, made.volume_size_gb) = (group, keys.len(), body["volume_size_gb"].as_u64());
    made.user_data = body["user_data"].as_str().map(str::to_owned);
    let made = made.clone();
    Ok(Response::json(201, server(state, &made)))
}
