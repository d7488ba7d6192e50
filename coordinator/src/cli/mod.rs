//! The `muster` command.

mod api_tokens;
mod apply;
mod arguments;
mod backup;
mod ca;
mod client;
mod completions;
mod demo;
mod doctor;
mod exports;
mod inventory;
mod man;
mod output;
mod progress;
mod secrets;
mod stdout;
mod tables;
mod tasks;
mod upkeep;
mod vips;
mod webhook;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::{CommandFactory, FromArgMatches};
use muster_shared::logging::{Format, start_logging};
use muster_shared::names::Name;
use muster_shared::stamp::Stamp;
use reqwest::Method;
use serde_json::json;

use crate::api::views::*;
use crate::engine::TokenRequest;
use crate::world::Event;
use crate::{daemon, fleet};
use arguments::{Arguments, Command, NodeCommand, ReleaseCommand, RolloutCommand, TokenCommand};
use client::{Client, Unreachable};
use output::{done, remark, say, show};

/// The command was given wrongly, and nothing was done.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

pub fn main(stamp: Stamp) -> ExitCode {
    // reqwest takes its cryptography from here.
    let _ = std::sync::Arc::unwrap_or_clone(muster_shared::transport::crypto()).install_default();
    let version: &str = format!("{} (commit {}, {})", stamp.version, stamp.commit, stamp.arch).leak();
    let matches = Arguments::command().version(version).try_get_matches();
    let result = match matches.and_then(|matches| Arguments::from_arg_matches(&matches)) {
        Ok(arguments) if matches!(arguments.command, Command::Serve { .. }) => as_service(arguments, stamp),
        Ok(arguments) => block_on(tokio::runtime::Builder::new_current_thread(), run(arguments, stamp)),
        Err(mistake) if mistake.use_stderr() => {
            remark(mistake.to_string().trim_end());
            Ok(ExitCode::from(2))
        }
        Err(help) => {
            say(help.to_string().trim_end());
            Ok(ExitCode::SUCCESS)
        }
    };
    result.and_then(|code| stdout::check().map(|()| code)).unwrap_or_else(|error| {
        let invalid = error.is::<fleet::Invalid>();
        remark(if invalid { error.to_string() } else { format!("error: {error:#}") });
        ExitCode::from(if invalid || error.is::<Usage>() { 2 } else { 1 })
    })
}

/// Why a service has ended belongs in its log, in the same format.
fn as_service(arguments: Arguments, stamp: Stamp) -> Result<ExitCode> {
    let format = if arguments.json { Format::Json } else { Format::wanted() };
    start_logging("muster", format);
    match block_on(tokio::runtime::Builder::new_multi_thread(), run(arguments, stamp)) {
        Err(error) if format != Format::Text => {
            format.log(tracing::Level::ERROR, module_path!(), &format!("{error:#}"));
            Ok(ExitCode::from(if error.is::<Usage>() { 2 } else { 1 }))
        }
        result => result,
    }
}

fn block_on(mut builder: tokio::runtime::Builder, work: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

async fn run(Arguments { state_dir, json, command }: Arguments, stamp: Stamp) -> Result<ExitCode> {
    let client = || Client::new(state_dir.as_deref());
    match command {
        Command::Serve { listen, advertise, location, http } => {
            daemon::serve(daemon::Options { state_dir, listen, advertise, location, http }, stamp).await?;
        }
        Command::Backup { file } => return backup::backup(&client()?, &file, json).await,
        Command::Restore(restore) => backup::restore(state_dir.as_deref(), restore, json)?,
        Command::Doctor(location) => return doctor::run(state_dir.as_deref(), &location, &stamp, json).await,
        Command::Demo | Command::Completions(_) if json => bail!(Usage("this command has no JSON to print".into())),
        Command::Demo => demo::run().await?,
        Command::Schema => output::json(&fleet::schema())?,
        Command::Completions(completions) => completions::print(completions),
        Command::Man { directory } => man::write(&directory, json)?,
        Command::Exec(exec) => return tasks::exec(&client()?, exec, json).await,
        Command::Init { fleet } => apply::init(&fleet)?,
        Command::Check { fleet } => apply::check(&fleet, json)?,
        Command::Plan { fleet, exit_code, out } => {
            if apply::plan(state_dir.as_deref(), &fleet, out.as_deref(), json).await? && exit_code {
                return Ok(ExitCode::from(3));
            }
        }
        Command::Apply { plan: Some(saved), manner, .. } => {
            apply::apply_saved(&client()?, &saved, &manner, json).await?
        }
        Command::Apply { fleet, manner, .. } => apply::apply_file(state_dir.as_deref(), &fleet, &manner, json).await?,
        Command::Rollback { revision, manner } => apply::rollback(&client()?, revision, &manner, json).await?,
        Command::Status => show(json, &client()?.get(&["status"]).await?, tables::status)?,
        Command::Nodes { pool } => nodes(&client()?, pool, json).await?,
        Command::Node(command) => node(&client()?, command, json).await?,
        Command::Pools { pool, claimed } => pools(&client()?, pool, claimed, json).await?,
        Command::Vips { name } => vips::show(&client()?, name, json).await?,
        Command::History => {
            show(json, &client()?.get::<Vec<_>>(&["revisions"]).await?, |history| tables::history(history))?
        }
        Command::Events { follow, node, limit } => events(&client()?, follow, node, limit, json).await?,
        Command::Rollout(command) => rollout(&client()?, command, json).await?,
        Command::Freeze => {
            steer(&client()?, "freeze", "The fleet is frozen; `muster thaw` lets it go on.", json).await?
        }
        Command::Thaw => steer(&client()?, "thaw", "The fleet is not frozen.", json).await?,
        Command::Inventory(asked) => inventory::run(&client()?, asked).await?,
        Command::Webhook(command) => webhook::run(&client()?, command, json).await?,
        Command::Exports(command) => exports::run(&client()?, command, json).await?,
        Command::Render(render) => exports::render(state_dir.as_deref(), render, json).await?,
        Command::Secret(command) => secrets::run(&client()?, command, json).await?,
        Command::ApiToken(command) => api_tokens::run(&client()?, command, json).await?,
        Command::Openapi => output::json(&crate::api::openapi::document())?,
        Command::Ca(command) => ca::run(&client()?, command, json).await?,
        Command::JoinToken(command) => token(&client()?, command, json).await?,
        Command::Release(ReleaseCommand::Add { binary }) => add_release(&client()?, &binary, json).await?,
        Command::Release(ReleaseCommand::List) => {
            show(json, &client()?.get::<Vec<_>>(&["releases"]).await?, |all| tables::releases(all))?
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn pool(client: &Client, name: &Name) -> Result<PoolView> {
    let pools: Vec<PoolView> = client.get(&["pools"]).await?;
    pools
        .into_iter()
        .find(|pool| pool.name == *name)
        .with_context(|| format!("there is no pool {name}; `muster pools` lists them"))
}

async fn nodes(client: &Client, only: Option<Name>, json: bool) -> Result<()> {
    let mut nodes: Vec<NodeView> = client.get(&["nodes"]).await?;
    if let Some(name) = only {
        let pool = pool(client, &name).await?;
        nodes.retain(|node| node.pool == pool.name);
    }
    show(json, &nodes, |nodes| tables::nodes(nodes))
}

async fn pools(client: &Client, only: Option<Name>, claimed: bool, json: bool) -> Result<()> {
    let Some(name) = only else {
        return show(json, &client.get::<Vec<_>>(&["pools"]).await?, |pools| tables::pools(pools));
    };
    let mut pool = pool(client, &name).await?;
    pool.machines.retain(|machine| !claimed || machine.state == MachineState::Claimed);
    show(json, &pool, |pool| match pool.provider {
        Some(_) => tables::machines(&pool.machines),
        None => say(format!("Machines join pool {name} with a token; `muster nodes --pool {name}` lists them.")),
    })
}

async fn node(client: &Client, command: NodeCommand, json: bool) -> Result<()> {
    match command {
        NodeCommand::Show { name } => show(json, &client.get(&["nodes", &name]).await?, tables::node)?,
        NodeCommand::Logs(logs) => tasks::logs(client, logs, json).await?,
        NodeCommand::Drain(node) => upkeep::drain(client, node, json).await?,
        NodeCommand::Undrain(node) => upkeep::undrain(client, node, json).await?,
        NodeCommand::Reboot(reboot) => upkeep::reboot(client, reboot, json).await?,
        NodeCommand::Replace(replace) => upkeep::replace(client, replace, json).await?,
        NodeCommand::Forget { machine } => {
            client.send::<()>(client.request(Method::DELETE, &["machines", &machine])?).await?;
            done(json, json!({ "machine": machine, "forgotten": true }), format!("{machine} is forgotten."))?;
        }
        NodeCommand::Approve { name } => {
            client.post::<()>(&["nodes", &name, "approve"], &()).await?;
            done(json, json!({ "name": name, "approved": true }), format!("{name} is approved."))?;
        }
        NodeCommand::Remove { name, keep_files, allow_destroy } => {
            let request = client.request(Method::DELETE, &["nodes", &name])?;
            let crate::api::nodes::Removal { removed } =
                client.send(request.query(&[("keep_files", keep_files), ("allow_destroy", allow_destroy)])).await?;
            let sentence = match removed {
                true => format!("{name} is removed."),
                false => format!("{name} is being drained, shut down and deleted. The next apply may fill its place."),
            };
            done(json, json!({ "name": name, "removed": removed }), sentence)?;
        }
    }
    Ok(())
}

async fn steer(client: &Client, action: &str, sentence: &str, json: bool) -> Result<()> {
    client.post::<()>(&[action], &()).await?;
    done(json, json!({ "frozen": action == "freeze" }), sentence)
}

async fn rollout(client: &Client, command: RolloutCommand, json: bool) -> Result<()> {
    match command {
        RolloutCommand::Status => {}
        RolloutCommand::Pause => client.post(&["rollout", "pause"], &()).await?,
        RolloutCommand::Resume => client.post(&["rollout", "resume"], &()).await?,
        RolloutCommand::Abort => client.post(&["rollout", "abort"], &()).await?,
    }
    show(json, &client.get::<Option<_>>(&["rollout"]).await?, |rollout| tables::rollout(rollout.as_ref()))
}

async fn events(client: &Client, follow: bool, node: Option<String>, limit: usize, json: bool) -> Result<()> {
    let request = || Ok::<_, anyhow::Error>(client.request(Method::GET, &["events"])?.query(&[("node", &node)]));
    // With --limit 0, one event is still needed to know where to go on from.
    let mut events: Vec<Event> = client.send(request()?.query(&[("limit", limit.max(follow.into()))])).await?;
    if !follow {
        return show(json, &events, |events| events.iter().for_each(tables::event));
    }
    let mut after = events.last().map_or(0, |event| event.id);
    events.truncate(limit);
    stdout::while_read(async {
        loop {
            for event in &events {
                if json { output::json_line(event)? } else { tables::event(event) }
            }
            events = match client.send(request()?.query(&[("after", after)])).await {
                Err(error) if error.is::<Unreachable>() => {
                    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                    Vec::new()
                }
                newer => newer?,
            };
            after = events.last().map_or(after, |event| event.id);
        }
    })
    .await
}

async fn token(client: &Client, command: TokenCommand, json: bool) -> Result<()> {
    match command {
        TokenCommand::Create { pool, ttl, uses, name, approve, replace } => {
            let request =
                TokenRequest { pool, ttl_seconds: ttl.as_secs(), uses, name, needs_approval: approve, replace };
            show(json, &client.post(&["join-tokens"], &request).await?, |new: &NewToken| say(&new.token))
        }
        TokenCommand::List => {
            show(json, &client.get::<Vec<_>>(&["join-tokens"]).await?, |tokens| tables::tokens(tokens))
        }
        TokenCommand::Revoke { id } => {
            client.send::<()>(client.request(Method::DELETE, &["join-tokens", &id])?).await?;
            done(json, json!({ "id": id, "revoked": true }), format!("Token {id} is revoked."))
        }
    }
}

async fn add_release(client: &Client, path: &Path, json: bool) -> Result<()> {
    let add = async {
        let binary = crate::fleet::typed::read(path, crate::api::MAX_REQUEST as u64)?;
        client.send::<ReleaseView>(client.request(Method::POST, &["releases"])?.body(binary)).await
    };
    let release = add.await.with_context(|| format!("cannot add {}", path.display()))?;
    show(json, &release, |release| {
        let commit = release.commit.short();
        let next = if release.wanted {
            "It is the wanted one.".to_owned()
        } else {
            format!("[agent] commit = \"{commit}\" asks for it.")
        };
        say(format!("Added agent {commit} for {}. {next}", release.arch));
    })
}
