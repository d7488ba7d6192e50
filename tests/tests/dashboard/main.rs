//! The dashboard in real Chromium, and the stream that feeds it, against real binaries.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod browser;
mod by_hand;
mod connection;
mod large_fleet;
mod page;
mod puppet;
mod stream;

/// It goes through no proxy, whatever the environment says.
fn http_client() -> (tokio::runtime::Runtime, reqwest::Client) {
    let _ = std::sync::Arc::unwrap_or_clone(muster_shared::transport::crypto()).install_default();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    (runtime, reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(muster_tests::PATIENCE).build().unwrap())
}
