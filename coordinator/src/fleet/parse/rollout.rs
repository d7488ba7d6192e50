//! `[rollout]`, of the fleet or of a pool.

use std::time::Duration;

use super::reader::{Item, Table};
use crate::fleet::window::DAYS;
use crate::fleet::{Policy, Share, Window};

const SECOND: Duration = Duration::from_secs(1);

pub fn policy(table: &Table<'_>, inherited: &Policy) -> Policy {
    let duration = |key, least, inherited| table.read(key, |item| item.duration(least)).unwrap_or(inherited);
    let waves = table.read("waves", |item| match item.list() {
        waves if waves.is_empty() => {
            item.fail("there must be at least one wave", "the default is [1, \"10%\", \"100%\"]")
        }
        waves => Some(waves.iter().filter_map(share).collect()),
    });
    let windows = table.read("windows", |item| Some(item.list().iter().filter_map(window).collect()));
    Policy {
        waves: waves.unwrap_or_else(|| inherited.waves.clone()),
        soak: duration("soak", Duration::ZERO, inherited.soak),
        confirm_timeout: duration("confirm_timeout", SECOND, inherited.confirm_timeout),
        wave_timeout: duration("wave_timeout", SECOND, inherited.wave_timeout),
        max_unavailable: table.read("max_unavailable", share).or(inherited.max_unavailable),
        windows: windows.unwrap_or_else(|| inherited.windows.clone()),
    }
}

pub fn share(item: &Item<'_>) -> Option<Share> {
    let Some(text) = item.raw().as_str() else { return item.number(1..=1_000_000).map(Share::Count) };
    match text.trim().strip_suffix('%').and_then(|percent| percent.trim().parse().ok()) {
        Some(percent @ 1..=100) => Some(Share::Percent(percent)),
        _ => item.fail(format!("{text:?} is not a number of nodes"), "write a count like 5, or \"1%\" to \"100%\""),
    }
}

fn window(item: &Item<'_>) -> Option<Window> {
    let table = item.table()?;
    let days = table.read("days", |item| match item.list() {
        days if days.is_empty() => item.fail("a window needs at least one day", "leave `days` out for every day"),
        days => Some(days.iter().filter_map(day).collect::<Vec<_>>()),
    });
    let from = table.require("from", "\"22:00\"").and_then(|item| time_of_day(&item));
    let until = table.require("until", "\"04:00\"").and_then(|item| time_of_day(&item));
    let time_zone = table.require("time_zone", "\"UTC\"").and_then(|item| {
        let name = item.text()?;
        match jiff::tz::TimeZone::get(name) {
            Ok(zone) => Some(zone.iana_name().unwrap_or(name).to_owned()),
            Err(_) => item.fail(format!("unknown time zone {name:?}"), "use a name like \"Europe/Zurich\" or \"UTC\""),
        }
    });
    let days = std::array::from_fn(|day| days.as_ref().is_none_or(|days| days.contains(&day)));
    Some(Window { days, from: from?, until: until?, time_zone: time_zone? })
}

fn day(item: &Item<'_>) -> Option<usize> {
    let typed = item.text()?.to_ascii_lowercase();
    let day = DAYS.iter().position(|day| typed.len() >= 3 && day.starts_with(&typed));
    day.or_else(|| item.fail(format!("{typed:?} is not a day"), "list each day, like [\"mon\", \"tue\"]"))
}

fn time_of_day(item: &Item<'_>) -> Option<u16> {
    let text = item.text()?;
    let parts = text.split_once(':').and_then(|(hour, minute)| Some((hour.parse().ok()?, minute.parse().ok()?)));
    match parts {
        Some((hour @ ..24u16, minute @ ..60u16) | (hour @ 24, minute @ 0)) => Some(hour * 60 + minute),
        _ => item.fail(format!("{text:?} is not a time of day"), "write hours and minutes, like \"22:30\""),
    }
}
