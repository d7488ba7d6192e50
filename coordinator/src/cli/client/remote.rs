//! A coordinator that `MUSTER_SERVER` names.

use std::env;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Certificate, Url};

use super::Unreachable;
use crate::cli::Usage;
use crate::world::ApiSecret;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Well before the coordinator closes an idle connection, so that no request is sent into one that is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const GET_THE_CA: &str = "on the coordinator's host, `muster ca certificate` prints the file for MUSTER_CA_FILE";

/// CI systems set a variable that they have no value for to nothing, and `$(cat FILE)` keeps a byte-order mark.
fn variable(name: &str) -> Option<String> {
    env::var_os(name)
        .map(|value| value.to_string_lossy().trim_start_matches('\u{feff}').trim().to_owned())
        .filter(|value| !value.is_empty())
}

pub fn server() -> Option<String> {
    variable("MUSTER_SERVER")
}

pub fn connect(server: &str) -> Result<(reqwest::Client, Url)> {
    let build = || {
        let url = parse(server).context("cannot use MUSTER_SERVER")?;
        // A redirect could lead anywhere, and the coordinator sends none.
        let mut builder = reqwest::Client::builder()
            .default_headers(authorization()?)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if is_loopback(&url) {
            let loopback = [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), SocketAddr::from((Ipv6Addr::LOCALHOST, 0))];
            builder = builder.no_proxy().resolve_to_addrs("localhost", &loopback);
        }
        let builder = match variable("MUSTER_CA_FILE") {
            _ if url.scheme() == "http" => builder.tls_certs_only([]),
            Some(path) => builder.tls_certs_only(authorities(Path::new(&path)).context("cannot use MUSTER_CA_FILE")?),
            None => builder,
        };
        let unusable = |error| anyhow!("cannot set up TLS: {:#}\nnext:  {GET_THE_CA}", anyhow::Error::from(error));
        anyhow::Ok((builder.build().map_err(unusable)?, url))
    };
    build().map_err(|error| Usage(format!("{error:#}")).into())
}

/// The text is never quoted: it may hold a password, or be the token.
fn parse(server: &str) -> Result<Url> {
    const FORM: &str = "write it like https://HOST:PORT";
    ensure!(server.parse::<ApiSecret>().is_err(), "it holds a token, which belongs in MUSTER_TOKEN");
    let text = if server.contains("://") { server.to_owned() } else { format!("https://{server}") };
    let url = Url::parse(&text).map_err(|error| anyhow!("{error}; {FORM}"))?;
    let has_more = !url.username().is_empty() || url.password().or(url.query()).or(url.fragment()).is_some();
    ensure!(matches!(url.scheme(), "http" | "https") && !has_more, FORM);
    if url.scheme() == "http" && !is_loopback(&url) {
        bail!("http:// would send the token unencrypted, and is for loopback only; use https://");
    }
    Ok(url)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

fn authorization() -> Result<HeaderMap> {
    let token = variable("MUSTER_TOKEN").context(
        "MUSTER_SERVER is set, and MUSTER_TOKEN is not\n\
         next:  on the coordinator's host, `muster api-token create NAME --role ROLE` prints one",
    )?;
    let token: ApiSecret = token.parse().map_err(|why| anyhow!("cannot use MUSTER_TOKEN: {why}"))?;
    let mut value = HeaderValue::try_from(format!("Bearer {}", token.reveal()))?;
    value.set_sensitive(true);
    Ok(HeaderMap::from_iter([(AUTHORIZATION, value)]))
}

fn authorities(path: &Path) -> Result<Vec<Certificate>> {
    let pem =
        crate::fleet::typed::read_text(path, 16 << 20).with_context(|| format!("cannot read {}", path.display()))?;
    let all = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|all| !all.is_empty());
    all.with_context(|| format!("{} holds no certificate in PEM form\nnext:  {GET_THE_CA}", path.display()))
}

/// Only a failure that may pass by itself is [`Unreachable`], which commands wait out.
pub fn explain(url: &Url, error: reqwest::Error) -> anyhow::Error {
    let (server, error) = (url.origin().ascii_serialization(), anyhow::Error::from(error));
    let cause = error.root_cause().to_string();
    let next = if cause.contains("not valid for name") {
        "use a name that its certificate has, or add this one with `muster serve --http-name`"
    } else if cause.contains("invalid peer certificate") {
        GET_THE_CA
    } else if cause.contains("corrupt message") {
        "it speaks no TLS; on loopback, write http://"
    } else {
        let next = "check MUSTER_SERVER, and that `muster serve` runs there with --http";
        return Unreachable(format!("cannot reach the coordinator at {server}: {cause}\nnext:  {next}")).into();
    };
    anyhow!("cannot trust the server at {server}: {cause}\nnext:  {next}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_travels_in_plain_only_to_loopback() {
        for good in ["http://127.0.0.1:1", "HTTP://LocalHost:1/", "http://[::1]:1", "https://a.test/muster", "a.test:1"]
        {
            assert!(parse(good).is_ok_and(|url| url.scheme() == "https" || is_loopback(&url)), "{good}");
        }
        let plain = ["http://a.test", "http://192.0.2.1", "http://0.0.0.0", "http://localhost.a.test", "http://[::]"];
        for bad in
            plain.into_iter().chain(["http://127.0.0.1@a.test", "ftp://localhost", "https://a.test/?b", "https://"])
        {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
