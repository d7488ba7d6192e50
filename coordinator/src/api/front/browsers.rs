//! Keeps other sites that are open in the operator's browser away.
//!
//! They could do little anyway: a browser adds no token by itself, since there are no cookies, and no answer has a
//! CORS header.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::api::Failure;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// On every answer that has no value of its own.
const HEADERS: [(&str, &str); 7] = [
    ("content-security-policy", POLICY),
    ("x-frame-options", "DENY"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// The names that a request may be for. A site can point its own name at loopback, and so become the same origin.
#[derive(Clone)]
pub enum Hosts {
    /// Over TLS, where the certificate does not fit such a name.
    Any,
    /// Beside `localhost` and IP addresses.
    Only(Arc<[String]>),
}

impl Hosts {
    fn include(&self, authority: &str) -> bool {
        let Self::Only(names) = self else { return true };
        let Ok(authority) = authority.parse::<Authority>() else { return false };
        let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
        host == "localhost" || host.parse::<IpAddr>().is_ok() || names.contains(&host)
    }
}

fn check(hosts: &Hosts, method: &Method, headers: &HeaderMap) -> Result<(), Failure> {
    let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    if header("host").is_some_and(|host| !hosts.include(host)) {
        let why = "this coordinator does not go by that name; `muster serve --http-name` adds one";
        return Err(Failure(StatusCode::MISDIRECTED_REQUEST, why.into()));
    }
    // The scheme is another behind a proxy that ends TLS.
    let is_own = |origin: &str| {
        origin.split_once("://").zip(header("host")).is_some_and(|((_, from), to)| from.eq_ignore_ascii_case(to))
    };
    let follows_link = method == Method::GET && header("sec-fetch-dest") == Some("document");
    let is_from_elsewhere = header("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none"));
    if header("origin").is_some_and(|origin| !is_own(origin)) || (is_from_elsewhere && !follows_link) {
        return Err(Failure(StatusCode::FORBIDDEN, "requests from other sites are refused".into()));
    }
    Ok(())
}

pub async fn guard(State(hosts): State<Hosts>, request: Request, next: Next) -> Response {
    let verdict = check(&hosts, request.method(), request.headers());
    let mut response = match verdict {
        Ok(()) => next.run(request).await,
        Err(failure) => failure.instead_of(request.into_body()).await,
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
