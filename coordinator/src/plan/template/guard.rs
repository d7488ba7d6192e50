//! Refuses a template on which the engine would overflow the stack, or panic.
//!
//! It limits blocks and brackets, but recurses with no limit for each operator in a chain and each `elif`.

use super::scan::{Tag, Token, tags};

pub const MAX_CHAIN: usize = 300;

/// Within one pair of brackets.
#[derive(Default)]
struct Level {
    /// Since the last comma: the operators, and the deepest pair of brackets.
    operators: usize,
    inner: usize,
    /// Before the last comma.
    deepest: usize,
}

impl Level {
    fn depth(&self) -> usize {
        self.deepest.max(self.operators + self.inner)
    }
}

/// At least the depth of the tag's syntax tree, or more than [`MAX_CHAIN`].
fn depth(tokens: &[Token<'_>]) -> usize {
    let (mut level, mut outer) = (Level::default(), Vec::new());
    for token in tokens {
        match token {
            _ if outer.len() > MAX_CHAIN => return outer.len(),
            Token::Sign('(' | '[' | '{') => outer.push(std::mem::take(&mut level)),
            Token::Sign(')' | ']' | '}') => {
                let inner = level.depth();
                level = outer.pop().unwrap_or(level);
                (level.operators, level.inner) = (level.operators + 1, level.inner.max(inner));
            }
            Token::Sign(',') => level = Level { deepest: level.depth(), ..Level::default() },
            Token::Sign(_) | Token::Word("not" | "and" | "or" | "if" | "in" | "is") => level.operators += 1,
            Token::Word(_) | Token::Text(_) => {}
        }
    }
    level.depth() + outer.iter().map(Level::depth).sum::<usize>()
}

/// After `as`, the engine parses any expression, and then panics unless it is a name.
fn imports_as_a_name(tokens: &[Token<'_>]) -> bool {
    let Some(at) = tokens.iter().position(|token| *token == Token::Word("as")) else { return false };
    let is_literal = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_digit())
            || ["true", "false", "none", "True", "False", "None"].contains(&word)
    };
    match tokens[at + 1..] {
        [Token::Word(name)] | [Token::Word(name), Token::Word("with" | "without"), Token::Word("context")] => {
            !is_literal(name)
        }
        _ => false,
    }
}

pub fn check(name: &str, source: &str) -> Result<(), String> {
    // For each open `if`, the branches that were open before it.
    let (mut open, mut branches) = (Vec::new(), 0);
    for Tag { offset, is_statement, tokens } in tags(source) {
        let fail =
            |why: &str| Err(format!("template {name} line {}: {why}", source[..offset].matches('\n').count() + 1));
        match tokens.first().filter(|_| is_statement) {
            Some(Token::Word("if")) => open.push(branches),
            Some(Token::Word("elif")) => branches += 1,
            Some(Token::Word("endif")) => branches = open.pop().unwrap_or(branches),
            Some(Token::Word("import")) if !imports_as_a_name(&tokens) => {
                return fail("write {% import \"FILE\" as name %}, with a plain name and no quotes around it");
            }
            _ => {}
        }
        if branches + depth(&tokens) > MAX_CHAIN {
            return fail(&format!(
                "it chains or nests more than {MAX_CHAIN} operators, brackets and `elif` \
                 branches; look the value up in `vars` instead"
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::MAX_CHAIN;
    use crate::plan::template::{check, environment};

    #[test]
    fn a_module_is_imported_as_a_name_and_as_nothing_else() {
        for (name, is_good) in
            [("m", true), ("m with context", true), ("'m'", false), ("m % n", false), ("none", false)]
        {
            let outcome = check("t", &format!("{{% import 'a' as {name} %}}"));
            assert_eq!(outcome.map_err(|why| why.contains("plain name")), if is_good { Ok(()) } else { Err(true) });
        }
    }

    /// A test's stack is as small as that of the coordinator's threads.
    #[test]
    fn a_chain_is_rendered_up_to_the_limit_and_refused_past_it() {
        for (front, link, back, output) in [
            ("{{ a", " * a", " }}", "1"),
            ("{{ a", " | int", " }}", "1"),
            ("{{ a", " and a", " }}", "1"),
            ("{{ ", "- ", "0 }}", "0"),
            ("{{ ", "a if a else ", "a }}", "1"),
            ("{% if a %}1", "{% elif a %}", "{% endif %}", "1"),
        ] {
            let chain = |length: usize| format!("{front}{}{back}", link.repeat(length));
            assert_eq!(check("t", &chain(MAX_CHAIN - 2).repeat(2)), Ok(()));
            let context = minijinja::Value::from_pairs([("a", 1)]);
            assert_eq!(environment().render_str(&chain(MAX_CHAIN - 2), context).unwrap(), output);
            for length in [MAX_CHAIN + 1, 50_000] {
                assert!(check("t", &chain(length)).unwrap_err().contains("line 1: it chains or nests more than 300"));
            }
        }
        assert_eq!(check("t", &format!("{{{{ [{}] }}}}", "{'a': a.b | int}, ".repeat(2000))), Ok(()));
        assert!(check("t", &format!("{{{{{}a }}}}", "-".repeat(50_000))).is_err());
        assert!(check("t", &format!("{{% for {} in a %}}", "(".repeat(50_000))).is_err());
    }
}
