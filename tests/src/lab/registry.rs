//! The labs on this machine: their names, their share of its hosts, and their removal.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use muster_shared::{identity::random, text::hex};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Host;
use crate::command::run;

/// The most hosts that all labs on a machine have together.
pub const MAX_HOSTS: usize = 6;
const HOME: &str = "/var/lib/muster-lab";
const PREFIX: &str = "mlab-";

pub fn directory(lab: &str) -> PathBuf {
    Path::new(HOME).join(lab)
}

pub fn network(name: &str) -> PathBuf {
    Path::new("/run/netns").join(name)
}

/// A lab's name, directory and share of the hosts. The locks end with the process, however it ends.
pub struct Reservation {
    name: String,
    _locks: Vec<File>,
}

impl Reservation {
    pub fn wait_for(hosts: usize) -> Self {
        assert!(hosts <= MAX_HOSTS, "a lab has at most {MAX_HOSTS} hosts");
        // One lab gathers at a time, so that two cannot each hold half of what both need.
        let turn = lock("turn.lock");
        let mut locks = Vec::new();
        loop {
            let free = (1..=MAX_HOSTS).filter_map(|slot| try_lock(&format!("host-{slot}.lock")));
            locks.extend(free.take(hosts - locks.len()));
            if locks.len() == hosts {
                break;
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        drop(turn);
        remove_leftovers();

        let _naming = lock("names.lock");
        let name = format!("{PREFIX}{}", hex(&random::<4>().unwrap()));
        fs::create_dir(directory(&name)).unwrap();
        locks.push(lock(&format!("{name}/owner.lock")));
        Self { name, _locks: locks }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _naming = lock("names.lock");
        take_down(&self.name);
    }
}

/// Takes down each lab whose process is gone, and says how many there were.
pub fn remove_leftovers() -> usize {
    let _naming = lock("names.lock");
    let names = fs::read_dir(HOME).unwrap().flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let is_abandoned = |name: &String| name.starts_with(PREFIX) && try_lock(&format!("{name}/owner.lock")).is_some();
    let abandoned: Vec<String> = names.filter(is_abandoned).collect();
    abandoned.iter().for_each(|name| take_down(name));
    abandoned.len()
}

/// Works on a lab in any state. What cannot be removed now stays for [`remove_leftovers`].
fn take_down(lab: &str) {
    let hosts_left = (1..=MAX_HOSTS).filter(|&number| !Host::of(lab, number).destroy()).count();
    if network(lab).exists() {
        let pids = run(Command::new("ip").args(["netns", "pids", lab])).stdout;
        for pid in pids.lines().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw).filter(|&pid| pid != Pid::this())
        {
            let _ = kill(pid, Signal::SIGKILL);
        }
        let _ = run(Command::new("ip").args(["netns", "delete", lab]));
    }
    if hosts_left == 0 {
        let _ = fs::remove_dir_all(directory(lab));
    }
}

fn open(name: &str) -> File {
    fs::create_dir_all(HOME).and_then(|()| File::create(Path::new(HOME).join(name))).unwrap()
}

fn lock(name: &str) -> File {
    let file = open(name);
    file.lock().unwrap();
    file
}

fn try_lock(name: &str) -> Option<File> {
    Some(open(name)).filter(|file| file.try_lock().is_ok())
}
