//! The join token, the build stamp, checked names, and text that is made fit to be shown.

use std::fmt::Display;
use std::path::Component;
use std::str::FromStr;

use crate::blob::Hash;
use crate::names::{Account, Arch, BadName, Commit, Domain, Endpoint, Hostname, Name, NodeId, NodePath, Unit};
use crate::stamp::{self, Stamp};
use crate::text;
use crate::token::{JoinToken, Secret};

fn token_to(addresses: Vec<Endpoint>, seed: &[u8]) -> JoinToken {
    let ca = Hash::of(seed);
    JoinToken { addresses, ca, secret: Secret(*ca.0.last_chunk().unwrap()) }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let words = "ctl.example.net:7447 [::1]:7447,10.0.0.1:1 lb-1 0123456789ab 3f2c1ab9-dirty /etc/zürich getty@tty1";
    let stamp = stamp::encode([stamp::AGENT, "3f2c1ab", "0.1.0", "x86_64"]);
    let binary = [&b"\x7fELF\x02\x01"[..], &[0; 58], &stamp].concat();
    let token = token_to(vec!["ctl:7447".parse().unwrap()], b"").reveal();
    words.split(' ').map(Vec::from).chain([binary, token.into()]).collect()
}

pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    token(&text);
    stamp(bytes);
    names(&text);
    shown(&text);
}

fn token(text: &str) {
    if let Ok(token) = text.parse::<JoinToken>() {
        assert!(!token.addresses.is_empty());
        assert_eq!(token.reveal().parse(), Ok(token));
    }
    // No edit gets past the checksum, so a token is also made from the text.
    let Ok(addresses) = text.split(',').take(8).map(str::parse).collect() else { return };
    let token = token_to(addresses, text.as_bytes());
    let whole = token.reveal();
    let (front, back) = whole.split_at(usize::from(token.ca.0[0]) % whole.len());
    assert_eq!(format!(" {front}\r\n{back}\n").parse(), Ok(token));
    assert!(front.parse::<JoinToken>().is_err());
    let other = if back.starts_with('A') { 'B' } else { 'A' };
    assert!(format!("{front}{other}{}", &back[1..]).parse::<JoinToken>().is_err());
}

fn stamp(binary: &[u8]) {
    let found = Stamp::find(binary);
    if let Ok((Stamp { program, commit, version, arch }, place)) = &found {
        let lines = [program.as_str(), commit.as_str(), version.as_str(), arch.as_str()];
        let known = stamp::encode(lines);
        let end = known.iter().rposition(|byte| *byte == b'\n').unwrap();
        assert_eq!(known[..=end], binary[place.clone()][..=end]);
        assert!(lines.concat().bytes().all(|byte| byte.is_ascii_graphic()));
    }
    if let Ok(agent) = Stamp::of_agent(binary) {
        assert!(binary.starts_with(b"\x7fELF") && agent.program == stamp::AGENT);
        assert_eq!(agent, found.unwrap().0);
    }
}

/// A name goes into command lines and config files as it is.
fn word<T: FromStr<Err = BadName> + Display>(text: &str) -> Option<T> {
    let name: T = text.parse().inspect_err(|error: &BadName| assert!(error.given.len() <= 800)).ok()?;
    assert_eq!(name.to_string(), text);
    assert!(!text.is_empty() && !text.starts_with('-'));
    assert!(text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'`;&|<>(){}#*?/,".contains(&byte)));
    Some(name)
}

fn names(text: &str) {
    _ = (word::<Name>(text), word::<NodeId>(text), word::<Arch>(text), word::<Account>(text));
    if word::<Hostname>(text).is_some() {
        assert!(word::<Domain>(text).is_some() && text.parse::<std::net::IpAddr>().is_err());
    }
    if let Some(commit) = word::<Commit>(text) {
        assert!(commit.answers_to(&commit.short().parse().unwrap()));
    }
    if let Some(unit) = word::<Unit>(text) {
        assert_eq!(unit.in_full().in_full(), unit.in_full());
    }
    if word::<Endpoint>(text).is_some() {
        assert!(text.rsplit(':').next().unwrap().bytes().all(|byte| byte.is_ascii_digit()));
    }
    if let Ok(path) = text.parse::<NodePath>() {
        assert!(path.as_path().is_absolute() && !text.contains(char::is_control));
        assert!(path.as_path().components().skip(1).all(|part| matches!(part, Component::Normal(_))));
        assert_eq!(path.as_path().components().collect::<std::path::PathBuf>().as_os_str(), text);
    }
}

fn shown(text: &str) {
    let (printable, line) = (text::printable(text), text::one_line(text));
    assert!(!printable.contains(|c: char| c.is_control() && c != '\n' && c != '\t'));
    assert!(!line.contains(|c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{202e}')));
    assert_eq!((text::printable(&printable), text::one_line(&line)), (printable, line));
    let clipped = text::clip(text, text.len() / 2);
    assert!(clipped.len() <= text.len() / 2 + '…'.len_utf8() && text.starts_with(clipped.trim_end_matches('…')));
}
