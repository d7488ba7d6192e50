//! The only place that names bincode.

use bincode::config::{Config, standard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::MAX_FRAME;

fn config() -> impl Config {
    // The limit counts each integer at its full width, so it must exceed the size of the frame.
    standard().with_limit::<{ MAX_FRAME * 8 }>()
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>, String> {
    bincode::serde::encode_to_vec(value, config()).map_err(|error| error.to_string())
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    // The borrowing decoder checks a claimed length against the input before it allocates.
    let decoded = bincode::serde::borrow_decode_from_slice(bytes, config());
    match decoded.map_err(|error| error.to_string())? {
        (value, used) if used == bytes.len() => Ok(value),
        _ => Err("it has bytes left over".to_owned()),
    }
}
