//! Finds the known secrets in a text, and blots them out.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use muster_shared::text;

/// Anything shorter turns up in other text by chance, and masking it there would give it away.
pub const SHORTEST_MASKED: usize = 4;
/// The same for one line of a secret that has several.
const SHORTEST_LINE: usize = 12;
pub const MASKED: &str = "(secret)";

/// It is cheap to clone.
#[derive(Clone, Default)]
pub struct Mask {
    /// The spellings of each secret, by their first bytes.
    by_start: Arc<HashMap<[u8; SHORTEST_MASKED], Vec<String>>>,
    whole_only: bool,
}

impl Mask {
    pub fn of(secrets: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let all: BTreeSet<_> = secrets.into_iter().flat_map(|secret| spellings(secret.as_ref())).collect();
        let mut by_start: HashMap<_, Vec<_>> = HashMap::new();
        for spelling in all {
            if let Some(&start) = spelling.as_bytes().first_chunk() {
                by_start.entry(start).or_default().push(spelling);
            }
        }
        Self { by_start: Arc::new(by_start), whole_only: false }
    }

    /// For text whose reader wrote it, and who could else guess a secret letter by letter from what gets hidden.
    pub fn of_whole_secrets(&self) -> Self {
        Self { whole_only: true, ..self.clone() }
    }

    /// Also hides the beginning of a secret that was cut off at the end of the text.
    pub fn hide(&self, text: &str) -> String {
        if self.by_start.is_empty() {
            return text.to_owned();
        }
        let (mut shown, mut hidden_until) = (String::with_capacity(text.len()), 0);
        for (at, c) in text.char_indices() {
            let rest = &text[at..];
            let candidates =
                rest.as_bytes().first_chunk().and_then(|start| self.by_start.get(start)).into_iter().flatten();
            let cut_off = rest.strip_suffix('…').filter(|_| !self.whole_only);
            let found = candidates.filter_map(|secret| match rest.starts_with(secret) {
                true => Some(secret.len()),
                false => cut_off.filter(|rest| secret.starts_with(rest)).map(str::len),
            });
            match found.max() {
                Some(length) if at < hidden_until => hidden_until = hidden_until.max(at + length),
                Some(length) => {
                    shown.push_str(MASKED);
                    hidden_until = at + length;
                }
                None if at < hidden_until => {}
                None => shown.push(c),
            }
        }
        shown
    }

    /// For resource keys. Only the name of a collected file, `NODE_KIND_NAME`, holds what a node has chosen; any other
    /// key must stay as it is, because decisions go by it.
    pub fn hide_in_keys<'a>(&self, keys: impl IntoIterator<Item = &'a mut String>) {
        for key in keys.into_iter().take_while(|_| !self.by_start.is_empty()) {
            let exported = key.rsplit_once('/').and_then(|(_, name)| name.split_once('_')).map(|(_, rest)| rest);
            if let Some(exported) = exported.filter(|exported| exported.contains('_')) {
                *key = key[..key.len() - exported.len()].to_owned() + &self.hide(exported);
            }
        }
    }

    pub fn hide_in<'a>(&self, texts: impl IntoIterator<Item = &'a mut String>) {
        if !self.by_start.is_empty() {
            texts.into_iter().for_each(|text| *text = self.hide(text));
        }
    }
}

/// As it is, as quoting filters and programs write it, and as it is left when a node's text is made harmless.
fn spellings(secret: &[u8]) -> Vec<String> {
    let lossy = String::from_utf8_lossy(secret);
    let whole = lossy.trim();
    if whole.len() < SHORTEST_MASKED {
        return Vec::new();
    }
    let json = serde_json::Value::from(whole).to_string();
    let quoted = [json[1..json.len() - 1].to_owned(), whole.replace('\'', r"'\''"), STANDARD_NO_PAD.encode(secret)];
    let lines = whole.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE && !line.starts_with("-----"));
    let plain = lines.chain([whole]).flat_map(|text| [text.to_owned(), text::printable(text), text::one_line(text)]);
    plain.chain(quoted).chain([&b".-"[..], b".-_"].map(|plain| text::percent_encoded(whole, plain))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_however_it_is_quoted_folded_cut_or_overlapped() {
        let key = "-----BEGIN KEY-----\nfirst-long-line\nsecond-long-line\n-----END KEY-----\n";
        let mask = Mask::of(["hunter2", "er2-more", "it's \"zü\"", key, "no"]);
        for (text, shown) in [
            ("a hunter2, hunter2.", "a (secret), (secret)."),
            ("hunter2-more!", "(secret)!"),
            ("said hunte…", "said (secret)…"),
            ("aHVudGVyMg==", "(secret)=="),
            (r#"'it'\''s "zü"' "it's \"zü\"""#, r#"'(secret)' "(secret)""#),
            ("+second-long-line\n-----END KEY-----", "+(secret)\n-----END KEY-----"),
            (&text::one_line(key), "(secret)"),
            ("no hunter here", "no hunter here"),
        ] {
            assert_eq!(mask.hide(text), shown);
        }
    }
}
