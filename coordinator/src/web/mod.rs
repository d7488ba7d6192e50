//! The dashboard's files, which are part of the binary. They hold nothing of the fleet, and need no token.

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;

/// Trusted types make the browser refuse every way of turning a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! assets {
    ($($name:literal),*) => {
        &[$((concat!("/assets/", $name), include_str!(concat!("assets/", $name)))),*]
    };
}

const ASSETS: &[(&str, &str)] = assets!(
    "base.css",
    "cells.js",
    "chart.js",
    "client.js",
    "connection.js",
    "dom.js",
    "events.js",
    "filters.js",
    "fleet.js",
    "format.js",
    "frame.js",
    "icon.svg",
    "lookup.js",
    "main.js",
    "map.js",
    "node.js",
    "overview.js",
    "parts.js",
    "redraw.js",
    "rollout.js",
    "route.js",
    "settings.js",
    "states.js",
    "table.js",
    "views.css",
    "vips.js"
);

pub fn routes() -> Router {
    let files = ASSETS.iter().copied().chain([("/", include_str!("index.html"))]);
    files.fold(Router::new(), |router, (path, content)| {
        let headers = [(CONTENT_TYPE, media_type(path)), (CONTENT_SECURITY_POLICY, POLICY)];
        router.route(path, get(move || std::future::ready((headers.clone(), content))))
    })
}

fn media_type(path: &str) -> &'static str {
    match path.rsplit_once('.') {
        Some((_, "js")) => "text/javascript; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "svg")) => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    }
}
