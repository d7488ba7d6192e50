//! Everything that the command line prints goes through here, and so can hold no escape sequence but its own.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use muster_shared::text;
use serde::Serialize;

use super::stdout;

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

/// Whether this is a terminal that obeys escape sequences.
pub fn is_screen(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_some_and(|term| !term.is_empty() && term != "dumb")
}

fn print(text: &str) {
    stdout::write(format!("{text}\n").as_bytes());
}

pub fn say(text: impl Display) {
    print(&text::printable(&text.to_string()));
}

pub fn say_in(colour: Option<Colour>, text: impl Display) {
    let wanted = is_screen(io::stdout()) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    match colour.filter(|_| wanted) {
        Some(colour) => print(&format!("\x1b[{}m{}\x1b[0m", colour as u8, text::printable(&text.to_string()))),
        None => say(text),
    }
}

/// For standard error.
pub fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", text::printable(&text.to_string()));
}

pub fn json(value: &impl Serialize) -> Result<()> {
    print(&text::printable_json(&serde_json::to_string_pretty(value)?));
    Ok(())
}

/// For a stream of values.
pub fn json_line(value: &impl Serialize) -> Result<()> {
    print(&text::printable_json(&serde_json::to_string(value)?));
    Ok(())
}

/// For a command that only acts.
pub fn done(as_json: bool, outcome: serde_json::Value, sentence: impl Display) -> Result<()> {
    show(as_json, &outcome, |_| remark(sentence))
}

/// Prints a value as JSON or for people.
pub fn show<T: Serialize>(as_json: bool, value: &T, for_people: impl FnOnce(&T)) -> Result<()> {
    if as_json {
        return json(value);
    }
    for_people(value);
    Ok(())
}

pub fn diff(diff: &str, indent: &str) {
    for line in diff.split_terminator('\n') {
        let colour = [('+', Colour::Green), ('-', Colour::Red)].into_iter().find(|(mark, _)| line.starts_with(*mark));
        say_in(colour.map(|(_, colour)| colour), format!("{indent}{line}"));
    }
}

/// Aligned columns, one line a row. Headers that are all empty are left out.
pub fn table<const N: usize>(indent: &str, headers: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let headers = headers.iter().any(|header| !header.is_empty()).then(|| headers.map(str::to_owned));
    let rows: Vec<_> = headers.into_iter().chain(rows).map(|row| row.map(|cell| text::one_line(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(60));
    for row in rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        say(format!("{indent}{}", cells.join("  ").trim_end()));
    }
}

/// A name and its value on each line. One with no value is left out.
pub fn fields<const N: usize>(fields: [(&str, Option<String>); N]) {
    table("", ["", ""], fields.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])));
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn yes_no(flag: bool) -> String {
    if flag { "yes" } else { "no" }.to_owned()
}

pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// In the operator's time zone.
pub fn moment(at: Timestamp) -> String {
    jiff::tz::TimeZone::system().to_datetime(at).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn ago(at: Timestamp) -> String {
    format!("{} ago", text::roughly(Duration::try_from(Timestamp::now().duration_since(at)).unwrap_or_default()))
}
