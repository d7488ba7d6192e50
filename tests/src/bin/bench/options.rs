//! The command line. `scripts/bench` builds and installs what it names.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use muster_tests::{Build, built, repository};

pub struct Options {
    pub parts: Vec<String>,
    /// The results go beside this, with the endings json, md and svg.
    pub output: PathBuf,
    /// Only print the parts that would run.
    pub list: bool,
    pub update: bool,
    pub thorough: bool,
    pub hosts: u8,
    pub commit: Option<String>,
    /// What `scripts/bench-peers` has installed.
    pub peers: PathBuf,
    agent: Option<PathBuf>,
    old_agent: Option<PathBuf>,
    bare_agent: Option<PathBuf>,
}

impl Options {
    pub fn parse(mut words: impl Iterator<Item = String>) -> anyhow::Result<Self> {
        let mut options = Self {
            parts: Vec::new(),
            output: repository().join("target/bench/results.json"),
            list: false,
            update: false,
            thorough: false,
            hosts: 20,
            commit: None,
            peers: repository().join("target/bench/peers"),
            agent: None,
            old_agent: None,
            bare_agent: None,
        };
        while let Some(word) = words.next() {
            let mut value = || words.next().with_context(|| format!("{word} needs a value"));
            match word.as_str() {
                "--output" => options.output = std::path::absolute(value()?)?,
                "--list" => options.list = true,
                "--update" => options.update = true,
                "--thorough" => options.thorough = true,
                "--hosts" => options.hosts = value()?.parse().unwrap_or(0),
                "--commit" => options.commit = Some(value()?),
                "--agent" => options.agent = Some(std::path::absolute(value()?)?),
                "--old-agent" => options.old_agent = Some(std::path::absolute(value()?)?),
                "--bare-agent" => options.bare_agent = Some(std::path::absolute(value()?)?),
                _ if word.starts_with('-') => bail!("there is no option {word}; docs/benchmarks.md lists them"),
                _ => options.parts.push(word.clone()),
            }
        }
        ensure!((1..=200).contains(&options.hosts), "--hosts takes a number from 1 to 200");
        Ok(options)
    }

    /// Without `--agent`, the one that cargo has built beside this program.
    pub fn build(&self) -> Build {
        Build::with_agent(&self.agent.clone().unwrap_or_else(|| built("muster-agent")))
    }

    pub fn old_build(&self) -> Build {
        self.old_agent.as_deref().map_or_else(|| Build::of_commit("older"), Build::with_agent)
    }

    pub fn bare_agent(&self) -> PathBuf {
        self.bare_agent.clone().unwrap_or_else(|| built("bare-agent"))
    }
}
