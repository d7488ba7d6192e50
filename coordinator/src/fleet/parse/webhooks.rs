//! `[webhooks.NAME]`.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::names::Name;

use super::reader::{Item, Table};
use super::sources::Sources;
use crate::fleet::SecretRef;
use crate::fleet::limits::MAX_WEBHOOKS;
use crate::fleet::webhook::{Topic, Webhook};
use crate::outbound;
use crate::webhook::target;

pub fn webhooks(root: &Table<'_>, sources: &mut Sources) -> BTreeMap<Name, Webhook> {
    let items = root.named("webhooks");
    if let Some(item) = items.get(MAX_WEBHOOKS) {
        item.reject(format!("a fleet can have {MAX_WEBHOOKS} webhooks at most"), "");
    }
    let named = |item: &Item<'_>| item.name().zip(webhook(&item.table()?, sources));
    items.iter().take(MAX_WEBHOOKS).filter_map(named).collect()
}

fn webhook(table: &Table<'_>, sources: &mut Sources) -> Option<Webhook> {
    let url = table.require("url", "{ secret = \"webhook\" }").and_then(|item| url(&item, sources));
    let token = table.read("token", |item| sources.secret_from(item, |text| checked(item, text, target::bearer)));
    let signing_key =
        table.read("signing_key", |item| sources.secret_from(item, |text| checked(item, text, target::signing_key)));
    let events = table.read("events", |item| match item.list().is_empty() {
        true => item.fail("this webhook would be told nothing", "leave `events` out to get them all"),
        false => Some(item.set(|event| event.one_of(&Topic::ALL))),
    });
    let lost_after = table.read("lost_after", |item| item.duration(Duration::from_secs(1)));
    Some(Webhook {
        url: url?,
        token,
        signing_key,
        events: events.unwrap_or_else(|| Topic::ALL.map(|(_, topic)| topic).into()),
        lost_after: lost_after.unwrap_or(Duration::from_secs(60)),
    })
}

fn checked<T>(item: &Item<'_>, text: &str, parse: fn(&str) -> Result<T, &'static str>) -> Option<String> {
    item.accept(parse(text)).map(|_| text.trim().to_owned())
}

fn url(item: &Item<'_>, sources: &mut Sources) -> Option<SecretRef> {
    let extract = |text: &str| {
        if target::url(text).is_ok_and(|url| outbound::is_exposed(&url)) {
            item.warn("notices and the token travel unencrypted to this URL", "use https");
        }
        checked(item, text, target::url)
    };
    let Some(spelt_out) = item.raw().as_str().filter(|text| text.contains("://")) else {
        return sources.secret_from(item, extract);
    };
    item.conceal();
    let url = extract(spelt_out)?;
    let hash = Hash::of(url.as_bytes());
    sources.secrets.insert(hash, url);
    Some(SecretRef::Uploaded(hash))
}

#[cfg(test)]
mod tests {
    use crate::fleet::{Bundle, load};

    fn read(keys: &str) -> Result<Bundle, String> {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(directory.path().join(name), text).unwrap();
        write("fleet.toml", &format!("name = 'x'\n[webhooks.ops]\n{keys}"));
        write("url", "\u{feff}https://127.0.0.1/hush\r\n");
        write("words", "whsec_two words");
        load(&directory.path().join("fleet.toml")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_url_is_a_secret_however_it_is_given_and_each_mistake_is_named() {
        let spelt_out = read("url = ' https://127.0.0.1/hush '").unwrap();
        assert_eq!(spelt_out.fleet, read("url = 'url'").unwrap().fleet);
        assert!(!serde_json::to_string(&spelt_out.fleet).unwrap().contains("hush"));
        let warnings = read("url = 'http://10.0.0.1/hush/ü'").unwrap().warnings;
        assert!(warnings.contains("unencrypted") && warnings.contains("url = ****") && !warnings.contains("hush"));
        assert_eq!(read("url = 'http://[::1]:80/x'").unwrap().warnings, "");
        for (keys, cause) in [
            ("", "`url` is missing"),
            ("url = 'ftp://127.0.0.1/x'", "must begin with https://"),
            ("url = 'words'", "must begin with https://"),
            ("url = 'url'\ntoken = 'words'", "one word"),
            ("url = 'url'\nsigning_key = 'words'", "Base64"),
            ("url = 'url'\nevents = []", "told nothing"),
            ("url = 'url'\nevents = ['lost']", "\"node_lost\""),
            ("url = 'url'\nlost_after = '0s'", "must be from 1s"),
        ] {
            let error = read(keys).err().unwrap_or_else(|| panic!("accepted: {keys}"));
            assert!(error.contains(cause) && error.matches("error: ").count() == 1, "{error}");
        }
    }
}
