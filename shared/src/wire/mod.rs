//! The protocol between agent and coordinator. It runs on any reliable byte stream.
//!
//! The agent opens every stream. Each direction begins with a hello, then carries frames: a kind (2 bytes), a length
//! (4 bytes, both big-endian) and a body. A frame of unknown kind is skipped. The first frame says what a stream is for:
//!
//! | First frame | Answer |
//! |---|---|
//! | `Join` | `Joined`, `Refused` or `Dismissed`. The only stream open to a peer without a certificate. |
//! | `Greeting` | `Welcome`, `Refused`, `Duplicate` or `Dismissed`; after a welcome, the session |
//! | `Fetch`, `FetchPacked`, `FetchDelta` | `Sending` and chunks up to the end of the stream, or `Refused` |
//! | `Confirm` | `Confirmed`. On a new connection, this shows that a handshake still works, and ends no session. |
//!
//! In a session the agent first sends `Facts`, `Upgrade`, `Sample` and `Status`, and then each when it changes. The
//! coordinator sends desired states, each from `DesiredBegin` to `DesiredEnd`, and may send `Retry`, `Renew`,
//! `RollCall`, `Addresses`, `Spread` or `Dismissed`. Either side sends `Clock`.
//! `Exports` goes before the `Status` that it belongs to. A `Task` is sent once, and answered only in the same session.
//!
//! A body never changes once released. To say something new, add a kind and raise [`CAPABILITY`].

mod codec;
mod desired;
mod membership;
mod message;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(unused))]
#[allow(clippy::unwrap_used, reason = "these are tests, whose golden bytes also seed the fuzzer")]
pub(crate) mod tests;

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use desired::{
    Assembler, MAX_RESOURCES, ResourceFrame, digest, digest_of_digests, frames, frames_around, resource_digest,
    resource_frame,
};
pub use membership::{Credential, Greeting, Join, Joined, Place, StoredState, Welcome};
pub use message::{Dismissal, Message, Refusal};

/// What this build understands.
///
/// 1. Everything in the first release.
pub const CAPABILITY: u32 = 1;
/// The largest body of a frame.
pub const MAX_FRAME: usize = 8 << 20;
/// The largest body of the first frame on a stream, whose sender may be anybody.
pub const MAX_FIRST_FRAME: usize = 4 << 10;

const MAGIC: [u8; 4] = *b"MSTR";

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("{}", with_cause(.0))]
    Io(io::Error),
    #[error("the peer does not speak Muster's protocol")]
    NotMuster,
    #[error("a frame of {length} bytes is past the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
    #[error("a frame of kind {kind} is malformed: {cause}")]
    Malformed { kind: u16, cause: String },
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
}

impl From<io::Error> for WireError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// quinn says only "connection lost", and keeps the reason one level down.
fn with_cause(error: &io::Error) -> String {
    match std::error::Error::source(error) {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    }
}

/// The bytes that begin each direction of a stream.
pub fn hello() -> Vec<u8> {
    [MAGIC, CAPABILITY.to_be_bytes()].concat()
}

/// Reads the peer's hello, and gives its capability number.
pub async fn read_hello(stream: &mut (impl AsyncRead + Unpin)) -> Result<u32, WireError> {
    let mut magic = [0; 4];
    stream.read_exact(&mut magic).await?;
    if magic != MAGIC {
        return Err(WireError::NotMuster);
    }
    Ok(stream.read_u32().await?)
}

/// Begins a direction of a stream: the hello, and its first frame.
pub async fn open(stream: &mut (impl AsyncWrite + Unpin), first: &Message) -> Result<(), WireError> {
    Ok(stream.write_all(&[hello(), first.encode()?].concat()).await?)
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), message: &Message) -> Result<(), WireError> {
    Ok(stream.write_all(&message.encode()?).await?)
}

/// The next frame, or `None` if the stream ended between frames.
///
/// A call that is dropped halfway loses its place in the stream, so keep it out of a `select!` that loops.
pub async fn read(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> Result<Option<Message>, WireError> {
    let mut first = [0];
    if stream.read(&mut first).await? == 0 {
        return Ok(None);
    }
    let kind = u16::from_be_bytes([first[0], stream.read_u8().await?]);
    let length = stream.read_u32().await? as usize;
    if length > limit {
        return Err(WireError::TooLarge { length, limit });
    }
    // Memory follows the bytes that arrive, not the length that was claimed.
    let mut body = Vec::with_capacity(length.min(crate::blob::CHUNK));
    if stream.take(length as u64).read_to_end(&mut body).await? < length {
        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
    }
    Message::decode(kind, body).map(Some)
}
