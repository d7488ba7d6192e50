//! Keeps a node's text from adding a line to another node's config.
//!
//! On its way into a template, each character that some program takes for the end of a line is swapped for a Unicode
//! noncharacter. Those survive slicing, concatenation and filters, and an output that still has one is refused.

use minijinja::Environment;

const BREAKS: [char; 11] = ['\n', '\r', '\0', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
const FIRST_STAND_IN: u32 = 0xfdd0;

fn stand_in(c: char) -> Option<char> {
    char::from_u32(FIRST_STAND_IN + BREAKS.iter().position(|&known| known == c)? as u32)
}

fn original(c: char) -> Option<char> {
    BREAKS.get((c as u32).checked_sub(FIRST_STAND_IN)? as usize).copied()
}

pub fn freeze(text: &str) -> String {
    text.chars().map(|c| stand_in(c).unwrap_or(c)).collect()
}

pub fn thaw(text: &str) -> String {
    text.chars().map(|c| original(c).unwrap_or(c)).collect()
}

/// For facts, which have no line breaks, and must not seem to have one.
pub fn without_stand_ins(text: &str) -> String {
    text.replace(|c| original(c).is_some(), "\u{fffd}")
}

pub fn check(template: &str, output: &str) -> Result<(), String> {
    match output.is_ascii() || !output.contains(|c| original(c).is_some()) {
        true => Ok(()),
        false => Err(format!(
            "template {template}: a line break from a node would add a line; `| multiline` allows that, and `| oneline` or `| json` avoids it"
        )),
    }
}

pub fn add_filters(environment: &mut Environment<'_>) {
    environment.add_filter("multiline", |text: String| thaw(&text));
    environment.add_filter("oneline", |text: String| {
        thaw(&text).split(BREAKS).map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
    });
    environment.add_filter("lines", |text: String| thaw(&text).lines().map(freeze).collect::<Vec<_>>());
}
