//! The socket on which the command line reaches the running agent.
//!
//! The command line is the launcher's binary, and may be years older than the agent. So the request is one word, and
//! the agent answers with the finished text and JSON.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};

use crate::host::place::path_of;
use crate::layout::{Layout, STATE_DIR};

const SOCKET: &str = "control.sock";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ask {
    Status,
    /// A pause or a token has been stored. Take it up, and then give the status.
    Reload,
    /// The node's own exports have changed.
    Exports,
}

impl Ask {
    fn word(self) -> &'static str {
        match self {
            Self::Status => "status\n",
            Self::Reload => "reload\n",
            Self::Exports => "exports\n",
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub text: String,
    pub json: serde_json::Value,
}

/// A socket's address holds 107 bytes, so it is reached through its open directory.
fn at_socket<T>(layout: &Layout, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(layout.locate(STATE_DIR))?;
    act(&path_of(&directory).join(SOCKET))
}

/// `None` if no agent is running.
pub fn ask(layout: &Layout, ask: Ask) -> Result<Option<Answer>> {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, PermissionDenied, UnexpectedEof};
    let answer = at_socket(layout, |path| UnixStream::connect(path)).and_then(|mut stream| {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(ask.word().as_bytes())?;
        Ok(serde_json::from_reader(io::BufReader::new(stream))?)
    });
    match answer {
        Ok(answer) => Ok(Some(answer)),
        Err(error) => match error.kind() {
            NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => Ok(None),
            PermissionDenied => Err(error).context("only the agent's own user may ask it; try sudo"),
            _ => Err(error).context("the agent is running, but does not answer"),
        },
    }
}

/// The caller holds the agent's lock, so a socket that is there already is a dead one.
pub(crate) fn listen(layout: &Layout) -> io::Result<UnixListener> {
    at_socket(layout, |path| {
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    })
}

pub(crate) async fn serve(
    layout: &Layout,
    mut bound: io::Result<UnixListener>,
    answer: impl AsyncFn(Ask) -> Answer,
) -> Infallible {
    // A full disk has no room for a socket, and that must not stop the agent.
    let listener = loop {
        match bound {
            Ok(listener) => break listener,
            Err(error) => tracing::warn!("cannot make {}: {error}", layout.state(SOCKET).display()),
        }
        sleep(Duration::from_secs(30)).await;
        bound = listen(layout);
    };
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        let exchange = async {
            let mut word = String::new();
            BufReader::new((&mut stream).take(64)).read_line(&mut word).await?;
            let ask = [Ask::Reload, Ask::Exports].into_iter().find(|ask| ask.word() == word);
            let answer = answer(ask.unwrap_or(Ask::Status)).await;
            stream.write_all(&serde_json::to_vec(&answer)?).await
        };
        // The one who asked sees any failure.
        let _ = timeout(PATIENCE, exchange).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_words_of_installed_command_lines_never_change() {
        assert_eq!([Ask::Status, Ask::Reload, Ask::Exports].map(Ask::word), ["status\n", "reload\n", "exports\n"]);
        assert_eq!(serde_json::to_string(&Answer::default()).unwrap(), r#"{"text":"","json":null}"#);
    }
}
