//! The backup file: the line `muster-backup 1`, then parts, each a tag, a length in 8 bytes and a body. The last part is
//! the BLAKE3 hash of all that comes before its body.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use muster_shared::blob::Blob;
use muster_shared::names::{Commit, Endpoint, Name};
use serde::{Deserialize, Serialize};

use super::Records;
use crate::store::blobs::Blobs;

const MAGIC: &str = "muster-backup ";
const FORMAT: u32 = 1;

const SUMMARY: u8 = b'S';
const KEY: u8 = b'K';
/// A record's name. Its value follows.
const NAME: u8 = b'N';
const VALUE: u8 = b'V';
const BLOB: u8 = b'B';
const END: u8 = b'E';

/// Of any part but a blob. A damaged length must not make a reader take all that follows into memory.
const LARGEST_PART: u64 = 512 << 20;
const CUT: &str = "it is cut short, or damaged";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub created_at: Timestamp,
    /// The coordinator's.
    pub commit: Commit,
    pub fleet: Option<Name>,
    pub revision: Option<u64>,
    pub nodes: usize,
    /// Where agents look for the coordinator.
    pub addresses: Vec<Endpoint>,
    pub warnings: Vec<String>,
    /// What was wrong with each blob that is in use and is not in the backup.
    pub lacks: Vec<String>,
}

/// All of a backup but its blobs.
#[derive(Debug, PartialEq)]
pub struct Contents {
    pub summary: Summary,
    pub key_file: Vec<u8>,
    pub records: Records,
}

struct Hashed<T> {
    inner: T,
    hasher: blake3::Hasher,
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&count| _ = self.hasher.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.inner.read(bytes).inspect(|&count| _ = self.hasher.update(&bytes[..count]))
    }
}

fn head(out: &mut impl Write, tag: u8, length: u64) -> io::Result<()> {
    out.write_all(&[tag])?;
    out.write_all(&length.to_be_bytes())
}

pub fn write(out: impl Write, contents: &Contents, blobs: &Blobs, chosen: &[Blob]) -> Result<()> {
    let mut out = Hashed { inner: out, hasher: blake3::Hasher::new() };
    writeln!(out, "{MAGIC}{FORMAT}")?;
    let summary = serde_json::to_vec(&contents.summary)?;
    let records = contents.records.0.iter().flat_map(|(name, value)| [(NAME, name.as_bytes()), (VALUE, &value[..])]);
    for (tag, body) in [(SUMMARY, &summary[..]), (KEY, &contents.key_file[..])].into_iter().chain(records) {
        head(&mut out, tag, body.len() as u64)?;
        out.write_all(body)?;
    }
    for blob in chosen {
        let gone = || format!("blob {:.12} changed while it was being read", blob.hash);
        let file = File::open(blobs.path(blob.hash)).with_context(gone)?;
        head(&mut out, BLOB, blob.size)?;
        ensure!(io::copy(&mut file.take(blob.size), &mut out)? == blob.size, gone());
    }
    head(&mut out, END, blake3::OUT_LEN as u64)?;
    let checksum = out.hasher.finalize();
    out.write_all(checksum.as_bytes())?;
    Ok(out.flush()?)
}

/// Nothing that `take_blob` is given is known to be sound before this returns.
pub fn read(input: impl Read, mut take_blob: impl FnMut(&mut dyn Read) -> Result<()>) -> Result<Contents> {
    let (mut input, mut line) = (BufReader::with_capacity(256 << 10, input), Vec::new());
    input.by_ref().take(32).read_until(b'\n', &mut line)?;
    let format = str::from_utf8(&line).ok().and_then(|line| line.strip_prefix(MAGIC)?.strip_suffix('\n')?.parse().ok());
    match format {
        Some(FORMAT) => {}
        Some(other) => bail!("it has format {other}, and this build reads format {FORMAT}; use the build that made it"),
        None => bail!("it is not a backup of Muster's"),
    }
    let mut input = Hashed { inner: input, hasher: blake3::Hasher::new() };
    input.hasher.update(&line);

    let (mut summary, mut key_file, mut name, mut records) = (None, None, None, Records::default());
    loop {
        let mut head = [0; 9];
        match input.read_exact(&mut head) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!(CUT),
            read => read?,
        }
        let ([tag, length @ ..], checksum) = (head, input.hasher.finalize());
        let mut part = input.by_ref().take(u64::from_be_bytes(length));
        let mut body = Vec::new();
        if tag == BLOB {
            take_blob(&mut part)?;
            io::copy(&mut part, &mut io::sink())?;
        } else if part.limit() <= LARGEST_PART {
            part.read_to_end(&mut body)?;
        }
        ensure!(part.limit() == 0, CUT);
        match (tag, name.take()) {
            (SUMMARY, None) => summary = Some(body),
            (KEY, None) => key_file = Some(body),
            (NAME, None) => name = Some(String::from_utf8_lossy(&body).into_owned()),
            (VALUE, Some(name)) => drop(records.0.insert(name, body)),
            (BLOB, None) => {}
            (END, None) if checksum == body[..] && input.read(&mut [0])? == 0 => break,
            _ => bail!("it is damaged: its checksum or its structure is wrong"),
        }
    }
    let (summary, key_file) = summary.zip(key_file).context("it lacks its summary or its key")?;
    Ok(Contents { summary: serde_json::from_slice(&summary).context("cannot read its summary")?, key_file, records })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (Contents, Vec<u8>) {
        let directory = tempfile::tempdir().unwrap();
        let blobs = Blobs::open(directory.path()).unwrap();
        let chosen = [blobs.put(b"content").unwrap(), blobs.put(b"").unwrap()];
        let summary = Summary {
            created_at: Timestamp::UNIX_EPOCH,
            commit: "one".parse().unwrap(),
            fleet: None,
            revision: None,
            nodes: 0,
            addresses: Vec::new(),
            warnings: Vec::new(),
            lacks: Vec::new(),
        };
        let contents =
            Contents { summary, key_file: b"k".into(), records: Records([("a/1".into(), b"{}".into())].into()) };
        let mut file = Vec::new();
        write(&mut file, &contents, &blobs, &chosen).unwrap();
        (contents, file)
    }

    #[test]
    fn the_file_keeps_its_bytes_and_gives_back_what_went_in() {
        let (contents, file) = sample();
        let golden: &[&[u8]] = &[
            b"muster-backup 1\nS\0\0\0\0\0\0\0\x83",
            br#"{"created_at":"1970-01-01T00:00:00Z","commit":"one","fleet":null,"revision":null,"nodes":0,"#,
            br#""addresses":[],"warnings":[],"lacks":[]}"#,
            b"K\0\0\0\0\0\0\0\x01kN\0\0\0\0\0\0\0\x03a/1V\0\0\0\0\0\0\0\x02{}",
            b"B\0\0\0\0\0\0\0\x07contentB\0\0\0\0\0\0\0\0E\0\0\0\0\0\0\0\x20",
        ];
        assert_eq!(file, [&golden.concat()[..], blake3::hash(&golden.concat()).as_bytes()].concat());
        let mut blobs = Vec::new();
        let found = read(&file[..], |blob| {
            blobs.push(io::read_to_string(blob)?);
            Ok(())
        });
        assert_eq!((found.unwrap(), blobs), (contents, vec!["content".to_owned(), String::new()]));
    }

    #[test]
    fn no_cut_changed_or_added_byte_goes_unnoticed() {
        let (_, file) = sample();
        let is_refused = |bytes: &[u8]| read(bytes, |_| Ok(())).is_err();
        for at in 0..file.len() {
            assert!(is_refused(&file[..at]), "cut at {at}");
            for bit in 0..8 {
                let mut changed = file.clone();
                changed[at] ^= 1 << bit;
                assert!(is_refused(&changed), "bit {bit} of byte {at}");
            }
        }
        assert!(is_refused(&[&file[..], b"\n"].concat()));
    }
}
