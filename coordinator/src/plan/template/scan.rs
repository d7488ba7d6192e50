//! Finds the templates and secrets that a template names, without rendering it. Its syntax has been checked.

use crate::fleet::TemplateSecrets;

#[derive(Debug, PartialEq)]
pub(super) enum Token<'a> {
    Word(&'a str),
    /// What stands between the quotes. Text with an escape counts as computed.
    Text(&'a str),
    Sign(char),
}

pub(super) struct Tag<'a> {
    pub offset: usize,
    pub is_statement: bool,
    pub tokens: Vec<Token<'a>>,
}

/// Without the one that says what becomes of the white space beside a tag.
fn without_sign(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}

pub(super) fn tags(source: &str) -> Vec<Tag<'_>> {
    let (mut tags, mut rest) = (Vec::new(), source);
    while let Some((_, after)) = rest.split_once('{') {
        rest = match after.split_at_checked(1) {
            Some(("#", comment)) => comment.split_once("#}").map_or("", |(_, rest)| rest),
            Some((opening @ ("%" | "{"), inside)) => {
                let is_statement = opening == "%";
                let (tokens, rest) = tokens(without_sign(inside), if is_statement { "%}" } else { "}}" });
                let is_raw = is_statement && tokens == [Token::Word("raw")];
                tags.push(Tag { offset: source.len() - inside.len(), is_statement, tokens });
                let ends_raw = |at: &usize| {
                    let after = without_sign(&rest[at + 2..]).trim_ascii_start().strip_prefix("endraw");
                    after.is_some_and(|after| without_sign(after.trim_ascii_start()).starts_with("%}"))
                };
                if is_raw {
                    rest.match_indices("{%").map(|(at, _)| at).find(ends_raw).map_or("", |at| &rest[at..])
                } else {
                    rest
                }
            }
            _ => after,
        };
    }
    tags
}

/// Gives what follows the tag as well.
fn tokens<'a>(mut rest: &'a str, end: &str) -> (Vec<Token<'a>>, &'a str) {
    let (mut tokens, mut braces) = (Vec::new(), 0);
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    loop {
        rest = rest.trim_start();
        if let Some(after) = without_sign(rest).strip_prefix(end).filter(|_| braces == 0) {
            return (tokens, after);
        }
        let Some(first) = rest.chars().next() else { return (tokens, rest) };
        let (token, length) = if first == '"' || first == '\'' {
            let mut escaped = false;
            let closes = |c| {
                let was_escaped = std::mem::replace(&mut escaped, false);
                escaped = c == '\\' && !was_escaped;
                c == first && !was_escaped
            };
            let Some(length) = rest[1..].find(closes) else { return (tokens, "") };
            let text = &rest[1..=length];
            (if text.contains('\\') { Token::Sign('\\') } else { Token::Text(text) }, length + 2)
        } else if in_word(first) {
            let length = rest.find(|c| !in_word(c)).unwrap_or(rest.len());
            (Token::Word(&rest[..length]), length)
        } else {
            braces += i32::from(first == '{') - i32::from(first == '}');
            (Token::Sign(first), first.len_utf8())
        };
        tokens.push(token);
        rest = &rest[length..];
    }
}

/// An `include`, `import`, `from` or `extends`.
pub struct Reference<'a> {
    pub line: usize,
    /// The first that exists is used. Empty if the name is computed.
    pub names: Vec<&'a str>,
    pub may_be_missing: bool,
}

pub fn references(source: &str) -> Vec<Reference<'_>> {
    let statements = tags(source).into_iter().filter(|tag| tag.is_statement);
    let (mut line, mut counted) = (1, 0);
    let references = statements.filter_map(|Tag { offset, tokens, .. }| {
        let [Token::Word("include" | "import" | "from" | "extends"), rest @ ..] = &tokens[..] else { return None };
        let ends_name = |token: &Token| matches!(token, Token::Word("as" | "import" | "ignore" | "with" | "without"));
        let name = rest.split(ends_name).next()?;
        let texts = name.iter().filter(|token| !matches!(token, Token::Sign('[' | ']' | '(' | ')' | ',')));
        let names = texts.map(|token| if let Token::Text(text) = token { Some(*text) } else { None });
        // The engine joins texts that stand side by side.
        let is_joined = name.windows(2).any(|pair| matches!(pair, [Token::Text(_), Token::Text(_)]));
        line += source[std::mem::replace(&mut counted, offset)..offset].matches('\n').count();
        Some(Reference {
            line,
            names: names.collect::<Option<_>>().filter(|_| !is_joined).unwrap_or_default(),
            may_be_missing: rest.contains(&Token::Word("ignore")),
        })
    });
    references.collect()
}

pub fn note_secrets(source: &str, secrets: &mut TemplateSecrets) {
    for Tag { tokens, .. } in tags(source) {
        let is_field = |at: usize| tokens[..at].last() == Some(&Token::Sign('.'));
        for at in (0..tokens.len()).filter(|&at| tokens[at] == Token::Word("secret") && !is_field(at)) {
            match &tokens[at + 1..] {
                [Token::Sign('('), Token::Text(name), Token::Sign(')'), ..] => secrets.named.extend(name.parse()),
                _ => secrets.computed = true,
            }
        }
    }
}

/// Where a template that `parent` names is looked for: beside `parent`, then beside the fleet file.
pub fn places(name: &str, parent: &str) -> [String; 2] {
    let directory = parent.rsplit_once('/').filter(|_| !name.starts_with(['/', '~']));
    [directory.map_or_else(|| tidy(name), |(directory, _)| tidy(&format!("{directory}/{name}"))), tidy(name)]
}

/// One spelling for each path, so that templates which name each other come to an end.
pub fn tidy(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part != ".." || parts.pop_if(|last| !matches!(*last, ".." | "~")).is_none() {
            parts.push(part);
        }
    }
    format!("{}{}", if path.starts_with('/') { "/" } else { "" }, parts.join("/"))
}
