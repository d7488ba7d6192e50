//! The lab, for trying things by hand. `scripts/lab` builds and starts this.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use muster_tests::Build;
use muster_tests::lab::{Host, Lab, MAX_HOSTS, remove_leftovers};

const USAGE: &str = "\
usage: scripts/lab [HOSTS]   start 1 to 6 hosts (default 3), a coordinator and a shell; leaving it ends the lab
       scripts/lab down      remove what killed labs and tests have left";

const IN_THE_SHELL: &str = "  lab on N [COMMAND...]   a command or a shell in host N
  lab cut N | mend N      pull its cable, or put it back
  lab reboot N            reboot it
  lab off N | boot N      cut its power, or start it again
  exit                    take everything down";

fn main() -> anyhow::Result<ExitCode> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let count = |text: &str| text.parse().ok().filter(|count| (1..=MAX_HOSTS).contains(count));
    match (env::var("MUSTER_LAB"), &arguments[..]) {
        (Ok(lab), [action, number, rest @ ..]) if let Some(number) = count(number) => {
            let host = Host::of(&lab, number);
            match (*action, rest) {
                ("on", []) => return Err(host.command("env").args(["TERM=xterm", "bash", "-l"]).exec().into()),
                ("on", [program, rest @ ..]) => return Err(host.command(program).args(rest).exec().into()),
                ("cut", []) => host.cut(),
                ("mend", []) => host.mend(),
                ("reboot", []) => host.reboot(),
                ("off", []) => host.power_off(),
                ("boot", []) => host.boot(),
                _ => return Ok(usage(IN_THE_SHELL)),
            }
        }
        (Ok(_), _) => return Ok(usage(IN_THE_SHELL)),
        (Err(_), ["down"]) => println!("labs removed: {}", remove_leftovers()),
        (Err(_), []) => return play(3),
        (Err(_), [hosts]) if let Some(hosts) = count(hosts) => return play(hosts),
        (Err(_), _) => return Ok(usage(USAGE)),
    }
    Ok(ExitCode::SUCCESS)
}

fn usage(text: &str) -> ExitCode {
    eprintln!("{text}");
    ExitCode::from(2)
}

fn play(hosts: usize) -> anyhow::Result<ExitCode> {
    println!("Starting {hosts} hosts. This waits while other labs hold too many of the machine's {MAX_HOSTS}.");
    let lab = Lab::start(hosts);
    let coordinator = lab.coordinator(&Build::current());
    let machines: Vec<String> = lab.hosts().iter().map(Host::address).collect();
    let fleet = include_str!("../lab/fleet.toml").replace("size = 2", &format!("size = {}", hosts.min(2)));
    coordinator
        .write("fleet.toml", fleet.replace(r#"["10.77.0.11", "10.77.0.12", "10.77.0.13"]"#, &format!("{machines:?}")));
    coordinator.write("keepalived.conf.j2", include_str!("../lab/keepalived.conf.j2"));
    println!(
        "\nThe hosts are {}. This shell is on their network, and a coordinator is running.\n\
         Here are fleet.toml, and the key `bootstrap` with which root logs in. The coordinator's log is ../log.\n\n  \
         muster apply fleet.toml\n  muster nodes; muster vips; ping 10.77.0.100\n{IN_THE_SHELL}\n",
        machines.join(", ")
    );

    let programs: PathBuf = env::current_exe()?.with_file_name("");
    let path = format!("{}:{}", programs.display(), env::var("PATH")?);
    let mut shell = lab.command("bash");
    shell.arg("--norc").current_dir(coordinator.fleet_dir()).env("PS1", "lab# ").env("PATH", path);
    shell.env("MUSTER_LAB", lab.name()).env("MUSTER_STATE_DIR", coordinator.state_dir()).env_remove("MUSTER_SERVER");
    let status = shell.status()?;
    println!("Taking the lab down.");
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
