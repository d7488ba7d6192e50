//! The one place where a file that a person typed becomes text. What is delivered to nodes never passes through it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use muster_shared::text;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// UTF-8, or what a byte-order mark says, with `\n` for any line ending.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err("it holds NUL bytes, as UTF-16 with no byte-order mark does; save the file as UTF-8".to_owned());
    } else if is_damaged {
        let line = text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() + 1;
        return Err(format!("line {line} is not {}; save the file as UTF-8", encoding.name()));
    }
    let text = text.trim_start_matches('\u{feff}');
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

/// What a word processor or a web page has put into a line, and that looks right on the screen.
pub fn slip(line: &str) -> Option<&'static str> {
    if line.contains(['“', '”', '„', '‘', '’']) {
        Some("this line has curly quotes; use straight ones")
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        Some("this line has a no-break space or another special one; use an ordinary one")
    } else if line.contains(['\u{ad}', '\u{200b}', '\u{200e}', '\u{2060}', '\u{feff}']) {
        Some("this line has an invisible character; type it anew")
    } else {
        None
    }
}

pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    decode(&read(path, limit)?).map_err(io::Error::other)
}

/// Takes a pipe that has a writer, as in `<(command)`, and does not wait for one that has none.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    let too_large = || io::Error::other(format!("it is larger than {}", text::bytes(limit)));
    if file.metadata()?.len() > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    (&file).take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        Err(too_large())
    } else if bytes.is_empty() && file.metadata()?.file_type().is_fifo() {
        Err(io::Error::other("it is a pipe, and nothing was written to it"))
    } else {
        Ok(bytes)
    }
}
