//! Where the coordinator keeps what it must not forget.

pub mod blobs;
mod embedded;
pub mod vault;

pub use embedded::Embedded;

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
