//! The fleet file as a JSON Schema, with which editors complete and check it.
//!
//! The parser decides what is valid, and sees far more. The tests here keep keys, bounds, words and defaults the same.

mod pools;
mod resources;
mod shapes;
#[cfg(test)]
mod tests;
mod vips;

use serde_json::{Map, Value, json};

use super::parse::FORMAT;
use shapes::*;

/// In draft 7, and with no `if`: editors of TOML complete from no more than that.
pub fn schema() -> Value {
    let tables = [tables(), pools::tables(), vips::tables(), resources::tables()].concat();
    let mut schema = table([
        required("name", name(), "The fleet's name."),
        key("format", json!({ "const": FORMAT }), "The version of this file's format.").or(FORMAT),
        key("domain", text(), "Gives each node NAME.DOMAIN in /etc/hosts and in node.fqdn."),
        key("vars", vars(), "Values for templates."),
        key("agent", one("agent"), "Which agent the nodes run, and what it may do."),
        key("rollout", one("rollout"), "How carefully a change goes out."),
        key("providers", named(provider()), "Where machines come from, by name."),
        key("pools", named(one("pool")), "Sets of like machines, by name."),
        key("nodes", named(one("node")), "Settings for single nodes, by hostname. They need not have joined."),
        key("vips", named(one("vip")), "Virtual IPs, by name."),
        key("files", several(one("file")), "Files on nodes."),
        key("keepalived", several(one("keepalived")), "A keepalived.conf of your own."),
        key("checks", several(one("check")), "Health checks. One that fails halts a rollout."),
        key("exports", several(one("export")), "Records that nodes publish for others."),
        key("collect", several(one("collect")), "Directories with one file for each matching record."),
        key("packages", several(one("package")), "Packages to have, or not to have."),
        key("services", several(one("service")), "systemd units to run, or not to run."),
        key("sysctls", several(one("sysctl")), "Kernel settings."),
        key("firewall", several(one("firewall")), "Rules for incoming packets. The first that matches decides."),
        key("webhooks", named(one("webhook")), "URLs that are told of trouble, by name."),
    ]);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "Muster fleet file".into();
    schema["definitions"] = Map::from_iter(tables.into_iter().map(|(name, table)| (name.to_owned(), table))).into();
    schema
}

fn provider() -> Value {
    any_of(["static_provider", "hetzner_provider", "cloudscale_provider", "ibm_provider"].map(one))
}

fn tables() -> Tables {
    let agent = [
        key("commit", text(), "The agent to run; by default, that of the coordinator's own commit."),
        key("trial_timeout", duration(), "A new agent that has not reported by then is rolled back.").or("60s"),
        key("exec", flag(), "Whether `muster exec` is allowed.").or(true),
    ];
    let days = super::window::DAYS.into_iter().flat_map(|day| [&day[..3], day]);
    let time = || matching("^([01]?[0-9]|2[0-4]):[0-5][0-9]$");
    let window = [
        key("days", some(words(days)), "The days on which it opens; by default, every day."),
        required("from", time(), "When it opens, like \"22:00\"."),
        required("until", time(), "When it closes. A time at or before `from` is on the next day."),
        required("time_zone", text(), "Like \"Europe/Zurich\" or \"UTC\"."),
    ];
    let node = [key("tags", several(name()), "Tags of this node."), key("vars", vars(), "They win over its pool's.")];
    let events = some(words(["rollout_halted", "vip_failover", "node_lost", "node_back"]));
    let webhook = [
        required("url", secret(), "The URL itself, a file that holds it, or { secret = \"name\" }."),
        key("token", secret(), "Sent as a bearer token: a file, or { secret = \"name\" }."),
        key("signing_key", secret(), "Signs each notice: a file, or { secret = \"name\" }."),
        key("events", events, "What it is told of; by default, all of these."),
        key("lost_after", duration(), "A node that is offline for so long is lost.").or("1m"),
    ];
    vec![
        ("agent", table(agent)),
        ("rollout", table(rollout())),
        ("pool_rollout", table(rollout().map(Key::without_default))),
        ("window", table(window)),
        ("node", table(node)),
        ("webhook", table(webhook)),
        ("secret", table([required("secret", name(), "The name that `muster secret set` was given.")])),
    ]
}

fn rollout() -> [Key; 6] {
    [
        key("waves", some(share()), "The size of each wave; the last repeats.").or(json!([1, "10%", "100%"])),
        key("soak", duration(), "How long a wave stays healthy before the next.").or("10s"),
        key("confirm_timeout", duration(), "A node that a change has cut off undoes it after this.").or("60s"),
        key("wave_timeout", duration(), "A wave that has not converged by then has failed.").or("10m"),
        key("max_unavailable", share(), "The most nodes of a pool that are changing or down at once."),
        key("windows", several(one("window")), "When waves may begin; by default, at any time."),
    ]
}
