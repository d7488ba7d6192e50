//! The scanner agrees with the template engine, and what a filter quotes is read back the same.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

use std::sync::{Arc, LazyLock, Mutex};

use minijinja::{Environment, Value};

use super::{Bounded, environment, lines, scan};
use crate::fleet::TemplateSecrets;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(environment);

pub fn seeds() -> Vec<Vec<u8>> {
    [
        include_str!("../../../../examples/exports/targets.json.j2"),
        include_str!("../../../../examples/vip-pair/keepalived.conf.j2"),
        "{%- include ['a.j2', \"../b.j2\"] ignore missing +%}{# {% include 'no' %} #}{{ secret('db') | shell }}",
        "{% raw %}{% include 'no' %}{%- endraw %}{% import 'm' as m %}{% from 'n' import a with context %}",
        "{% extends 'base' %}{% block b %}{{ {'a': {'b': [1, 2.5, none]}} | json(indent=2) }}{% endblock %}",
        "{% set f = secret %}{{ f('a' ~ \"}}\\\"\") | oneline }}{% for a in 'x\ny' | lines %}{{ a | toml }}{% endfor %}",
        "it's \"quoted\" \\ $HOME\r\n\u{85}\u{2028}\u{fdd0} ./a/../~/b",
    ]
    .map(Vec::from)
    .into()
}

pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    scanning(&text);
    quoting(&text[..text.floor_char_boundary(48)]);
    let path = scan::tidy(&text);
    assert_eq!(scan::tidy(&path), path);
}

/// A template or a secret that the scanner misses would be missing on the coordinator.
fn scanning(source: &str) {
    let (references, mut secrets) = (scan::references(source), TemplateSecrets::default());
    scan::note_secrets(source, &mut secrets);
    assert!(references.iter().all(|reference| (1..=source.lines().count()).contains(&reference.line)));
    if let Err(why) = super::check("t", source) {
        return assert!(why.starts_with("template ") && !why.contains(char::is_control), "{why}");
    }
    let [loaded, read] = [(); 2].map(|()| Arc::new(Mutex::new(Vec::<String>::new())));
    let (mut engine, loader, reader) = (ENVIRONMENT.clone(), loaded.clone(), read.clone());
    engine.set_fuel(Some(5000));
    engine.set_loader(move |name: &str| {
        loader.lock().unwrap().push(name.to_owned());
        Ok(Some(String::new()))
    });
    engine.add_function("secret", move |name: &str| reader.lock().unwrap().push(name.to_owned()));
    let template = engine.template_from_named_str("t", source).unwrap();
    _ = template.render_captured_to(Value::UNDEFINED, &mut Bounded(Vec::new()));
    for name in loaded.lock().unwrap().iter() {
        assert!(references.iter().any(|found| found.names.is_empty() || found.names.contains(&&**name)), "{name:?}");
    }
    for name in read.lock().unwrap().iter().filter_map(|name| name.parse::<muster_shared::names::Name>().ok()) {
        assert!(secrets.computed || secrets.named.contains(&name), "{name}");
    }
}

fn quoting(text: &str) {
    let (frozen, plain) = (lines::freeze(text), lines::thaw(text));
    assert!(!frozen.contains(['\n', '\r', '\0']) && lines::thaw(&frozen) == plain);
    let through = |filter: &str| {
        let context = Value::from_pairs([("text", frozen.as_str())]);
        ENVIRONMENT.render_str(&format!("{{{{ text | {filter} }}}}"), context).unwrap()
    };
    let (literal, line) = (through("json"), through("oneline"));
    assert!(!literal.contains(char::is_control) && !line.contains(['\n', '\r', '\0']));
    assert!(lines::check("t", &literal).and(lines::check("t", &line)).is_ok());
    assert_eq!(serde_json::from_str::<String>(&literal).unwrap(), plain);
    assert_eq!(serde_saphyr::from_str::<String>(&through("yaml")).unwrap(), plain);
    assert_eq!(through("toml").parse::<toml::Value>().unwrap().as_str(), Some(&*plain));
    // To a shell, all that stands outside single quotes is an escaped quote.
    let word = through("shell");
    let parts: Vec<_> = word[1..word.len() - 1].split(r"'\''").collect();
    assert!(word.starts_with('\'') && word.ends_with('\'') && !parts.concat().contains('\''));
    assert_eq!(parts.join("'"), frozen);
}
