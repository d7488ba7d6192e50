//! An HTTP server on loopback that keeps what it is sent, and answers with a status and no body.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, Weak};

use base64::Engine;
use muster_tests::wait_for_some;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

#[derive(Debug, Clone)]
pub struct Request {
    /// Such as "POST /hook".
    pub line: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub answered: u16,
}

struct State {
    status: u16,
    requests: Vec<Request>,
}

pub struct Receiver {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Request {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

impl Receiver {
    pub fn start() -> Self {
        Self::serve(None)
    }

    /// Also gives its certificate, as PEM. That is for 127.0.0.1, and signs itself.
    pub fn with_tls() -> (Self, String) {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::try_from(made.signing_key.serialize_der()).unwrap();
        let config = ServerConfig::builder_with_provider(muster_shared::transport::crypto());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = config.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
        let encoded = base64::prelude::BASE64_STANDARD.encode(made.cert.der());
        (
            Self::serve(Some(Arc::new(config))),
            format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n"),
        )
    }

    fn serve(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State { status: 200, requests: Vec::new() }));
        let shared = Arc::downgrade(&state);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = match tls.clone() {
                    Some(tls) => answer(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), &shared),
                    None => answer(stream, &shared),
                };
            }
        });
        Self { port, state }
    }

    pub fn answer_with(&self, status: u16) {
        self.state.lock().unwrap().status = status;
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }

    /// The first notice of this kind that was given this answer.
    #[track_caller]
    pub fn wait_for(&self, event: &str, answered: u16) -> Request {
        let is_it = |request: &Request| request.json()["event"] == event && request.answered == answered;
        wait_for_some(&format!("a notice of {event}"), || self.requests().into_iter().find(is_it))
    }
}

fn answer(stream: impl Read + Write, state: &Weak<Mutex<State>>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let lines = (&mut stream).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = lines.collect::<io::Result<Vec<_>>>()?;
    let (Some((line, headers)), Some(state)) = (head.split_first(), state.upgrade()) else { return Ok(()) };
    let headers = headers.iter().filter_map(|header| header.split_once(": "));
    let headers: BTreeMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = String::new();
    let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    (&mut stream).take(length).read_to_string(&mut body)?;

    let mut state = state.lock().unwrap();
    let (line, answered) = (line.trim_end_matches(" HTTP/1.1").to_owned(), state.status);
    state.requests.push(Request { line, headers, body, answered });
    let head = "Location: /elsewhere\r\nContent-Type: text/plain\r\nContent-Length: 0\r\nConnection: close";
    stream.get_mut().write_all(format!("HTTP/1.1 {answered} Fixed\r\n{head}\r\n\r\n").as_bytes())?;
    stream.get_mut().flush()
}
