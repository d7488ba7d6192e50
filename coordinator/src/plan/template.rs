//! Jinja templates: strict about undefined names, bounded in time and size, and watched for what they read.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Enumerator, Object};
use minijinja::{AutoEscape, Environment, Error, UndefinedBehavior, Value};
use muster_shared::names::Name;
use muster_shared::text;

use crate::fleet::{SecretRef, TemplateSecrets};
use crate::world::Unsealed;

const MAX_OUTPUT: usize = 16 << 20;
/// Steps of the template engine: enough for a few lines about each of 100,000 nodes.
const MAX_STEPS: u64 = 10_000_000;

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_debug(true);
    if let Ok(syntax) = SyntaxConfig::builder().keep_trailing_newline(true).build() {
        environment.set_syntax(syntax);
    }
    environment
}

/// Finds syntax errors.
pub fn check(name: &str, source: &str) -> Result<(), String> {
    environment().template_from_named_str(name, source).map(drop).map_err(|error| explain(&error))
}

pub fn note_secrets(source: &str, secrets: &mut TemplateSecrets) {
    for call in source.split("secret(").skip(1) {
        match call
            .split(')')
            .next()
            .and_then(|name| name.trim().trim_matches(['"', '\'']).parse().ok().filter(|_| name.contains(['"', '\''])))
        {
            Some(name) => drop(secrets.named.insert(name)),
            None => secrets.computed = true,
        }
    }
}

fn explain(error: &Error) -> String {
    let place = format!("template {} line {}", error.name().unwrap_or("?"), error.line().unwrap_or(1));
    let what = error.detail().map_or_else(|| error.kind().to_string(), |detail| format!("{}: {detail}", error.kind()));
    let line = error.template_source().and_then(|source| source.lines().nth(error.line()?.checked_sub(1)?));
    let line = line.map_or(String::new(), |line| format!(", in `{}`", text::clip(line.trim(), 120)));
    text::clip(&format!("{place}: {what}{line}"), 600)
}

/// What a render looked at.
#[derive(Debug, Clone, Default)]
pub struct Reads {
    /// `node` or `vars`: without these, every node gets the same output.
    pub own: bool,
    pub pools: BTreeSet<Name>,
    pub secrets: BTreeSet<Name>,
}

/// Gives the nodes of each pool.
pub trait Rosters: Send + Sync + std::fmt::Debug {
    fn names(&self) -> Vec<Name>;
    fn roster(&self, pool: &Name) -> Option<Value>;
}

pub struct Inputs {
    pub node: Value,
    pub vars: Value,
    pub fleet: Value,
    pub vips: Value,
    pub pools: Arc<dyn Rosters>,
    pub secrets: Unsealed,
}

pub struct Templates(Environment<'static>);

impl Templates {
    pub fn new(sources: &BTreeMap<String, String>) -> Self {
        let (mut environment, sources) = (environment(), sources.clone());
        environment.set_loader(move |name: &str| Ok(sources.get(name).cloned()));
        Self(environment)
    }

    pub fn render(&self, name: &str, inputs: Inputs) -> (Result<Vec<u8>, String>, Reads) {
        let reads = Arc::new(Mutex::new(Reads::default()));
        let pools = Value::from_object(Pools { rosters: inputs.pools, reads: reads.clone() });
        let (secrets, noted) = (inputs.secrets, reads.clone());
        let secret = Value::from_function(move |name: &str| {
            let invalid = |why: String| Error::new(minijinja::ErrorKind::InvalidOperation, why);
            let name: Name = name.parse().map_err(|_| invalid("that is not the name of a secret".into()))?;
            noted.lock().unwrap_or_else(PoisonError::into_inner).secrets.insert(name.clone());
            secrets.text(&SecretRef::Named(name)).map(str::to_owned).map_err(invalid)
        });
        let root = Root {
            secret,
            node: inputs.node,
            vars: inputs.vars,
            fleet: inputs.fleet,
            vips: inputs.vips,
            pools,
            reads: reads.clone(),
        };
        let mut output = Bounded(Vec::new());
        let template = self.0.get_template(name);
        let result =
            template.and_then(|template| template.render_captured_to(Value::from_object(root), &mut output).map(drop));
        let result = result.map(|()| output.0).map_err(|error| match error.kind() {
            minijinja::ErrorKind::WriteFailure => {
                format!("template {name} gives more than {}", text::bytes(MAX_OUTPUT as u64))
            }
            _ => explain(&error),
        });
        (result, std::mem::take(&mut reads.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

#[derive(Debug)]
struct Root {
    secret: Value,
    node: Value,
    vars: Value,
    fleet: Value,
    vips: Value,
    pools: Value,
    reads: Arc<Mutex<Reads>>,
}

impl Object for Root {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let (value, own) = match key.as_str()? {
            "node" => (&self.node, true),
            "vars" => (&self.vars, true),
            "fleet" => (&self.fleet, false),
            "vips" => (&self.vips, false),
            "pools" => (&self.pools, false),
            "secret" => (&self.secret, false),
            _ => return None,
        };
        self.reads.lock().ok()?.own |= own;
        Some(value.clone())
    }
}

#[derive(Debug)]
struct Pools {
    rosters: Arc<dyn Rosters>,
    reads: Arc<Mutex<Reads>>,
}

impl Object for Pools {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let pool: Name = key.as_str()?.parse().ok()?;
        let roster = self.rosters.roster(&pool)?;
        self.reads.lock().ok()?.pools.insert(pool);
        Some(roster)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.rosters.names().iter().map(|name| name.as_str().into()).collect())
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
