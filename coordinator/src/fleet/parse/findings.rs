//! What is wrong with a fleet file, shown with the line, the offending text and the likely fix.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use muster_shared::text;

const MOST_SHOWN: usize = 20;

#[derive(Default)]
pub struct Findings {
    errors: RefCell<Vec<Finding>>,
    warnings: RefCell<Vec<Finding>>,
}

struct Finding {
    span: Range<usize>,
    message: String,
    help: String,
}

impl Finding {
    fn new(span: Range<usize>, message: impl Display, help: impl Display) -> Self {
        Self { span, message: text::clip(&message.to_string(), 600), help: help.to_string() }
    }
}

impl Findings {
    pub fn error(&self, span: Range<usize>, message: impl Display, help: impl Display) {
        self.errors.borrow_mut().push(Finding::new(span, message, help));
    }

    pub fn warning(&self, span: Range<usize>, message: impl Display, help: impl Display) {
        self.warnings.borrow_mut().push(Finding::new(span, message, help));
    }

    /// The text of the errors, and that of the warnings. Either may be empty.
    pub fn render(&self, path: &str, source: &str) -> (String, String) {
        let render = |level: Level<'static>, findings: &RefCell<Vec<Finding>>| {
            let mut findings = findings.borrow_mut();
            findings.sort_by_key(|finding| finding.span.start);
            findings.dedup_by(|a, b| a.span == b.span && a.message == b.message);
            let mut shown: Vec<_> =
                findings.iter().take(MOST_SHOWN).map(|f| show(level.clone(), f, path, source)).collect();
            if findings.len() > MOST_SHOWN {
                shown.push(format!("... and {} more", findings.len() - MOST_SHOWN));
            }
            shown.join("\n\n")
        };
        (render(Level::ERROR, &self.errors), render(Level::WARNING, &self.warnings))
    }
}

fn show(level: Level<'static>, finding: &Finding, path: &str, source: &str) -> String {
    let start = source.floor_char_boundary(finding.span.start);
    let end_of_line = source[start..].find('\n').map_or(source.len(), |length| start + length);
    let span = start..source.ceil_char_boundary(finding.span.end.clamp(start, end_of_line));
    let snippet = Snippet::source(source).path(path).annotation(AnnotationKind::Primary.span(span));
    let mut group = level.primary_title(&finding.message).element(snippet);
    if !finding.help.is_empty() {
        group = group.element(Level::HELP.message(&finding.help));
    }
    Renderer::plain().render(&[group])
}

/// "did you mean ...?", if one of the known words is close to the typed one.
pub fn closest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    let typed = text::clip(typed, 100).to_lowercase().replace('-', "_");
    let scored = known.map(|word| (strsim::damerau_levenshtein(&typed, &word.to_lowercase().replace('-', "_")), word));
    let (distance, word) = scored.min()?;
    (distance <= (word.len() / 3).max(1)).then(|| format!("did you mean `{word}`?"))
}
