//! How a new cloud server becomes a node: user data that installs the agent, and a port to fetch the agent from.

mod digest;
mod limits;
pub(crate) mod port;
mod user_data;

pub use self::digest::Sha256;
pub(crate) use self::digest::digests;
pub(crate) use self::port::{agents, port};
pub(crate) use self::user_data::check_own;
pub use self::user_data::user_data;
