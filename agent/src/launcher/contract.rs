//! What a launcher and the agents that it starts agree on. Either may be years older than the other, so none of this
//! may change, and a field that is added must be optional.
//!
//! The launcher runs `BINARY launched [--root DIR]` with a stream socket as standard input. Each side writes one JSON
//! value a line, and ignores fields and requests that it does not know. The launcher sends a [`Standing`] first, and
//! another in answer to each [`Request::Try`] and [`Request::Keep`].

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_shared::blob::Hash;
use serde::{Deserialize, Serialize};

use crate::layout::Layout;

pub const LAUNCHED: &str = "launched";
/// It still opens after the file has been replaced or deleted.
pub const OWN_BINARY: &str = "/proc/self/exe";
/// In the state directory. The agent leaves a candidate here, named by its hash, and the launcher takes it away.
pub const INCOMING: &str = "incoming";
/// In the state directory. Whoever replaces the launcher leaves the old one here, which may be the agent too.
pub const PREDECESSOR: &str = "predecessor";
/// How often an agent says [`Request::Alive`].
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// An agent that says nothing for this long is killed.
pub const SILENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Alive,
    /// Put this binary on trial. Unless the answer has a refusal, the agent exits.
    Try {
        slot: Slot,
        timeout_ms: u64,
    },
    /// The candidate has reported to the coordinator.
    Keep,
    /// The machine cannot join, and starting again would not help. The launcher exits with this error.
    GiveUp(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub binary: Hash,
    /// It means nothing to the launcher, which hands it back in a [`Fallback`].
    pub label: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// The binary that was started.
    pub binary: Hash,
    pub on_trial: bool,
    /// Binaries that the launcher has, and that need not be put into [`INCOMING`].
    pub available: Vec<Hash>,
    /// The last time that the launcher gave a binary up.
    pub fallback: Option<Fallback>,
    /// That was just now: no agent has been started since.
    pub has_just_fallen_back: bool,
    /// Why the request was not carried out.
    pub refusal: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fallback {
    /// Tells one fallback from the next.
    pub number: u64,
    pub slot: Slot,
    pub blame: Blame,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blame {
    Binary,
    /// It ran, and was not confirmed in time: its own fault, or the network's or the coordinator's.
    BinaryOrLink,
    /// Also a word from a later launcher, which a package may put above an earlier agent.
    #[serde(other)]
    Machine,
}

/// The arguments that follow [`LAUNCHED`].
pub fn arguments_for(layout: &Layout) -> Vec<&OsStr> {
    if layout.is_confined() { vec!["--root".as_ref(), layout.root().as_ref()] } else { Vec::new() }
}

/// Reverses [`arguments_for`].
pub fn layout_of(arguments: &[OsString]) -> Option<Layout> {
    match arguments {
        [] => Some(Layout::new(None)),
        [flag, root] if flag == "--root" && Path::new(root).is_absolute() => {
            Some(Layout::new(Some(PathBuf::from(root))))
        }
        _ => None,
    }
}

pub fn line(value: &impl Serialize) -> Vec<u8> {
    // These types always encode.
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_that_installed_launchers_speak_never_change() {
        let (binary, hex) = (Hash([0xab; 32]), "ab".repeat(32));
        let slot = Slot { binary, label: "x".into() };
        let slot_json = format!(r#"{{"binary":"{hex}","label":"x"}}"#);
        for (request, golden) in [
            (Request::Alive, r#""alive""#.to_owned()),
            (Request::Keep, r#""keep""#.to_owned()),
            (Request::GiveUp("why".into()), r#"{"give_up":"why"}"#.to_owned()),
            (
                Request::Try { slot: slot.clone(), timeout_ms: 5 },
                format!(r#"{{"try":{{"slot":{slot_json},"timeout_ms":5}}}}"#),
            ),
        ] {
            assert_eq!(line(&request), format!("{golden}\n").as_bytes());
            assert_eq!(serde_json::from_str::<Request>(&golden).unwrap(), request);
        }
        for (blame, word) in
            [(Blame::Binary, "binary"), (Blame::BinaryOrLink, "binary_or_link"), (Blame::Machine, "machine")]
        {
            let fallback = Some(Fallback { number: 1, slot: slot.clone(), blame, cause: "c".into() });
            let standing = Standing {
                binary,
                on_trial: false,
                available: vec![binary],
                fallback,
                has_just_fallen_back: true,
                refusal: None,
            };
            let golden = format!(
                r#"{{"binary":"{hex}","on_trial":false,"available":["{hex}"],"fallback":{{"number":1,"slot":{slot_json},"blame":"{word}","cause":"c"}},"has_just_fallen_back":true,"refusal":null}}"#
            );
            assert_eq!(line(&standing), format!("{golden}\n").as_bytes());
            assert_eq!(serde_json::from_str::<Standing>(&golden).unwrap(), standing);
        }
    }

    #[test]
    fn the_arguments_the_files_and_the_times_never_change() {
        assert_eq!([LAUNCHED, INCOMING, PREDECESSOR], ["launched", "incoming", "predecessor"]);
        assert_eq!([HEARTBEAT, SILENCE].map(|time| time.as_secs()), [5, 30]);
        for (root, words) in [(None, &[][..]), (Some("/r"), &["--root", "/r"][..])] {
            let words = Vec::from_iter(words.iter().map(OsString::from));
            assert_eq!(arguments_for(&Layout::new(root.map(PathBuf::from))), words);
            assert_eq!(layout_of(&words).unwrap().root(), Path::new(root.unwrap_or("/")));
        }
    }

    #[test]
    fn what_a_later_release_adds_is_passed_over_and_blames_no_binary() {
        let (binary, hex) = (Hash([0xab; 32]), "ab".repeat(32));
        let slot = format!(r#"{{"binary":"{hex}","label":"x","later":1}}"#);
        let request = format!(r#"{{"try":{{"slot":{slot},"timeout_ms":5,"later":1}}}}"#);
        let expected = Request::Try { slot: Slot { binary, label: "x".into() }, timeout_ms: 5 };
        assert_eq!(serde_json::from_str::<Request>(&request).unwrap(), expected);
        let standing = format!(
            r#"{{"binary":"{hex}","on_trial":false,"available":[],"has_just_fallen_back":true,"later":1,
            "fallback":{{"number":1,"slot":{slot},"blame":"later","cause":"c","later":1}}}}"#
        );
        assert_eq!(serde_json::from_str::<Standing>(&standing).unwrap().fallback.unwrap().blame, Blame::Machine);
    }
}
