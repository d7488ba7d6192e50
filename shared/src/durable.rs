//! State on disk: replaced whole, synced before it counts, and marked with its format.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Replaces a file in a directory that only this program writes to.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let written =
        File::options().write(true).create(true).truncate(true).mode(mode).open(&draft).and_then(|mut file| {
            file.write_all(bytes)?;
            file.sync_all()
        });
    if written.is_err() {
        // On a full disk, give back the room that the draft took.
        let _ = fs::remove_file(&draft);
        return written;
    }
    // Power fails here: the old file stands, and the next call overwrites the draft.
    fs::rename(&draft, path).inspect_err(|_| _ = fs::remove_file(&draft))?;
    sync_parent(path)
}

/// Removes a file for good, and says whether it was there. An error names the path.
pub fn remove(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        removed => removed.and_then(|()| sync_parent(path)).map(|()| true).map_err(|e| naming("remove", path, &e)),
    }
}

/// Makes a directory that only its owner can enter, unless it is there.
pub fn create_directory(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| sync_parent(path));
    made.map_err(|error| naming("create", path, &error))
}

/// Makes the creation, renaming or removal of `path` survive a power failure.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))?.sync_all()
}

/// Something stored as a JSON object with a `format` number. Fields may be added, with defaults, within a format.
pub trait Stored: Serialize + DeserializeOwned {
    const FORMAT: u32;

    fn to_json(&self) -> io::Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Marked<'a, T> {
            format: u32,
            #[serde(flatten)]
            value: &'a T,
        }
        Ok(serde_json::to_vec(&Marked { format: Self::FORMAT, value: self })?)
    }

    fn from_json(json: &[u8]) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Mark {
            format: u32,
        }
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        let damaged = |error: serde_json::Error| invalid(format!("it is damaged: {error}"));
        match serde_json::from_slice::<Mark>(json).map_err(damaged)?.format {
            format if format == Self::FORMAT => serde_json::from_slice(json).map_err(damaged),
            format => {
                let origin = if format > Self::FORMAT { ", from a newer Muster" } else { "" };
                Err(invalid(format!("it has format {format}{origin}, and this build reads format {}", Self::FORMAT)))
            }
        }
    }

    /// `None` only if there is no such file. An error names the path.
    fn load(path: &Path) -> io::Result<Option<Self>> {
        match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.and_then(|json| Self::from_json(&json)).map(Some).map_err(|e| naming("read", path, &e)),
        }
    }

    /// Writes a file that only its owner can read. An error names the path.
    fn save(&self, path: &Path) -> io::Result<()> {
        replace(path, &self.to_json()?, 0o600).map_err(|error| naming("write", path, &error))
    }
}

fn naming(action: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}

/// For `#[serde(with = "...")]`: bytes as Base64 text.
pub mod base64_bytes {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        text: String,
    }

    impl Stored for Note {
        const FORMAT: u32 = 1;
    }

    #[test]
    fn only_a_missing_file_is_absent() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("note.json");
        assert_eq!(Note::load(&path).unwrap(), None);
        Note { text: "a".into() }.save(&path).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), r#"{"format":1,"text":"a"}"#);
        assert_eq!(Note::load(&path).unwrap(), Some(Note { text: "a".into() }));

        for (json, cause) in [(r#"{"format":2,"text":"a"}"#, "format 2"), ("", "damaged")] {
            fs::write(&path, json).unwrap();
            let error = Note::load(&path).unwrap_err().to_string();
            assert!(error.contains("note.json") && error.contains(cause), "{error}");
        }
    }
}
