//! The stamp in each binary that says what it is, so that nobody has to run a binary to find out.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::names::{Arch, Commit};

/// A stamp is this, then four lines (program, commit, version, architecture), then zeros up to [`LENGTH`].
/// An agent checks it in each later release, which may therefore add lines, and change nothing else.
const MAGIC: &[u8] = b"\0muster-stamp-1\0";
pub const LENGTH: usize = 256;
pub const AGENT: &str = "muster-agent";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub program: String,
    pub commit: Commit,
    pub version: String,
    pub arch: Arch,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadBinary {
    #[error("it is not a Linux executable")]
    NotElf,
    #[error("it is cut short: its header describes {expected} bytes, and it has {found}")]
    Truncated { expected: u64, found: u64 },
    #[error("it has no build stamp, so it is not one of Muster's programs")]
    NoStamp,
    #[error("it is {0:?}, not muster-agent")]
    NotTheAgent(String),
}

/// Puts a stamp into the calling binary, and gives it as `Result<Stamp, BadBinary>`. Use it once, in `main.rs`.
#[macro_export]
macro_rules! stamp {
    ($program:expr) => {{
        static STAMP: [u8; $crate::stamp::LENGTH] = $crate::stamp::encode([
            $program,
            env!("MUSTER_BUILD_COMMIT"),
            env!("CARGO_PKG_VERSION"),
            env!("MUSTER_BUILD_ARCH"),
        ]);
        // Reading it at run time keeps the bytes in the binary, in one piece.
        $crate::stamp::Stamp::find(::std::hint::black_box(&STAMP)).map(|(stamp, _)| stamp)
    }};
}

/// Lays out a stamp. Lines that do not fit are cut, which makes it unreadable.
pub const fn encode(lines: [&str; 4]) -> [u8; LENGTH] {
    const fn append(stamp: &mut [u8; LENGTH], mut at: usize, mut bytes: &[u8]) -> usize {
        while let ([first, rest @ ..], true) = (bytes, at < LENGTH) {
            stamp[at] = *first;
            (at, bytes) = (at + 1, rest);
        }
        at
    }
    let mut stamp = [0; LENGTH];
    let mut at = append(&mut stamp, 0, MAGIC);
    let mut line = 0;
    while line < lines.len() {
        at = append(&mut stamp, at, lines[line].as_bytes());
        at = append(&mut stamp, at, b"\n");
        line += 1;
    }
    stamp
}

impl Stamp {
    /// The stamp in these bytes, and where it lies.
    pub fn find(binary: &[u8]) -> Result<(Self, Range<usize>), BadBinary> {
        // The magic also stands alone in each binary, as the needle of this search.
        memchr::memmem::find_iter(binary, MAGIC)
            .find_map(|at| Some((Self::decode(binary.get(at + MAGIC.len()..at + LENGTH)?)?, at..at + LENGTH)))
            .ok_or(BadBinary::NoStamp)
    }

    /// The stamp of a whole agent binary.
    pub fn of_agent(binary: &[u8]) -> Result<Self, BadBinary> {
        let (expected, found) = (elf_length(binary).ok_or(BadBinary::NotElf)?, binary.len() as u64);
        if found < expected {
            return Err(BadBinary::Truncated { expected, found });
        }
        let (stamp, _) = Self::find(binary)?;
        if stamp.program == AGENT { Ok(stamp) } else { Err(BadBinary::NotTheAgent(stamp.program)) }
    }

    fn decode(body: &[u8]) -> Option<Self> {
        let text = str::from_utf8(body).ok()?.trim_end_matches('\0').strip_suffix('\n')?;
        let [program, commit, version, arch, ..] = text.split('\n').collect::<Vec<_>>()[..] else { return None };
        let plain = |word: &str| word.bytes().all(|b| b.is_ascii_graphic()).then(|| word.to_owned());
        Some(Self {
            program: plain(program)?,
            commit: commit.parse().ok()?,
            version: plain(version)?,
            arch: arch.parse().ok()?,
        })
    }
}

/// Where the section table ends, which linkers put last.
fn elf_length(binary: &[u8]) -> Option<u64> {
    let [0x7f, b'E', b'L', b'F', class, order, ..] = *binary else { return None };
    let number = |range: Range<usize>| {
        let (bytes, append) = (binary.get(range)?.iter(), |number: u64, byte: &u8| number << 8 | u64::from(*byte));
        Some(if order == 2 { bytes.fold(0, append) } else { bytes.rev().fold(0, append) })
    };
    let (offset, sizes) = if class == 2 { (0x28..0x30, 0x3a) } else { (0x20..0x24, 0x2e) };
    Some(number(offset)?.saturating_add(number(sizes..sizes + 2)? * number(sizes + 2..sizes + 4)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An ELF header whose one section header ends the file, with a lone magic before the stamp.
    fn binary(program: &str) -> Vec<u8> {
        let mut bytes = [b"\x7fELF\x02\x01".as_slice(), &[0; 58], MAGIC, b"other data"].concat();
        bytes.extend(encode([program, "3f2c1ab", "0.1.0", "aarch64"]));
        let table = bytes.len() as u64;
        bytes[0x28..0x30].copy_from_slice(&table.to_le_bytes());
        (bytes[0x3a], bytes[0x3c]) = (64, 1);
        bytes.extend([0; 64]);
        bytes
    }

    #[test]
    fn a_stamp_is_read_without_running_the_binary() {
        let stamp = Stamp::of_agent(&binary(AGENT)).unwrap();
        assert_eq!((stamp.commit.as_str(), stamp.arch.as_str()), ("3f2c1ab", "aarch64"));
    }

    #[test]
    fn what_is_not_a_whole_agent_is_refused_with_the_cause() {
        let whole = binary(AGENT);
        assert!(matches!(Stamp::of_agent(&whole[..whole.len() - 1]), Err(BadBinary::Truncated { .. })));
        assert_eq!(Stamp::of_agent(b"#!/bin/sh\n"), Err(BadBinary::NotElf));
        assert_eq!(Stamp::of_agent(&binary("muster")), Err(BadBinary::NotTheAgent("muster".into())));
    }

    #[test]
    fn a_stamp_keeps_its_bytes_and_a_later_one_may_have_more_lines() {
        const GOLDEN: &[u8] = b"\0muster-stamp-1\0muster-agent\n3f2c1ab\n0.1.0\naarch64\n";
        let padded = |more: &[u8]| [GOLDEN, more, &[0; 256]].concat()[..256].to_vec();
        assert_eq!(encode([AGENT, "3f2c1ab", "0.1.0", "aarch64"]).to_vec(), padded(b""));
        for more in [&b""[..], b"a later line\n"] {
            assert_eq!(Stamp::find(&padded(more)).unwrap().0, Stamp::of_agent(&binary(AGENT)).unwrap());
        }
    }
}
