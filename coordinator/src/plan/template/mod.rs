//! Jinja templates: strict about undefined names, bounded in time and size, and watched for what they read.

mod context;
pub mod guard;
mod lines;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod quote;
pub mod scan;
mod sieve;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior};
use muster_shared::text;

pub use context::{Inputs, Reads, Rosters};
pub use lines::without_stand_ins;
pub use sieve::Sifted;

use super::exports::RecordId;

pub const MAX_OUTPUT: usize = 16 << 20;
/// Steps of the template engine. It also charges one for each 64 bytes that it handles, so this bounds memory too.
pub const MAX_STEPS: u64 = 4_000_000;

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_recursion_limit(200);
    environment.set_debug(true);
    if let Ok(syntax) = SyntaxConfig::builder().keep_trailing_newline(true).build() {
        environment.set_syntax(syntax);
    }
    lines::add_filters(&mut environment);
    quote::add_filters(&mut environment);
    environment
}

fn invalid(why: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.to_string())
}

/// Finds syntax errors.
pub fn check(name: &str, source: &str) -> Result<(), String> {
    guard::check(name, source)?;
    environment().template_from_named_str(name, source).map(drop).map_err(|error| explain(&error, &Reads::default()))
}

fn explain(mut error: &Error, reads: &Reads) -> String {
    // An include wraps the error in the file that it names.
    while let Some(inner) = std::error::Error::source(error).and_then(|inner| inner.downcast_ref()) {
        error = inner;
    }
    let place = format!("template {} line {}", error.name().unwrap_or("?"), error.line().unwrap_or(1));
    let what = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it takes too much time or memory".to_owned(),
        // A detail may quote a value, and no mask knows a secret that filters have worked on.
        (kind, Some(detail)) if reads.secrets.is_empty() || reads.missing_secret => format!("{kind}: {detail}"),
        (kind, _) => kind.to_string(),
    };
    let line = error.template_source().and_then(|source| source.lines().nth(error.line()?.checked_sub(1)?));
    let slip = line.filter(|_| error.kind() == ErrorKind::SyntaxError).and_then(crate::fleet::typed::slip);
    let line = line.map_or(String::new(), |line| format!(", in `{}`", text::clip(line.trim(), 120)));
    let line = line + &slip.map_or(String::new(), |slip| format!("; {slip}"));
    text::one_line(&format!("{place}: {}{line}", text::clip(&what, 400)))
}

pub struct Templates(Environment<'static>);

impl Templates {
    pub fn new(sources: &BTreeMap<String, String>) -> Self {
        let (mut environment, sources) = (environment(), Arc::new(sources.clone()));
        let known = sources.clone();
        environment.set_path_join_callback(move |name, parent| {
            let [beside, from_top] = scan::places(name, parent);
            if known.contains_key(&beside) { beside } else { from_top }.into()
        });
        environment.set_loader(move |name: &str| {
            let checked = |source: &String| guard::check(name, source).map(|()| source.clone()).map_err(invalid);
            sources.get(name).map(checked).transpose()
        });
        Self(environment)
    }

    /// `only`: the exported records that it may see, if not all.
    fn attempt(&self, name: &str, inputs: &Inputs, only: Option<HashSet<RecordId>>) -> (Result<String, String>, Reads) {
        let (root, reads) = context::root(inputs.clone(), only);
        let mut output = Bounded(Vec::new());
        let template = self.0.get_template(name);
        let result = template.and_then(|template| template.render_captured_to(root, &mut output).map(drop));
        let reads = std::mem::take(&mut *reads.lock());
        let result = result.map_err(|error| match error.kind() {
            ErrorKind::WriteFailure => format!("template {name} gives more than {}", text::bytes(MAX_OUTPUT as u64)),
            _ => explain(&error, &reads),
        });
        let text = result.and_then(|()| String::from_utf8(output.0).map_err(|error| error.to_string()));
        (text.and_then(|text| lines::check(name, &text).map(|()| text)), reads)
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
