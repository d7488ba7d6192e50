//! Text from users and nodes, made fit to be shown.

use std::fmt::Write;
use std::time::Duration;

/// Bidirectional controls reorder what a terminal shows as surely as an escape sequence does.
fn steers(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON leaves some characters as they are that a terminal obeys. Escaped, they read back the same.
///
/// ```
/// assert_eq!(muster_shared::text::printable_json("[\n\"ü\u{9b}\"]"), "[\n\"ü\\u009b\"]");
/// ```
pub fn printable_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && steers(c) { shown += &format!("\\u{:04x}", u32::from(c)) } else { shown.push(c) }
    }
    shown
}

/// Spells out every control character but newline and tab, so that the text cannot steer a terminal.
///
/// ```
/// assert_eq!(muster_shared::text::printable("a\x1b[2J\nb"), "a\\u{1b}[2J\nb");
/// ```
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) && !matches!(c, '\n' | '\t') { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Like [`printable`], with all white space folded, for a table cell or a log line.
///
/// ```
/// assert_eq!(muster_shared::text::one_line(" a\r\n\tb\x07"), "a b\\u{7}");
/// ```
pub fn one_line(text: &str) -> String {
    printable(&text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Cuts text to at most `most` bytes and an ellipsis.
///
/// ```
/// assert_eq!(muster_shared::text::clip("zürich", 2), "z…");
/// ```
pub fn clip(text: &str, most: usize) -> String {
    if text.len() <= most { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(most)]) }
}

/// A duration in its largest fitting unit.
///
/// ```
/// assert_eq!(muster_shared::text::roughly(std::time::Duration::from_secs(7300)), "2 h");
/// ```
pub fn roughly(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// A size in its largest fitting binary unit.
///
/// ```
/// assert_eq!(muster_shared::text::bytes(1536), "1.5 KiB");
/// ```
pub fn bytes(count: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| count >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", count as f64 / (1u64 << shift) as f64),
        None => format!("{count} B"),
    }
}

/// The first few of a long list.
///
/// ```
/// assert_eq!(muster_shared::text::some_of(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]), "1, 2, 3, 4, 5, 6, 7, 8 and 2 more");
/// ```
pub fn some_of(items: &[impl ToString]) -> String {
    let (first, rest) = items.split_at(items.len().min(8));
    let first = first.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    if rest.is_empty() { first } else { format!("{first} and {} more", rest.len()) }
}

/// Leaves only letters, digits and the bytes of `plain` as they are.
pub fn percent_encoded(text: &str, plain: &[u8]) -> String {
    text.bytes().fold(String::new(), |mut encoded, byte| {
        let _ = match byte.is_ascii_alphanumeric() || plain.contains(&byte) {
            true => write!(encoded, "{}", byte as char),
            false => write!(encoded, "%{byte:02X}"),
        };
        encoded
    })
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
