//! The command line's side of the API.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_shared::blob::{Blob, Hash};
use reqwest::{Method, RequestBuilder, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::SUDO_USER_HEADER;
use crate::api::views::ErrorView;
use crate::daemon::sockets::{self, ShortPath};
use crate::fleet::{Bundle, Fleet, Source};

/// The coordinator could not be reached, or went away before it answered.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(String);

pub struct Client {
    http: reqwest::Client,
    socket: PathBuf,
    short: ShortPath,
}

fn unreachable(socket: &Path, error: &io::Error) -> Unreachable {
    let next = match error.kind() {
        io::ErrorKind::PermissionDenied => "run this as root, or as a member of the group muster",
        _ => "start `muster serve`, or name its directory with --state-dir or MUSTER_STATE_DIR",
    };
    Unreachable(format!("cannot reach the coordinator at {}: {error}\nnext:  {next}", socket.display()))
}

impl Client {
    pub fn new(state_dir: Option<&Path>) -> Result<Self> {
        let socket = sockets::admin_socket(state_dir);
        let short = ShortPath::to(&socket).map_err(|error| unreachable(&socket, &error))?;
        // Reading the system's authorities would take longer than most commands do.
        let http = reqwest::Client::builder().unix_socket(short.path.clone()).tls_certs_only([]).build()?;
        Ok(Self { http, socket, short })
    }

    pub fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let mut url = Url::parse("http://muster/v1")?;
        url.path_segments_mut().map_err(|()| anyhow!("the API's address has no path"))?.extend(path);
        let request = self.http.request(method, url).header(crate::api::SCHEMA_HEADER, crate::api::SCHEMA);
        Ok(match std::env::var("SUDO_USER").ok().filter(|name| name.bytes().all(|b| b.is_ascii_graphic())) {
            Some(name) => request.header(SUDO_USER_HEADER, name),
            None => request,
        })
    }

    pub async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.open(request).await?.bytes().await.map_err(|error| self.lost(error))?;
        serde_json::from_slice(&body).context("cannot read the coordinator's answer; is it another build?")
    }

    fn lost(&self, error: reqwest::Error) -> Unreachable {
        match UnixStream::connect(&self.short.path) {
            Err(cause) if error.is_connect() => unreachable(&self.socket, &cause),
            _ => Unreachable(format!("the coordinator did not answer: {:#}", anyhow!(error.without_url()))),
        }
    }

    /// Gives an answer that is no error, with its body still to be read.
    pub async fn open(&self, request: RequestBuilder) -> Result<reqwest::Response> {
        let response = request.send().await.map_err(|error| self.lost(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| self.lost(error))?;
        let why = serde_json::from_slice::<ErrorView>(&body)
            .map_or_else(|_| String::from_utf8_lossy(&body).into_owned(), |view| view.error);
        if status == reqwest::StatusCode::SERVICE_UNAVAILABLE {
            return Err(Unreachable(why).into());
        }
        bail!(why)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.send(self.request(Method::GET, path)?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        self.send(self.request(Method::POST, path)?.json(body)).await
    }

    /// Gives the coordinator the contents and secret files of a bundle. Gives the fleet, ready to be proposed.
    pub async fn upload(&self, bundle: Bundle) -> Result<Fleet> {
        let missing: Vec<Blob> = self.post(&["missing-blobs"], &bundle.blobs.keys().collect::<Vec<_>>()).await?;
        let upload = async |(blob, source): (&Blob, &Source)| {
            let request = self.request(Method::PUT, &["blobs", &blob.hash.to_string()])?;
            let _: Blob = match source {
                Source::Text(text) => self.send(request.body(text.clone())).await?,
                Source::File(path) => {
                    let upload = async { self.send(request.body(tokio::fs::File::open(path).await?)).await };
                    upload.await.with_context(|| format!("cannot upload {}", path.display()))?
                }
            };
            Ok::<(), anyhow::Error>(())
        };
        // Each waits for the disk, and one sync of a journal serves many.
        let wanted = missing.iter().filter_map(|blob| bundle.blobs.get_key_value(blob));
        stream::iter(wanted).map(upload).buffer_unordered(16).try_collect::<()>().await?;
        let mut fingerprints: Vec<(Hash, Hash)> = Vec::new();
        for (hash, secret) in bundle.secrets {
            fingerprints.push((hash, self.send(self.request(Method::POST, &["secret-files"])?.body(secret)).await?));
        }
        Ok(bundle.fleet.with_fingerprints(&fingerprints)?)
    }
}
