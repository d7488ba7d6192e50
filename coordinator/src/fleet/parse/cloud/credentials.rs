//! An account's token, or IBM Cloud's `clouds.yaml`.

use serde_json::Value;

use super::{Cloud, Item, Sources};
use crate::fleet::SecretRef;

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
        let checked = Some(credentials).filter(|credentials| is_word(credentials));
        checked.or_else(|| item.fail("the credentials in this file are not one word of plain characters", ""))
    })
}

/// `USER:KEY`. No message quotes the file.
fn clouds_yaml(text: &str) -> Result<String, String> {
    fn accounts<'a>(value: &'a Value, found: &mut Vec<&'a serde_json::Map<String, Value>>) {
        let Some(fields) = value.as_object() else { return };
        if fields.keys().any(|key| spells(key, "apikey")) {
            found.push(fields);
        }
        fields.values().for_each(|value| accounts(value, found));
    }
    fn spells(key: &str, word: &str) -> bool {
        key.replace(['_', '-'], "").eq_ignore_ascii_case(word)
    }
    let root: Value = serde_saphyr::from_str(text).map_err(|error| match error.location() {
        Some(at) => format!("line {} of this file is not valid YAML, or repeats a key", at.line()),
        None => "this file is not valid YAML".to_owned(),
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
