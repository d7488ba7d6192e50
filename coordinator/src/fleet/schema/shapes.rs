//! The forms that a value in a fleet file can have.

use std::ops::RangeInclusive;

use serde_json::{Map, Value, json};

/// Each under the name by which [`one`] refers to it.
pub type Tables = Vec<(&'static str, Value)>;

pub struct Key {
    name: &'static str,
    shape: Value,
    is_required: bool,
}

pub fn key(name: &'static str, shape: Value, description: &str) -> Key {
    // Draft 7 ignores whatever stands beside a reference.
    let mut shape = if shape.get("$ref").is_some() { json!({ "allOf": [shape] }) } else { shape };
    shape["description"] = description.into();
    Key { name, shape, is_required: false }
}

pub fn required(name: &'static str, shape: Value, description: &str) -> Key {
    Key { is_required: true, ..key(name, shape, description) }
}

impl Key {
    /// Gives it a default.
    pub fn or(mut self, default: impl Into<Value>) -> Self {
        self.shape["default"] = default.into();
        self
    }

    pub fn without_default(mut self) -> Self {
        if let Some(shape) = self.shape.as_object_mut() {
            shape.remove("default");
        }
        self
    }
}

pub fn table(keys: impl IntoIterator<Item = Key>) -> Value {
    let keys = Vec::from_iter(keys);
    let required: Vec<_> = keys.iter().filter(|key| key.is_required).map(|key| key.name).collect();
    let properties: Map<_, _> = keys.into_iter().map(|key| (key.name.to_owned(), key.shape)).collect();
    let mut table = json!({ "type": "object", "properties": properties, "additionalProperties": false });
    if !required.is_empty() {
        table["required"] = required.into();
    }
    table
}

pub fn with_exactly_one(keys: &[&str], mut table: Value) -> Value {
    table["oneOf"] = keys.iter().map(|key| json!({ "required": [key] })).collect();
    table
}

pub fn one(table: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{table}") })
}

/// A table whose keys the user chooses.
pub fn named(each: Value) -> Value {
    json!({ "type": "object", "propertyNames": name(), "additionalProperties": each })
}

pub fn any_of<const N: usize>(shapes: [Value; N]) -> Value {
    json!({ "anyOf": Vec::from(shapes) })
}

/// A list, or a single value in its place.
pub fn several(each: Value) -> Value {
    any_of([json!({ "type": "array", "items": each }), each])
}

/// The same, but not empty.
pub fn some(each: Value) -> Value {
    any_of([json!({ "type": "array", "items": each, "minItems": 1 }), each])
}

pub fn text() -> Value {
    json!({ "type": "string" })
}

pub fn matching(pattern: &str) -> Value {
    json!({ "type": "string", "pattern": pattern })
}

pub fn words<'a>(all: impl IntoIterator<Item = &'a str>) -> Value {
    json!({ "type": "string", "enum": Vec::from_iter(all) })
}

pub fn flag() -> Value {
    json!({ "type": "boolean" })
}

pub fn number(range: RangeInclusive<usize>) -> Value {
    json!({ "type": "integer", "minimum": range.start(), "maximum": range.end() })
}

pub fn port() -> Value {
    number(1..=65_535)
}

pub fn name() -> Value {
    matching("^[A-Za-z0-9_.][A-Za-z0-9_.-]{0,62}$")
}

pub fn duration() -> Value {
    matching("^(0|([0-9][0-9.]* ?[A-Za-zµ]+ *)+)$")
}

/// A count or a percentage of nodes.
pub fn share() -> Value {
    any_of([number(1..=1_000_000), matching("^([1-9][0-9]?|100) ?%$")])
}

pub fn endpoint() -> Value {
    matching("^.+:[0-9]{1,5}$")
}

pub fn node_path() -> Value {
    matching("^/")
}

pub fn command() -> Value {
    json!({ "type": "array", "items": text(), "minItems": 1 })
}

/// Text, which mostly names a file, or `{ secret = "name" }`.
pub fn secret() -> Value {
    any_of([text(), one("secret")])
}

pub fn vars() -> Value {
    json!({ "type": "object" })
}

/// With the keys that select nodes.
pub fn selecting(keys: impl IntoIterator<Item = Key>) -> Value {
    let selector = [
        key("pools", some(name()), "Selects the nodes of these pools."),
        key("tags", some(name()), "Selects the nodes that have one of these tags."),
        key("nodes", some(text()), "Selects these nodes, by hostname."),
    ];
    table(selector.into_iter().chain(keys))
}
