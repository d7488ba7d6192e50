//! Muster's own HAProxy.

use std::path::Path;

use anyhow::{Result, bail};
use muster_shared::desired::BalancerSpec;

use super::{Detail, Difference, Kind, Machine, Original, Stage};

impl Kind for BalancerSpec {
    fn stage(&self) -> Stage {
        Stage::Balancer
    }

    fn paths(&self) -> Vec<&Path> {
        Vec::new()
    }

    fn remember(&self, _: &Machine) -> Result<Original> {
        Ok(Original::default())
    }

    fn compare(&self, _: &Machine, _: Option<&Original>, _: Detail) -> Result<Option<Difference>> {
        bail!("this agent cannot run a balancer")
    }

    fn apply(&self, _: &Machine, _: &Original) -> Result<()> {
        bail!("this agent cannot run a balancer")
    }

    fn compare_original(&self, _: &Machine, _: &Original, _: Detail) -> Result<Option<Difference>> {
        Ok(None)
    }

    fn restore(&self, _: &Machine, _: &Original) -> Result<()> {
        Ok(())
    }
}
