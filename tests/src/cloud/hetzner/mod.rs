//! Hetzner Cloud's dialect.

mod objects;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::dispatch::{Answer, Dialect};
use super::http::{Request, Response, labels, list};
use super::state::{Labels, Phase, State};
use super::{Call, Cloud, NETWORK_ID};
pub use objects::Action;

pub const DIALECT: Dialect = Dialect { classify, answer, refuse };

fn classify(request: &Request) -> Call {
    match (request.method.as_str(), &request.parts()[..]) {
        ("GET", ["servers"]) => Call::ListServers,
        ("GET", ["servers", _]) => Call::ReadServer,
        ("POST", ["servers"]) => Call::Create,
        ("DELETE", ["servers", _]) => Call::Delete,
        ("POST", [.., "shutdown"]) => Call::ShutDown,
        ("POST", [.., "poweroff"]) => Call::PowerOff,
        ("POST", [.., "assign" | "unassign" | "change_alias_ips"]) => Call::MoveAddress,
        ("GET", ["actions", ..]) => Call::ReadActions,
        ("POST", ["placement_groups"]) => Call::CreateGroup,
        ("GET", ["floating_ips", ..]) => Call::ReadAddresses,
        ("POST", ["floating_ips"]) => Call::CreateAddress,
        ("DELETE", ["floating_ips", _]) => Call::ReleaseAddress,
        _ => Call::Other,
    }
}

fn error(status: u16, code: &str, message: &str) -> Response {
    Response::json(status, json!({ "error": { "code": code, "message": message, "details": null } }))
}

fn refuse(status: u16) -> Response {
    match status {
        401 => error(401, "unauthorized", "unable to authenticate"),
        403 => error(401, "token_readonly", "the token can only read"),
        404 => error(404, "not_found", "no such resource"),
        409 => error(409, "conflict", "the resource has changed"),
        412 => error(412, "resource_unavailable", "no capacity"),
        423 => error(423, "locked", "another action is running"),
        429 => error(429, "rate_limit_exceeded", "limit of 3600 requests per hour reached"),
        503 => error(503, "unavailable", "service unavailable"),
        _ => error(status, "server_error", "internal error"),
    }
}

fn invalid(field: &str, why: &str) -> Response {
    let details = json!({ "fields": [{ "name": field, "messages": [why] }] });
    let message = format!("invalid input in field '{field}'");
    Response::json(422, json!({ "error": { "code": "invalid_input", "message": message, "details": details } }))
}

fn valid_labels(value: &Value) -> Result<Labels, Response> {
    let is_valid = |text: &String| {
        text.len() <= 63
            && text.trim_matches(['-', '_', '.']) == text
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let valid = Some(labels(value)).filter(|labels| labels.iter().all(|(key, value)| is_valid(key) && is_valid(value)));
    valid.ok_or_else(|| invalid("labels", "invalid label"))
}

fn selects(selector: &str, labels: &Value) -> bool {
    selector.split(',').filter(|term| !term.is_empty()).all(|term| match term.split_once('=') {
        Some((key, value)) if key.ends_with('!') => labels[key.trim_end_matches('!')] != value,
        Some((key, value)) => labels[key] == value.trim_start_matches('='),
        None => labels[term.trim_start_matches('!')].is_null() == term.starts_with('!'),
    })
}

fn page(state: &State, request: &Request, plural: &str) -> Answer {
    let mut all = objects::all(state, plural, true).ok_or_else(|| refuse(404))?;
    let filter = |name| request.parameter(name).filter(|_| !state.quirks.ignore_filters);
    all.retain(|one| filter("name").is_none_or(|name| one["name"] == name));
    all.retain(|one| filter("label_selector").is_none_or(|selector| selects(selector, &one["labels"])));
    let number = |name| request.parameter(name).and_then(|number| number.parse::<usize>().ok()).filter(|n| *n > 0);
    let (page, size) =
        (number("page").unwrap_or(1), number("per_page").unwrap_or(25).min(50).min(state.quirks.page_size));
    let (last, has_totals) = (all.len().div_ceil(size).max(1), !state.quirks.odd_shapes);
    let pagination = json!({
        "page": page, "per_page": size,
        "previous_page": (page > 1).then(|| page - 1), "next_page": (page < last).then_some(page + 1),
        "last_page": has_totals.then_some(last), "total_entries": has_totals.then_some(all.len()),
    });
    let shown: Vec<_> = all.into_iter().skip((page - 1) * size).take(size).collect();
    Ok(Response::json(200, json!({ plural: shown, "meta": { "pagination": pagination } })))
}

/// By ID, or by name.
fn find(state: &State, plural: &str, wanted: &Value) -> Option<Value> {
    let id = wanted.as_i64().or_else(|| wanted.as_str()?.parse().ok());
    let mut all = objects::all(state, plural, false)?.into_iter();
    all.find(|one| one["id"].as_i64() == id || (wanted.is_string() && one["name"] == *wanted))
}

fn start(state: &mut State, command: &'static str, resource: i64, takes: Duration) -> Value {
    let action = Action { id: state.next_id(), command, resource, due: Instant::now() + takes, fails: false };
    state.actions.push(action);
    action.show(false)
}

fn answer(state: &mut State, request: &Request) -> Answer {
    let body = &request.body;
    match (request.method.as_str(), &request.parts()[..]) {
        ("GET", ["actions"]) => {
            let ids: Vec<i64> =
                request.query.iter().filter(|(key, _)| key == "id").flat_map(|(_, id)| id.parse()).collect();
            if ids.is_empty() {
                return Err(invalid("id", "is required"));
            }
            let found = state.actions.iter().filter(|action| ids.contains(&action.id)).take(25);
            Ok(Response::json(200, json!({ "actions": found.map(|action| action.show(true)).collect::<Vec<_>>() })))
        }
        ("GET", [plural]) => page(state, request, plural),
        ("POST", ["servers"]) => create(state, body),
        ("POST", ["placement_groups"]) => {
            let name = unique_name(state, "placement_groups", body)?;
            if body["type"] != "spread" {
                return Err(invalid("type", "must be spread"));
            }
            let group = state.create_group(name, "", valid_labels(&body["labels"])?);
            Ok(Response::json(201, json!({ "placement_group": objects::group(state, &group) })))
        }
        ("POST", ["floating_ips"]) => {
            let name = unique_name(state, "floating_ips", body)?;
            let server = find(state, "servers", &body["server"]);
            if body["type"] != "ipv4"
                || (server.is_none() && find(state, "locations", &body["home_location"]).is_none())
            {
                return Err(invalid("home_location", "give a type, and a location or a server"));
            }
            let address = state.create_address(name, valid_labels(&body["labels"])?, body["server"].as_i64());
            Ok(Response::json(201, json!({ "floating_ip": objects::address(&address), "action": null })))
        }
        (method, [plural, id, rest @ ..]) => {
            let id: i64 = id.parse().map_err(|_| refuse(404))?;
            let found = find(state, plural, &id.into()).ok_or_else(|| refuse(404))?;
            match (method, *plural, rest) {
                ("GET", _, []) => Ok(Response::json(200, json!({ plural.trim_end_matches('s'): found }))),
                ("DELETE", "servers", []) => act_on_server(state, id, "delete", body),
                ("POST", "servers", ["actions", action]) => act_on_server(state, id, action, body),
                ("DELETE", "floating_ips", []) => act_on_address(state, id, "delete", body),
                ("POST", "floating_ips", ["actions", action]) => act_on_address(state, id, action, body),
                ("DELETE", "placement_groups", []) => {
                    state.groups.retain(|group| group.id != id);
                    Ok(Response::empty())
                }
                _ => Err(refuse(404)),
            }
        }
        _ => Err(refuse(404)),
    }
}

fn unique_name<'a>(state: &State, plural: &str, body: &'a Value) -> Result<&'a str, Response> {
    let name = body["name"].as_str().ok_or_else(|| invalid("name", "is required"))?;
    match find(state, plural, &body["name"]) {
        Some(_) => Err(error(409, "uniqueness_error", "name is already used")),
        None => Ok(name),
    }
}

fn create(state: &mut State, body: &Value) -> Answer {
    let known = |plural: &str, field: &str, wanted: &Value| {
        let found = find(state, plural, wanted).ok_or_else(|| invalid(field, &format!("{wanted} not found")))?;
        Ok::<_, Response>(found["name"].as_str().unwrap().to_owned())
    };
    let machine_type = known("server_types", "server_type", &body["server_type"])?;
    let image = known("images", "image", &body["image"])?;
    let zone = known("locations", "location", body.get("location").unwrap_or(&Cloud::Hetzner.zones()[0].into()))?;
    for field in ["ssh_keys", "networks"] {
        list(&body[field]).iter().try_for_each(|one| known(field, field, one).map(drop))?;
    }
    let group = body["placement_group"].as_i64();
    if let Some(group) = group {
        known("placement_groups", "placement_group", &group.into())?;
        if state.members(group).len() >= 10 {
            return Err(error(412, "placement_error", "the placement group is full"));
        }
    }
    let user_data = body["user_data"].as_str().map(str::to_owned);
    if user_data.as_ref().is_some_and(|data| data.len() > 32 << 10) {
        return Err(invalid("user_data", "is too long"));
    }
    let (name, labels) = (unique_name(state, "servers", body)?, valid_labels(&body["labels"])?);
    if state.is_at_quota() {
        return Err(error(403, "resource_limit_exceeded", "server limit reached"));
    }
    let server = state.create(name, &zone, !list(&body["networks"]).is_empty());
    (server.machine_type, server.image, server.user_data, server.labels) = (machine_type, image, user_data, labels);
    (server.group, server.ssh_keys) = (group, list(&body["ssh_keys"]).len());
    let (server, takes) = (server.clone(), state.quirks.boot_time);
    let action = start(state, "create_server", server.id, takes / 2);
    let next = start(state, "start_server", server.id, takes);
    let last = state.actions.last_mut().unwrap();
    (last.fails, last.due) = (server.is_doomed, server.since + takes);
    let server = objects::server(state, &server);
    Ok(Response::json(
        201,
        json!({ "server": server, "action": action, "next_actions": [next], "root_password": null }),
    ))
}

fn act_on_server(state: &mut State, id: i64, action: &str, body: &Value) -> Answer {
    let refuses_delete = state.quirks.busy_refuses_delete;
    let server = state.server(id).unwrap();
    if matches!(server.phase, Phase::Creating | Phase::Deleting) && (action != "delete" || refuses_delete) {
        return Err(refuse(423));
    }
    let command = match action {
        "delete" => {
            server.enter(Phase::Deleting);
            "delete_server"
        }
        "poweroff" => {
            server.enter(Phase::Off);
            "stop_server"
        }
        "shutdown" => {
            state.shut_down(id);
            "shutdown_server"
        }
        "change_alias_ips" => {
            if body["network"] != NETWORK_ID || server.private.is_none() {
                return Err(error(422, "server_not_attached_to_network", "the server is not in this network"));
            }
            let aliases = serde_json::from_value(body["alias_ips"].clone());
            let aliases: Vec<IpAddr> = aliases.map_err(|_| invalid("alias_ips", "must be a list of addresses"))?;
            for other in state.servers.iter_mut().filter(|other| other.id != id && other.exists()) {
                if state.quirks.must_free_first && other.aliases.iter().any(|alias| aliases.contains(alias)) {
                    return Err(error(422, "ip_not_available", "the address is in use"));
                }
                other.aliases.retain(|alias| !aliases.contains(alias));
            }
            state.server(id).unwrap().aliases = aliases;
            "change_alias_ips"
        }
        _ => return Err(refuse(404)),
    };
    let status = if action == "delete" { 200 } else { 201 };
    Ok(Response::json(status, json!({ "action": start(state, command, id, Duration::ZERO) })))
}

fn act_on_address(state: &mut State, id: i64, action: &str, body: &Value) -> Answer {
    let address = state.addresses.iter().find(|address| address.id == id).unwrap();
    if address.moving.is_some() {
        return Err(refuse(423));
    }
    let is_taken = address.holder.is_some() && state.quirks.must_free_first;
    let (command, to) = match action {
        "delete" if is_taken => return Err(error(422, "must_be_unassigned", "unassign the floating IP first")),
        "delete" => {
            state.addresses.retain(|address| address.id != id);
            return Ok(Response::empty());
        }
        "assign" if is_taken => return Err(error(422, "floating_ip_assigned", "the floating IP is already assigned")),
        "assign" => {
            let server = body["server"].as_i64().filter(|server| state.server(*server).is_some());
            ("assign_floating_ip", Some(server.ok_or_else(|| invalid("server", "server not found"))?))
        }
        "unassign" => ("unassign_floating_ip", None),
        _ => return Err(refuse(404)),
    };
    state.route(id, to);
    let takes = state.quirks.route_time;
    Ok(Response::json(201, json!({ "action": start(state, command, id, takes) })))
}
