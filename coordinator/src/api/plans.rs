//! Routes that say what a proposal would do, and the one that carries it out.

use std::panic::{AssertUnwindSafe, catch_unwind};

use axum::Json;
use axum::extract::State;
use muster_shared::blob::{Blob, Hash};
use muster_shared::names::NodePath;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Failure, Role, Route, Shared, preflight};
use crate::engine::{Applied, Proposal, Refusal, Shown};
use crate::fleet::Fleet;
use crate::plan::preview::Plan;
use crate::world::{Author, World};

/// It needs `fingerprint` or `base_revision`, so that it cannot overwrite what its sender has not heard of.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyRequest {
    pub proposal: Proposal,
    /// Of the plan that was agreed to. If the plan is another by now, nothing is applied.
    pub fingerprint: Option<Hash>,
    /// The latest revision that the sender knows of, or 0. If there is a later one, nothing is changed.
    pub base_revision: Option<u64>,
    /// No waves and no soak.
    #[serde(default)]
    pub at_once: bool,
    /// Allow what cannot be undone.
    #[serde(default)]
    pub allow_destroy: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RenderRequest {
    /// As in a proposal.
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub fleet: Fleet,
    pub node: String,
    pub path: NodePath,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post("/v1/plan", Role::Plan, "plan", "Says what a proposal would change", plan),
        Route::post("/v1/render", Role::Plan, "render", "Gives a file as a node would get it, without secrets", render),
        Route::post("/v1/apply", Role::Admin, "apply", "Makes a proposal the latest revision", apply),
    ]
}

async fn plan(State(daemon): Shared, Caller { author, role }: Caller, Json(proposal): Json<Proposal>) -> Answer<Plan> {
    let (blobs, doubts) = (daemon.blobs.clone(), preflight::verify_pools(&daemon, &proposal, role).await?);
    let drafted = daemon.engine.read(move |engine, now| {
        let read = |blob: Blob| blobs.read(blob.hash).ok();
        let mut plan = contained(|| match role {
            Role::Admin => Ok(engine.draft(proposal, &author, &read, now)?.plan),
            _ => engine.blind_plan(proposal, &author, &read, now),
        })?;
        plan.warnings.extend(doubts.into_iter().chain(interruption(&engine.world, &plan, &author)));
        Ok::<_, Refusal>(plan)
    });
    Ok(Json(drafted.await??))
}

async fn apply(
    State(daemon): Shared,
    Caller { author, role }: Caller,
    Json(request): Json<ApplyRequest>,
) -> Answer<Applied> {
    let ApplyRequest { proposal, fingerprint, base_revision, at_once, allow_destroy } = request;
    if fingerprint.is_none() && base_revision.is_none() {
        let why = "give the `fingerprint` of a plan, or the latest revision that you know of as `base_revision`";
        return Err(Failure::bad_request(why));
    }
    preflight::verify_pools(&daemon, &proposal, role).await?;
    preflight::replicate_for(&daemon, &proposal).await?;
    let blobs = daemon.blobs.clone();
    let applied = daemon.engine.change(move |engine, now| {
        let mut draft = contained(|| engine.draft(proposal, &author, &|blob| blobs.read(blob.hash).ok(), now))?;
        check_base(&engine.world, base_revision.filter(|_| fingerprint.is_some() || !draft.plan.changes.is_empty()))?;
        if !draft.revision.fleet.blobs().all(|blob| blobs.has(blob)) {
            let why = "the coordinator no longer has all the files of this plan; plan again";
            return Err(Refusal::Conflict(why.into()));
        }
        let warning = interruption(&engine.world, &draft.plan, &author);
        draft.plan.warnings.extend(warning);
        engine.apply(draft, fingerprint, at_once, allow_destroy, now)
    });
    Ok(Json(applied.await??))
}

/// A fleet is checked by the command line that sends it, and a caller may send one that breaks what the planner relies
/// on. `work` only reads the engine, so its panic need not end the coordinator.
fn contained<T>(work: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    let why = "no plan can be made of this fleet, and nothing was changed; the coordinator's log says more";
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Refusal::Conflict(why.into())))
}

fn check_base(world: &World, base: Option<u64>) -> Result<(), Refusal> {
    match world.latest().zip(base) {
        Some(((latest, _), base)) if latest.number != base => Err(Refusal::Conflict(format!(
            "the plan is stale: revision {} by {} came first ({}); nothing was applied, so plan again",
            latest.number, latest.author, latest.summary
        ))),
        _ => Ok(()),
    }
}

/// A warning, if the plan would cut somebody else's rollout short.
fn interruption(world: &World, plan: &Plan, author: &Author) -> Option<String> {
    let (latest, rollout) = world.latest()?;
    (rollout.state.is_open() && latest.author != *author && !plan.changes.is_empty())
        .then(|| format!("this supersedes revision {} by {}, which is still rolling out", latest.number, latest.author))
}

async fn render(State(daemon): Shared, Json(request): Json<RenderRequest>) -> Answer<Shown> {
    let (blobs, RenderRequest { fleet, node, path }) = (daemon.blobs.clone(), request);
    let shown = daemon.engine.read(move |engine, now| {
        contained(|| engine.show_file(fleet, &node, &path, &|blob| blobs.read(blob.hash).ok(), now))
    });
    Ok(Json(shown.await??))
}
