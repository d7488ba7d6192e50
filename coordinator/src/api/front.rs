//! The port that `--http` opens. Each coordinator has its own, whether or not it leads.
//!
//! It serves the dashboard's files and `/healthz` by itself. Every other request goes to the leader, as from a
//! [`Peer::Http`], but only with a token that this fleet has made: a stranger costs the engine nothing.

mod browsers;
mod connections;
mod tls;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router, middleware};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use self::browsers::Hosts;
use self::connections::Place;
use self::tls::Certificates;
use super::callers::{Incoming, Peer};
use super::{Failure, access, failure, health};
use crate::daemon::Site;

#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "front")]
pub struct Options {
    /// Serve the dashboard, the API and metrics on this address: over TLS, unless it is loopback
    #[arg(long, value_name = "ADDR", env = "MUSTER_HTTP", value_parser = address)]
    pub http: Option<SocketAddr>,
    /// A further DNS name or IP address by which it is reached; may be repeated
    #[arg(long, value_name = "HOST", env = "MUSTER_HTTP_NAME", value_delimiter = ',', requires = "http")]
    #[arg(value_parser = host)]
    pub http_name: Vec<String>,
    /// Show the certificate chain in this PEM file, which is read anew when it changes [default: one from the fleet's CA]
    #[arg(long, value_name = "FILE", env = "MUSTER_TLS_CERT_FILE", requires_all = ["http", "tls_key_file"])]
    pub tls_cert_file: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", env = "MUSTER_TLS_KEY_FILE", requires = "tls_cert_file")]
    pub tls_key_file: Option<PathBuf>,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.strip_prefix("localhost:").map_or(text.to_owned(), |port| format!("127.0.0.1:{port}"));
    text.parse().map_err(|_| "write an IP address and a port, like 127.0.0.1:7448, 0.0.0.0:7448 or [::]:7448")
}

fn host(text: &str) -> Result<String, &'static str> {
    let host = text.trim().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    let is_valid = rustls::pki_types::ServerName::try_from(host.as_str()).is_ok();
    is_valid.then_some(host).ok_or("write a DNS name or an IP address, with no scheme and no port")
}

struct Relay {
    site: Arc<Site>,
    hand_over: Box<dyn Fn(Incoming) + Send + Sync>,
}

/// Does nothing without `--http`. `hand_over` takes a connection to the leader's API.
pub async fn open(
    options: &Options,
    site: &Arc<Site>,
    hand_over: impl Fn(Incoming) + Send + Sync + 'static,
) -> Result<()> {
    let Some(address) = options.http else { return Ok(()) };
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on TCP {address} (--http chooses another)"))?;
    let bound = listener.local_addr()?;
    let certificates = Certificates::choose(options, site, bound)?;
    let (scheme, hosts) = match certificates {
        Some(_) => ("https", Hosts::Any),
        None => ("http", Hosts::Only(options.http_name.clone().into())),
    };
    let router = router(Relay { site: site.clone(), hand_over: Box::new(hand_over) }, hosts);
    tracing::info!("the dashboard and the API are on {scheme}://{bound}");
    tokio::spawn(connections::serve(listener, certificates, router));
    Ok(())
}

fn router(relay: Relay, hosts: Hosts) -> Router {
    let open = health::routes().into_iter();
    let open = open.fold(Router::<Arc<Site>>::new(), |router, route| router.route(route.about.path, route.handler));
    let open: Router = open.with_state(relay.site.clone());
    let relayed: Router = Router::new().fallback(pass_on).with_state(Arc::new(relay));
    relayed
        .merge(open)
        .merge(crate::web::routes())
        .layer(middleware::map_response(failure::as_json))
        .layer(middleware::from_fn_with_state(hosts, browsers::guard))
}

async fn pass_on(State(relay): State<Arc<Relay>>, Extension(place): Extension<Place>, request: Request) -> Response {
    let token = access::presented(request.headers(), &relay.site.vault);
    if let Err(failure) = token.and_then(|token| place.promote(token)) {
        return failure.instead_of(request.into_body()).await;
    }
    ask_leader(&relay, request).await.unwrap_or_else(|_| {
        let why = "the coordinator that leads went away; `muster status` says more, and whether a change was made";
        Failure(StatusCode::SERVICE_UNAVAILABLE, why.into()).into_response()
    })
}

/// On a connection for this request alone, which ends as soon as nobody waits for its answer.
async fn ask_leader(relay: &Relay, mut request: Request) -> hyper::Result<Response> {
    let (near, far) = tokio::io::duplex(256 << 10);
    (relay.hand_over)(Incoming { io: Box::new(far), peer: Peer::Http { relayed_by: None } });
    let (mut sender, connection) = hyper::client::conn::http1::handshake::<_, Body>(TokioIo::new(near)).await?;
    tokio::spawn(connection);
    request.headers_mut().remove(header::EXPECT);
    let mut response = sender.send_request(request).await?;
    response.headers_mut().remove(header::TRANSFER_ENCODING);
    if response.status().is_client_error() {
        // Its token may be a revoked one, which must not keep a place.
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response.map(Body::new))
}
