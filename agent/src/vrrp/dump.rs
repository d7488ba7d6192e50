//! Asks a running keepalived for its state. On SIGUSR1 it writes that to a file, whatever its config says.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use muster_shared::desired::{DRAIN_FILE, Track};
use muster_shared::report::VrrpState;
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::instance::Instance;
use crate::host::lock;

const MAX_DUMP: u64 = 16 << 20;
/// The heading of the first section after the instances.
const END: &str = "------< Interfaces >------";

/// `None` if keepalived gave no answer within about two seconds.
pub fn ask(pid: i32) -> Option<Vec<Instance>> {
    // Two at once would clear away each other's answer.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    let process = PathBuf::from(format!("/proc/{pid}"));
    if pid <= 1 || !takes_the_signal(&fs::read_to_string(process.join("status")).ok()?) {
        return None;
    }
    let directory = dump_directory(&process);
    let clear = || dumps(&directory).for_each(|path| _ = fs::remove_file(path));
    clear();
    kill(Pid::from_raw(pid), Signal::SIGUSR1).ok()?;
    let answer = (1..=10).find_map(|attempt| {
        thread::sleep(Duration::from_millis(2 << attempt.min(9)));
        dumps(&directory).find_map(|path| parse(&read(&path)?))
    });
    // They hold the VRRP passwords.
    clear();
    answer
}

/// Until keepalived has set up its signals, SIGUSR1 would kill it. So it would a script that starts keepalived.
fn takes_the_signal(status: &str) -> bool {
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let has_it = |name| {
        let mask = field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok());
        mask.is_some_and(|mask| mask >> (Signal::SIGUSR1 as u64 - 1) & 1 == 1)
    };
    field("Name:") == Some("keepalived") && (has_it("SigBlk:") || has_it("SigCgt:"))
}

/// As keepalived sees it, which may be a private `/tmp`.
fn dump_directory(process: &Path) -> PathBuf {
    let environment = fs::read(process.join("environ")).unwrap_or_default();
    let environment = String::from_utf8_lossy(&environment);
    let own = environment.split('\0').find_map(|variable| variable.strip_prefix("TMPDIR=/"));
    process.join("root").join(own.unwrap_or("tmp").trim_start_matches('/'))
}

/// One for each of keepalived's processes. Anyone can write to that directory, so only root's files count.
fn dumps(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let is_dump = |name: &str| {
        let middle = name.strip_prefix("keepalived").and_then(|rest| rest.strip_suffix(".data"));
        middle.is_some_and(|middle| matches!(middle.split('.').next(), Some("" | "_parent" | "_check" | "_bfd")))
    };
    (fs::read_dir(directory).into_iter().flatten().flatten())
        .filter(move |entry| entry.file_name().to_str().is_some_and(is_dump))
        .filter(|entry| entry.metadata().is_ok_and(|file| file.is_file() && file.uid() == 0))
        .map(|entry| entry.path())
}

fn read(path: &Path) -> Option<String> {
    let file =
        File::options().read(true).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits()).open(path).ok()?;
    file.metadata().ok().filter(|file| file.uid() == 0)?;
    let mut bytes = Vec::new();
    file.take(MAX_DUMP).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// `None` unless this is the VRRP process's dump, written past its last instance.
pub(crate) fn parse(dump: &str) -> Option<Vec<Instance>> {
    let topology = dump.split_once(END)?.0.split_once("------< VRRP Topology >------")?.1;
    let (instances, rest) = topology.split_once("------<").unwrap_or((topology, ""));
    // Here, and not under each instance, keepalived also lists those that track a file through their sync group.
    let is_drain = |file: &&str| file.lines().any(|line| line.strip_prefix("   File = ") == Some(DRAIN_FILE));
    let tracking = rest.split("------<").flat_map(|section| section.split("\n Track file = ")).filter(is_drain);
    let weights: Vec<_> =
        tracking.flat_map(str::lines).filter_map(|line| line.trim().split_once(", weight ")).collect();
    let instance = |text: &str| {
        let mut instance = describe(text);
        let gives_way = |weight: i32| weight == 0 || weight <= -254 || weight < 0 && text.contains("Preempt = enabled");
        instance.drainable = weights.iter().any(|(name, by)| *name == instance.name && by.parse().is_ok_and(gives_way));
        instance
    };
    Some(instances.split("\n VRRP Instance = ").skip(1).map(instance).collect())
}

/// From the lines about one instance, of which the first is its name.
fn describe(text: &str) -> Instance {
    let mut instance = Instance::new(text.lines().next().unwrap_or_default(), VrrpState::Unknown);
    let mut list = "";
    for line in text.lines().skip(1) {
        if line.starts_with("     ") {
            let words: Vec<_> = line.split_whitespace().collect();
            let first = words.first().map_or("", |first| first.trim_end_matches(','));
            match list {
                _ if list.starts_with("Virtual IP") => instance.add_address(&words, !list.contains("Excluded")),
                "Unicast Peer :" => instance.peers.extend(first.parse::<std::net::IpAddr>()),
                "Tracked files :" => instance.is_generated |= first == Track::Drain.name(),
                _ => {}
            }
            continue;
        }
        list = line.trim_start();
        let Some((key, value)) = list.split_once(" = ") else { continue };
        let (first, unit) = value.split_once(' ').unwrap_or((value, ""));
        match (key, value) {
            ("State", "MASTER") => instance.state = VrrpState::Master,
            ("State", "BACKUP") => instance.state = VrrpState::Backup,
            ("State", "FAULT") => instance.state = VrrpState::Fault,
            ("Virtual Router ID", _) => instance.router_id = value.parse().ok(),
            ("VRRP Version", _) => instance.version = value.parse().ok(),
            ("Interface", _) => instance.interface = Some(value.to_owned()),
            ("Using src_ip", _) => instance.source = first.parse().ok(),
            ("Password", _) => instance.password = Some(value.to_owned()),
            ("Advert interval", _) => {
                let scale = if unit == "sec" { 1000 } else { 1 };
                instance.interval_millis = first.parse().ok().map(|count: u32| count.saturating_mul(scale));
            }
            _ => {}
        }
    }
    instance
}

#[cfg(test)]
mod tests {
    use super::*;

    const DUMP: &str = "------< VRRP Topology >------\n VRRP Instance = front\n   State = BACKUP\n   Wantstate = MASTER\n   \
                        Virtual Router ID = 51\n   Virtual IP (1):\n     192.0.2.100/24 dev eth0 scope global\n   \
                        Unicast Peer :\n     192.0.2.2 min_ttl 0\n------< VRRP Sync groups >------\n   State = FAULT\n";

    #[test]
    fn only_a_whole_dump_is_believed_and_only_its_instances() {
        assert!(parse(DUMP).is_none());
        let found: Vec<_> = parse(&format!("{DUMP}{END}\n")).unwrap().iter().map(Instance::status).collect();
        let [front] = &found[..] else { panic!("{found:?}") };
        assert_eq!((front.instance.as_str(), front.router_id, front.state), ("front", Some(51), VrrpState::Backup));
        assert_eq!((format!("{:?}", front.addresses).as_str(), front.drainable), ("[192.0.2.100]", false));
    }

    #[test]
    fn an_instance_is_drainable_only_if_the_drain_file_makes_it_give_way() {
        let drainable = |path: &str, weight: &str, preempt: &str| {
            let dump = DUMP.replace("   Wantstate", &format!("   Preempt = {preempt}\n   Wantstate"));
            let file =
                format!(" Track file = ours\n   File = {path}\n   Tracking instances :\n     front, weight {weight}");
            parse(&format!("{dump}------< VRRP Track files >------\n{file}\n{END}\n")).unwrap()[0].drainable
        };
        assert!(drainable(DRAIN_FILE, "0", "disabled") && drainable(DRAIN_FILE, "-50", "enabled"));
        assert!(!drainable(DRAIN_FILE, "-50", "disabled") && !drainable(DRAIN_FILE, "1", "enabled"));
        assert!(!drainable(DRAIN_FILE, "0 reverse", "enabled") && !drainable("/run/other", "0", "enabled"));
    }

    #[test]
    fn a_process_that_would_die_of_the_signal_does_not_get_it() {
        assert!(takes_the_signal("Name:\tkeepalived\nSigBlk:\t0000000000014a03\nSigCgt:\t0\n"));
        assert!(!takes_the_signal("Name:\tkeepalived\nSigBlk:\t0000000000000000\nSigCgt:\t0\n"));
        assert!(!takes_the_signal("Name:\tsh\nSigBlk:\t0000000000014a03\n"));
    }
}
