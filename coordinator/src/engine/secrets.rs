//! Sets and removes secrets, pins them to revisions, and keeps them out of what nodes report.

use std::collections::BTreeSet;

use muster_shared::blob::Hash;
use muster_shared::names::Name;
use muster_shared::report::{Status, Upgrade};
use muster_shared::text;

use super::{Engine, Refusal, Report};
use crate::fleet::{Fleet, SecretRef};
use crate::store::blobs::UNUSED_GRACE;
use crate::world::{
    Author, EventKind, MAX_SECRET, Mask, NamedSecret, Now, Pins, Revision, Rollout, RolloutState, Secret, SecretVersion,
};

/// The purpose in the fingerprint of a file that the fleet file names as a secret.
pub const UPLOADED: &str = "uploaded";

impl Engine {
    /// Stores a value, and gives the fingerprint that it is kept under.
    fn keep_secret(&mut self, purpose: &str, value: &[u8], now: Now) -> Result<Hash, Refusal> {
        if value.is_empty() || value.len() > MAX_SECRET {
            return Err(Refusal::Conflict(format!(
                "a secret must have from 1 byte to {}",
                text::bytes(MAX_SECRET as u64)
            )));
        }
        let fingerprint = self.vault.fingerprint(purpose, value);
        if self.world.secrets.contains_key(&fingerprint) {
            // A saved plan may name it from now on.
            self.world.secrets.update(&fingerprint, |secret| secret.added_at = now.wall);
        } else {
            let sealed = self.vault.seal(value).map_err(|error| Refusal::Conflict(error.to_string()))?;
            self.world.secrets.insert(fingerprint, Secret { sealed, added_at: now.wall });
            self.renew_mask();
        }
        Ok(fingerprint)
    }

    /// A file that the fleet file names as a secret.
    pub fn upload_secret(&mut self, value: &[u8], now: Now) -> Result<Hash, Refusal> {
        self.keep_secret(UPLOADED, value, now)
    }

    /// Gives the revision that rolls the value out, if the fleet uses the secret and has another value.
    pub fn set_secret(&mut self, name: &Name, value: &[u8], author: &Author, now: Now) -> Result<Option<u64>, Refusal> {
        let value = self.keep_secret("named", value, now)?;
        let old = self.world.secret_names.get(name).map(|old| old.version);
        let version = old.filter(|old| old.value == value).unwrap_or_else(|| {
            // Revisions may remember a secret that was removed.
            let pinned = self.world.revisions.values().filter_map(|revision| revision.pins.get(name).copied());
            SecretVersion { number: pinned.chain(old).map(|old| old.number).max().unwrap_or(0) + 1, value }
        });
        let summary = format!("secret {name} set to version {}", version.number);
        if old != Some(version) {
            self.world
                .secret_names
                .insert(name.clone(), NamedSecret { version, set_at: now.wall, author: author.clone() });
            self.world.record(now, EventKind::Secret, Some(author), None, &summary);
            self.collect_secrets(old.map(|old| old.value), now);
            // A login that was refused may work now.
            self.forget_machine_troubles();
        }

        let Some((goal, rollout)) = self.world.goal() else { return Ok(None) };
        let may_use = goal.fleet.template_secrets.computed || goal.fleet.secret_names().contains(name);
        if !may_use || goal.pins.get(name) == Some(&version) {
            return Ok(None);
        }
        let state = if rollout.state == RolloutState::Paused { rollout.state } else { RolloutState::Running };
        // The other secrets stay as they are: one of them may have been rolled back.
        let mut pins = goal.pins.clone();
        pins.insert(name.clone(), version);
        let revision = self.next_revision(goal.fleet.clone(), goal.agent.clone(), pins, author, summary, now);
        let number = revision.number;
        self.adopt(revision, Rollout::new(state, false), now);
        Ok(Some(number))
    }

    pub fn remove_secret(&mut self, name: &Name, author: &Author, now: Now) -> Result<(), Refusal> {
        if self.secrets_in_use().contains(name) && self.world.secret_names.contains_key(name) {
            return Err(Refusal::Conflict(format!(
                "secret {name} is in use; first apply a fleet file that does without it"
            )));
        }
        let removed = self.world.secret_names.remove(name);
        let removed = removed
            .ok_or_else(|| Refusal::NotFound(format!("there is no secret {name}; `muster secret list` lists them")))?;
        self.world.record(now, EventKind::Secret, Some(author), None, &format!("secret {name} removed"));
        self.collect_secrets(Some(removed.version.value), now);
        Ok(())
    }

    /// Those that the fleet names, and those that templates have read.
    pub fn secrets_in_use(&self) -> BTreeSet<&Name> {
        let fleets = self.world.goal().map(|(goal, _)| &*goal.fleet).into_iter().chain(self.world.fleet());
        fleets.flat_map(Fleet::secret_names).chain(self.outputs.values().flat_map(|output| &output.secrets)).collect()
    }

    /// The newest version of each secret that the fleet may use.
    pub(super) fn newest_pins(&self, fleet: &Fleet) -> Pins {
        let named = fleet.secret_names();
        let used =
            self.world.secret_names.iter().filter(|(name, _)| fleet.template_secrets.computed || named.contains(name));
        used.map(|(name, secret)| (name.clone(), secret.version)).collect()
    }

    /// For another try of a revision: a secret that has been set since is probably the cure.
    pub(super) fn mended_pins(&self, revision: &Revision) -> Pins {
        let mut newer = self.newest_pins(&revision.fleet);
        newer.retain(|name, _| {
            self.world.secret_names.get(name).is_some_and(|secret| secret.set_at > revision.created_at)
        });
        revision.pins.clone().into_iter().chain(newer).collect()
    }

    /// A template that asks for a missing secret blocks only its own nodes. One that the fleet file names stops the plan.
    pub(super) fn check_secrets(&self, fleet: &Fleet, pins: &Pins) -> Result<(), Refusal> {
        let is_pinned = |secret: &SecretRef| matches!(secret, SecretRef::Named(name) if pins.contains_key(name));
        let missing =
            fleet.secrets().into_iter().find(|secret| !is_pinned(secret) && self.world.sealed(secret).is_none());
        missing.map_or(Ok(()), |secret| Err(Refusal::Conflict(secret.missing())))
    }

    pub(super) fn unseal(&self, revision: &Revision) {
        let open = |value| self.vault.unseal(&self.world.secrets.get(&value)?.sealed).ok();
        let values = revision.secret_values().filter_map(|(secret, value)| Some((secret, open(value)?.into())));
        revision.secrets.fill(values.collect());
    }

    pub(super) fn renew_mask(&mut self) {
        let values = self.world.secrets.values().filter_map(|secret| self.vault.unseal(&secret.sealed).ok());
        self.world.seen.mask = Mask::of(values);
    }

    /// Removes the values that nothing needs: `spent` at once, others when no saved plan can name them any more.
    pub(super) fn collect_secrets(&mut self, spent: Option<Hash>, now: Now) {
        let world = &mut self.world;
        let mut used: BTreeSet<_> = world.secrets_of_machines().filter_map(SecretRef::uploaded).collect();
        used.extend(world.revisions.values().flat_map(Revision::secret_values).map(|(_, value)| value));
        used.extend(world.secret_names.values().map(|secret| secret.version.value));
        let is_old =
            |secret: &Secret| now.wall.duration_since(secret.added_at).as_secs() > UNUSED_GRACE.as_secs() as i64;
        let unwanted =
            |value: &Hash, secret: &Secret| !used.contains(value) && (spent == Some(*value) || is_old(secret));
        if !world.secrets.remove_where(unwanted).is_empty() {
            self.renew_mask();
        }
    }
}

impl Report {
    /// A check, a hook or a unit may quote a secret that it was given.
    pub(super) fn masked(mut self, mask: &Mask) -> Self {
        match &mut self {
            Self::Status(Status { busy, failure, resources, checks, vrrp, backends, .. }) => {
                mask.hide_in(busy.iter_mut().chain(failure));
                mask.hide_in(
                    resources.iter_mut().flat_map(|resource| resource.message.iter_mut().chain(&mut resource.diff)),
                );
                mask.hide_in_keys(resources.iter_mut().map(|resource| &mut resource.key));
                mask.hide_in(checks.iter_mut().flat_map(|check| &mut check.message));
                mask.hide_in(vrrp.iter_mut().flat_map(|vrrp| &mut vrrp.problem));
                mask.hide_in(backends.iter_mut().flat_map(|backend| &mut backend.message));
            }
            Self::Upgrade(Upgrade { busy, obstacle, failed, .. }) => {
                mask.hide_in(busy.iter_mut().chain(obstacle).chain(failed.iter_mut().map(|failed| &mut failed.cause)));
            }
            _ => {}
        }
        self
    }
}
