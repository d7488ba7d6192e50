//! The bytes that released builds send. Add to these; never change them.
//!
//! An integer below 251 is one byte; `fb`, `fc` and `fd` begin one of 2, 4 and 8 bytes, little-endian. Text and lists
//! begin with their length, an option with 0 or 1, and an enum with the number of its variant.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;

use super::{assemble, finish, framed, read_all};
use crate::blob::{Blob, Hash};
use crate::desired::*;
use crate::exports::{ExportSource, ExportSpec, Record};
use crate::identity::PublicKey;
use crate::report::*;
use crate::task::{Task, TaskResult};
use crate::token::{JoinToken, Secret};
use crate::wire::{
    self, Credential, Dismissal, Greeting, Join, Joined, MAX_FRAME, Message, Place, Refusal, ResourceFrame,
    StoredState, Welcome,
};

const A: [u8; 32] = [0xaa; 32];
const B: [u8; 32] = [0xbb; 32];
const BLOB: Blob = Blob { hash: Hash(A), size: 70_000 };
const GENERATION: Generation = Generation { epoch: 1 << 32, counter: 300 };
const GENERATION_BYTES: &[u8] = b"\xfd\0\0\0\0\x01\0\0\0\xfb\x2c\x01";

macro_rules! bytes {
    ($($part:expr),*) => { [$(&$part[..]),*].concat() };
}

mod host;
mod vip;

fn frame(key: &str, kind: &str, body: Vec<u8>) -> ResourceFrame {
    ResourceFrame { key: key.into(), kind: kind.into(), body }
}

fn parsed<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn command() -> Command {
    Command { program: "run".into(), arguments: vec!["-t".into()] }
}

fn header() -> (Header, Vec<u8>) {
    let confirm_timeout = Duration::new(60, 5);
    (
        Header { generation: GENERATION, digest: Hash(B), revision: 7, enforce: true, confirm_timeout },
        bytes![GENERATION_BYTES, B, b"\x07\x01\x3c\x05"],
    )
}

fn release() -> (Release, Vec<u8>) {
    let trial_timeout = Duration::from_secs(90);
    (
        Release { commit: parsed("3f2c"), arch: parsed("x86_64"), binary: Some(BLOB), trial_timeout, asked_in: 6 },
        bytes![b"\x043f2c\x06x86_64\x01", A, b"\xfc\x70\x11\x01\0\x5a\0\x06"],
    )
}

/// Each message, its kind and its body.
pub fn messages() -> Vec<(Message, u16, Vec<u8>)> {
    let (key, secret, node) = (PublicKey::from_bytes(A), Some(Secret([0xcc; 16])), || parsed("0123456789ab"));
    let join = Join { key, proof: vec![1, 255], secret, hostname: "host".into() };
    let holds = Some(Received { generation: GENERATION, digest: Hash(B) });
    let joined = Joined { node: node(), certificate: vec![0x30], expires_at: 100, authorities: vec![vec![1], vec![2]] };
    let credential = Credential { ca: Hash(B), expires_at: 100 };
    let greeting = Greeting {
        commit: parsed("3f2c"),
        version: "0.1.0".into(),
        arch: parsed("x86_64"),
        binary: Hash(A),
        holds,
        stored: Some(StoredState { generation: GENERATION, revision: 7 }),
        known_as: Some(Place { node: node(), name: parsed("lb-1"), pool: parsed("lb") }),
        credential: Some(credential),
        clock: 9,
        seat: Hash(A),
        ticket: Some(5),
        was_refused: true,
    };
    let greeting_bytes = bytes![
        bytes![b"\x043f2c\x050.1.0\x06x86_64", A],
        bytes![b"\x01", GENERATION_BYTES, B],
        bytes![b"\x01", GENERATION_BYTES, b"\x07"],
        b"\x01\x0c0123456789ab\x04lb-1\x02lb",
        bytes![b"\x01", B, b"\xc8"],
        bytes![b"\x12", A, b"\x01\x05\x01"]
    ];
    let welcome = Welcome {
        node: node(),
        name: parsed("lb-1"),
        pool: parsed("lb"),
        fleet: parsed("prod"),
        addresses: vec![parsed("ctl:7447")],
        clock: 9,
        ticket: 5,
    };
    let resource = ResourceFrame { key: "key".into(), kind: "kind".into(), body: vec![1, 255] };
    let address = |ip, prefix| Address { interface: "eth0".into(), ip: parsed(ip), prefix };
    let facts = Facts {
        hostname: "host".into(),
        os: "Linux".into(),
        os_id: "debian".into(),
        os_version: "12".into(),
        kernel: "6.1".into(),
        boot_id: "boot".into(),
        cpus: 2,
        memory_bytes: 1024,
        addresses: vec![address("10.0.0.1", 24), address("fd00::1", 64)],
        confined: true,
    };
    let facts_bytes = bytes![
        b"\x04host\x05Linux\x06debian\x0212\x036.1\x04boot\x02\xfb\0\x04",
        b"\x02\x04eth0\0\x0a\0\0\x01\x18\x04eth0\x01\xfd",
        [0; 14],
        b"\x01\x40\x01"
    ];
    let disks = vec![Disk { mount: "/".into(), total_bytes: 5, available_bytes: 4 }];
    let sample = Sample { uptime_seconds: 9, load: [0.5, 1.0, 2.0], memory_available_bytes: 8, disks };
    let failed = Some(FailedRelease { commit: parsed("3f2c"), binary: Hash(A), asked_in: 6, cause: "hung".into() });
    let upgrade = Upgrade { on_trial: true, busy: Some("busy".into()), obstacle: Some("full".into()), failed };
    let exec = Task::Exec { command: command(), timeout: Duration::from_secs(60) };
    let result = TaskResult {
        exit_code: Some(3),
        failure: Some("f".into()),
        stdout: "o".into(),
        stderr: "e".into(),
        truncated: true,
    };
    vec![
        (Message::Join(join), 1, bytes![A, b"\x02\x01\xff\x01", [0xcc; 16], b"\x04host"]),
        (Message::Joined(joined), 2, bytes![b"\x0c0123456789ab\x01\x30\xc8\x02\x01\x01\x01\x02"]),
        (Message::Greeting(greeting), 3, greeting_bytes),
        (Message::Welcome(welcome), 4, bytes![b"\x0c0123456789ab\x04lb-1\x02lb\x04prod\x01\x08ctl:7447\x12\x05"]),
        (Message::Refused(Refusal { reason: "no".into(), permanent: true }), 5, bytes![b"\x02no\x01"]),
        (Message::Dismissed(Dismissal { keep_files: true }), 6, vec![1]),
        (Message::Confirm(250), 7, vec![0xfa]),
        (Message::Confirmed(251), 8, vec![0xfb, 0xfb, 0]),
        (Message::Fetch((Hash(A), 1)), 10, bytes![A, [1]]),
        (Message::FetchPacked((Hash(A), 2)), 11, bytes![A, [2]]),
        (Message::FetchDelta((Hash(A), Hash(B), 3)), 12, bytes![A, B, [3]]),
        (Message::Sending(4), 13, vec![4]),
        (Message::Chunk(b"plain".into()), 14, b"plain".into()),
        (Message::PackedChunk(b"packed".into()), 15, b"packed".into()),
        (Message::DesiredBegin(header().0), 20, header().1),
        (Message::Release(release().0), 21, release().1),
        (Message::Resource(resource), 22, bytes![b"\x03key\x04kind\x02\x01\xff"]),
        (Message::Inline(b"small".into()), 23, b"small".into()),
        (Message::DesiredEnd, 24, vec![]),
        (Message::Retry, 25, vec![]),
        (Message::Facts(facts), 30, facts_bytes),
        (Message::Sample(sample), 31, bytes![b"\x09\0\0\0\x3f\0\0\x80\x3f\0\0\0\x40\x08\x01\x01/\x05\x04"]),
        (Message::Status(vip::status().0), 32, vip::status().1),
        (Message::Status(Status::default()), 32, vec![0; 8]),
        (Message::Upgrade(upgrade), 33, bytes![b"\x01\x01\x04busy\x01\x04full\x01\x043f2c", A, b"\x06\x04hung"]),
        (
            Message::Exports(vec![Record { kind: "k".into(), name: "n".into(), value: "v".into() }]),
            34,
            bytes![b"\x01\x01k\x01n\x01v"],
        ),
        (Message::ExportsRefused("no".into()), 35, bytes![b"\x02no"]),
        (Message::Task((1, Task::Logs { unit: Some(parsed("x")), lines: 9 })), 40, bytes![b"\x01\x01\x01\x01x\x09"]),
        (Message::TaskDone((1, TaskResult::default())), 41, vec![1, 0, 0, 0, 0, 0]),
        (Message::Task((2, exec)), 40, bytes![b"\x02\0\x03run\x01\x02-t\x3c\0"]),
        (Message::TaskDone((2, result)), 41, bytes![b"\x02\x01\x06\x01\x01f\x01o\x01e\x01"]),
        (Message::Reboot("boot".into()), 42, bytes![b"\x04boot"]),
        (Message::Renew, 50, vec![]),
        (Message::Renewed(credential), 51, bytes![B, b"\xc8"]),
        (Message::RollCall(3), 52, vec![3]),
        (Message::Here(3), 53, vec![3]),
        (Message::Clock(-2), 54, vec![3]),
        (Message::Duplicate("no".into()), 55, bytes![b"\x02no"]),
        (Message::Addresses(vec!["a:1".parse().unwrap()]), 60, bytes![b"\x01\x03a:1"]),
        (Message::Spread(1024), 61, vec![251, 0, 4]),
    ]
}

/// Each kind of resource, with every variant of what it holds.
pub fn resources() -> Vec<(Resource, ResourceFrame)> {
    let blob = bytes![A, b"\xfc\x70\x11\x01\0"];
    let file = FileSpec {
        path: parsed("/etc/motd"),
        content: BLOB,
        mode: Some(0o644),
        owner: Some(parsed("root")),
        group: Some(parsed("staff")),
        validate: Some(command()),
        triggers: vec![Trigger::Reload(parsed("x")), Trigger::Restart(parsed("y")), Trigger::Run(command())],
        on_remove: OnRemove::Keep,
        sensitive: false,
        before_packages: true,
    };
    let file_bytes = bytes![
        b"\x09/etc/motd",
        blob,
        b"\x01\xfb\xa4\x01\x01\x04root\x01\x05staff\x01\x03run\x01\x02-t",
        b"\x03\0\x01x\x01\x01y\x02\x03run\x01\x02-t\x01\0\x01"
    ];
    let check = |probe, probe_bytes: &[u8]| {
        let (interval, timeout) = (Duration::from_secs(2), Duration::from_secs(1));
        (
            Resource::Check(CheckSpec { name: parsed("web"), probe, interval, timeout, rise: 3, fall: 4 }),
            frame("check:web", "check", bytes![b"\x03web", probe_bytes, b"\x02\0\x01\0\x03\x04"]),
        )
    };
    let export = |source, source_bytes: &[u8]| {
        (
            Resource::Export(ExportSpec { kind: "k".into(), name: "n".into(), source }),
            frame("export:k/n", "export", bytes![b"\x01k\x01n", source_bytes]),
        )
    };
    let basic = vec![
        (
            Resource::Hostname(HostnameSpec { name: parsed("lb-1"), domain: Some(parsed("lan")) }),
            frame("hostname", "hostname", bytes![b"\x04lb-1\x01\x03lan"]),
        ),
        (Resource::File(file), frame("file:/etc/motd", "file", file_bytes)),
        check(
            Probe::Http { tls: true, address: parsed("h:80"), path: "/up".into(), status: Some(204) },
            b"\0\x01\x04h:80\x03/up\x01\xcc",
        ),
        check(Probe::Tcp(parsed("h:80")), b"\x01\x04h:80"),
        check(Probe::Unit(parsed("x")), b"\x02\x01x"),
        check(Probe::Command(command()), b"\x03\x03run\x01\x02-t"),
        export(ExportSource::Value("v".into()), b"\0\x01v"),
        export(ExportSource::File(parsed("/a")), b"\x01\x02/a"),
        export(
            ExportSource::Command { command: command(), interval: Duration::from_secs(9) },
            b"\x02\x03run\x01\x02-t\x09\0",
        ),
        (Resource::Held { key: "file:/a".into(), reason: "why".into() }, frame("file:/a", "held", bytes![b"\x03why"])),
    ];
    [basic, vip::resources(), host::resources()].concat()
}

/// One of each route.
pub fn floating() -> Vec<(FloatingSpec, Vec<u8>)> {
    let (ip, ip_bytes) = (parsed("10.0.0.9"), b"\0\x0a\0\0\x09");
    let routes = [
        (Route::Hetzner { floating_ip: 1, server: 2 }, vec![0, 2, 4]),
        (Route::HetznerAlias { network: 1, alias: ip, server: 2, peers: vec![3] }, bytes![[1, 2], ip_bytes, [4, 1, 6]]),
        (Route::Cloudscale { floating_ip: ip, server: "s".into() }, bytes![[2], ip_bytes, b"\x01s"]),
        (Route::Ibm { subnet: 1, target: ip }, bytes![[3, 2], ip_bytes]),
    ];
    let spec = |route| FloatingSpec { endpoint: "e".into(), credentials: CloudCredentials("t".into()), route };
    routes.map(|(route, bytes)| (spec(route), bytes![b"\x01e\x01t", bytes])).into()
}

/// A whole state, and each of its frames.
pub fn desired() -> (Desired, Vec<Vec<u8>>) {
    let resources = vec![Resource::Hostname(HostnameSpec { name: parsed("lb-1"), domain: None })];
    let inline = [(Hash::of(b"small"), b"small".into())].into();
    let frames = vec![
        framed(20, &header().1),
        framed(21, &release().1),
        framed(22, b"\x08hostname\x08hostname\x06\x04lb-1\0"),
        framed(23, b"small"),
        framed(24, b""),
    ];
    (Desired { header: header().0, agent: Some(release().0), resources, inline }, frames)
}

#[test]
fn every_message_keeps_its_bytes() {
    for (message, kind, body) in messages() {
        assert_eq!(message.encode().unwrap(), framed(kind, &body), "{message:?}");
        assert_eq!(read_all(&framed(kind, &body), MAX_FRAME).unwrap(), [message]);
    }
}

#[test]
fn no_kind_of_message_is_without_golden_bytes() {
    let known = (0..=u16::MAX).filter(|&kind| !matches!(Message::decode(kind, Vec::new()), Ok(Message::Unknown(_))));
    assert_eq!(known.collect::<BTreeSet<_>>(), messages().iter().map(|(_, kind, _)| *kind).collect());
}

#[test]
fn every_resource_keeps_its_bytes() {
    for (resource, frame) in resources() {
        assert_eq!(ResourceFrame::of(&resource).unwrap(), frame);
        assert_eq!(frame.into_resource(), resource);
    }
}

#[test]
fn a_desired_state_keeps_its_frames() {
    let (desired, frames) = desired();
    assert_eq!(wire::frames(&desired).unwrap(), frames.concat());
    assert_eq!(assemble(&frames.concat()).unwrap(), [desired]);
}

#[test]
fn a_stream_keeps_its_beginning() {
    // Of all these bytes, only the capability number may ever change.
    const GOLDEN: &[u8] = b"MSTR\0\0\0\x01\0\x07\0\0\0\x01\x2a";
    let mut written = Vec::new();
    finish(wire::open(&mut written, &Message::Confirm(42))).unwrap();
    assert_eq!(written, GOLDEN);
    let mut stream = GOLDEN;
    assert_eq!(finish(wire::read_hello(&mut stream)).unwrap(), 1);
    assert_eq!(read_all(stream, MAX_FRAME).unwrap(), [Message::Confirm(42)]);
    assert_eq!(crate::transport::ALPN, b"muster/1");
    assert_eq!(crate::transport::SERVER_NAME, "coordinator.muster.invalid");
}

#[test]
fn a_join_token_keeps_its_text() {
    const GOLDEN: &str =
        "muster1.qqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqrMzMzMzMzMzMzMzMzMzMzMY3RsOjc0NDcsWzo6MV06NzQ0N2DiLZo";
    let addresses = vec![parsed("ctl:7447"), parsed("[::1]:7447")];
    let token = JoinToken { addresses, ca: Hash(A), secret: Secret([0xcc; 16]) };
    assert_eq!(token.reveal(), GOLDEN);
    assert_eq!(GOLDEN.parse(), Ok(token));
}

#[test]
fn every_route_of_a_floating_ip_keeps_its_bytes() {
    for (spec, bytes) in floating() {
        assert_eq!(wire::codec::encode(&spec).unwrap(), bytes);
        assert_eq!(wire::codec::decode(&bytes), Ok(spec));
    }
}
