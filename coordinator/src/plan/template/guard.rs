//! Refuses a template on which the engine would overflow the stack, panic, or work with no limit.
//!
//! It limits blocks and brackets, but recurses with no limit for each operator in a chain and each `elif`.

use super::scan::{Tag, Token, tags};

pub const MAX_CHAIN: usize = 300;

/// Within one pair of brackets.
#[derive(Default)]
struct Level {
    /// In this term: the operators, and the deepest pair of brackets.
    operators: usize,
    inner: usize,
    /// Since the last comma: the `and`, `or` and `if` between terms, and the deepest term before this one.
    joints: usize,
    term: usize,
    /// Before the last comma.
    deepest: usize,
}

impl Level {
    fn depth(&self) -> usize {
        self.deepest.max(self.joints + self.term.max(self.operators + self.inner))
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
            Token::Word("and" | "or" | "if") => {
                let term = level.term.max(level.operators + level.inner);
                level = Level { joints: level.joints + 1, term, deepest: level.deepest, ..Level::default() };
            }
            Token::Sign(_) | Token::Word("not" | "in" | "is") => level.operators += 1,
            Token::Word(_) | Token::Text(_) => {}
        }
    }
    level.depth() + outer.iter().map(Level::depth).sum::<usize>()
}

fn is_literal(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit()) || ["true", "false", "none", "True", "False", "None"].contains(&word)
}

fn is_name(token: Option<&Token<'_>>) -> bool {
    const KEYWORDS: [&str; 7] = ["and", "or", "not", "in", "is", "if", "else"];
    matches!(token, Some(Token::Word(word)) if !is_literal(word) && !KEYWORDS.contains(word))
}

/// The engine works out `[1] * 90000000 ~ ""` while it compiles, where no step is counted. A name on either side of the
/// `*` puts that off until they are.
fn repeats_a_constant_list(tokens: &[Token<'_>]) -> bool {
    let back = |at: usize, steps: usize| at.checked_sub(steps).and_then(|at| tokens.get(at));
    let is_star = |token: Option<&Token<'_>>| token == Some(&Token::Sign('*'));
    // For each open bracket: where it is, the names before it, and whether it holds a list.
    let (mut open, mut names) = (Vec::<(usize, usize, bool)>::new(), 0);
    for (at, token) in tokens.iter().enumerate() {
        let mut is_list = *token == Token::Sign(',');
        names += usize::from(is_name(Some(token)));
        if let Token::Sign(bracket @ ('(' | '[' | '{')) = token {
            open.push((at, names, *bracket == '['));
        } else if let Token::Sign(')' | ']' | '}') = token
            && let Some((start, names_before, holds_list)) = open.pop()
        {
            let is_applied = is_name(back(start, 1)) || matches!(back(start, 1), Some(Token::Sign(')' | ']')));
            is_list = holds_list && !is_applied && names == names_before;
            let by_constant = (is_star(back(start, 1)) && !is_name(back(start, 2)))
                || (is_star(tokens.get(at + 1)) && !is_name(tokens.get(at + 2)));
            if is_list && by_constant {
                return true;
            }
        }
        if let Some((_, _, holds_list)) = open.last_mut() {
            *holds_list |= is_list;
        }
    }
    false
}

/// After `as`, the engine parses any expression, and then panics unless it is a name.
fn imports_as_a_name(tokens: &[Token<'_>]) -> bool {
    let Some(at) = tokens.iter().position(|token| *token == Token::Word("as")) else { return false };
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
        if repeats_a_constant_list(tokens.get(usize::from(is_statement)..).unwrap_or_default()) {
            return fail("give the list a name before you repeat it: {% set one = [0] %}, then `one * 3`");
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

    #[test]
    fn a_list_is_repeated_only_where_steps_are_counted() {
        for bomb in ["[1] * 90000000 ~ ''", "0 in 9000 * 9000 * (1, 2)", "(([1] + [2]) or 1) * (9 ** 8) == 1"] {
            for tag in [format!("{{{{ {bomb} }}}}"), format!("{{% if {bomb} %}}{{% endif %}}")] {
                assert!(check("t", &tag).unwrap_err().contains("give the list a name"), "{tag}");
            }
        }
        for fine in ["a[0] * 1024", "(1 + 2) * 3", "f(1, 2) * 3", "[0] * n", "2 * ([1, 2] | max)", "'-' * 80"] {
            assert_eq!(check("t", &format!("* * {{{{ {fine} }}}}")), Ok(()), "{fine}");
        }
        let named = "{% set one = [1] %}{{ (one * 90000000) | join }}";
        assert!(check("t", named).is_ok() && environment().render_str(named, minijinja::Value::UNDEFINED).is_err());
    }

    #[test]
    fn a_term_of_a_condition_counts_once() {
        assert_eq!(check("t", &format!("{{{{ {} a }}}}", "node.name == 'a' or ".repeat(MAX_CHAIN - 5))), Ok(()));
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
