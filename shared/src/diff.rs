//! The difference between two versions of a file, as `plan` and report-only agents show it.

use std::time::{Duration, Instant};

use similar::algorithms::{Capture, Compact, Replace, myers};
use similar::udiff::UnifiedHunkHeader;
use similar::{DiffTag, DiffableStr, group_diff_ops};

use crate::text;

/// Files past this size are compared by hash only.
pub const MAX_INPUT: u64 = 1 << 20;
/// A diff is cut at this size.
pub const MAX_OUTPUT: usize = 32 << 10;
/// Unchanged lines around a change.
const CONTEXT: usize = 3;
/// After this the rest of a diff is still right, but no longer the shortest.
const PATIENCE: Duration = Duration::from_millis(500);

/// The hunks of a unified diff, or one line for content that is not text or is too large.
///
/// ```
/// assert_eq!(muster_shared::diff::unified(b"a\n", b"b\n"), "@@ -1 +1 @@\n-a\n+b\n");
/// assert_eq!(muster_shared::diff::unified(b"", b"auth_pass hush\n"), "@@ -0,0 +1 @@\n+auth_pass (hidden)\n");
/// assert_eq!(muster_shared::diff::unified(b"", b"\0\x01"), "(binary, 0 B -> 2 B)\n");
/// ```
pub fn unified(old: &[u8], new: &[u8]) -> String {
    let (old_size, new_size) = (old.len() as u64, new.len() as u64);
    if old_size.max(new_size) > MAX_INPUT {
        return too_large(old_size, new_size);
    }
    let (Some(old), Some(new)) = (as_text(old), as_text(new)) else {
        return format!("(binary, {} -> {})\n", text::bytes(old_size), text::bytes(new_size));
    };
    clip_lines(hide_vrrp_passwords(&hunks(old, new, Instant::now() + PATIENCE)))
}

/// Cuts between lines, because half of a secret would not be known for one, and so not be hidden.
fn clip_lines(mut diff: String) -> String {
    const CUT: &str = "…\n";
    if diff.len() > MAX_OUTPUT {
        let last_end = diff.bytes().take(MAX_OUTPUT - CUT.len()).rposition(|byte| byte == b'\n');
        diff.truncate(last_end.map_or(0, |end| end + 1));
        diff.push_str(CUT);
    }
    diff
}

/// `similar::TextDiff` gives the same, but would link each of its six algorithms into the agent several times.
fn hunks(old: &str, new: &str, deadline: Instant) -> String {
    let (old, new) = (old.tokenize_lines(), new.tokenize_lines());
    let mut edits = Compact::new(Replace::new(Capture::new()), &old, &new);
    let Ok(()) = myers::diff_deadline(&mut edits, &old, 0..old.len(), &new, 0..new.len(), Some(deadline));
    let mut text = String::new();
    for hunk in
        group_diff_ops(edits.into_inner().into_inner().into_ops(), CONTEXT).iter().filter(|hunk| !hunk.is_empty())
    {
        text += &format!("{}\n", UnifiedHunkHeader::new(hunk));
        for (tag, before, after) in hunk.iter().map(|edit| edit.as_tag_tuple()) {
            let (sign, after) = if tag == DiffTag::Equal { (" ", 0..0) } else { ("-", after) };
            for (sign, lines) in [(sign, old.get(before)), ("+", new.get(after))] {
                for &line in lines.unwrap_or_default() {
                    let end = if line.ends_with(['\n', '\r']) { "" } else { "\n\\ No newline at end of file\n" };
                    text.extend([sign, line, end]);
                }
            }
        }
    }
    text
}

/// Nobody marks a keepalived config as sensitive for the sake of one word in it.
pub fn hide_vrrp_passwords(text: &str) -> String {
    let hide = |line: &str| match line.split_once("auth_pass") {
        Some((before, rest)) if rest.starts_with([' ', '\t']) => format!("{before}auth_pass (hidden)\n"),
        _ => line.to_owned(),
    };
    text.split_inclusive('\n').map(hide).collect()
}

/// What stands in for the diff of a file past [`MAX_INPUT`].
pub fn too_large(old_size: u64, new_size: u64) -> String {
    format!("(too large to compare, {} -> {})\n", text::bytes(old_size), text::bytes(new_size))
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_diff_is_cut_between_lines() {
        for padding in 0..20 {
            let new = format!("{}\n{}", "x".repeat(padding), "key = hünter2\n".repeat(3000));
            let diff = unified(b"", new.as_bytes());
            assert!(diff.ends_with("\n+key = hünter2\n…\n"), "{padding}");
            assert!((MAX_OUTPUT - 20..=MAX_OUTPUT).contains(&diff.len()), "{padding}");
        }
        assert_eq!(unified(b"", "x".repeat(MAX_OUTPUT).as_bytes()), "@@ -0,0 +1 @@\n…\n");
    }

    #[test]
    fn the_hunks_are_those_of_the_whole_library() {
        let long: String = (0..40).map(|number| format!("{number}\n")).collect();
        let edited = long.replace("\n3\n", "\nthree\n").replace("\n20\n", "\n").replace("\n37\n", "\n37\nmore\n");
        let texts = ["", "a", "a\n", "a\nb", "b\na\n", "a\r\nb\rc\n", "a\na\nb\na\n", &long, &edited];
        for (old, new) in texts.iter().flat_map(|old| texts.map(|new| (*old, new))) {
            let expected = similar::TextDiff::from_lines(old, new).unified_diff().to_string();
            assert_eq!(hunks(old, new, Instant::now() + Duration::from_secs(3600)), expected, "{old:?} to {new:?}");
        }
    }
}
