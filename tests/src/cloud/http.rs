//! A small HTTP server that can hold a request, or hang up on it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use serde_json::Value;

use super::faults::{Gate, Spring};
use super::state::{Labels, State};
use super::{Call, Cloud, Fault, Logged, Moment, Shared, cloudscale, hetzner, ibm, lock};

pub struct Request {
    pub method: String,
    /// Below the base URL.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub body: Value,
    credentials: String,
}

pub struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: String,
}

/// How one cloud speaks.
pub struct Dialect {
    pub classify: fn(&Request) -> Call,
    pub answer: fn(&mut State, &Request) -> Result<Response, Response>,
    /// Its usual error with a status.
    pub refuse: fn(u16) -> Response,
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

fn respond(request: &Request, cloud: Cloud, shared: &Shared) -> Option<Response> {
    let dialect = [&hetzner::DIALECT, &cloudscale::DIALECT, &ibm::DIALECT][cloud as usize];
    let call = (dialect.classify)(request);
    let mut state = lock(&shared.state);
    let line = format!("{} {}", request.method, request.path);
    state.log.push(Logged { call, line, credentials: request.credentials.clone(), status: 0 });
    let entry = state.log.len() - 1;
    state.traps.retain(|trap| !matches!(&trap.spring, Spring::Hold(_, gate) if lock(gate).goes_on.is_some()));
    let trap = state.traps.iter_mut().find(|trap| trap.times > 0 && trap.call.covers(call));
    let spring = trap.map(|trap| {
        trap.times -= 1;
        trap.spring.clone()
    });
    drop(state);

    let carry_out = || carry_out(&mut lock(&shared.state), dialect, call, request);
    let response = match spring {
        None => carry_out(),
        Some(Spring::Fault(Fault::Refuse(status))) => (dialect.refuse)(status),
        Some(Spring::Fault(Fault::FailAfter(status))) => {
            carry_out();
            (dialect.refuse)(status)
        }
        Some(Spring::Fault(Fault::LostReply)) => {
            carry_out();
            return None;
        }
        Some(Spring::Fault(Fault::Page(status))) => {
            Response { status, headers: vec![("Location", "/moved".to_owned())], body: "<html>Oops</html>".to_owned() }
        }
        Some(Spring::Hold(Moment::BeforeEffect, gate)) => pass(&gate, shared).then(carry_out)?,
        Some(Spring::Hold(Moment::AfterEffect, gate)) => Some(carry_out()).filter(|_| pass(&gate, shared))?,
    };
    lock(&shared.state).log[entry].status = response.status;
    Some(response)
}

fn pass(gate: &Mutex<Gate>, shared: &Shared) -> bool {
    lock(gate).is_reached = true;
    while lock(gate).goes_on.is_none() && !shared.is_over.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(5));
    }
    lock(gate).goes_on == Some(true)
}

fn carry_out(state: &mut State, dialect: &Dialect, call: Call, request: &Request) -> Response {
    state.advance();
    let (cloud, credentials) = (state.cloud, &request.credentials);
    let reads = [Call::ListServers, Call::ReadServer, Call::ReadActions, Call::ReadAddresses, Call::Other];
    let writes = !reads.contains(&call) || (cloud != Cloud::Ibm && request.method != "GET");
    if state.quirks.elsewhere.contains(credentials) {
        return (dialect.answer)(&mut State::new(cloud), request).unwrap_or_else(|refusal| refusal);
    }
    if ![cloud.token(), cloud.vip_token()].contains(&credentials.as_str()) || state.quirks.revoked.contains(credentials)
    {
        return (dialect.refuse)(401);
    }
    let response = if state.requests_left < 1.0 {
        (dialect.refuse)(429)
    } else if state.quirks.read_only.contains(credentials) && writes {
        (dialect.refuse)(403)
    } else {
        state.requests_left -= 1.0;
        (dialect.answer)(state, request).unwrap_or_else(|refusal| refusal)
    };
    if cloud != Cloud::Hetzner {
        return response;
    }
    let left = state.requests_left as u64;
    let full_at = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600 - left;
    response.with("RateLimit-Limit", 3600).with("RateLimit-Remaining", left).with("RateLimit-Reset", full_at)
}
