//! What the reader and the assembler make of good, strange and broken input.

pub mod golden;

use super::*;
use crate::desired::{Desired, Resource};

fn finish<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn read_all(mut bytes: &[u8], limit: usize) -> Result<Vec<Message>, WireError> {
    finish(async {
        let mut messages = Vec::new();
        while let Some(message) = read(&mut bytes, limit).await? {
            messages.push(message);
        }
        Ok(messages)
    })
}

fn assemble(bytes: &[u8]) -> Result<Vec<Desired>, WireError> {
    let mut assembler = Assembler::default();
    read_all(bytes, MAX_FRAME)?.into_iter().filter_map(|message| assembler.push(message).transpose()).collect()
}

fn framed(kind: u16, body: &[u8]) -> Vec<u8> {
    [&kind.to_be_bytes()[..], &(body.len() as u32).to_be_bytes(), body].concat()
}

#[test]
fn a_later_builds_hello_is_taken_and_another_protocols_is_not() {
    assert_eq!(finish(read_hello(&mut &b"MSTR\0\0\x01\0"[..])).unwrap(), 256);
    assert!(matches!(finish(read_hello(&mut &b"GET / HTTP/1.1"[..])), Err(WireError::NotMuster)));
    assert!(matches!(finish(read_hello(&mut &b"MSTR\0\0"[..])), Err(WireError::Io(_))));
}

#[test]
fn an_oversized_frame_is_refused_before_its_body_is_read_and_is_never_written() {
    let claim = read_all(b"\0\x0e\xff\xff\xff\xff", MAX_FRAME);
    assert!(matches!(claim, Err(WireError::TooLarge { length: 0xffff_ffff, limit: MAX_FRAME })));
    assert_eq!(read_all(&framed(14, &[0; 4096]), MAX_FIRST_FRAME).unwrap(), [Message::Chunk(vec![0; 4096])]);
    assert!(matches!(read_all(&framed(14, &[0; 4097]), MAX_FIRST_FRAME), Err(WireError::TooLarge { .. })));
    assert_eq!(Message::Chunk(vec![0; 8 << 20]).encode().unwrap().len(), 6 + (8 << 20));
    assert!(matches!(Message::Chunk(vec![0; (8 << 20) + 1]).encode(), Err(WireError::TooLarge { .. })));
}

#[test]
fn a_frame_that_is_cut_short_anywhere_is_an_error() {
    for (message, kind, body) in golden::messages() {
        let frame = framed(kind, &body);
        for length in 1..frame.len() {
            assert!(matches!(read_all(&frame[..length], MAX_FRAME), Err(WireError::Io(_))), "{length} of {message:?}");
        }
    }
}

#[test]
fn a_malformed_body_is_an_error_that_names_its_kind() {
    let cases: [(&str, u16, &[u8]); 7] = [
        ("no body", 7, b""),
        ("bytes left over", 7, b"\x01\x01"),
        ("a boolean of 2", 6, b"\x02"),
        ("text that is not UTF-8", 5, b"\x01\xff\x00"),
        ("text longer than any memory", 5, b"\xfd\xff\xff\xff\xff\xff\xff\xff\x7f"),
        ("a list longer than any memory", 22, b"\x00\x00\xfd\xff\xff\xff\xff\xff\xff\xff\x7f"),
        ("a name that breaks its rule", 2, b"\x05../..\x00\x00\x00"),
    ];
    for (fault, sent, body) in cases {
        let found = read_all(&framed(sent, body), MAX_FRAME);
        assert!(matches!(found, Err(WireError::Malformed { kind, .. }) if kind == sent), "{fault}: {found:?}");
    }
}

#[test]
fn a_frame_of_unknown_kind_spoils_nothing_around_it() {
    let strange = framed(60_000, b"from a later build");
    let found = read_all(&[strange.clone(), framed(7, b"\x01")].concat(), MAX_FRAME).unwrap();
    assert_eq!(found, [Message::Unknown(60_000), Message::Confirm(1)]);

    let (desired, frames) = golden::desired();
    assert_eq!(assemble(&frames.join(&strange[..])).unwrap(), [desired]);
}

#[test]
fn a_resource_that_cannot_be_read_keeps_its_key_and_so_is_not_taken_for_removed() {
    let (mut desired, mut frames) = golden::desired();
    frames.insert(1, framed(22, b"\x08sysctl:a\x06sysctl\x02\x01\x02"));
    frames.insert(2, framed(22, b"\x07file:/a\x04file\x01\xff"));
    let unknown = |key: &str, kind: &str| Resource::Unknown { key: key.into(), kind: kind.into() };
    desired.resources.splice(0..0, [unknown("sysctl:a", "sysctl"), unknown("file:/a", "file")]);
    assert_eq!(assemble(&frames.concat()).unwrap(), [desired]);
}

#[test]
fn a_desired_state_is_taken_whole_or_not_at_all() {
    let (desired, frames) = golden::desired();
    let unfinished = frames[..frames.len() - 1].concat();
    assert_eq!(assemble(&unfinished).unwrap(), []);
    assert_eq!(assemble(&[unfinished, frames.concat()].concat()).unwrap(), [desired]);
    assert!(matches!(assemble(&frames[1..].concat()), Err(WireError::Protocol(_))));
    let resource_twice = [&frames[..3], &frames[2..]].concat().concat();
    assert!(matches!(assemble(&resource_twice), Err(WireError::Protocol(_))));
}
