//! Reads the files that a fleet file names.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use muster_shared::blob::{self, Blob, Hash};
use muster_shared::text;
use muster_shared::wire::MAX_RESOURCES;

use super::reader::Item;
use crate::fleet::{SecretRef, TemplateSecrets};
use crate::world::MAX_SECRET;

const MAX_DEPTH: usize = 64;

/// Where the command line finds a blob's bytes.
#[derive(Debug, Clone)]
pub enum Source {
    Text(String),
    File(PathBuf),
}

#[derive(Default)]
pub struct Sources {
    /// The fleet file's directory.
    pub base: PathBuf,
    pub blobs: BTreeMap<Blob, Source>,
    pub templates: BTreeMap<String, String>,
    pub template_secrets: TemplateSecrets,
    pub secrets: BTreeMap<Hash, String>,
}

/// A file that a `source` stands for.
pub struct Found {
    /// Its path within a source directory, with a leading slash. Empty if the source is the file itself.
    pub suffix: String,
    pub blob: Blob,
    pub executable: bool,
}

impl Sources {
    fn locate(&self, item: &Item<'_>) -> Option<PathBuf> {
        match item.text()? {
            "" => item.fail("the path is empty", "write \".\" for the fleet file's directory"),
            typed => Some(self.path(typed)),
        }
    }

    pub fn path(&self, typed: &str) -> PathBuf {
        let in_home = typed.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        in_home.unwrap_or_else(|| self.base.join(typed))
    }

    pub fn content(&mut self, item: &Item<'_>) -> Option<Blob> {
        let content = item.verbatim()?;
        let blob = Blob::of(content.as_bytes());
        self.blobs.insert(blob, Source::Text(content.to_owned()));
        Some(blob)
    }

    pub fn source(&mut self, item: &Item<'_>) -> Option<Vec<Found>> {
        let mut found = Vec::new();
        if let Err((path, error)) = self.walk(&self.locate(item)?, String::new(), 0, &mut found) {
            return unreadable(item, &path, &error);
        }
        if found.is_empty() {
            item.warn("this directory holds no files, so nothing is delivered", "");
        }
        Some(found)
    }

    fn walk(
        &mut self,
        path: &Path,
        suffix: String,
        depth: usize,
        found: &mut Vec<Found>,
    ) -> Result<(), (PathBuf, io::Error)> {
        let at = |error| (path.to_owned(), error);
        let refuse = |why: String| Err(at(io::Error::other(why)));
        let metadata = fs::metadata(path).map_err(at)?;
        if metadata.is_dir() {
            if depth == MAX_DEPTH {
                return refuse(format!("it lies {MAX_DEPTH} directories deep; is there a loop of symbolic links?"));
            }
            let names = fs::read_dir(path).and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect());
            let mut names: Vec<_> = names.map_err(at)?;
            names.sort();
            for name in names.iter().filter(|name| *name != ".git") {
                let Some(name) = name.to_str() else { return refuse(format!("the name {name:?} in it is not UTF-8")) };
                self.walk(&path.join(name), format!("{suffix}/{name}"), depth + 1, found)?;
            }
        } else if !metadata.is_file() {
            return refuse("it is neither a file nor a directory".to_owned());
        } else if metadata.len() > blob::MAX_BLOB {
            return refuse(format!("it is larger than {}", text::bytes(blob::MAX_BLOB)));
        } else if found.len() == MAX_RESOURCES {
            return refuse(format!("a source can hold {MAX_RESOURCES} files at most"));
        } else {
            let blob = File::open(path).and_then(Blob::of_reader).map_err(at)?;
            self.blobs.insert(blob, Source::File(path.to_owned()));
            found.push(Found { suffix, blob, executable: metadata.permissions().mode() & 0o100 != 0 });
        }
        Ok(())
    }

    pub fn text(&self, item: &Item<'_>, limit: u64) -> Option<String> {
        let path = self.locate(item)?;
        read_text(&path, limit).map_or_else(|error| unreadable(item, &path, &error), Some)
    }

    /// `{ secret = "name" }`, or the path of a text file. A file of one line loses the line's end.
    pub fn secret(&mut self, item: &Item<'_>) -> Option<SecretRef> {
        self.secret_from(item, |text| match text.trim_end_matches('\n') {
            "" => item.fail("this file is empty", ""),
            line if !line.contains('\n') => Some(line.to_owned()),
            _ => Some(text.to_owned()),
        })
    }

    /// Like [`Self::secret`]. `extract` gives the secret in a file's text, or notes an error.
    pub fn secret_from(&mut self, item: &Item<'_>, extract: impl FnOnce(&str) -> Option<String>) -> Option<SecretRef> {
        if item.raw().is_table() {
            return item.table()?.require("secret", "\"name\"")?.parse().map(SecretRef::Named);
        }
        let secret = extract(&self.text(item, MAX_SECRET as u64)?)?;
        let hash = Hash::of(secret.as_bytes());
        self.secrets.insert(hash, secret);
        Some(SecretRef::Uploaded(hash))
    }

    pub fn private_key(&mut self, item: &Item<'_>) -> Option<SecretRef> {
        self.secret_from(item, |key| match key.contains("PRIVATE KEY-----") {
            true => Some(format!("{}\n", key.trim())),
            false => item.fail("this file is not a private SSH key", "name the key's private half, without \".pub\""),
        })
    }
}

fn unreadable<T>(item: &Item<'_>, path: &Path, error: &io::Error) -> Option<T> {
    let help = if error.kind() == io::ErrorKind::NotFound { "paths are relative to the fleet file" } else { "" };
    item.fail(format!("cannot read {}: {error}", path.display()), help)
}

/// Reads what a person typed, however the editor saved it: UTF-8 or UTF-16, any byte-order mark, any line ending.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {}", text::bytes(limit))));
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok();
        text.filter(|_| rest.is_empty()).ok_or_else(|| io::Error::other("it is damaged UTF-16; save it as UTF-8"))
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = good.iter().filter(|&&byte| byte == b'\n').count() + 1;
            io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
        })?,
    };
    let text = text.trim_start_matches('\u{feff}');
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}
