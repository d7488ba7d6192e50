//! Commands that run to their end.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::process::Command;

use serde_json::Value;

use crate::wait::{PATIENCE, poll};

/// What a command did.
#[must_use = "say what is expected of it, with ok() or fails()"]
pub struct Ran {
    command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    run_with_input(command, "")
}

#[track_caller]
pub fn run_with_input(command: &mut Command, input: impl AsRef<[u8]>) -> Ran {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    // Files, because a pipe would stay open for as long as anything that the command left running.
    let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
    stdin.write_all(input.as_ref()).and_then(|()| stdin.rewind()).unwrap();
    command.stdin(stdin).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => panic!("cannot run `{name}`: {error}; scripts/test installs what the tests need"),
    };
    let status = poll(PATIENCE * 3, || child.try_wait().unwrap());
    let _ = child.kill();
    let _ = child.wait();
    let code = status.and_then(|status| status.code());
    let ran = Ran { command: name, code, stdout: text_of(stdout), stderr: text_of(stderr) };
    assert!(status.is_some() || std::thread::panicking(), "gave up waiting for {ran}");
    ran
}

fn text_of(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Ran {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Expects success, and gives the standard output without its last newline.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.succeeded(), "expected success of {self}");
        self.stdout.trim_end_matches('\n').to_owned()
    }

    /// Expects success, and parses the standard output.
    #[track_caller]
    pub fn json(self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) if self.succeeded() => value,
            _ => panic!("expected JSON from {self}"),
        }
    }

    /// Expects this exit status.
    #[track_caller]
    pub fn fails(&self, code: i32) -> &Self {
        assert!(self.code == Some(code), "expected status {code} of {self}");
        self
    }

    /// Expects this text in either output.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "expected {text:?} from {self}");
        self
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = self.code.map_or("was killed".to_owned(), |code| format!("exited with {code}"));
        write!(f, "`{}`, which {end}:\n{}{}", self.command, self.stdout, self.stderr)
    }
}
