//! Walks the TOML of a fleet file. Every mistake is noted with its place, and the walk goes on to find the others.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::{Range, RangeInclusive};
use std::str::FromStr;
use std::time::Duration;

use muster_shared::names::Name;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::findings::Findings;
use crate::fleet::limits::{MAX_DURATION, MAX_LISTED};

/// A value in the file.
#[derive(Clone)]
pub struct Item<'a> {
    findings: &'a Findings,
    key: &'a str,
    value: &'a DeValue<'a>,
    span: Range<usize>,
}

/// A table in the file. Keys that nobody asked for are errors when it is dropped.
pub struct Table<'a> {
    item: Item<'a>,
    entries: &'a DeTable<'a>,
    asked: RefCell<Vec<&'static str>>,
}

impl<'a> Item<'a> {
    pub fn new(findings: &'a Findings, key: &'a str, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { findings, key, value: value.get_ref(), span: value.span() }
    }

    /// Notes an error at this value. An empty `help` is left out.
    pub fn fail<T>(&self, message: impl Display, help: impl Display) -> Option<T> {
        self.findings.error(self.span.clone(), message, help);
        None
    }

    pub fn reject(&self, message: impl Display, help: impl Display) {
        self.fail::<()>(message, help);
    }

    /// Notes the error of a check that was made elsewhere.
    pub fn accept<T>(&self, checked: Result<T, impl Display>) -> Option<T> {
        checked.map_or_else(|error| self.fail(error, ""), Some)
    }

    pub fn warn(&self, message: impl Display, help: impl Display) {
        self.findings.warning(self.span.clone(), message, help);
    }

    /// For a secret that the file spells out.
    pub fn conceal(&self) {
        self.findings.conceal(self.span.clone());
    }

    pub fn closest<'k>(&self, typed: &str, known: impl Iterator<Item = &'k str>) -> Option<String> {
        self.findings.closest(typed, known)
    }

    pub fn raw(&self) -> &'a DeValue<'a> {
        self.value
    }

    fn mismatch<T>(&self, wanted: &str, help: impl Display) -> Option<T> {
        self.fail(format!("`{}` must be {wanted}, but this is of type {}", self.key, self.value.type_str()), help)
    }

    /// The text exactly as it stands.
    pub fn verbatim(&self) -> Option<&'a str> {
        self.value.as_str().or_else(|| self.mismatch("text", "put it in double quotes"))
    }

    /// Text in which space at either end means nothing.
    pub fn text(&self) -> Option<&'a str> {
        self.verbatim().map(str::trim)
    }

    pub fn parse<T: FromStr<Err: Display>>(&self) -> Option<T> {
        self.accept(self.text()?.parse::<T>())
    }

    /// For text in which letter case means nothing.
    pub fn parse_lowercase<T: FromStr<Err: Display>>(&self) -> Option<T> {
        self.accept(self.text()?.to_ascii_lowercase().parse::<T>())
    }

    pub fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text()?;
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|(_, choice)| *choice).or_else(|| {
            let words: Vec<_> = choices.iter().map(|(word, _)| format!("{word:?}")).collect();
            self.fail(format!("`{}` cannot be {text:?}", self.key), format!("use {}", words.join(" or ")))
        })
    }

    pub fn flag(&self) -> Option<bool> {
        self.value.as_bool().or_else(|| self.mismatch("true or false", "write it without quotes"))
    }

    pub fn number<T: TryFrom<i64> + PartialOrd + Display>(&self, range: RangeInclusive<T>) -> Option<T> {
        let Some(integer) = self.value.as_integer() else {
            return self.mismatch("a whole number", "write it without quotes or a fraction");
        };
        let number = i64::from_str_radix(integer.as_str(), integer.radix()).ok().and_then(|n| T::try_from(n).ok());
        number
            .filter(|number| range.contains(number))
            .or_else(|| self.fail(format!("`{}` must be from {} to {}", self.key, range.start(), range.end()), ""))
    }

    pub fn port(&self) -> Option<u16> {
        self.number(1..=u16::MAX)
    }

    pub fn duration(&self, least: Duration) -> Option<Duration> {
        const HELP: &str = "write a number and a unit in quotes, like \"500ms\", \"10s\" or \"1h 30m\"";
        let Some(text) = self.value.as_str() else { return self.mismatch("a duration", HELP) };
        // "1M" is a month to some and a minute to others.
        if text.split(|c: char| !c.is_ascii_alphabetic()).any(|unit| unit == "M") {
            return self.fail(format!("{text:?} could mean minutes or months"), "write \"m\" for minutes");
        }
        match humantime::parse_duration(&text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")) {
            Ok(duration) if (least..=MAX_DURATION).contains(&duration) => Some(duration),
            Ok(_) => {
                self.fail(format!("`{}` must be from {} to 30days", self.key, humantime::format_duration(least)), "")
            }
            Err(_) => self.fail(format!("{text:?} is not a duration"), HELP),
        }
    }

    /// The elements of a list. A single value counts as a list of one.
    pub fn list(&self) -> Vec<Item<'a>> {
        match self.value.as_array() {
            Some(values) => values.iter().map(|value| Item::new(self.findings, self.key, value)).collect(),
            None => vec![self.clone()],
        }
    }

    /// The elements of a list that must have some, and not too many.
    pub fn several(&self) -> Vec<Item<'a>> {
        Some(self.list())
            .filter(|items| (1..=MAX_LISTED).contains(&items.len()))
            .or_else(|| self.fail(format!("`{}` must list from 1 to {MAX_LISTED} things", self.key), ""))
            .unwrap_or_default()
    }

    pub fn set<T: Ord>(&self, each: impl Fn(&Item<'a>) -> Option<T>) -> BTreeSet<T> {
        self.list().iter().filter_map(each).collect()
    }

    pub fn table(&self) -> Option<Table<'a>> {
        Some(Table { item: self.clone(), entries: self.as_table()?, asked: RefCell::default() })
    }

    fn as_table(&self) -> Option<&'a DeTable<'a>> {
        self.value.as_table().or_else(|| self.mismatch("a table", "write [a.header] once, or { key = value }"))
    }

    /// The entries of a table whose keys the user chooses.
    pub fn named(&self) -> Vec<Item<'a>> {
        let entries = self.as_table().into_iter().flatten();
        entries.map(|(key, value)| Item::new(self.findings, key.get_ref(), value)).collect()
    }

    pub fn key(&self) -> &'a str {
        self.key
    }

    /// The name that the user gave this table.
    pub fn name(&self) -> Option<Name> {
        self.accept(self.key.parse::<Name>())
    }
}

impl<'a> Table<'a> {
    pub fn get(&self, key: &'static str) -> Option<Item<'a>> {
        self.asked.borrow_mut().push(key);
        self.entries.get(key).map(|value| Item::new(self.item.findings, key, value))
    }

    /// Reads a key if it is there and valid.
    pub fn read<T>(&self, key: &'static str, read: impl FnOnce(&Item<'a>) -> Option<T>) -> Option<T> {
        read(&self.get(key)?)
    }

    pub fn require(&self, key: &'static str, example: &str) -> Option<Item<'a>> {
        self.get(key).or_else(|| self.item.fail(format!("`{key}` is missing"), format!("add {key} = {example}")))
    }

    /// The one of these keys that is there.
    pub fn exactly_one(&self, keys: &[&'static str]) -> Option<Item<'a>> {
        let choices = format!("give exactly one of `{}`", keys.join("`, `"));
        match &keys.iter().filter_map(|key| self.get(key)).collect::<Vec<_>>()[..] {
            [only] => Some(only.clone()),
            [] => self.item.fail(format!("this entry of `{}` is incomplete", self.item.key), choices),
            [first, second, ..] => {
                second.fail(format!("`{}` and `{}` exclude each other", first.key, second.key), choices)
            }
        }
    }

    /// Each of the named tables under a key, such as the pools.
    pub fn named(&self, key: &'static str) -> Vec<Item<'a>> {
        self.get(key).map(|item| item.named()).unwrap_or_default()
    }

    pub fn list(&self, key: &'static str) -> Vec<Item<'a>> {
        self.get(key).map(|item| item.list()).unwrap_or_default()
    }

    /// The entries under a key such as `firewall`.
    pub fn tables(&self, key: &'static str) -> impl Iterator<Item = Table<'a>> + use<'a> {
        let items = self.get(key).filter(|item| !item.list().is_empty()).map(|item| item.several());
        items.into_iter().flatten().filter_map(|item| item.table())
    }

    pub fn item(&self) -> &Item<'a> {
        &self.item
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        let asked = self.asked.get_mut();
        asked.sort_unstable();
        asked.dedup();
        for key in self.entries.keys().filter(|key| !asked.contains(&key.get_ref().as_ref())) {
            let help = (self.item.closest(key.get_ref(), asked.iter().copied()))
                .unwrap_or_else(|| format!("the keys here are `{}`", asked.join("`, `")));
            self.item.findings.error(key.span(), format!("unknown key `{}`", key.get_ref()), help);
        }
    }
}
