//! The entries that select nodes: `[[files]]` and its like.

use serde_json::{Value, json};

use super::shapes::*;

const CONTENTS: [&str; 3] = ["content", "source", "template"];

pub fn tables() -> Tables {
    let path = required("path", node_path(), "Where it goes on the node. Missing directories are made.");
    let file = selecting(contents().into_iter().chain(care()).chain(file_settings()).chain([path]));
    let collect = [
        required("directory", node_path(), "Where the files go. Other files in it are left alone."),
        key("from", one("export_filter"), "Which records; by default, all."),
        key("suffix", matching("^[A-Za-z0-9._-]{0,32}$"), "Ends each file's name, like \".conf\"."),
    ];
    let filter = [
        key("kinds", several(text()), "Only records of these kinds."),
        key("names", several(text()), "Only records of these names."),
        key("pools", several(name()), "Only the records of these pools' nodes."),
        key("nodes", several(text()), "Only the records of these nodes."),
    ];
    vec![
        ("file", with_exactly_one(&CONTENTS, file)),
        ("keepalived", with_exactly_one(&CONTENTS, selecting(contents().into_iter().chain(care())))),
        ("check", check()),
        ("export", export()),
        ("collect", selecting(collect.into_iter().chain(care()).chain(file_settings()))),
        ("export_filter", table(filter)),
        ("package", package()),
        ("service", service()),
        ("sysctl", sysctl()),
        ("firewall", firewall()),
        ("firewall_source", table([required("pools", some(name()), "Every address that their nodes report.")])),
    ]
}

fn contents() -> [Key; 3] {
    [
        key("content", secret(), "The text itself, or { secret = \"name\" }."),
        key("source", secret(), "A file, delivered byte for byte; for [[files]], also a directory."),
        key("template", text(), "A Jinja template, rendered for each node."),
    ]
}

fn care() -> [Key; 2] {
    [
        key("on_remove", words(["restore", "keep"]), "What becomes of the file when its entry goes.").or("restore"),
        key("sensitive", flag(), "Keeps its content out of diffs.").or(false),
    ]
}

fn file_settings() -> [Key; 8] {
    let account = || any_of([text(), number(0..=u32::MAX as usize - 1)]);
    [
        // A validator sees 644 and 0o1204 as one number, so only text can be told from the commonest slip.
        key("mode", matching("^(0o)?0?[0-7]{3,4}$"), "Octal, in quotes, like \"0644\"."),
        key("owner", account(), "A user on the node, by name or number."),
        key("group", account(), "A group on the node, by name or number."),
        key("validate", command(), "A command that must accept the new file, which is {path}."),
        key("reload", several(text()), "systemd units to reload after a change."),
        key("restart", several(text()), "systemd units to restart after a change."),
        key("on_change", command(), "A command to run after a change."),
        key("before", words(["packages"]), "The file is in place before packages are installed."),
    ]
}

fn check() -> Value {
    let keys = [
        required("name", name(), "Its name, which a VIP can `track`."),
        key("http", matching("^[Hh][Tt][Tt][Pp][Ss]?://"), "A URL that must answer."),
        key("tcp", endpoint(), "\"host:port\" that must take a connection."),
        key("unit", text(), "A systemd unit that must be active."),
        key("command", command(), "A command that must succeed."),
        key("status", number(100..=599), "For `http`: the status that passes; by default, 200 to 399."),
        key("interval", duration(), "How often it runs.").or("5s"),
        key("timeout", duration(), "How long one try may take.").or("2s"),
        key("rise", number(1..=1000), "Successes in a row that make it pass.").or(2),
        key("fall", number(1..=1000), "Failures in a row that make it fail.").or(2),
    ];
    with_exactly_one(&["http", "tcp", "unit", "command"], selecting(keys))
}

fn export() -> Value {
    let keys = [
        required("kind", text(), "What sort of record it is, in one word."),
        required("name", text(), "Its name among the node's records of that kind."),
        key("value", text(), "The text itself."),
        key("file", node_path(), "A file on the node, which is watched."),
        key("command", command(), "A command, whose output is the value."),
        key("interval", duration(), "How often a `command` runs.").or("1m"),
    ];
    with_exactly_one(&["value", "file", "command"], selecting(keys))
}

fn package() -> Value {
    let keys = [
        key("name", some(text()), "A package, or \"name=version\"."),
        key("names", some(text()), "Several packages."),
        key("state", words(["present", "absent"]), "A package that is present is not upgraded.").or("present"),
        key("version", text(), "Pins it to this version, which may end in *."),
    ];
    with_exactly_one(&["name", "names"], selecting(keys))
}

fn service() -> Value {
    let keys = [
        key("name", some(text()), "A systemd unit."),
        key("names", some(text()), "Several units."),
        key("state", words(["running", "stopped"]), "With neither this nor `enabled`, it is running and enabled."),
        key("enabled", flag(), "Whether it starts at boot."),
    ];
    with_exactly_one(&["name", "names"], selecting(keys))
}

fn sysctl() -> Value {
    let keys = [
        key("name", text(), "Like \"net.ipv4.ip_forward\"."),
        key("value", some(json!({ "type": ["integer", "string", "boolean"] })), "The value for `name`."),
        key("values", vars(), "Several settings, each name with its value."),
    ];
    let mut sysctl = with_exactly_one(&["name", "values"], selecting(keys));
    sysctl["dependencies"] = json!({ "name": ["value"], "value": ["name"] });
    sysctl
}

fn firewall() -> Value {
    let ports = || some(any_of([port(), matching("^[0-9]+( ?- ?[0-9]+)?$")]));
    let protocol = any_of([words(["tcp", "udp", "sctp", "gre", "esp"]), number(0..=255)]);
    selecting([
        key("port", ports(), "A port, or a range like \"8000-8100\"."),
        key("ports", ports(), "Several ports and ranges."),
        key("protocol", some(protocol), "By default \"tcp\" with ports, and else any."),
        key("from", some(any_of([text(), one("firewall_source")])), "Addresses, networks and pools; by default, any."),
        key("interface", text(), "Where the packet came in, like \"eth1\" or \"wg*\"."),
        key("action", words(["accept", "drop", "reject"]), "Where one rule accepts, all else is dropped.").or("accept"),
    ])
}
