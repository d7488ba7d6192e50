//! Every kind of frame, and its number.

use serde::{Deserialize, Serialize};

use super::{Credential, Greeting, Join, Joined, MAX_FRAME, ResourceFrame, Welcome, WireError, codec};
use crate::blob::Hash;
use crate::desired::{Header, Release};
use crate::exports::Record;
use crate::report::{Facts, Sample, Status, Upgrade};
use crate::task::{Task, TaskResult};

/// "Not now", which changes nothing on the node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: String,
    /// Asking again will not help: the token is unknown, expired or used up.
    pub permanent: bool,
}

/// The node has been removed from the fleet. It lets go of what it manages, and forgets its identity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dismissal {
    pub keep_files: bool,
}

macro_rules! messages {
    (
        typed { $($(#[$doc:meta])* $kind:literal $name:ident($body:ty),)* }
        raw { $($(#[$raw_doc:meta])* $raw_kind:literal $raw_name:ident,)* }
        empty { $($(#[$empty_doc:meta])* $empty_kind:literal $empty_name:ident,)* }
    ) => {
        #[derive(Debug, Clone, PartialEq)]
        pub enum Message {
            $($(#[$doc])* $name($body),)*
            $($(#[$raw_doc])* $raw_name(Vec<u8>),)*
            $($(#[$empty_doc])* $empty_name,)*
            /// A kind from a later build.
            Unknown(u16),
        }

        impl Message {
            pub fn kind(&self) -> u16 {
                match self {
                    $(Self::$name(_) => $kind,)*
                    $(Self::$raw_name(_) => $raw_kind,)*
                    $(Self::$empty_name => $empty_kind,)*
                    Self::Unknown(kind) => *kind,
                }
            }

            /// The whole frame.
            pub fn encode(&self) -> Result<Vec<u8>, WireError> {
                let kind = self.kind();
                match self {
                    $(Self::$name(body) => frame(kind, &codec::encode(body).map_err(malformed(kind))?),)*
                    $(Self::$raw_name(bytes) => frame(kind, bytes),)*
                    $(Self::$empty_name |)* Self::Unknown(_) => frame(kind, &[]),
                }
            }

            pub fn decode(kind: u16, body: Vec<u8>) -> Result<Self, WireError> {
                Ok(match kind {
                    $($kind => Self::$name(codec::decode(&body).map_err(malformed(kind))?),)*
                    $($raw_kind => Self::$raw_name(body),)*
                    $($empty_kind => Self::$empty_name,)*
                    _ => Self::Unknown(kind),
                })
            }
        }
    };
}

messages! {
    typed {
        1 Join(Join),
        2 Joined(Joined),
        3 Greeting(Greeting),
        4 Welcome(Welcome),
        5 Refused(Refusal),
        6 Dismissed(Dismissal),
        /// Asks to be told, with the same number, once all earlier frames of this stream have been taken in.
        7 Confirm(u64),
        8 Confirmed(u64),
        /// A blob from an offset on, as `Chunk`s.
        10 Fetch((Hash, u64)),
        /// The same, as `Chunk`s and `PackedChunk`s. The offset counts unpacked bytes.
        11 FetchPacked((Hash, u64)),
        /// The delta to a binary from another one (target, base), from an offset in the delta on, as `Chunk`s.
        /// It is refused if the coordinator lacks the base.
        12 FetchDelta((Hash, Hash, u64)),
        /// The whole size of the blob or delta. It comes when the transfer's turn has come.
        13 Sending(u64),
        20 DesiredBegin(Header),
        21 Release(Release),
        22 Resource(ResourceFrame),
        30 Facts(Facts),
        31 Sample(Sample),
        32 Status(Status),
        33 Upgrade(Upgrade),
        /// The node's whole set, sorted. It is sent only once it is known, and then when it changes.
        34 Exports(Vec<Record>),
        /// The last `Exports` was refused for this reason, and the set before it stands.
        35 ExportsRefused(String),
        /// Answered by a `TaskDone` with the same number.
        40 Task((u64, Task)),
        41 TaskDone((u64, TaskResult)),
        /// Reboot, if the machine's boot ID is still this one.
        42 Reboot(String),
        /// The agent has stored a new certificate.
        51 Renewed(Credential),
        /// Another agent has shown this node's key. Answered at once, by a `Here` with the same number.
        52 RollCall(u64),
        53 Here(u64),
        /// The sender's clock has been set, and now shows these seconds since 1970.
        54 Clock(i64),
        /// Answers a greeting: another machine is this node. With what to do about it.
        55 Duplicate(String),
        /// Another coordinator has come up. These replace the addresses of the `Welcome`.
        60 Addresses(Vec<crate::names::Endpoint>),
        /// The fleet is large. If the coordinator ends this session, wait up to so many milliseconds, at random, before
        /// each attempt at the next.
        61 Spread(u32),
    }
    raw {
        14 Chunk,
        /// See [`crate::blob::pack`].
        15 PackedChunk,
        /// The content of a small blob, within a desired state.
        23 Inline,
    }
    empty {
        24 DesiredEnd,
        /// Somebody asked: try failed and reverted resources again now, and an undone state too. The next `Status`
        /// comes even if nothing in it changed.
        25 Retry,
        /// Send a `Join` for a new certificate, and then say `Renewed`.
        50 Renew,
    }
}

fn malformed(kind: u16) -> impl Fn(String) -> WireError {
    move |cause| WireError::Malformed { kind, cause }
}

fn frame(kind: u16, body: &[u8]) -> Result<Vec<u8>, WireError> {
    if body.len() > MAX_FRAME {
        return Err(WireError::TooLarge { length: body.len(), limit: MAX_FRAME });
    }
    Ok([&kind.to_be_bytes()[..], &(body.len() as u32).to_be_bytes(), body].concat())
}
