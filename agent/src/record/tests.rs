//! What released agents have stored. Add to the files beside this one; never change what they hold.

use muster_shared::durable::Stored;
use serde_json::Value;

pub fn assert_opens_whole<T: Stored>(released: &str) {
    let rewritten = T::from_json(released.as_bytes()).unwrap().to_json().unwrap();
    assert_keeps(&serde_json::from_str(released).unwrap(), &serde_json::from_slice(&rewritten).unwrap(), "");
}

/// Fields may have been added. `path` says where in the file these values lie.
pub fn assert_keeps(released: &Value, rewritten: &Value, path: &str) {
    match (released, rewritten) {
        (Value::Object(old), Value::Object(new)) => {
            for (name, value) in old {
                let path = format!("{path}/{name}");
                assert_keeps(value, new.get(name).unwrap_or_else(|| panic!("{path} is lost")), &path);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                assert_keeps(old, new, &format!("{path}/{index}"));
            }
        }
        _ => assert_eq!(released, rewritten, "at {path}"),
    }
}
