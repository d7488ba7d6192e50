//! The names under which the ledger stores [`super::Original::notes`]. Under another name, an original would be lost.

/// Whether a unit ran.
pub const RUNNING: &str = "running";
/// Whether a unit started at boot.
pub const ENABLED: &str = "enabled";
/// The kernel's hostname.
pub const LIVE: &str = "live";
/// The value of a sysctl.
pub const VALUE: &str = "value";
/// The packages that Muster has to answer for.
pub const OWNED: &str = "owned";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_notes_keep_their_stored_names() {
        assert_eq!([RUNNING, ENABLED, LIVE, VALUE, OWNED], ["running", "enabled", "live", "value", "owned"]);
    }
}
