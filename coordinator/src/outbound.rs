//! What the coordinator's requests to clouds and webhooks have in common.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use muster_shared::transport;
use reqwest::Url;

/// Whether a name or address, with or without brackets, means the machine that uses it.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

/// Whether others on the network could read a request to this URL.
pub fn is_exposed(url: &Url) -> bool {
    url.scheme() == "http" && !url.host_str().is_some_and(is_loopback)
}

/// A client for this URL's host that repeats no request, and takes no credentials on to another host.
pub fn client(url: &Url) -> Result<reqwest::Client, String> {
    // It fails only if a provider is installed already.
    let _ = Arc::unwrap_or_clone(transport::crypto()).install_default();
    let mut client = reqwest::Client::builder()
        .user_agent(concat!("muster/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(Duration::from_secs(10))
        .pool_idle_timeout(Duration::from_secs(20));
    // A proxy would read the credentials of a plain request.
    if url.scheme() == "http" || url.host_str().is_some_and(is_loopback) {
        client = client.no_proxy();
    }
    if url.scheme() == "http" {
        client = client.tls_certs_only([]);
    }
    client.build().map_err(explain)
}

/// With its causes, and without the URL.
pub fn explain(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}
