//! A secret's versions go out, and come back, with revisions.

use muster_shared::desired::Resource;

use super::exports::{POOLS, fleet};
use super::sim::{Sim, author};
use crate::engine::{Proposal, Refusal};
use crate::store::blobs::UNUSED_GRACE;
use crate::world::RolloutState;

impl Sim {
    fn set_secret(&mut self, name: &str, value: &str) -> Option<u64> {
        self.act(|engine, now| engine.set_secret(&name.parse().unwrap(), value.as_bytes(), &author(), now)).unwrap()
    }

    fn remove_secret(&mut self, name: &str) -> Result<(), Refusal> {
        self.act(|engine, now| engine.remove_secret(&name.parse().unwrap(), &author(), now))
    }

    fn settled_apps(&mut self) -> Vec<String> {
        self.settle();
        self.puppets.iter().map(|puppet| puppet.app.clone()).collect()
    }
}

#[test]
fn a_new_value_rolls_out_in_waves_a_bad_one_halts_and_a_rollback_brings_the_old_one() {
    let story = fleet("pools = ['web']", "{{ secret('db') }}");
    let mut sim = Sim::new();
    assert_eq!(sim.set_secret("db", "first"), None);
    sim.apply(&story);
    ["web", "web", "lb"].into_iter().for_each(|pool| _ = sim.join(pool, "x86_64"));
    sim.advance(40);
    let state = sim.puppet("web-1").state.clone().unwrap().1;
    assert!(matches!(&state.resources.to_vec()[1], Resource::File(file) if file.sensitive && file.mode == Some(0o600)));
    assert!(sim.puppet("lb-1").state.as_ref().unwrap().1.contents.is_empty());

    assert_eq!((sim.set_secret("db", "first"), sim.set_secret("unused", "spare")), (None, None));
    assert_eq!(sim.set_secret("db", "second"), Some(2));
    assert_eq!(
        (sim.settled_apps(), sim.waves(2)),
        (["second", "second", ""].map(String::from).into(), ["web-1", "web-2"].map(String::from).into())
    );

    sim.restart();
    sim.advance(2);
    sim.submit(Proposal::Rollback(None), None, false, false).unwrap();
    assert_eq!(sim.settled_apps(), ["first", "first", ""]);
    let plan = sim.plan(&story);
    assert_eq!((&*plan.changes[0].subject, &*plan.changes[0].details[0]), ("secret:db", "version 1 -> 2"));

    sim.set_secret("db", "invalid");
    assert_eq!(
        (sim.settled_apps(), sim.state()),
        (["first", "first", ""].map(String::from).into(), RolloutState::Halted)
    );
    let stale = sim.proposal(&story);
    assert!(sim.submit(stale, Some(plan.fingerprint), false, false).is_err());
}

#[test]
fn a_missing_secret_stops_a_plan_or_holds_a_template_and_one_in_use_stays() {
    let mut sim = Sim::converged(&fleet("", "{{ secret('key-' ~ node.index) }}"), &[("web", 2)]);
    assert!(sim.standing("web-1").reason.contains("`muster secret set key-1`"));
    sim.set_secret("key-1", "of one");
    assert_eq!(sim.settled_apps(), ["of one", ""]);
    assert!(sim.remove_secret("key-1").unwrap_err().to_string().contains("in use"));

    for uses in [
        "[[files]]\npath = '/etc/app'\ncontent = { secret = 'gone' }",
        "[providers.r]\nkind = 'static'\nbootstrap_key = { secret = 'gone' }\n[pools.r]\nprovider = 'r'\nmachines = ['a']",
    ] {
        let proposal = sim.proposal(&format!("{POOLS}{uses}"));
        assert!(
            sim.submit(proposal, None, false, false).unwrap_err().to_string().starts_with("there is no secret gone")
        );
    }

    sim.apply(POOLS);
    sim.settle();
    sim.set_secret("spare", "never used");
    let values = sim.engine.world.secrets.len();
    assert_eq!((sim.remove_secret("key-1"), sim.remove_secret("spare")), (Ok(()), Ok(())));
    assert_eq!(sim.engine.world.secrets.len(), values - 1, "an earlier revision keeps its own");
    sim.submit(Proposal::Rollback(None), None, false, false).unwrap();
    assert_eq!(sim.settled_apps(), ["of one", ""]);
}

#[test]
fn no_hash_in_a_plan_can_be_worked_out_without_the_coordinators_key() {
    let story = fleet("", "{{ node.name }} {{ secret('pin') }}");
    let mut sim = Sim::converged(POOLS, &[("web", 5)]);
    sim.set_secret("pin", "1234");
    let plan = sim.plan(&story);
    let mut draft = |key: u8| {
        sim.engine.vault = crate::store::vault::Vault::with_key(&[key; 32]).unwrap().into();
        sim.engine.world.secrets.remove_where(|_, _| true);
        sim.set_secret("pin", "1234");
        sim.plan(&story)
    };
    let (guess, further) =
        (draft(1), |plan: &crate::plan::preview::Plan| plan.changes.last().unwrap().details[0].clone());
    assert!(further(&plan).starts_with("further variants"));
    assert!(guess.fingerprint != plan.fingerprint && further(&guess) != further(&plan));
}

#[test]
fn a_revision_that_a_wrong_secret_halted_is_resumed_with_the_right_one() {
    let mut sim = Sim::converged(POOLS, &[("web", 1)]);
    sim.set_secret("db", "invalid");
    sim.apply(&fleet("", "{{ secret('db') }}"));
    assert_eq!(sim.settle(), RolloutState::Halted);
    assert_eq!(sim.set_secret("db", "right"), None);
    sim.act(|engine, now| engine.resume(&author(), now)).unwrap();
    assert_eq!(sim.settled_apps(), ["right"]);
}

#[test]
fn a_long_secret_in_the_name_of_an_export_that_is_left_out_is_masked() {
    let story = fleet("", super::exports::LIST);
    let mut sim = Sim::converged(&story, &[("web", 1)]);
    let secret = "hush".repeat(100);
    sim.set_secret("token", &secret);
    sim.export("web-1", &[format!("key/{secret}=two\nlines"), "key/good=fine".to_owned()]);
    sim.advance(5);
    let planned = sim.plan(&format!("vars.x = 1\n{story}")).warnings;
    for said in [sim.export_events(), sim.engine.export_problems(), planned].map(|lines| lines.join("\n")) {
        assert!(said.contains("export key/(secret) of web-1 is left out") && !said.contains("hush"), "{said}");
    }
}

#[test]
fn each_upload_of_a_value_keeps_it_for_a_saved_plan_anew() {
    let mut sim = Sim::converged("[pools.web]", &[]);
    let upload = |sim: &mut Sim| sim.act(|engine, now| engine.upload_secret(b"a private key", now)).unwrap();
    let value = upload(&mut sim);
    let is_kept_after_most_of_its_grace = |sim: &mut Sim| {
        sim.act(|engine, now| {
            let most = UNUSED_GRACE * 3 / 4;
            engine.world.secrets.update(&value, |secret| secret.added_at -= most);
            engine.collect_secrets(None, now);
            engine.world.secrets.contains_key(&value)
        })
    };
    assert!(is_kept_after_most_of_its_grace(&mut sim));
    assert_eq!(upload(&mut sim), value);
    assert!(is_kept_after_most_of_its_grace(&mut sim));
    assert!(!is_kept_after_most_of_its_grace(&mut sim));
}
