//! dnf and rpm.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};

use super::{Forecast, Installed, Manager, Mark, Transaction, change, query};

/// It exists where dnf 4 has its versionlock plugin.
const LOCKS: &str = "/etc/dnf/plugins/versionlock.list";

pub struct Dnf;

impl Manager for Dnf {
    fn installed(&self, names: &BTreeSet<&str>) -> Result<Vec<Installed>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let format = "--queryformat=%{NAME}\t%{EPOCHNUM}\t%{VERSION}\t%{RELEASE}\t[%{PROVIDENAME} ]\n";
        let arguments: Vec<_> =
            ["--query", format, "--whatprovides"].into_iter().chain(names.iter().copied()).collect();
        // The status counts the names that are missing.
        let listing = query("rpm", &arguments).accept_any_status().run()?;
        ensure!(!listing.contains("error:"), "rpm cannot tell what is installed: {}", listing.trim());
        let locks = fs::read_to_string(LOCKS).ok();
        Ok(BTreeSet::from_iter(listing.lines()).into_iter().filter_map(|line| parse(line, locks.as_deref())).collect())
    }

    /// dnf itself waits for its locks.
    fn settle(&self) -> Result<()> {
        Ok(())
    }

    fn refresh(&self) -> Result<()> {
        dnf(&["makecache", "--refresh"], &[], &Transaction::default())
    }

    /// dnf has no dry run that a program can read. It removes only what it is told to, or what needs that.
    fn foresee(&self, transaction: &Transaction) -> Result<Forecast> {
        let mut forecast = Forecast { comes: BTreeSet::new(), goes: transaction.remove.iter().cloned().collect() };
        if !transaction.install.is_empty() {
            let names: Vec<_> = transaction.install.iter().map(|(name, _)| name.as_str()).collect();
            let arguments = ["-qy", "repoquery", "--queryformat=+%{name}\n", "--whatprovides", &names.join(",")];
            let listing = query("dnf", &arguments).run()?;
            let mut offered: BTreeSet<_> = listing.lines().filter_map(|line| line.strip_prefix('+')).collect();
            for there in self.installed(&offered)? {
                offered.remove(there.name.as_str());
            }
            forecast.comes = offered.into_iter().map(str::to_owned).collect();
        }
        if !transaction.remove.is_empty() {
            let names = transaction.remove.iter().map(String::as_str);
            let arguments: Vec<_> = ["--erase", "--test", "--allmatches", "--"].into_iter().chain(names).collect();
            let said = query("rpm", &arguments).accept_any_status().run()?;
            let needy = said.lines().filter_map(|line| name_in(line.split_once("is needed by (installed) ")?.1));
            let needy: Vec<_> = needy.filter(|name| !forecast.goes.contains(*name)).map(str::to_owned).collect();
            ensure!(!needy.is_empty() || !said.contains("error:"), "rpm refuses the removal: {}", said.trim());
            if !needy.is_empty() {
                let remove = BTreeSet::from_iter(needy.into_iter().chain(forecast.goes)).into_iter().collect();
                forecast.goes = self.foresee(&Transaction { remove, ..Transaction::default() })?.goes;
            }
        }
        Ok(forecast)
    }

    fn carry_out(&self, transaction: &Transaction) -> Result<()> {
        if transaction.moves_held && fs::exists(LOCKS)? {
            // A lock hides every other version.
            let pinned = transaction.install.iter().filter(|(_, version)| version.is_some()).map(|(name, _)| name);
            self.mark(&Vec::from_iter(pinned.chain(&transaction.remove).cloned()), Mark::NotHeld)?;
        }
        if !transaction.remove.is_empty() {
            let options = ["--setopt=clean_requirements_on_remove=False", "remove"];
            dnf(&options, &transaction.remove, &Transaction::default())?;
        }
        if transaction.install.is_empty() {
            return Ok(());
        }
        let wanted = transaction.install.iter().map(|(name, version)| match version {
            Some(version) => format!("{name}-{version}"),
            None => name.clone(),
        });
        let weak = transaction.skips_recommended.then_some("--setopt=install_weak_deps=False");
        dnf(&Vec::from_iter(weak.into_iter().chain(["install"])), &Vec::from_iter(wanted), transaction)
    }

    fn mark(&self, names: &[String], mark: Mark) -> Result<()> {
        let verb = match mark {
            Mark::Held => ["versionlock", "add"],
            Mark::NotHeld => ["versionlock", "delete"],
            // dnf 4 and 5 have different words for it.
            Mark::Dependency => return Ok(()),
        };
        dnf(&verb, names, &Transaction::default())
    }
}

fn dnf(command: &[&str], names: &[String], transaction: &Transaction) -> Result<()> {
    let arguments = ["--assumeyes", "--quiet"].iter().chain(command).copied().chain(names.iter().map(String::as_str));
    change("dnf", &Vec::from_iter(arguments), transaction).run().map(drop)
}

/// Of `name-version-release.arch`.
fn name_in(full: &str) -> Option<&str> {
    full.rsplitn(3, '-').nth(2)
}

pub(crate) fn parse(line: &str, locks: Option<&str>) -> Option<Installed> {
    let [name, epoch, version, release, provides] = line.split('\t').collect::<Vec<_>>().try_into().ok()?;
    let short = [format!("{version}-{release}"), version.to_owned()];
    Some(Installed {
        name: name.to_owned(),
        versions: short.iter().cloned().chain(short.iter().map(|version| format!("{epoch}:{version}"))).collect(),
        provides: provides.split_whitespace().map(str::to_owned).collect(),
        is_whole: true,
        is_held: locks.map(|locks| locks.lines().any(|lock| name_in(lock) == Some(name))),
    })
}
