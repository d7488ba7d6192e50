//! SoftLayer's object masks and filters.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use serde_json::Value;

use crate::cloud::http::list;

#[derive(Default)]
pub struct Mask(BTreeMap<String, Mask>);

impl Mask {
    /// `mask[a,b[c],d.e]`
    pub fn parse(text: &str) -> Self {
        let mut root = Self::default();
        root.read(&mut text.chars().peekable());
        root.0.remove("mask").unwrap_or(root)
    }

    fn read(&mut self, text: &mut Peekable<Chars<'_>>) {
        loop {
            let path: String = std::iter::from_fn(|| text.next_if(|c| !"[],".contains(*c))).collect();
            let names = path.split('.').map(str::trim).filter(|name| !name.is_empty());
            let inner = names.fold(&mut *self, |mask, name| mask.0.entry(name.to_owned()).or_default());
            match text.next() {
                Some('[') => inner.read(text),
                Some(',') => {}
                _ => return,
            }
        }
    }

    /// Related objects and counts come only if named. Plain fields all come, unless one of them is named.
    pub fn apply(&self, value: &Value, bare_singles: bool) -> Value {
        let is_plain = |key: &str, value: &Value| !value.is_object() && !value.is_array() && !key.ends_with("Count");
        match value {
            Value::Array(values) if bare_singles && values.len() == 1 => self.apply(&values[0], bare_singles),
            Value::Array(values) => values.iter().map(|value| self.apply(value, bare_singles)).collect(),
            Value::Object(fields) => {
                let fields = || fields.iter().filter(|(_, value)| !value.is_null());
                let names_plain = fields().any(|(key, value)| is_plain(key, value) && self.0.contains_key(key));
                let shown = fields().filter_map(|(key, value)| match self.0.get(key) {
                    Some(mask) => Some((key.clone(), mask.apply(value, bare_singles))),
                    None => (is_plain(key, value) && !names_plain).then(|| (key.clone(), value.clone())),
                });
                Value::Object(shown.collect())
            }
            plain => plain.clone(),
        }
    }
}

/// What is not understood lets everything through.
pub fn passes(value: &Value, filter: &Value) -> bool {
    if let Value::Array(values) = value {
        return values.iter().any(|value| passes(value, filter));
    }
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match filter["operation"].as_str() {
        Some("orderBy") => true,
        Some("in") => list(&filter["options"][0]["value"]).contains(value),
        Some(operation) => match operation.split_once(' ') {
            Some(("_=", wanted)) => text.eq_ignore_ascii_case(wanted),
            Some(("^=", prefix)) => text.starts_with(prefix),
            _ => text == operation,
        },
        None if filter["operation"].is_number() => *value == filter["operation"],
        None => filter.as_object().into_iter().flatten().all(|(key, filter)| passes(&value[key], filter)),
    }
}
