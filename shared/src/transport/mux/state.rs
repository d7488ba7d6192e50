//! The streams of one connection, and the frames that carry them. No I/O.

use std::collections::VecDeque;
use std::io::Read;
use std::task::Waker;

use crate::transport::{Ending, MAX_STREAMS};

const OPEN: u8 = 1;
const DATA: u8 = 2;
const CREDIT: u8 = 3;
const FINISH: u8 = 4;
const STOP: u8 = 5;
const PING: u8 = 6;
const CLOSE: u8 = 7;
const HEAD: usize = 9;

/// What a side may send on a new stream before it is given credit.
const FIRST_CREDIT: u32 = 16 << 10;
const MOST_DATA: usize = 16 << 10;
const MOST_REASON: usize = 200;
/// A stream waits while this much is unsent, so a preferred one always finds room, and little before it.
const ROOM: usize = 32 << 10;
const PREFERRED_ROOM: usize = 96 << 10;
/// Only a peer that makes requests and never reads can cause this much.
const MOST_UNSENT: usize = 256 << 10;

#[derive(Default)]
struct Stream {
    id: u32,
    /// The client opened it, and the server has yet to take it.
    is_new: bool,
    unread: VecDeque<u8>,
    /// What this side may send, and what the peer may.
    credit: u32,
    granted: u32,
    finished: bool,
    stopped: bool,
    peer_finished: bool,
    peer_stopped: bool,
}

#[derive(Default)]
pub struct State {
    pub is_client: bool,
    window: u32,
    streams: Vec<Stream>,
    last_id: u32,
    /// The head that is coming in, and how much of its body is still to come.
    head: Vec<u8>,
    body: usize,
    reason: Vec<u8>,
    pub heard: u64,
    pub unsent: Vec<u8>,
    pub ending: Option<Ending>,
    /// The byte stream is no longer in use.
    pub has_parted: bool,
    pub driver: Option<Waker>,
    /// There are few, so each is woken by any news.
    waiting: Vec<Waker>,
}

impl State {
    pub fn new(is_client: bool, window: u32) -> Self {
        Self { is_client, window: window.max(FIRST_CREDIT), ..Self::default() }
    }

    pub fn wait(&mut self, waker: &Waker) {
        if !self.waiting.iter().any(|known| known.will_wake(waker)) {
            self.waiting.push(waker.clone());
        }
    }

    fn wake(&mut self) {
        self.waiting.drain(..).for_each(Waker::wake);
    }

    fn send(&mut self, kind: u8, id: u32, number: u32, body: &[u8]) {
        if self.ending.is_none() {
            for part in [&[kind][..], &id.to_be_bytes(), &number.to_be_bytes(), body] {
                self.unsent.extend_from_slice(part);
            }
            self.driver.take().into_iter().for_each(Waker::wake);
        }
    }

    /// The first `count` unsent bytes are on their way.
    pub fn sent(&mut self, count: usize) {
        if self.unsent.len() >= ROOM {
            self.wake();
        }
        // A fresh buffer, so that an idle connection keeps none.
        self.unsent = self.unsent.get(count..).unwrap_or_default().to_vec();
    }

    /// Bytes that are unsent will show life as well.
    pub fn ping(&mut self) {
        if self.unsent.is_empty() {
            self.send(PING, 0, 0, &[]);
        }
    }

    pub fn close(&mut self, reason: &[u8]) {
        let reason = &reason[..reason.len().min(MOST_REASON)];
        self.send(CLOSE, 0, reason.len() as u32, reason);
        self.end(Ending::ClosedHere);
    }

    pub fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.wake();
    }

    pub fn part(&mut self) {
        self.has_parted = true;
        self.wake();
    }

    fn stream(&mut self, id: u32) -> Option<&mut Stream> {
        self.streams.iter_mut().find(|stream| stream.id == id)
    }

    fn has_room(&self) -> bool {
        self.streams.len() < MAX_STREAMS as usize
    }

    fn add(&mut self, id: u32) {
        self.last_id = id;
        let (is_new, granted) = (!self.is_client, self.window);
        self.streams.push(Stream { id, is_new, credit: FIRST_CREDIT, granted, ..Stream::default() });
        self.send(CREDIT, id, granted - FIRST_CREDIT, &[]);
    }

    /// A stream counts until both sides have let go of both halves. The client opens the next one only after it has
    /// said so, so the server never sees too many.
    fn forget_spent(&mut self) {
        self.streams.retain(|s| !(s.finished && s.stopped && s.peer_finished && s.peer_stopped));
        self.wake();
    }

    pub fn open(&mut self) -> Option<u32> {
        let id = self.last_id.wrapping_add(1);
        (self.has_room() && self.ending.is_none()).then(|| {
            self.send(OPEN, id, 0, &[]);
            self.add(id);
            id
        })
    }

    pub fn accept(&mut self) -> Option<u32> {
        let stream = self.streams.iter_mut().find(|stream| stream.is_new).filter(|_| self.ending.is_none())?;
        stream.is_new = false;
        Some(stream.id)
    }

    /// `None` until there is something. `Some(0)` is the end.
    pub fn read(&mut self, id: u32, into: &mut [u8]) -> Option<usize> {
        let window = self.window;
        let stream = self.stream(id)?;
        if stream.unread.is_empty() {
            stream.unread = VecDeque::new();
            return stream.peer_finished.then_some(0);
        }
        let count = stream.unread.read(into).ok()?;
        let free = window - stream.granted - stream.unread.len() as u32;
        if free >= window / 4 {
            stream.granted += free;
            self.send(CREDIT, id, free, &[]);
        }
        Some(count)
    }

    /// `None` until there is room.
    pub fn write(&mut self, id: u32, bytes: &[u8], is_preferred: bool) -> Option<Result<usize, &'static str>> {
        let has_room = self.unsent.len() < if is_preferred { PREFERRED_ROOM } else { ROOM };
        if self.ending.is_some() {
            return None;
        }
        let Some(stream) = self.stream(id).filter(|stream| !stream.finished && !stream.peer_stopped) else {
            return Some(Err("the peer has stopped reading"));
        };
        if !has_room || stream.credit == 0 {
            return None;
        }
        let count = bytes.len().min(MOST_DATA).min(stream.credit as usize);
        stream.credit -= count as u32;
        self.send(DATA, id, count as u32, &bytes[..count]);
        Some(Ok(count))
    }

    pub fn finish(&mut self, id: u32) {
        if self.stream(id).is_some_and(|stream| !std::mem::replace(&mut stream.finished, true)) {
            self.send(FINISH, id, 0, &[]);
            self.forget_spent();
        }
    }

    pub fn stop(&mut self, id: u32) {
        if let Some(stream) = self.stream(id) {
            (stream.stopped, stream.unread) = (true, VecDeque::new());
            self.send(STOP, id, 0, &[]);
            self.forget_spent();
        }
    }

    pub fn is_delivered(&mut self, id: u32) -> bool {
        self.stream(id).is_none_or(|stream| stream.peer_stopped)
    }

    /// Takes bytes from the peer, cut anywhere.
    pub fn take_in(&mut self, mut bytes: &[u8]) {
        self.heard += bytes.len() as u64;
        while !bytes.is_empty() && self.ending.is_none() {
            let is_head = self.head.len() < HEAD;
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(if is_head { HEAD - self.head.len() } else { self.body }));
            if is_head {
                self.head.extend_from_slice(part);
            }
            let [kind, a, b, c, d, e, f, g, h] = self.head[..] else { continue };
            let (id, number) = (u32::from_be_bytes([a, b, c, d]), u32::from_be_bytes([e, f, g, h]));
            if !is_head {
                self.take_body(kind, id, part);
            } else if let Err(fault) = self.take_head(kind, id, number) {
                return self.end(Ending::Failed(format!("the peer broke the protocol: {fault}")));
            }
            if self.body == 0 {
                self.head.clear();
                if kind == CLOSE {
                    self.end(Ending::Closed(String::from_utf8_lossy(&self.reason).into()));
                }
            }
        }
    }

    fn take_head(&mut self, kind: u8, id: u32, number: u32) -> Result<(), &'static str> {
        let may_open = !self.is_client && self.has_room() && id == self.last_id.wrapping_add(1);
        let (is_client, is_clogged) = (self.is_client, self.unsent.len() > MOST_UNSENT);
        match (kind, self.stream(id)) {
            _ if is_clogged => return Err("it does not read"),
            (OPEN, None) if may_open => {
                self.add(id);
                self.wake();
            }
            (OPEN, _) => return Err("it opened a stream out of turn"),
            (DATA, Some(stream)) if !stream.peer_finished => {
                if number > stream.granted {
                    return Err("it sent more than it may");
                }
                self.body = number as usize;
            }
            (CREDIT, Some(stream)) => {
                stream.credit = stream.credit.saturating_add(number);
                self.wake();
            }
            (FINISH, Some(stream)) => {
                stream.peer_finished = true;
                self.forget_spent();
            }
            (STOP, Some(stream)) => {
                stream.peer_stopped = true;
                self.forget_spent();
            }
            (PING, _) if is_client => {}
            (PING, _) => self.ping(),
            (CLOSE, _) if number as usize <= MOST_REASON => self.body = number as usize,
            _ => return Err("it sent a frame that fits no stream"),
        }
        Ok(())
    }

    fn take_body(&mut self, kind: u8, id: u32, part: &[u8]) {
        self.body -= part.len();
        if kind == CLOSE {
            self.reason.extend_from_slice(part);
        } else if let Some(stream) = self.stream(id) {
            stream.granted -= part.len() as u32;
            if !stream.stopped {
                stream.unread.extend(part);
                self.wake();
            }
        }
    }
}
