//! Questions to HAProxy, over the sockets of its current worker and of its master.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use muster_shared::text;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::files::RUNTIME;

const TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_ANSWER: u64 = 256 << 20;

pub struct Stats {
    pub pid: u32,
    pub uptime: u64,
    pub digest: String,
    pub servers: Vec<Server>,
}

pub struct Server {
    pub listener: String,
    name: String,
    pub address: SocketAddr,
    /// "UP", "DRAIN" or "DOWN", with a count such as "1/2" while it is on its way to the other state.
    status: String,
    /// By this worker.
    pub is_checked: bool,
    /// While the next check runs, HAProxy tells only the kind of the last result, such as "Layer7 wrong status".
    is_being_checked: bool,
    pub verdict: String,
    pub connections: u32,
}

impl Server {
    pub fn id(&self) -> String {
        format!("{}/{}", self.listener, self.name)
    }

    pub fn is_up(&self) -> bool {
        self.status.starts_with("UP") || self.status.starts_with("DRAIN")
    }

    /// A reload starts the count of failures afresh, so one that has begun to fail must prove itself again.
    pub fn is_sound(&self) -> bool {
        self.is_up() && !self.status.contains('/')
    }

    pub fn is_rising(&self) -> bool {
        self.status.starts_with("DOWN") && self.status.contains('/')
    }

    /// Takes the details that a running check has wiped from an earlier verdict of the same kind.
    pub fn recall(&mut self, earlier: &str) {
        if self.is_being_checked && earlier.starts_with(&self.verdict) {
            earlier.clone_into(&mut self.verdict);
        }
    }
}

/// A connection in a worker that has been replaced.
pub struct Session {
    worker: u32,
    id: String,
    /// [`Server::id`].
    pub server: String,
}

/// Silence is [`io::ErrorKind::WouldBlock`].
fn ask(name: &str, command: &str) -> io::Result<String> {
    let mut stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    // Before connecting, which blocks once the queue of a process that hangs is full.
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    connect(stream.as_raw_fd(), &UnixAddr::new(format!("{RUNTIME}/{name}.sock").as_str())?)?;
    stream.write_all(format!("{command}\n").as_bytes())?;
    if name == "master" {
        // It waits for more until then.
        stream.shutdown(std::net::Shutdown::Write)?;
    }
    let mut answer = Vec::new();
    stream.take(MAX_ANSWER).read_to_end(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer).into_owned())
}

pub fn stats() -> io::Result<Stats> {
    parse(&ask("worker", "show info;show stat -1 4 -1")?).ok_or(io::ErrorKind::InvalidData.into())
}

pub(crate) fn parse(answer: &str) -> Option<Stats> {
    let (info, table) = answer.split_once("\n# ")?;
    let value = |key: &str| info.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(": "));
    let mut rows = table.lines().filter(|line| !line.is_empty()).map(cells);
    let heads = rows.next()?;
    let server = |row: Vec<&str>| {
        let cell = |head: &str| row.get(heads.iter().position(|found| *found == head)?).copied();
        let check = cell("check_status")?;
        let is_being_checked = check.starts_with('*');
        let told: &[_] = if is_being_checked { &["check_desc"] } else { &["check_desc", "check_code", "last_chk"] };
        let parts = told.iter().copied().filter_map(cell);
        Some(Server {
            listener: cell("pxname")?.to_owned(),
            name: cell("svname")?.to_owned(),
            address: cell("addr")?.parse().ok()?,
            status: cell("status")?.to_owned(),
            is_checked: !check.ends_with("INI"),
            is_being_checked,
            verdict: text::clip(&parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": "), 200),
            connections: cell("scur")?.parse().ok()?,
        })
    };
    Some(Stats {
        pid: value("Pid")?.parse().ok()?,
        uptime: value("Uptime_sec")?.parse().ok()?,
        digest: value("description").unwrap_or_default().to_owned(),
        servers: rows.filter_map(server).collect(),
    })
}

/// Of a line of CSV.
fn cells(line: &str) -> Vec<&str> {
    let mut is_quoted = false;
    let is_comma = |c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    };
    line.split(is_comma).map(|cell| cell.trim_matches('"')).collect()
}

pub fn let_in(server: &mut Server) -> io::Result<()> {
    ask("worker", &format!("set server {} health up", server.id()))?;
    "UP".clone_into(&mut server.status);
    Ok(())
}

/// The connections of every worker but `current`.
pub fn lingering(current: u32) -> io::Result<Vec<Session>> {
    let processes = ask("master", "show proc")?;
    if !processes.contains("# workers") {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let worker = |line: &str| {
        let mut words = line.split_whitespace();
        words.next()?.parse().ok().filter(|pid| *pid != current && words.next() == Some("worker"))
    };
    let mut sessions = Vec::new();
    for worker in processes.lines().filter_map(worker) {
        let session = |line: &str| {
            let value = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
            let server = format!("{}/{}", value("be=")?, value("srv=")?);
            Some(Session { worker, id: line.split_once(':')?.0.to_owned(), server })
        };
        sessions.extend(ask("master", &format!("@!{worker} show sess"))?.lines().filter_map(session));
    }
    Ok(sessions)
}

pub fn close(session: &Session) -> io::Result<()> {
    ask("master", &format!("@!{} shutdown session {}", session.worker, session.id)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_backend_says_cannot_shift_the_columns() {
        let answer = "Pid: 7\nUptime_sec: 3\ndescription: abc\n\n\
                      # pxname,svname,scur,status,check_status,check_code,last_chk,check_desc,addr,\n\
                      a:b,one,2,DOWN 1/2,L7STS,503,\"no, \"\"not\"\", now\",Wrong status,[::1]:80,\n\
                      a:b,two,0,DRAIN 2/3,* INI,,,,192.0.2.1:80,\n\n";
        let Stats { pid: 7, uptime: 3, servers, .. } = parse(answer).unwrap() else { panic!() };
        let seen = |it: &Server| (it.address.to_string(), it.is_up(), it.is_sound(), it.is_rising(), it.is_checked);
        assert_eq!(seen(&servers[0]), ("[::1]:80".to_owned(), false, false, true, true));
        assert_eq!(seen(&servers[1]), ("192.0.2.1:80".to_owned(), true, false, false, false));
        assert!(servers[0].verdict.starts_with("Wrong status: 503: no, "));
    }

    #[test]
    fn a_verdict_stands_while_the_next_check_runs() {
        let verdict = |check: &str, earlier: Option<&str>| {
            let heads = "pxname,svname,scur,status,addr,check_status,check_code,last_chk,check_desc";
            let answer = format!("Pid: 7\nUptime_sec: 3\n# {heads}\na:b,one,0,DOWN,[::1]:80,{check}\n");
            let mut server = parse(&answer).unwrap().servers.remove(0);
            earlier.into_iter().for_each(|earlier| server.recall(earlier));
            server.verdict
        };
        let (running, earlier) = ("* L7STS,0,,Wrong status", "Wrong status: 503: Busy");
        assert_eq!(verdict(running, Some(earlier)), earlier);
        assert_eq!(verdict(running, None), "Wrong status");
        assert_eq!(verdict(running, Some("Timeout")), "Wrong status");
        assert_eq!(verdict("L7STS,503,,Wrong status", Some(earlier)), "Wrong status: 503");
    }
}
