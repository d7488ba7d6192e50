//! What can happen to a file.

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone, Copy)]
pub enum Damage {
    Garbage,
    Truncated,
    Emptied,
    Newer,
    /// One bit of each place that has this text.
    Flipped(&'static str),
}

impl Damage {
    /// Gives what the file now holds. One that was not there is taken to have been a bare record.
    #[track_caller]
    pub fn inflict(self, path: &Path) -> Vec<u8> {
        let whole = fs::read(path).unwrap_or(br#"{"format":1}"#.to_vec());
        let mut bytes = whole.clone();
        match self {
            Self::Garbage => bytes = b"\xff\x00 garbage".repeat(1000),
            Self::Truncated => bytes.truncate(whole.len() / 2),
            Self::Emptied => bytes.clear(),
            Self::Newer => {
                bytes = String::from_utf8(bytes).unwrap().replacen(r#""format":1"#, r#""format":9"#, 1).into()
            }
            Self::Flipped(text) => {
                let places = whole.windows(text.len()).enumerate().filter(|(_, found)| *found == text.as_bytes());
                places.for_each(|(place, _)| bytes[place + text.len() - 1] ^= 1);
            }
        }
        assert!(bytes != whole, "{self:?} has not changed {}", path.display());
        fs::write(path, &bytes).unwrap();
        bytes
    }

    pub fn cause(self) -> &'static str {
        if matches!(self, Self::Newer) { "format 9, from a newer Muster" } else { "damaged" }
    }
}

/// The first file in the directory that has this text.
#[track_caller]
pub fn file_with(directory: &Path, text: &str) -> PathBuf {
    let mut files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let has_it = |path: &PathBuf| {
        let is_small = path.metadata().is_ok_and(|file| file.len() < 1 << 20);
        is_small && fs::read_to_string(path).is_ok_and(|found| found.contains(text))
    };
    files.find(has_it).unwrap_or_else(|| panic!("nothing in {} has {text:?}", directory.display()))
}
