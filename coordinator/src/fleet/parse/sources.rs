//! Reads the files that a fleet file names.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use muster_shared::blob::{self, Blob, Hash};
use muster_shared::text;

use super::reader::Item;
use crate::fleet::limits::{MAX_IN_SOURCE, MAX_SOURCE_DEPTH};
use crate::fleet::typed::read_text;
use crate::fleet::{SecretRef, TemplateSecrets};
use crate::world::MAX_SECRET;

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
    pub template_bytes: usize,
    pub template_secrets: TemplateSecrets,
    pub secrets: BTreeMap<Hash, String>,
    /// Keeps the paths that a fuzzer makes up within `base`.
    #[cfg(any(test, fuzzing))]
    pub is_confined: bool,
}

/// A file that a `source` stands for.
pub struct Found {
    /// Its path within a source directory, with a leading slash. Empty if the source is the file itself.
    pub suffix: String,
    pub blob: Blob,
    pub executable: bool,
}

/// A way through one `source`.
#[derive(Default)]
struct Walk {
    found: Vec<Found>,
    /// The device and inode of each directory on the way to this place.
    above: Vec<(u64, u64)>,
    /// Directories count too, since links can multiply empty ones without end.
    met: usize,
}

impl Sources {
    fn locate(&self, item: &Item<'_>) -> Option<PathBuf> {
        match item.text()? {
            "" => item.fail("the path is empty", "write \".\" for the fleet file's directory"),
            typed => Some(self.path(typed)),
        }
    }

    pub fn path(&self, typed: &str) -> PathBuf {
        #[cfg(any(test, fuzzing))]
        if self.is_confined {
            return self.base.join(typed.replace("..", "up").trim_start_matches('/'));
        }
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
        let mut walk = Walk::default();
        if let Err((path, error)) = self.walk(&self.locate(item)?, String::new(), &mut walk) {
            return unreadable(item, &path, &error);
        }
        if walk.found.is_empty() {
            item.warn("this directory holds no files, so nothing is delivered", "");
        }
        Some(walk.found)
    }

    fn walk(&mut self, path: &Path, suffix: String, walk: &mut Walk) -> Result<(), (PathBuf, io::Error)> {
        let at = |error| (path.to_owned(), error);
        let refuse = |why: String| Err(at(io::Error::other(why)));
        let metadata = fs::metadata(path).map_err(at)?;
        if metadata.is_dir() {
            let directory = (metadata.dev(), metadata.ino());
            if walk.above.contains(&directory) {
                return refuse("it is a symbolic link to a directory that holds it, so it has no end".to_owned());
            } else if walk.above.len() == MAX_SOURCE_DEPTH {
                return refuse(format!("a source can be {MAX_SOURCE_DEPTH} directories deep at most"));
            }
            let listed = fs::read_dir(path).map_err(at)?.take(MAX_IN_SOURCE + 1);
            let mut names: Vec<_> =
                listed.map(|entry| entry.map(|entry| entry.file_name())).collect::<io::Result<_>>().map_err(at)?;
            walk.met += names.len();
            if walk.met > MAX_IN_SOURCE {
                return refuse(format!("a source can hold {MAX_IN_SOURCE} files and directories at most"));
            }
            walk.above.push(directory);
            names.sort();
            for name in names.iter().filter(|name| *name != ".git") {
                let Some(name) = name.to_str() else { return refuse(format!("the name {name:?} in it is not UTF-8")) };
                self.walk(&path.join(name), format!("{suffix}/{name}"), walk)?;
            }
            walk.above.pop();
        } else if !metadata.is_file() {
            return refuse("it is neither a file nor a directory".to_owned());
        } else if metadata.len() > blob::MAX_BLOB {
            return refuse(format!("it is larger than {}", text::bytes(blob::MAX_BLOB)));
        } else {
            let blob = File::open(path).and_then(Blob::of_reader).map_err(at)?;
            self.blobs.insert(blob, Source::File(path.to_owned()));
            walk.found.push(Found { suffix, blob, executable: metadata.permissions().mode() & 0o100 != 0 });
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
    let help = if error.kind() == io::ErrorKind::NotFound {
        match path.to_string_lossy() {
            typed if typed.contains('\\') => "write a path with forward slashes",
            typed if !typed.is_ascii() => {
                "paths are relative to the fleet file, and an accent can be stored in two ways: copy the name from `ls`"
            }
            _ => "paths are relative to the fleet file",
        }
    } else {
        ""
    };
    item.fail(format!("cannot read {}: {error}", path.display()), help)
}
