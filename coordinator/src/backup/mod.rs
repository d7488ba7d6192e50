//! A whole fleet in one file: `muster backup` and `muster restore`.

pub mod archive;
mod checks;
mod records;
mod restore;

pub use self::checks::{ADVERTISE_A_NAME, check_blob, tied_to_this_host};
pub use self::records::Records;
pub use self::restore::{act_as_owner_of, check_finished, restore};

/// The state key's file in a state directory.
pub const KEY_FILE: &str = "state.key";
