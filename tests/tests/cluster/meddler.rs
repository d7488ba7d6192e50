//! A proxy before etcd that loses requests and answers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub enum Fate {
    Arrives,
    Lost,
    AnswerLost,
}

type Rule = Box<dyn FnMut(&[u8]) -> Fate + Send>;

pub struct Meddler {
    pub url: String,
    rule: Arc<Mutex<Rule>>,
}

/// Sends one whole request, and gives the answer.
pub fn deliver(etcd: &str, request: &[u8]) -> std::io::Result<Vec<u8>> {
    let (mut stream, mut answer) = (TcpStream::connect(etcd)?, Vec::new());
    stream.write_all(request)?;
    stream.read_to_end(&mut answer)?;
    Ok(answer)
}

fn read_request(client: &TcpStream) -> Option<Vec<u8>> {
    let (mut reader, mut head) = (BufReader::new(client), String::new());
    while reader.read_line(&mut head).ok()? > 2 {}
    let mut body = vec![0; head.lines().find_map(|line| line.strip_prefix("content-length: "))?.parse().ok()?];
    reader.read_exact(&mut body).ok()?;
    Some([head.replacen("\r\n", "\r\nconnection: close\r\n", 1).into_bytes(), body].concat())
}

impl Meddler {
    pub fn before(etcd: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_| Fate::Arrives)));
        let meddler = Self { url: format!("etcd://{}", listener.local_addr().unwrap()), rule: rule.clone() };
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let Some(request) = read_request(&client) else { continue };
                let is_transaction = request.starts_with(b"POST /v3/kv/txn ");
                match if is_transaction { rule.lock().unwrap()(&request) } else { Fate::Arrives } {
                    Fate::Arrives => drop(deliver(&etcd, &request).and_then(|answer| client.write_all(&answer))),
                    Fate::AnswerLost => drop(deliver(&etcd, &request)),
                    Fate::Lost => {}
                }
            }
        });
        meddler
    }

    /// From now on, `rule` decides about each transaction.
    pub fn decide(&self, rule: impl FnMut(&[u8]) -> Fate + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }
}
