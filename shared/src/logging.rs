//! How both programs log.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Logs to the journal when standard error leads there anyway, else to standard error.
///
/// `MUSTER_LOG` takes a level such as `debug`, or levels by module such as `info,quinn=trace`.
pub fn start_logging() {
    let usual = Targets::new().with_default(LevelFilter::ERROR).with_target("muster", LevelFilter::INFO);
    let filter = std::env::var("MUSTER_LOG").ok().and_then(|text| text.parse().ok()).unwrap_or(usual);
    let journal = stderr_is_journal().then(tracing_journald::layer).and_then(Result::ok);
    let stderr =
        journal.is_none().then(|| tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr));
    // A second call in one process keeps the first subscriber.
    let _ = tracing_subscriber::registry().with(filter).with(journal).with(stderr).try_init();
}

/// The variable alone is not enough: every descendant of a service inherits it.
fn stderr_is_journal() -> bool {
    let stderr = std::io::stderr().as_fd().try_clone_to_owned().and_then(|fd| std::fs::File::from(fd).metadata());
    stderr.is_ok_and(|file| std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", file.dev(), file.ino())))
}
