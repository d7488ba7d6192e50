//! An nftables table of Muster's own: loaded now, and at boot by a unit that needs neither agent nor coordinator.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use muster_shared::blob::Hash;
use muster_shared::desired::{FIREWALL_TABLE, FirewallSpec};
use serde::{Deserialize, Serialize};

use super::{Detail, Difference, Kind, Machine, Original, Stage, file};
use crate::host::shape::{Attributes, Shape, Source};
use crate::host::{nftables, packages};
use crate::record::{Record, record};

const RULES: &str = "/etc/muster/firewall.nft";
const UNIT: &str = "/etc/systemd/system/muster-firewall.service";
const LINK: &str = "/etc/systemd/system/sysinit.target.wants/muster-firewall.service";
const UNIT_TEXT: &str = "\
[Unit]
Description=Muster's firewall
DefaultDependencies=no
RequiresMountsFor=/etc/muster
# Its config usually begins by flushing every table.
After=nftables.service
Wants=network-pre.target
Before=network-pre.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=nft --file /etc/muster/firewall.nft

[Install]
WantedBy=sysinit.target
";

/// nft lists a table in other words than it was given, so only this tells whether the kernel has the wanted one.
#[derive(PartialEq, Serialize, Deserialize)]
struct Loaded {
    ruleset: Hash,
    listing: Hash,
}

record!(Loaded, "firewall.json");

impl Loaded {
    fn now(spec: &FirewallSpec) -> Result<Option<Self>> {
        let ruleset = Hash::of(spec.ruleset.as_bytes());
        Ok(nftables::listing()?.map(|listing| Self { ruleset, listing: Hash::of(listing.as_bytes()) }))
    }
}

impl Kind for FirewallSpec {
    fn stage(&self) -> Stage {
        Stage::Firewall
    }

    fn paths(&self) -> Vec<&Path> {
        [RULES, UNIT, LINK].map(Path::new).into()
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        machine.leaves_out("check or load the firewall")
    }

    fn remember(&self, machine: &Machine) -> Result<Original> {
        let mut original = Original::default();
        self.paths().into_iter().try_for_each(|path| original.save_file(machine, "firewall", path))?;
        Ok(original)
    }

    fn compare(&self, machine: &Machine, _: Option<&Original>, detail: Detail) -> Result<Option<Difference>> {
        let (mut ways, mut diff, mut triggers) =
            (Vec::from_iter(of_kernel(self, machine)?.map(str::to_owned)), None, false);
        for (path, shape, text) in files(self) {
            if let Some(found) = file::compare(machine, path.as_ref(), &shape, Source::Bytes(text.as_bytes()), detail)?
            {
                ways.push(format!("{path}: {}", found.summary));
                if path == RULES { diff = found.diff } else { triggers = true }
            }
        }
        Ok(Difference::of(ways).map(|difference| Difference { diff, triggers, ..difference }))
    }

    fn validate(&self, machine: &Machine, _: &Original, _: bool) -> Result<()> {
        if machine.layout.is_confined() {
            return Ok(());
        }
        install()?;
        with_script(self, machine, |script| {
            nftables::check(script).context("nftables refuses the rules, so nothing was changed")
        })
    }

    fn apply(&self, machine: &Machine, _: &Original) -> Result<()> {
        // The kernel goes first: this may be the undo of rules that have cut the node off, with `/etc` full.
        if of_kernel(self, machine)?.is_some() {
            install()?;
            with_script(self, machine, |script| nftables::load(script).context("cannot load the firewall"))?;
            // The agent stops here: the next one does not know the table, and loads it again.
            Loaded::now(self)?.map_or(Ok(()), |loaded| loaded.write(&machine.layout))?;
        }
        for (path, shape, text) in files(self) {
            machine.files.put(path.as_ref(), &shape, Source::Bytes(text.as_bytes()))?;
        }
        Ok(())
    }

    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>> {
        let differs = is_loaded(machine)? || original.compare_file(machine, UNIT.as_ref(), detail)?.is_some();
        Ok(differs.then(|| Difference { summary: "it would be removed".to_owned(), diff: None, triggers: true }))
    }

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()> {
        // The table goes first: it may be what has cut the node off, and the disk may refuse the rest.
        if is_loaded(machine)? {
            nftables::delete().context("cannot delete the firewall")?;
        }
        self.paths().into_iter().rev().try_for_each(|path| original.restore_file(machine, path))?;
        machine.layout.forget(Loaded::FILE).map(drop)
    }
}

/// Replaces the table, whether it is there or not.
fn script(spec: &FirewallSpec) -> String {
    format!("# Written by Muster.\ntable inet {FIREWALL_TABLE}\ndelete table inet {FIREWALL_TABLE}\n{}", spec.ruleset)
}

fn with_script(spec: &FirewallSpec, machine: &Machine, run: fn(&Path) -> Result<()>) -> Result<()> {
    let path = machine.files.staging()?.join("firewall.nft");
    let result = fs::write(&path, script(spec)).context("cannot write the rules for nft").and_then(|()| run(&path));
    let _ = fs::remove_file(path);
    result
}

fn files(spec: &FirewallSpec) -> [(&'static str, Shape, String); 3] {
    let (rules, Attributes { uid, gid, .. }) = (script(spec), Attributes::of_new_file());
    [
        (RULES, file::shape_of(&rules), rules),
        (UNIT, file::shape_of(UNIT_TEXT), UNIT_TEXT.to_owned()),
        (LINK, Shape::Symlink { target: UNIT.into(), uid, gid }, String::new()),
    ]
}

/// How the kernel's table differs.
fn of_kernel(spec: &FirewallSpec, machine: &Machine) -> Result<Option<&'static str>> {
    if machine.layout.is_confined() {
        return Ok(None);
    }
    let Some(now) = Loaded::now(spec)? else { return Ok(Some("the table is not loaded")) };
    Ok((Loaded::read(&machine.layout).ok().flatten() != Some(now)).then_some("the kernel has other rules"))
}

fn is_loaded(machine: &Machine) -> Result<bool> {
    Ok(!machine.layout.is_confined() && nftables::listing()?.is_some())
}

fn install() -> Result<()> {
    packages::provide(nftables::PROGRAM, "nftables", "nftables.service")
}
