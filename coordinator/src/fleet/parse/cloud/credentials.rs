//! An account's token, or IBM Cloud's `clouds.yaml`.

use serde_json::Value;
use serde_saphyr::Error;

use super::{Cloud, Item, Sources};
use crate::fleet::{SecretRef, typed};

pub fn credentials(item: &Item<'_>, cloud: Cloud, sources: &mut Sources) -> Option<SecretRef> {
    let is_word = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic());
    sources.secret_from(item, |text| {
        let is_pair = is_word(text.trim()) && text.contains(':') && !text.contains('{');
        let credentials = match cloud {
            Cloud::Ibm if !is_pair => {
                clouds_yaml(text).map_or_else(|why| item.fail(why, "it needs `userName` and `apiKey`"), Some)?
            }
            _ => text.trim().to_owned(),
        };
        let help = typed::slip(&credentials).unwrap_or_default();
        let checked = Some(credentials).filter(|credentials| is_word(credentials));
        checked.or_else(|| item.fail("the credentials in this file are not one word of plain characters", help))
    })
}

/// `USER:KEY`. No message quotes the file.
pub fn clouds_yaml(text: &str) -> Result<String, String> {
    fn accounts<'a>(value: &'a Value, found: &mut Vec<&'a serde_json::Map<String, Value>>) {
        let Some(fields) = value.as_object() else { return };
        if fields.keys().any(|key| spells(key, "apikey")) {
            found.push(fields);
        }
        fields.values().for_each(|value| accounts(value, found));
    }
    fn spells(key: &str, word: &str) -> bool {
        key.trim().replace(['_', '-'], "").eq_ignore_ascii_case(word)
    }
    let slip = |line: &str| typed::slip(line).filter(|_| !line.trim_start().starts_with('#'));
    // YAML takes these for part of a key or a value, or blames another line.
    for (number, line) in (1..).zip(text.lines()) {
        let key: String = line.chars().take_while(|c| *c != ':').filter(char::is_ascii_alphabetic).collect();
        let is_field = spells(&key, "apikey") || spells(&key, "username");
        let comment = [" #", "\t#"].into_iter().filter_map(|start| line.find(start)).min();
        if let Some(slip) = slip(&line[..comment.unwrap_or(line.len())]).filter(|_| is_field) {
            return Err(format!("line {number} of this file cannot be right: {slip}"));
        }
    }
    let root: Value = serde_saphyr::from_str(text).map_err(|error| {
        let number = error.location().map_or(1, |at| at.line() as usize);
        if let Some(tabbed) = text.lines().position(|line| line.trim_start_matches(' ').starts_with('\t')) {
            return format!("line {} of this file is not valid YAML: indent with spaces, not tabs", tabbed + 1);
        }
        let line = text.lines().nth(number.saturating_sub(1)).unwrap_or_default();
        let cause = match error.without_snippet() {
            Error::DuplicateMappingKey { .. } => "it repeats a key",
            Error::MultipleDocuments { .. } => "a second document begins",
            Error::Budget { .. } | Error::AliasError { .. } | Error::AliasReplayLimitExceeded { .. } => {
                "it nests too deeply, or its aliases expand too far"
            }
            Error::ExternalMessage { msg, .. } if msg.contains("recursion limit") => "it nests too deeply",
            _ => slip(line).unwrap_or("look at its quotes, colons and nesting"),
        };
        format!("line {number} of this file is not valid YAML: {cause}")
    })?;
    let mut found = Vec::new();
    accounts(&root, &mut found);
    if found.len() > 1 {
        return Err(format!("this file holds {} accounts, and must hold one", found.len()));
    }
    let field = |name: &str| match found.iter().copied().flatten().find(|(key, _)| spells(key, name)) {
        Some((_, Value::String(text))) if !text.trim().is_empty() => Ok(text.trim()),
        Some((_, Value::Number(_) | Value::Bool(_))) => Err(format!("`{name}` in this file must be in quotes")),
        _ => Err(format!("this file has no `{name}`")),
    };
    let key = field("apiKey")?;
    Ok(format!("{}:{key}", field("userName")?))
}
