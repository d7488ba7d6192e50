//! How both programs log: to the journal, or to standard error as text or JSON.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use crate::text;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    /// One object a line, with `time`, `level`, `target` and `message`.
    Json,
    Journal,
}

impl Format {
    /// What `MUSTER_LOG_FORMAT` says, or else the journal if standard error leads there anyway.
    pub fn wanted() -> Self {
        let usual = || if stderr_is_journal() { Self::Journal } else { Self::Text };
        setting("MUSTER_LOG_FORMAT").and_then(|name| Self::named(&name)).unwrap_or_else(usual)
    }

    fn named(name: &str) -> Option<Self> {
        let all = [("text", Self::Text), ("json", Self::Json), ("journal", Self::Journal)];
        all.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, format)| format)
    }

    /// Logs to standard error. It needs no [`start_logging`], and a log that cannot be written stops nothing.
    pub fn log(self, level: Level, target: &str, message: &str) {
        let mut time = String::new();
        let _ = SystemTime.format_time(&mut Writer::new(&mut time));
        let format = if self == Self::Journal && !stderr_is_journal() { Self::Text } else { self };
        let _ = std::io::stderr().write_all(format.line(&time, level, target, message).as_bytes());
    }

    fn line(self, time: &str, level: Level, target: &str, message: &str) -> String {
        match self {
            // Further lines are indented, so that what a node says cannot pass for an entry.
            Self::Text => format!("{time} {:>5} {}\n", level.as_str(), text::printable(message).replace('\n', "\n  ")),
            Self::Json => {
                let quoted = |text: &str| text::printable_json(&serde_json::to_string(text).unwrap_or_default());
                let (level, target, message) = (level.as_str().to_ascii_lowercase(), quoted(target), quoted(message));
                format!("{{\"time\":\"{time}\",\"level\":\"{level}\",\"target\":{target},\"message\":{message}}}\n")
            }
            Self::Journal => format!("<{}>{}\n", char::from(priority(level) as u8), text::one_line(message)),
        }
    }
}

/// A setting that cannot be read is passed over with a warning: it is no reason for a node to have no agent.
pub fn start_logging(program: &str, format: Format) {
    let given = setting("MUSTER_LOG").map(|text| levels(&text));
    let journal = (format == Format::Journal).then(|| journal(program));
    let complaints = [
        (matches!(given, Some(None)), "MUSTER_LOG is ignored; write a level like debug, or info,quinn=trace"),
        (
            setting("MUSTER_LOG_FORMAT").is_some_and(|name| Format::named(&name).is_none()),
            "MUSTER_LOG_FORMAT is ignored; write text, json or journal",
        ),
        (matches!(journal, Some(None)), "the journal cannot be reached, so the log goes to standard error"),
    ];
    let journal = journal.flatten();
    let stderr = journal.is_none().then_some(Stderr(format));
    let filter = given.flatten().unwrap_or_else(usual_levels);
    // A second call in one process keeps the first subscriber.
    let _ = tracing_subscriber::registry().with(filter).with(journal).with(stderr).try_init();
    for (_, complaint) in complaints.into_iter().filter(|(applies, _)| *applies) {
        tracing::warn!("{complaint}");
    }
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.replace(char::is_whitespace, "")).filter(|text| !text.is_empty())
}

fn usual_levels() -> Targets {
    Targets::new().with_default(LevelFilter::ERROR).with_target("muster", LevelFilter::INFO)
}

/// `Targets` would take a misspelt level for a module, and silence all others.
fn levels(text: &str) -> Option<Targets> {
    let parts = || text.split(',').filter(|part| !part.is_empty());
    let start = if parts().all(|part| part.contains('=')) { usual_levels() } else { Targets::new() };
    parts().try_fold(start, |levels, part| match part.split_once('=') {
        Some((module, level)) => Some(levels.with_target(module, level.parse::<LevelFilter>().ok()?)),
        None => Some(levels.with_default(part.parse::<LevelFilter>().ok()?)),
    })
}

fn priority(level: Level) -> Priority {
    match level {
        Level::ERROR => Priority::Error,
        Level::WARN => Priority::Warning,
        Level::INFO => Priority::Informational,
        _ => Priority::Debug,
    }
}

fn journal(program: &str) -> Option<tracing_journald::Layer> {
    let [error, warn, info, debug, trace] =
        [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE].map(priority);
    let layer = tracing_journald::layer().ok()?.with_syslog_identifier(program.to_owned());
    Some(layer.with_priority_mappings(PriorityMappings { error, warn, info, debug, trace }))
}

/// The variable alone is not enough: every descendant of a service inherits it.
fn stderr_is_journal() -> bool {
    let stderr = std::io::stderr().as_fd().try_clone_to_owned().and_then(|fd| std::fs::File::from(fd).metadata());
    stderr.is_ok_and(|file| std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", file.dev(), file.ino())))
}

/// In place of tracing-subscriber's own formats, for which the agent has no room.
struct Stderr(Format);

impl<S: Subscriber> tracing_subscriber::Layer<S> for Stderr {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = Message(String::new());
        event.record(&mut message);
        self.0.log(*event.metadata().level(), event.metadata().target(), message.0.trim());
    }
}

struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_message_can_forge_an_entry_or_steer_a_terminal() {
        let message = "\"a\"\x1b[2J\u{9b}\nNOW ERROR b";
        let line = |format: Format| format.line("NOW", Level::WARN, "muster::links", message);
        assert_eq!(line(Format::Text), "NOW  WARN \"a\"\\u{1b}[2J\\u{9b}\n  NOW ERROR b\n");
        assert_eq!(line(Format::Journal), "<4>\"a\"\\u{1b}[2J\\u{9b} NOW ERROR b\n");
        assert!(!line(Format::Json).trim_end().contains(char::is_control));
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&line(Format::Json)).unwrap(),
            serde_json::json!({ "time": "NOW", "level": "warn", "target": "muster::links", "message": message })
        );
    }

    #[test]
    fn naming_one_module_or_misspelling_a_level_silences_nothing() {
        let enables = |text, module, level| levels(text).unwrap().would_enable(module, &level);
        assert!(enables("quinn=trace", "muster_agent::link", Level::INFO));
        assert!(enables("quinn=trace,", "quinn::connection", Level::TRACE));
        assert!(enables("DEBUG", "muster::links", Level::DEBUG) && !enables("warn", "muster::links", Level::INFO));
        assert!(levels("verbose").is_none() && levels("quinn=loud").is_none());
    }
}
