//! The schema beside the parser. Each table of `everything.toml` is changed in turn, and the parser is asked about it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::fleet::{Fleet, properties};

struct Sample {
    schema: Value,
    fleet: Value,
}

/// A table of the sample whose keys are fixed.
struct Found<'a> {
    /// As a JSON pointer.
    place: String,
    definition: &'a str,
    shape: &'a Value,
}

fn keys(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table["properties"].as_object().into_iter().flatten()
}

impl Sample {
    fn new() -> Self {
        Self { schema: super::schema(), fleet: toml::from_str(include_str!("../parse/everything.toml")).unwrap() }
    }

    /// All that a shape allows, each with the definition that it stands in.
    fn choices<'a>(&'a self, definition: &'a str, shape: &'a Value) -> Vec<(&'a str, &'a Value)> {
        if let Some(name) = shape["$ref"].as_str().and_then(|path| path.strip_prefix("#/definitions/")) {
            return vec![(name, self.schema["definitions"].get(name).expect(name))];
        }
        match shape["anyOf"].as_array().or(shape["allOf"].as_array()) {
            Some(inner) => inner.iter().flat_map(|one| self.choices(definition, one)).collect(),
            None => vec![(definition, shape)],
        }
    }

    fn tables(&self) -> Vec<Found<'_>> {
        let (mut ahead, mut found) = (vec![(String::new(), &self.fleet, &self.schema)], Vec::new());
        while let Some((place, value, shape)) = ahead.pop() {
            let fits = |(_, shape): &(&str, &Value)| match (value, shape["properties"]["kind"]["enum"].as_array()) {
                (Value::Object(table), Some(kinds)) => table.get("kind").is_none_or(|kind| kinds.contains(kind)),
                (Value::Object(_), None) => shape["type"] == "object",
                _ => value.is_array() && shape["type"] == "array",
            };
            let Some((definition, shape)) = self.choices("the top", shape).into_iter().find(fits) else { continue };
            for (at, inner) in value.as_array().into_iter().flatten().enumerate() {
                ahead.push((format!("{place}/{at}"), inner, &shape["items"]));
            }
            for (key, inner) in value.as_object().into_iter().flatten() {
                let of_key = shape["properties"].get(key).unwrap_or(&shape["additionalProperties"]);
                ahead.push((format!("{place}/{key}"), inner, of_key));
            }
            if shape["additionalProperties"] == false {
                found.push(Found { place, definition, shape });
            }
        }
        found
    }

    /// What the parser makes of the sample with this key set, or left out.
    fn with(&self, table: &Found<'_>, key: &str, value: Option<Value>) -> Result<Fleet, String> {
        let mut fleet = self.fleet.clone();
        let entries = fleet.pointer_mut(&table.place).unwrap().as_object_mut().unwrap();
        match value {
            Some(value) => entries.insert(key.to_owned(), value),
            None => entries.remove(key),
        };
        let read = properties::read(toml::to_string(&fleet).unwrap().as_bytes());
        read.map(|bundle| bundle.fleet).map_err(|error| error.to_string())
    }

    /// For each definition, the first table that has this key, or else the first of all.
    fn each_key<'a>(&self, tables: &'a [Found<'a>]) -> Vec<(&'a Found<'a>, &'a str, &'a Value)> {
        let mut best = BTreeMap::new();
        for (table, (key, shape)) in tables.iter().flat_map(|table| keys(table.shape).map(move |key| (table, key))) {
            let known = best.entry((table.definition, key)).or_insert((table, key.as_str(), shape));
            if self.fleet.pointer(&format!("{}/{key}", table.place)).is_some() {
                known.0 = table;
            }
        }
        best.into_values().collect()
    }
}

#[test]
fn every_table_has_the_same_keys_in_the_schema_and_in_the_parser() {
    let sample = Sample::new();
    let mut of_parser = BTreeMap::<_, BTreeSet<String>>::new();
    for table in sample.tables() {
        let error = sample.with(&table, "qqqqqqqqqqqq", Some(json!(1))).unwrap_err();
        let listed = error.split_once("the keys here are ").expect(&error).1;
        of_parser.entry(table.definition).or_default().extend(listed.split('`').skip(1).step_by(2).map(str::to_owned));
    }
    let definitions = sample.schema["definitions"].as_object().unwrap().iter();
    for (name, table) in definitions.map(|(name, table)| (name.as_str(), table)).chain([("the top", &sample.schema)]) {
        let of_schema: BTreeSet<_> = keys(table).map(|(key, _)| key.clone()).collect();
        assert_eq!(Some(&of_schema), of_parser.get(name), "{name}; if it is None, everything.toml lacks such a table");
    }
}

#[test]
fn a_key_that_is_wrong_or_missing_makes_no_other_unknown() {
    let sample = Sample::new();
    for table in sample.tables() {
        for key in sample.fleet.pointer(&table.place).unwrap().as_object().unwrap().keys() {
            for wrong in [Some(json!(1.5)), None] {
                let error = sample.with(&table, key, wrong).err().unwrap_or_default();
                assert!(!error.contains("unknown key"), "{}/{key}: {error}", table.place);
            }
        }
    }
}

#[test]
fn defaults_bounds_words_and_required_keys_are_the_parsers() {
    let sample = Sample::new();
    let (tables, mut defaults) = (sample.tables(), 0);
    for (table, key, shape) in sample.each_key(&tables) {
        let place = format!("{}/{key}", table.place);
        let with = |value: Value| sample.with(table, key, Some(value));
        let complaint = |value: Value| with(value).err().unwrap_or_default();
        if table.shape["required"].as_array().is_some_and(|required| required.contains(&json!(key))) {
            let error = sample.with(table, key, None).err().unwrap_or_default();
            assert!(error.contains(&format!("`{key}` is missing")), "{place}: {error}");
        }
        if let Some(default) = shape.get("default") {
            assert_eq!(with(default.clone()).ok(), sample.with(table, key, None).ok(), "{place}");
            defaults += 1;
        }
        for (_, choice) in sample.choices("", shape) {
            if let Some((least, most)) = choice["minimum"].as_i64().zip(choice["maximum"].as_i64()) {
                let error = complaint(json!(most + 1));
                assert!(error.contains(&format!("`{key}` must be from {least} to {most}")), "{place}: {error}");
            }
            // Providers have one definition for each kind, and a day may be cut short anywhere.
            if let Some(words) = choice["enum"].as_array().filter(|_| key != "days" && !place.starts_with("/prov")) {
                let error = complaint(json!("qqq"));
                let help = error.split_once("cannot be \"qqq\"").and_then(|(_, rest)| rest.split_once("help: use "));
                let listed = help.expect(&error).1.lines().next().unwrap().split('"').skip(1).step_by(2);
                let words = words.iter().filter_map(Value::as_str);
                assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(words), "{place}");
            }
        }
    }
    assert!(defaults > 40, "only {defaults} defaults were found");
}
