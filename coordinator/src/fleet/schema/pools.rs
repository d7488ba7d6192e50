//! `[providers.NAME]` and `[pools.NAME]`.

use serde_json::{Value, json};

use super::shapes::*;
use crate::fleet::limits::MAX_MACHINES;

pub fn tables() -> Tables {
    let kind = required("kind", words(["static"]), "Machines that exist already, reached over SSH.");
    let tokens = || {
        [
            required("token", secret(), "The API token: a file, or { secret = \"name\" }."),
            key("vip_token", secret(), "What the peers of a cloud VIP get in place of `token`."),
        ]
    };
    let credentials = [
        required("credentials", secret(), "A clouds.yaml, or { secret = \"name\" } that holds USER:KEY."),
        key("vip_credentials", secret(), "What the peers of a cloud VIP get in place of `credentials`."),
    ];
    let zone = [key("control_plane", flag(), "Whether a control plane may be placed here.").or(true)];
    let machine = [
        required("address", text(), "An IP address or a DNS name."),
        key("port", port(), "In place of the provider's SSH port."),
        key("user", text(), "In place of the provider's user."),
        key("host_key", text(), "Its public SSH host key; by default, pinned at first contact."),
        key("zone", name(), "For {zone} in hostnames, and to spread the peers of a VIP."),
        key("tags", several(name()), "Tags of this machine."),
    ];
    vec![
        ("static_provider", table(access().into_iter().chain([kind]))),
        ("hetzner_provider", cloud("hetzner", "Hetzner Cloud.", tokens())),
        ("cloudscale_provider", cloud("cloudscale", "cloudscale.", tokens())),
        ("ibm_provider", cloud("ibm", "IBM Cloud classic.", credentials)),
        ("zone", table(zone)),
        ("ssh", table(access())),
        ("machine", table(machine)),
        ("pool", pool()),
    ]
}

fn join_address() -> Key {
    key("join_address", endpoint(), "\"host:port\" at which machines reach the coordinator, if not as it advertises.")
}

fn access() -> [Key; 7] {
    [
        required("bootstrap_key", secret(), "A private key with no passphrase: a file, or { secret = \"name\" }."),
        key("user", text(), "Root, or a user with passwordless sudo.").or("root"),
        key("port", port(), "The SSH port.").or(22),
        key("ssh_jump", text(), "A jump host, \"[user@]host[:port]\", logged in to with the same keys."),
        key("ssh_jump_host_key", text(), "The jump host's public key; by default, pinned at first contact."),
        key("authorized_keys_path", text(), "Where the maintenance key is added, if not in the user's .ssh."),
        join_address(),
    ]
}

fn cloud(kind: &str, description: &str, credentials: [Key; 2]) -> Value {
    let keys = [
        required("kind", words([kind]), description),
        key("endpoint", text(), "The API's base URL, if not the cloud's own."),
        key("poll_interval", duration(), "How often servers are listed while one is changing.").or("5s"),
        key("ready_timeout", duration(), "How long a server may take to run, and then again to join.").or("10m"),
        key("shutdown_timeout", duration(), "How long a server may take to shut down before it is forced.").or("2m"),
        key("zones", any_of([several(name()), named(one("zone"))]), "The zones of pools that name none."),
        join_address(),
    ];
    table(keys.into_iter().chain(credentials))
}

/// A schema cannot look up a pool's provider, so this has the keys of every kind.
fn pool() -> Value {
    let name_or_id = || any_of([text(), json!({ "type": "integer", "minimum": 1 })]);
    let mut pool = table([
        key("provider", name(), "One of [providers]. Without it, machines join with a token."),
        key("size", number(0..=MAX_MACHINES), "How many machines; in a static pool, all by default."),
        key("machines", several(any_of([text(), one("machine")])), "Static: the machines, claimed in this order."),
        key("hostname", text(), "A pattern with {index}, {serial}, {pool} and {zone}, like \"web-{index}\"."),
        key("tags", several(name()), "Tags of all its nodes."),
        key("vars", vars(), "Values for templates. They win over the fleet's."),
        key("enforce", flag(), "With false, nodes report differences and change nothing but the agent.").or(true),
        key("protect", flag(), "Refuse an apply that would take a node from it."),
        key("renamed_from", name(), "Its former name. Its nodes stay, and keep their hostnames."),
        key("rollout", one("pool_rollout"), "In place of these keys of the fleet's [rollout]."),
        key("max_unavailable", share(), "Short for rollout.max_unavailable."),
        key("control_plane", flag(), "Implies `protect`, and keeps it out of zones that refuse one.").or(false),
        key("image", name_or_id(), "Clouds: what a machine boots."),
        key("zones", some(name()), "Clouds: where machines may go; by default, the provider's zones."),
        key("zone", name(), "Clouds: one zone. It wins over `zones`."),
        key("ssh_keys", several(name_or_id()), "Clouds: keys for your own logins; at cloudscale, .pub files."),
        key("placement_group", name_or_id(), "Clouds: an anti-affinity group that exists, by name or ID."),
        key("user_data", secret(), "Clouds: your own user data, as a file or { secret = \"name\" }."),
        key("ssh", one("ssh"), "Clouds: how to log in and install the agent, if the image runs no user data."),
        key("type", name_or_id(), "Hetzner and cloudscale: the server type or flavor."),
        key("network", name_or_id(), "Hetzner and cloudscale: a private network, by name or ID."),
        key("volume_size_gb", number(1..=1_000_000), "cloudscale: the size of the root volume."),
        key("cpus", number(1..=1024), "IBM Cloud: how many processors."),
        key("memory_mb", number(1024..=4 << 20), "IBM Cloud: how much memory."),
        key("domain", text(), "IBM Cloud: the machines' domain, if not the fleet's."),
        key("local_disk", flag(), "IBM Cloud: a local disk, and not one on the SAN.").or(false),
        key("hourly", flag(), "IBM Cloud: billed by the hour, and not by the month.").or(true),
        key("port_speed_mbps", number(10..=100_000), "IBM Cloud: the speed of the network port; by default, 100."),
    ]);
    pool["dependencies"] = json!({ "size": ["provider"], "machines": ["provider"], "image": ["provider", "size"] });
    pool
}
