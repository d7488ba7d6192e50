//! The difference between two versions of a file, as `plan` and report-only agents show it.

use std::time::Duration;

use crate::text;

/// Files past this size are compared by hash only.
pub const MAX_INPUT: u64 = 1 << 20;
/// A diff is cut at this size.
pub const MAX_OUTPUT: usize = 32 << 10;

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
    let diff = similar::TextDiff::configure().timeout(Duration::from_millis(500)).diff_lines(old, new);
    let hunks = diff.unified_diff().context_radius(3).to_string();
    text::clip(&hide_vrrp_passwords(&hunks), MAX_OUTPUT)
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
