//! Any bytes give a fleet that the coordinator and the wire can carry, or an error that can be shown.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

use std::fs;

use muster_shared::text;
use muster_shared::wire::ResourceFrame;
use tempfile::TempDir;

use super::{Bundle, Invalid, Sources, parse};
use crate::fleet::{Fleet, Slots, typed};

/// What follows it is the template `own.j2`.
const PAGE_BREAK: char = '\x0c';
const FILES: [(&str, &str); 8] = [
    ("bootstrap", "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n"),
    ("ops.pub", "ssh-ed25519 AAAAC3 ops\n"),
    ("token", "hunter2\n"),
    ("clouds.yaml", "userName: ops\napiKey: hunter2\n"),
    ("motd.j2", "{% include 'parts/head.j2' %}"),
    ("parts/head.j2", "{% include '../motd.j2' %}{{ secret('db') }}"),
    ("keepalived.conf.j2", ""),
    ("tree/a/b", "b"),
];

thread_local! {
    static DIRECTORY: TempDir = {
        let directory = tempfile::tempdir().unwrap();
        for (path, content) in FILES.map(|(name, content)| (directory.path().join(name), content)) {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
        }
        directory
    };
}

/// Every table and key, and then each of its paragraphs in a small fleet, which is quicker to read.
pub fn seeds() -> Vec<Vec<u8>> {
    let whole = include_str!("everything.toml");
    let providers = whole.split("\n\n").filter(|paragraph| paragraph.starts_with("[providers."));
    let small = whole.split("\n\n").skip(1).map(|paragraph| {
        let names = |provider: &&str| provider.split(['.', ']']).nth(1).is_some_and(|name| paragraph.contains(name));
        let provider = providers.clone().filter(|_| paragraph.starts_with("[pools.")).find(names);
        let pools = if paragraph.starts_with("[pools.") { "" } else { "pools = { lb = {}, web = {} }" };
        format!("name = 'x'\n{pools}\n{}\n{paragraph}\n", provider.unwrap_or_default())
    });
    let own = "name = 'x'\n[[files]]\npath = '/a'\ntemplate = 'own.j2'\n\x0c{% include ['no', './parts/head.j2'] %}";
    let examples = [whole, own, include_str!("../../../../examples/vip-pair/fleet.toml")];
    small.map(Vec::from).chain(examples.map(Vec::from)).collect()
}

pub fn clouds_yaml(text: &str) -> Result<String, String> {
    super::cloud::credentials::clouds_yaml(text)
}

/// Beside [`FILES`], and with no way to any other file.
pub fn read(bytes: &[u8]) -> Result<Bundle, Invalid> {
    let text = typed::decode(bytes).map_err(|why| Invalid(format!("error: {why}")))?;
    let base = DIRECTORY.with(|directory| directory.path().to_owned());
    let own = base.join("own.j2");
    let (fleet, template) = text.split_once(PAGE_BREAK).unwrap_or((&text, ""));
    if template.is_empty() {
        _ = fs::remove_file(own)
    } else {
        fs::write(own, template).unwrap()
    }
    parse("fleet.toml", fleet, Sources { base, is_confined: true, ..Sources::default() })
}

pub fn check(bytes: &[u8]) {
    let outcome = read(bytes);
    let shown = outcome.as_ref().map_or_else(|Invalid(errors)| errors, |bundle| &bundle.warnings);
    assert_eq!(text::printable(shown), *shown);
    let is_secret = |shown: &str| shown.contains("hunter2") && !String::from_utf8_lossy(bytes).contains("unter");
    assert!(!is_secret(shown), "{shown}");
    let Ok(Bundle { fleet, blobs, .. }) = &outcome else { return assert!(shown.starts_with("error: "), "{shown}") };

    let sent = serde_json::to_string(fleet).unwrap();
    let received: Fleet = serde_json::from_str(&sent).unwrap();
    // JSON may move a fraction by its last bit, and only variables have fractions.
    assert_eq!((&received.entries, &received.vips, &received.host), (&fleet.entries, &fleet.vips, &fleet.host));
    assert!(fleet.blobs().all(|blob| blobs.contains_key(&blob)));
    assert!(fleet.entries.iter().flat_map(|entry| &entry.template).all(|name| fleet.templates.contains_key(name)));
    let settings = fleet.host.settings.iter().map(|(_, resource)| resource);
    for resource in fleet.entries.iter().map(|entry| &entry.resource).chain(settings) {
        assert_eq!(ResourceFrame::of(resource).unwrap().into_resource(), *resource);
    }
    pools(fleet);
    if let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains('\r')) {
        assert_eq!(read(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap().fleet, *fleet);
    }
}

fn pools(fleet: &Fleet) {
    for (name, pool) in &fleet.pools {
        let machines = pool.rack.iter().flat_map(|rack| &rack.machines);
        assert!(machines.clone().all(|machine| !machine.access.host.starts_with('-')));
        let zones = machines.flat_map(|machine| &machine.zone).chain(pool.cloud.iter().flat_map(|cloud| &cloud.zones));
        for (pattern, zone) in pool.hostname.iter().zip(zones) {
            let slots = |index| Slots { pool: name.as_str(), zone: zone.as_str(), index, serial: index.into() };
            let [first, last] = [1, 10_000].map(|index| pattern.expand(slots(index)).unwrap());
            assert!(first != last || pool.size() <= Some(1));
        }
        assert!((0..4).all(|step| pool.rollout.wave_size(step, 10) >= 1));
        for window in &pool.rollout.windows {
            let minute = |minute: i64| jiff::Timestamp::from_second(1_800_000_000 + minute * 60).unwrap();
            let is_short = (window.until + 1440 - window.from) % 1440 < 120;
            assert!(is_short || (0..8 * 24).any(|hour| window.is_open(minute(hour * 60))), "{window} never opens");
        }
    }
}
