//! What coordinators say to each other: frames of a 4-byte length and JSON, on QUIC streams that the dialer opens.
//!
//! Coordinators of different builds work together while they are upgraded one by one. So a field may be added if it
//! has a default, and a request if it raises [`CAPABILITY`]; a build that does not know it answers `Refused`.

use anyhow::{Result, bail, ensure};
use muster_shared::blob::{Blob, Hash};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::api::callers::User;
use crate::links::Caller;

/// 1. Everything in the first release.
pub const CAPABILITY: u32 = 1;
/// For a peer that has proved nothing yet.
pub const MAX_HELLO: u32 = 4 << 10;
const MAX_FRAME: u32 = 256 << 20;

/// The first stream carries one of these each way.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub capability: u32,
    pub id: String,
    pub name: String,
    /// That the sender has the fleet's state key. It holds for this connection and direction only.
    pub proof: Hash,
}

/// The first frame of every other stream.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// An agent has connected. Then the dialer may send its link's `Ending`, and the leader a reason to close it.
    Line(Caller),
    /// The bytes of a stream of the line whose own stream has this index. It gets no [`Answer`].
    Stream { line: u64 },
    /// The bytes of a connection to the admin socket.
    Commands(User),
    /// The bytes of a request that came to the port of `--http`. It has only the rights of its token.
    Http,
    /// An `Inventory` now, and each time that it changes.
    Inventory,
    /// Answered once all of them are on disk.
    Hold(Vec<Blob>),
    /// Its bytes follow the answer.
    Blob(Blob),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Granted,
    Refused(String),
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), frame: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(frame)?;
    Ok(stream.write_all(&[&u32::try_from(json.len())?.to_be_bytes()[..], &json].concat()).await?)
}

pub async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    read_within(stream, MAX_FRAME).await
}

pub async fn read_within<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin), limit: u32) -> Result<T> {
    let (length, mut json) = (stream.read_u32().await?, Vec::new());
    ensure!(length <= limit, "a frame of {length} bytes is past the limit of {limit}");
    ensure!(stream.take(length.into()).read_to_end(&mut json).await? == length as usize, "a frame is cut short");
    Ok(serde_json::from_slice(&json)?)
}

pub async fn granted(stream: &mut (impl AsyncRead + Unpin)) -> Result<()> {
    match read(stream).await? {
        Answer::Granted => Ok(()),
        Answer::Refused(why) => bail!(why),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_keep_their_text_and_take_new_fields() {
        let (hash, binding) = ("01".repeat(32), ["2"; 32].join(","));
        let line = format!(
            r#"{{"remote":"192.0.2.1:9","transport":"tcp","key":"{hash}","certificate":[3],"binding":[{binding}]}}"#
        );
        for golden in [
            format!(r#"{{"line":{line}}}"#),
            r#"{"stream":{"line":7}}"#.to_owned(),
            r#"{"commands":{"name":"ada","is_root":false}}"#.to_owned(),
            r#""http""#.to_owned(),
            r#""inventory""#.to_owned(),
            format!(r#"{{"hold":[{{"hash":"{hash}","size":1}}]}}"#),
            format!(r#"{{"blob":{{"hash":"{hash}","size":1}}}}"#),
        ] {
            let request: Request = serde_json::from_str(&golden.replace("7}", r#"7,"later":1}"#)).unwrap();
            assert_eq!(serde_json::to_string(&request).unwrap(), golden);
        }
    }
}
