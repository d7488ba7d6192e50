//! Encodings, `clouds.yaml`, jump hosts, user data, a request to the bootstrap port, and a backup.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

use futures_util::FutureExt;

use crate::backup::archive;
use crate::bootstrap::{check_own, port};
use crate::fleet::properties::clouds_yaml;
use crate::fleet::typed;
use crate::providers::ssh::Jump;

pub fn seeds() -> Vec<Vec<u8>> {
    let part = |tag: u8, body: &[u8]| [&[tag][..], &(body.len() as u64).to_be_bytes(), body].concat();
    let summary =
        br#"{"created_at":"2026-01-01T00:00:00Z","commit":"a","nodes":0,"addresses":[],"warnings":[],"lacks":[]}"#;
    let parts = [part(b'S', summary), part(b'K', b"k"), part(b'N', b"a/1"), part(b'V', b"{}"), part(b'B', b"blob")];
    let backup = [&b"muster-backup 1\n"[..], &parts.concat()].concat();
    assert!(archive::read(&sealed(&backup)[..], |_| Ok(())).is_ok(), "the seed is no backup");
    [
        &backup[..],
        include_bytes!("../../../examples/cloud-ibm/clouds.yaml"),
        &b"---\nbase: &base { user_name: 'ops' }\nibm:\n  <<: *base\n  api-key: >-\n    hunter2\n  list: [1, ~]\n"[..],
        b"{\"userName\": \"ops\", \"apiKey\": \"hunter2\"}",
        b"\xff\xfea\0\r\0\n\0\xfc\0",
        b"ops@[2001:db8::1]:2222",
        b"#cloud-config\npackages: [z\xc3\xbc]\n",
        b"From me\nContent-Type: multipart/mixed; boundary=b\n\n--b\n",
        b"GET /agent/00 HTTP/1.1\r\nHost: ctl\r\n\r\n",
    ]
    .map(Vec::from)
    .into()
}

pub fn check(bytes: &[u8]) {
    request(bytes);
    if bytes.starts_with(b"muster-") {
        backup(bytes);
    }
    let Ok(text) = typed::decode(bytes) else { return };
    encodings(&text);
    account(&text);
    if let Ok(jump) = text.parse::<Jump>() {
        // It becomes an argument of ssh.
        let shown = jump.to_string();
        assert!(!shown.starts_with('-') && shown.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.@:[]".contains(&b)));
        assert_eq!(shown.parse::<Jump>().unwrap().to_string(), shown);
    }
    if check_own(&text).is_ok() {
        assert!(text.contains(['#', ':']) || text.replace('\u{feff}', "").trim().is_empty());
    }
}

fn encodings(text: &str) {
    assert!(!text.starts_with('\u{feff}') && !text.contains('\0'));
    if !text.contains('\r') {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        assert_eq!([saved.as_bytes(), &utf16].map(|bytes| typed::decode(bytes).unwrap()), [text; 2]);
    }
}

fn account(text: &str) {
    match clouds_yaml(text) {
        Ok(pair) => assert!(pair.contains(':') && pair.trim() == pair),
        Err(why) => assert!(!why.contains("hunter2") && why.len() < 200 && !why.contains(char::is_control), "{why}"),
    }
    if (1..100).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        let file = format!("userName: ops\napiKey: '{}'\n", text.replace('\'', "''"));
        assert_eq!(clouds_yaml(&file), Ok(format!("ops:{text}")));
    }
}

fn request(bytes: &[u8]) {
    let mut rest = bytes;
    if let Ok(line) = port::request_line(&mut rest).now_or_never().unwrap() {
        assert!(bytes.starts_with(line.as_bytes()) && !line.contains('\n'));
        assert!(bytes.windows(2).any(|pair| pair == b"\n\n") || bytes.windows(3).any(|end| end == b"\n\r\n"));
    }
    assert!(bytes.len() - rest.len() <= 4 << 10);
}

/// No edit gets past the checksum, so a right one is added.
fn sealed(parts: &[u8]) -> Vec<u8> {
    let file = [parts, b"E", &32_u64.to_be_bytes()].concat();
    [&file[..], blake3::hash(&file).as_bytes()].concat()
}

fn backup(parts: &[u8]) {
    let read = |file: &[u8]| archive::read(file, |_| Ok(()));
    let mut file = sealed(parts);
    let Ok(contents) = read(&file) else { return };
    assert!(contents.key_file.len() < parts.len());
    assert!(read(&file[..file.len() - 1]).is_err() && read(&[&file[..], b"E"].concat()).is_err());
    file[parts.len() / 2] ^= 1;
    assert!(read(&file).is_err());
}
