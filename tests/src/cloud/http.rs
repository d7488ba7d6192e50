//! A small HTTP server, with a thread for each request so that one can be held.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use base64::Engine;
use serde_json::Value;

use super::dispatch::respond;
use super::state::Labels;
use super::{Cloud, Shared, lock};

pub struct Request {
    pub method: String,
    /// Below the base URL.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub body: Value,
    pub credentials: String,
}

pub struct Response {
    pub status: u16,
    headers: Vec<(&'static str, String)>,
    body: String,
}

impl Request {
    pub fn parts(&self) -> Vec<&str> {
        self.path.split('/').skip(1).collect()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

impl Response {
    pub fn json(status: u16, body: Value) -> Self {
        Self { status, headers: vec![("Content-Type", "application/json".to_owned())], body: body.to_string() }
    }

    pub fn empty() -> Self {
        Self { status: 204, headers: Vec::new(), body: String::new() }
    }

    /// From something on the way, and not from the cloud.
    pub fn page(status: u16) -> Self {
        Self { status, headers: vec![("Location", "/moved".to_owned())], body: "<html>Oops</html>".to_owned() }
    }

    pub fn with(mut self, header: &'static str, value: impl ToString) -> Self {
        self.headers.push((header, value.to_string()));
        self
    }
}

pub fn labels(value: &Value) -> Labels {
    serde_json::from_value(value.clone()).unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn serve(listener: &TcpListener, shared: &Arc<Shared>) {
    while let Ok((stream, _)) = listener.accept() {
        let shared = shared.clone();
        std::thread::spawn(move || converse(&stream, &shared));
    }
}

fn converse(mut stream: &TcpStream, shared: &Shared) -> Option<()> {
    let cloud = lock(&shared.state).cloud;
    let request = read(stream, cloud)?;
    let response = respond(&request, cloud, shared)?;
    let headers: String = response.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let (status, length, body) = (response.status, response.body.len(), response.body);
    let text =
        format!("HTTP/1.1 {status} Simulated\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n{body}");
    stream.write_all(text.as_bytes()).ok()
}

fn read(stream: &TcpStream, cloud: Cloud) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let pairs = head.iter().filter_map(|line| line.split_once(':'));
        pairs.filter(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim()).next()
    };
    let mut body = vec![0; header("content-length").map_or(Some(0), |length| length.parse().ok())?];
    reader.read_exact(&mut body).ok()?;
    let mut words = head.first()?.split(' ');
    let (method, target) = (words.next()?.to_owned(), words.next()?);
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let authorization = header("authorization").unwrap_or_default();
    let credentials = match cloud {
        Cloud::Ibm => {
            authorization.strip_prefix("Basic ").and_then(|pair| base64::prelude::BASE64_STANDARD.decode(pair).ok())
        }
        _ => authorization.strip_prefix("Bearer ").map(Vec::from),
    };
    let is_json =
        cloud == Cloud::Ibm || header("content-type").is_some_and(|kind| kind.starts_with("application/json"));
    Some(Request {
        method,
        path: path.strip_prefix(cloud.base_path()).unwrap_or_default().to_owned(),
        query: query.map(|(key, value)| (decode(key), decode(value))).collect(),
        body: serde_json::from_slice(&body).ok().filter(|_| is_json).unwrap_or_default(),
        credentials: String::from_utf8_lossy(&credentials.unwrap_or_default()).into_owned(),
    })
}

fn decode(text: &str) -> String {
    let text = text.replace('+', " ");
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(2)) {
        bytes.extend(u8::from_str_radix(digits, 16).into_iter().chain(rest.bytes()));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
