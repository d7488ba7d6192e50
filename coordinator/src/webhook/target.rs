//! A webhook's secrets, from text to what a request is made with. No error quotes them.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use reqwest::Url;
use reqwest::header::HeaderValue;
use ring::hmac;

fn trimmed(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

pub fn url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(trimmed(text)).ok().filter(|_| !trimmed(text).contains(char::is_whitespace));
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or("a webhook's URL must begin with https:// or http://, name a host, and hold no space")
}

/// The value of `Authorization`.
pub fn bearer(text: &str) -> Result<HeaderValue, &'static str> {
    let token = Some(trimmed(text)).filter(|token| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic()));
    let value = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
    let mut value = value.ok_or("a webhook's token must be one word of plain characters")?;
    value.set_sensitive(true);
    Ok(value)
}

/// `whsec_` and Base64, as Standard Webhooks writes a key; or any other text, which is the key itself.
pub fn signing_key(text: &str) -> Result<hmac::Key, &'static str> {
    let key = match trimmed(text).strip_prefix("whsec_") {
        Some(encoded) => BASE64_STANDARD_NO_PAD
            .decode(encoded.trim_end_matches('='))
            .map_err(|_| "a signing key that begins with whsec_ must go on in Base64")?,
        None => trimmed(text).into(),
    };
    if key.is_empty() { Err("a signing key cannot be empty") } else { Ok(hmac::Key::new(hmac::HMAC_SHA256, &key)) }
}

/// The value of `webhook-signature`.
pub fn signature(key: &hmac::Key, id: &str, timestamp: i64, body: &str) -> String {
    format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(key, format!("{id}.{timestamp}.{body}").as_bytes())))
}
