//! Filters that write a value as one literal of another language.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::{invalid, lines};

const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Language {
    /// What is written as JSON is also YAML, of version 1.1 and of 1.2.
    Json,
    Toml,
}

pub fn add_filters(environment: &mut Environment<'_>) {
    let json = |state: &State, value: &Value, indent: Option<usize>, options: Kwargs| {
        let indent = indent.or(options.get("indent")?).map(|indent| indent.min(16));
        options.assert_all_used()?;
        literal(state, value, Language::Json, indent)
    };
    environment.add_filter("json", json);
    environment.add_filter("tojson", json);
    environment.add_filter("yaml", |state: &State, value: &Value| literal(state, value, Language::Json, None));
    environment.add_filter("toml", |state: &State, value: &Value| literal(state, value, Language::Toml, None));
    environment.add_filter("shell", shell);
}

/// One word, or one for each item of a list. A line break has no spelling in a POSIX shell but itself.
fn shell(state: &State, value: &Value) -> Result<String, Error> {
    let word = |value: &Value| match value.kind() {
        ValueKind::String | ValueKind::Number | ValueKind::Bool => {
            let text = if value.kind() == ValueKind::Bool { value.is_true().to_string() } else { value.to_string() };
            state.consume_fuel(1 + text.len() as u64 / 16)?;
            match text.contains('\0') {
                true => Err(invalid("a shell cannot take a NUL character")),
                false => Ok(format!("'{}'", text.replace('\'', r"'\''"))),
            }
        }
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        other => Err(invalid(format!("`shell` takes text, a number or a list of those, and this is of type {other}"))),
    };
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            Ok(value.try_iter()?.map(|item| word(&item)).collect::<Result<Vec<_>, _>>()?.join(" "))
        }
        _ => word(value),
    }
}

fn literal(state: &State, value: &Value, language: Language, indent: Option<usize>) -> Result<String, Error> {
    let mut writer = Writer { state, language, indent, text: String::new() };
    writer.value(value, 0).map(|()| writer.text)
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    language: Language,
    indent: Option<usize>,
    text: String,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.state.consume_fuel(2 + depth as u64)?;
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("this value is nested too deeply")),
            ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
            ValueKind::None if self.language == Language::Json => self.text.push_str("null"),
            ValueKind::Bool => self.text.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.text.push_str(&value.to_string()),
            ValueKind::Number => self.float(f64::try_from(value.clone())?)?,
            ValueKind::String => self.string(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable => self.items(value, false, depth)?,
            ValueKind::Map => self.items(value, true, depth)?,
            other => return Err(invalid(format!("a value of type {other} cannot be written in this language"))),
        }
        Ok(())
    }

    fn float(&mut self, number: f64) -> Result<(), Error> {
        if !number.is_finite() {
            return Err(invalid("this number is not finite"));
        }
        // YAML 1.1 takes 1e20 for text, so there is never an exponent.
        let digits = number.to_string();
        self.text.extend([digits.as_str(), if digits.contains('.') { "" } else { ".0" }]);
        Ok(())
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(text.len() as u64 / 8)?;
        self.text.push('"');
        for c in lines::thaw(text).chars() {
            match c {
                '"' | '\\' => self.text.extend(['\\', c]),
                '\n' => self.text.push_str("\\n"),
                _ if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}') => {
                    let _ = write!(self.text, "\\u{:04x}", c as u32);
                }
                _ => self.text.push(c),
            }
        }
        self.text.push('"');
        Ok(())
    }

    fn items(&mut self, value: &Value, is_map: bool, depth: usize) -> Result<(), Error> {
        self.text.push(if is_map { '{' } else { '[' });
        let mut any = false;
        for item in value.try_iter()? {
            if std::mem::replace(&mut any, true) {
                self.text.push_str(if self.indent.is_some() { "," } else { ", " });
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string())?;
                self.text.push_str(if self.language == Language::Toml { " = " } else { ": " });
            }
            self.value(&if is_map { value.get_item(&item)? } else { item }, depth + 1)?;
        }
        if any {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.extend(["\n", &" ".repeat(indent * depth)]);
        }
    }
}
