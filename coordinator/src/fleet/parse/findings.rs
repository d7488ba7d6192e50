//! What is wrong with a fleet file, shown with the line, the offending text and the likely fix.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use muster_shared::text;

const MOST_SHOWN: usize = 20;
/// Further findings are only counted.
const MOST_KEPT: usize = 1000;
/// Each compares a word with every known one.
const MOST_SUGGESTIONS: usize = 50;

#[derive(Default)]
pub struct Findings {
    errors: RefCell<List>,
    warnings: RefCell<List>,
    suggestions: Cell<usize>,
    secrets: RefCell<Vec<Range<usize>>>,
}

#[derive(Default)]
struct List {
    kept: Vec<Finding>,
    dropped: usize,
}

struct Finding {
    span: Range<usize>,
    message: String,
    help: String,
}

impl List {
    fn add(&mut self, span: Range<usize>, message: impl Display, help: impl Display) {
        if self.kept.len() == MOST_KEPT {
            self.dropped += 1;
        } else {
            let [message, help] = [message.to_string(), help.to_string()].map(|text| text::clip(&text, 600));
            self.kept.push(Finding { span, message, help });
        }
    }

    fn render(&mut self, level: &Level<'static>, path: &str, source: &str) -> String {
        self.kept.sort_by_key(|finding| finding.span.start);
        self.kept.dedup_by(|a, b| a.span == b.span && a.message == b.message);
        let first = self.kept.iter().take(MOST_SHOWN);
        let mut shown: Vec<_> = first.map(|finding| show(level.clone(), finding, path, source)).collect();
        if let more @ 1.. = self.kept.len() + self.dropped - shown.len() {
            shown.push(format!("... and {more} more"));
        }
        text::printable(&shown.join("\n\n"))
    }
}

impl Findings {
    pub fn error(&self, span: Range<usize>, message: impl Display, help: impl Display) {
        self.errors.borrow_mut().add(span, message, help);
    }

    pub fn warning(&self, span: Range<usize>, message: impl Display, help: impl Display) {
        self.warnings.borrow_mut().add(span, message, help);
    }

    /// No finding shows what stands here, since warnings end up in the logs of pipelines.
    pub fn conceal(&self, span: Range<usize>) {
        self.secrets.borrow_mut().push(span);
    }

    /// Each byte keeps its place, and each line its number.
    fn concealed<'s>(&self, source: &'s str) -> Cow<'s, str> {
        let mut shown = Cow::Borrowed(source);
        for span in self.secrets.borrow().iter() {
            let Some(secret) = source.get(span.clone()) else { continue };
            let stars: String = secret.bytes().map(|byte| if byte == b'\n' { '\n' } else { '*' }).collect();
            shown.to_mut().replace_range(span.clone(), &stars);
        }
        shown
    }

    /// The text of the errors, and that of the warnings. Either may be empty.
    pub fn render(&self, path: &str, source: &str) -> (String, String) {
        let source = &*self.concealed(source);
        let errors = self.errors.borrow_mut().render(&Level::ERROR, path, source);
        (errors, self.warnings.borrow_mut().render(&Level::WARNING, path, source))
    }

    /// "did you mean ...?", if one of the known words is close to the typed one.
    pub fn closest<'a>(&self, typed: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
        if self.suggestions.replace(self.suggestions.get() + 1) >= MOST_SUGGESTIONS {
            return None;
        }
        let fold = |word: &str| word.to_lowercase().replace('-', "_");
        let typed = fold(&text::clip(typed, 100));
        let (distance, word) = known.map(|word| (strsim::damerau_levenshtein(&typed, &fold(word)), word)).min()?;
        (distance <= (word.len() / 3).max(1)).then(|| format!("did you mean `{word}`?"))
    }
}

fn show(level: Level<'static>, finding: &Finding, path: &str, source: &str) -> String {
    // The renderer takes time and memory for all that it is given, and a generated file may be one line.
    const AROUND: usize = 2000;
    let start = source.floor_char_boundary(finding.span.start);
    let from = source[..start].rfind('\n').map_or(0, |newline| newline + 1);
    let from = from.max(source.floor_char_boundary(start.saturating_sub(AROUND)));
    let rest = &source[start..source.floor_char_boundary(start + AROUND)];
    let until = start + rest.find('\n').unwrap_or(rest.len());
    let end = source.ceil_char_boundary(finding.span.end.clamp(start, until));
    let number = source[..from].matches('\n').count() + 1;
    let snippet = Snippet::source(&source[from..until]).line_start(number).path(path);
    let snippet = snippet.annotation(AnnotationKind::Primary.span(start - from..end - from));
    let mut group = level.primary_title(&finding.message).element(snippet);
    if !finding.help.is_empty() {
        group = group.element(Level::HELP.message(&finding.help));
    }
    Renderer::plain().render(&[group])
}
