//! Dealings with other hosts: etcd's address, an API token, frames between coordinators, and a machine's answer over SSH.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::FutureExt;
use muster_shared::durable::Stored;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cluster::protocol::{self, Hello, MAX_HELLO, Request};
use crate::providers::ssh::Marker;
use crate::providers::ssh::connection::Output;
use crate::providers::ssh::remote::Answer;
use crate::store::EtcdUrl;
use crate::world::ApiSecret;

pub fn seeds() -> Vec<Vec<u8>> {
    let hash = "01".repeat(32);
    let framed = |json: String| [&(json.len() as u32).to_be_bytes(), json.as_bytes()].concat();
    let marker = format!(r#"{{"format":1,"fleet":"prod","ca":"{hash}","node":"0123456789ab"}}"#).into_bytes();
    assert!(Marker::from_json(&marker).is_ok(), "the seed is no marker");
    vec![
        b" ETCD://a, b:1,[::1]/fleets/prod/\n".to_vec(),
        format!("muster_api_{hash}\n").into_bytes(),
        framed(format!(r#"{{"capability":1,"id":"a","name":"ctl-1","proof":"{hash}"}}"#)),
        framed(format!(r#"{{"hold":[{{"hash":"{hash}","size":1}}]}}"#)),
        framed(r#"{"commands":{"name":"ada","is_root":false}}"#.to_owned()),
        framed(r#"{"refused":"it is not the leader"}"#.to_owned()),
        b"Welcome!\n@muster began=\n@muster machine=eDg2XzY0\n@muster outcome=ZG9uZQ==\n".to_vec(),
        marker,
    ]
}

pub fn check(bytes: &[u8]) {
    frame::<Hello>(bytes);
    frame::<Request>(bytes);
    frame::<protocol::Answer>(bytes);

    let text = String::from_utf8_lossy(bytes);
    if let Ok(url) = text.parse::<EtcdUrl>() {
        assert!(!url.endpoints.is_empty() && url.prefix.starts_with('/') && url.prefix.ends_with('/'));
        assert_eq!(url.to_string().parse(), Ok(url));
    }
    if let Ok(token) = text.parse::<ApiSecret>() {
        assert!(token.reveal().eq_ignore_ascii_case(text.trim()));
    }

    answer(text.into_owned());
    // Few edits get through base64, so the bytes are also given as the value of each field.
    let value = STANDARD.encode(bytes);
    answer(["outcome", "cause", "machine", "marker"].map(|name| format!("@muster {name}={value}\n")).concat());
}

fn frame<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    let mut rest = bytes;
    let read = protocol::read_within::<T>(&mut rest, MAX_HELLO).now_or_never().unwrap();
    let taken = bytes.len() - rest.len();
    assert!(taken <= 4 + MAX_HELLO as usize);
    let Ok(frame) = read else { return };
    assert!(protocol::read::<T>(&mut &bytes[..taken - 1]).now_or_never().unwrap().is_err());

    let written = |frame: &T| {
        let mut bytes = Vec::new();
        protocol::write(&mut bytes, frame).now_or_never().unwrap().unwrap();
        bytes
    };
    let once = written(&frame);
    assert_eq!(written(&protocol::read(&mut &once[..]).now_or_never().unwrap().unwrap()), once);
}

fn answer(stdout: String) {
    let errors = match Answer::parse(&Output { stdout, stderr: String::new() }, "root") {
        Ok(answer) => vec![answer.expect_done().err(), answer.arch().err(), answer.marker().err()],
        Err(error) => vec![Some(error)],
    };
    for shown in errors.iter().flatten().map(ToString::to_string) {
        assert!(shown.len() < 2000 && !shown.contains(char::is_control), "{shown}");
    }
}
