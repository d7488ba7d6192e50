//! Where the coordinator keeps what it must not forget.

pub(crate) mod blobs;
mod embedded;
pub mod etcd;
mod location;
pub mod vault;

pub use embedded::Embedded;
pub use location::{EtcdUrl, Location};

/// A new value for a key, or `None` to delete it.
pub type Write = (String, Option<Vec<u8>>);

/// A commit was refused because another coordinator leads now. Trying again cannot help.
#[derive(Debug, thiserror::Error)]
#[error("this coordinator no longer leads the fleet")]
pub struct Deposed;

/// Ordered keys with JSON values.
pub trait Store: Send {
    /// Every key that begins with `prefix`, in order.
    fn range(&mut self, prefix: &str) -> anyhow::Result<Vec<(String, Vec<u8>)>>;

    /// All or nothing, and on disk when it returns.
    fn commit(&mut self, writes: Vec<Write>) -> anyhow::Result<()>;
}

/// The embedded store's file in a state directory.
pub const FILE: &str = "state.redb";

/// A store has one writer, so this fails while anybody else has it open.
pub fn open(location: &Location, state_dir: &std::path::Path) -> anyhow::Result<Box<dyn Store>> {
    Ok(match location.is_shared() {
        true => Box::new(etcd::Etcd::open(location)?),
        false => Box::new(Embedded::open(&state_dir.join(FILE))?),
    })
}
