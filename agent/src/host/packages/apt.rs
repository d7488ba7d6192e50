//! apt and dpkg.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Forecast, Installed, Manager, Mark, Transaction, change, query};

/// How long another program may hold a lock.
const LOCK_WAIT: Duration = Duration::from_secs(600);
const QUIET_ENVIRONMENT: [(&str, &str); 5] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("UCF_FORCE_CONFFOLD", "1"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("APT_LISTBUGS_FRONTEND", "none"),
    // It would restart services that have nothing to do with these packages.
    ("NEEDRESTART_SUSPEND", "1"),
];
const INSTALL: [&str; 8] = [
    "install",
    "--yes",
    "-qq",
    "-oDpkg::Options::=--force-confold",
    "-oDpkg::Use-Pty=false",
    "-oAPT::Get::AutomaticRemove=false",
    "-oAPT::Get::Purge=false",
    // Otherwise an unknown name with a dot in it is a regular expression.
    "-oAPT::Cmd::Pattern-Only=true",
];

pub struct Apt;

impl Manager for Apt {
    fn installed(&self, names: &BTreeSet<&str>) -> Result<Vec<Installed>> {
        let format = "--showformat=${Package}\t${Version}\t${db:Status-Want}\t${db:Status-Status}\t${Provides}\n";
        let listing = query("dpkg-query", &["--show", format]).run()?;
        Ok(listing.lines().filter_map(parse).filter(|found| names.iter().any(|name| found.answers_to(name))).collect())
    }

    fn settle(&self) -> Result<()> {
        let mend =
            || run("apt-get", &[&INSTALL[..], &["--fix-broken", "--no-remove"]].concat(), &Transaction::default());
        let mended = mend().or_else(|error| {
            if !error.to_string().contains("dpkg was interrupted") {
                return Err(error);
            }
            tracing::warn!("dpkg was interrupted, and is told to finish");
            let _ = run("dpkg", &["--force-confold", "--configure", "--pending"], &Transaction::default());
            mend()
        });
        // A package that stays broken may be the one that is about to go. If not, the transaction tells.
        mended.or_else(|error| if is_locked(&error) { Err(error) } else { Ok(()) })
    }

    fn refresh(&self) -> Result<()> {
        run("apt-get", &["update", "-qq", "-oAPT::Update::Error-Mode=any"], &Transaction::default())
    }

    fn foresee(&self, transaction: &Transaction) -> Result<Forecast> {
        let words = words(transaction);
        let arguments = INSTALL.into_iter().chain(["--simulate"]).chain(words.iter().map(String::as_str));
        // At -qq apt keeps to itself why a request cannot be met.
        let arguments: Vec<_> = arguments.map(|word| if word == "-qq" { "-q" } else { word }).collect();
        Ok(forecast(&query("apt-get", &arguments).run()?))
    }

    fn carry_out(&self, transaction: &Transaction) -> Result<()> {
        let words = words(transaction);
        let guard = transaction.remove.is_empty().then_some("--no-remove");
        let arguments: Vec<_> = INSTALL.into_iter().chain(guard).chain(words.iter().map(String::as_str)).collect();
        run("apt-get", &arguments, transaction)
    }

    fn mark(&self, names: &[String], mark: Mark) -> Result<()> {
        let verb = match mark {
            Mark::Held => "hold",
            Mark::NotHeld => "unhold",
            Mark::Dependency => "auto",
        };
        let arguments: Vec<_> = [verb, "--"].into_iter().chain(names.iter().map(String::as_str)).collect();
        run("apt-mark", &arguments, &Transaction::default())
    }
}

fn words(transaction: &Transaction) -> Vec<String> {
    let options = [
        (transaction.install.iter().any(|(_, version)| version.is_some()), "--allow-downgrades"),
        (transaction.moves_held, "--allow-change-held-packages"),
        (transaction.skips_recommended, "--no-install-recommends"),
        (true, "--"),
    ];
    let install = transaction.install.iter().map(|(name, version)| match version {
        Some(version) => format!("{name}={version}"),
        None => name.clone(),
    });
    let options = options.into_iter().filter(|(applies, _)| *applies).map(|(_, option)| option.to_owned());
    options.chain(install).chain(transaction.remove.iter().map(|name| format!("{name}-"))).collect()
}

fn run(program: &str, arguments: &[&str], transaction: &Transaction) -> Result<()> {
    let began = Instant::now();
    loop {
        let process = change(program, arguments, transaction);
        match QUIET_ENVIRONMENT.iter().fold(process, |process, (name, value)| process.env(name, value)).run() {
            // apt's own DPkg::Lock::Timeout does not cover the locks on its lists and its cache.
            Err(error) if is_locked(&error) && began.elapsed() < LOCK_WAIT => thread::sleep(Duration::from_secs(1)),
            result => return result.map(drop),
        }
    }
}

fn is_locked(error: &anyhow::Error) -> bool {
    ["Could not get lock", "locked by another process"].iter().any(|words| error.to_string().contains(words))
}

pub(crate) fn parse(line: &str) -> Option<Installed> {
    let [name, version, wanted, status, provides] = line.split('\t').collect::<Vec<_>>().try_into().ok()?;
    (!matches!(status, "not-installed" | "config-files")).then(|| Installed {
        name: name.to_owned(),
        versions: vec![version.to_owned()],
        provides: provides.split(',').filter_map(|one| one.split_whitespace().next()).map(str::to_owned).collect(),
        is_whole: status == "installed" || status.starts_with("triggers-"),
        is_held: Some(wanted == "hold"),
    })
}

pub(crate) fn forecast(simulation: &str) -> Forecast {
    let mut forecast = Forecast::default();
    for line in simulation.lines() {
        let (list, name) = match line.split(' ').collect::<Vec<_>>()[..] {
            // An upgrade has the old version in square brackets.
            ["Inst", name, next, ..] if !next.starts_with('[') => (&mut forecast.comes, name),
            ["Remv" | "Purg", name, ..] => (&mut forecast.goes, name),
            _ => continue,
        };
        list.extend(name.split(':').next().map(str::to_owned));
    }
    forecast
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_is_not_an_arrival() {
        let seen = forecast("Remv a:i386 [1]\nInst b [1] (2 x [all])\nInst c (2 x [all]) []\nConf b (2 x [all])\n");
        assert_eq!(seen, Forecast { comes: ["c".to_owned()].into(), goes: ["a".to_owned()].into() });
    }
}
