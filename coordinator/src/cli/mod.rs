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
mod events;
mod exports;
mod fleet_file;
mod inventory;
mod join_tokens;
mod man;
mod nodes;
mod output;
mod pools;
mod progress;
mod releases;
mod render;
mod rollouts;
mod saved_plan;
mod secrets;
mod status;
mod stdout;
mod tasks;
mod upkeep;
mod vips;
mod webhook;

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, FromArgMatches};
use muster_shared::logging::{Format, start_logging};
use muster_shared::stamp::Stamp;

use crate::{daemon, fleet};
use arguments::{Arguments, Command};
use client::Client;
use output::{remark, say, show};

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
        Command::Init { fleet } => fleet_file::init(&fleet, json)?,
        Command::Check { fleet } => fleet_file::check(&fleet, json)?,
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
        Command::Status => show(json, &client()?.get(&["status"]).await?, status::print)?,
        Command::Nodes { pool } => nodes::list(&client()?, pool, json).await?,
        Command::Node(command) => nodes::run(&client()?, command, json).await?,
        Command::Pools { pool, claimed } => pools::run(&client()?, pool, claimed, json).await?,
        Command::Vips { name } => vips::show(&client()?, name, json).await?,
        Command::History => rollouts::history(&client()?, json).await?,
        Command::Events { follow, node, limit } => events::run(&client()?, follow, node, limit, json).await?,
        Command::Rollout(command) => rollouts::run(&client()?, command, json).await?,
        Command::Freeze => rollouts::freeze(&client()?, json).await?,
        Command::Thaw => rollouts::thaw(&client()?, json).await?,
        Command::Inventory(asked) => inventory::run(&client()?, asked).await?,
        Command::Webhook(command) => webhook::run(&client()?, command, json).await?,
        Command::Exports(command) => exports::run(&client()?, command, json).await?,
        Command::Render(render) => render::run(state_dir.as_deref(), render, json).await?,
        Command::Secret(command) => secrets::run(&client()?, command, json).await?,
        Command::ApiToken(command) => api_tokens::run(&client()?, command, json).await?,
        Command::Openapi => output::json(&crate::api::openapi::document())?,
        Command::Ca(command) => ca::run(&client()?, command, json).await?,
        Command::JoinToken(command) => join_tokens::run(&client()?, command, json).await?,
        Command::Release(command) => releases::run(&client()?, command, json).await?,
    }
    Ok(ExitCode::SUCCESS)
}
