//! The command line's side of the API.

mod remote;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use muster_shared::blob::{Blob, Hash};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Usage;
use crate::api::secrets::SecretFile;
use crate::api::views::ErrorView;
use crate::api::{SCHEMA, SCHEMA_HEADER, SUDO_USER_HEADER};
use crate::daemon::sockets::{self, ShortPath};
use crate::fleet::{Bundle, Fleet, Source};

/// The coordinator could not be reached, or went away before it answered.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(String);

pub struct Client {
    http: reqwest::Client,
    base: Url,
    /// `None` if the coordinator is reached over the network.
    socket: Option<(PathBuf, ShortPath)>,
}

fn unreachable(socket: &Path, error: &io::Error) -> Unreachable {
    let next = match error.kind() {
        io::ErrorKind::PermissionDenied => "run this as root, or as a member of the group muster",
        _ => "start `muster serve`, name its directory with --state-dir or MUSTER_STATE_DIR, or set MUSTER_SERVER",
    };
    Unreachable(format!("cannot reach the coordinator at {}: {error}\nnext:  {next}", socket.display()))
}

/// Whether commands go to a coordinator that `MUSTER_SERVER` names.
pub fn is_remote() -> bool {
    remote::server().is_some()
}

impl Client {
    pub fn new(state_dir: Option<&Path>) -> Result<Self> {
        let Some(server) = remote::server() else { return Self::local(state_dir) };
        if state_dir.is_some() {
            // A guess could change the wrong fleet.
            let why = "MUSTER_SERVER names one coordinator, and --state-dir or MUSTER_STATE_DIR another";
            bail!(Usage(format!("{why}\nnext:  unset one of them")));
        }
        let (http, base) = remote::connect(&server)?;
        Ok(Self { http, base, socket: None })
    }

    /// Over the socket, whatever the environment says.
    pub fn local(state_dir: Option<&Path>) -> Result<Self> {
        let socket = sockets::admin_socket(state_dir);
        let short = ShortPath::to(&socket).map_err(|error| unreachable(&socket, &error))?;
        // Reading the system's authorities would take longer than most commands do.
        let http = reqwest::Client::builder().unix_socket(short.path.clone()).tls_certs_only([]).build()?;
        Ok(Self { http, base: Url::parse("http://muster")?, socket: Some((socket, short)) })
    }

    pub fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let (mut url, no_path) = (self.base.clone(), |()| anyhow!("the API's address has no path"));
        url.path_segments_mut().map_err(no_path)?.pop_if_empty().push("v1").extend(path);
        let request = self.http.request(method, url).header(SCHEMA_HEADER, SCHEMA);
        let is_told = |name: &String| self.socket.is_some() && name.bytes().all(|b| b.is_ascii_graphic());
        Ok(match std::env::var("SUDO_USER").ok().filter(is_told) {
            Some(name) => request.header(SUDO_USER_HEADER, name),
            None => request,
        })
    }

    pub async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.open(request).await?.bytes().await.map_err(|error| self.lost(error))?;
        let json: &[u8] = if body.is_empty() { b"null" } else { &body };
        serde_json::from_slice(json).context("cannot read the coordinator's answer; is it another build?")
    }

    fn lost(&self, error: reqwest::Error) -> anyhow::Error {
        if error.is_connect() {
            let Some((socket, short)) = &self.socket else { return remote::explain(&self.base, error) };
            if let Err(cause) = UnixStream::connect(&short.path) {
                return unreachable(socket, &cause).into();
            }
        }
        Unreachable(format!("the coordinator did not answer: {:#}", anyhow!(error.without_url()))).into()
    }

    /// Gives an answer that is no error, with its body still to be read.
    pub async fn open(&self, request: RequestBuilder) -> Result<reqwest::Response> {
        let response = request.send().await.map_err(|error| self.lost(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| self.lost(error))?;
        let why = serde_json::from_slice::<ErrorView>(&body).map(|view| view.error);
        let why = why.unwrap_or_else(|_| format!("{} answers {status}, and not as a coordinator does", self.base));
        match status {
            // The other two are a proxy's.
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => {
                Err(Unreachable(why).into())
            }
            StatusCode::UNAUTHORIZED => bail!("{why}\nnext:  set MUSTER_TOKEN to one from `muster api-token create`"),
            _ => bail!(why),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.send(self.request(Method::GET, path)?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        self.send(self.request(Method::POST, path)?.json(body)).await
    }

    /// Gives the coordinator the contents and secret files of a bundle. Gives the fleet, ready to be proposed.
    pub async fn upload(&self, bundle: Bundle) -> Result<Fleet> {
        let missing: Vec<Blob> = self.post(&["blobs", "missing"], &bundle.blobs.keys().collect::<Vec<_>>()).await?;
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
            let stored: SecretFile = self.send(self.request(Method::POST, &["secret-files"])?.body(secret)).await?;
            fingerprints.push((hash, stored.fingerprint));
        }
        Ok(bundle.fleet.with_fingerprints(&fingerprints)?)
    }
}
