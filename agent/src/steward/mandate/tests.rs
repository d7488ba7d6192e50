use muster_shared::blob::Blob;
use muster_shared::desired::{Generation, HostnameSpec, KeepalivedSpec};
use muster_shared::durable::Stored;

use super::*;

fn state(counter: u64, revision: u64, name: &str, enforce: bool) -> Desired {
    let resources = vec![Resource::Hostname(HostnameSpec { name: name.parse().unwrap(), domain: None })];
    let confirm_timeout = Duration::from_secs(60);
    let digest = muster_shared::wire::digest(enforce, confirm_timeout, None, &resources);
    let header = Header { generation: Generation { epoch: 1, counter }, digest, revision, enforce, confirm_timeout };
    Desired { header, agent: None, resources, inline: Default::default() }
}

fn offer(held: Option<&Mandate>, desired: &Desired) -> Admission {
    Mandate::admit(held, &NodeId::from_bytes([1; 6]), desired)
}

fn after(held: Option<&Mandate>, desired: &Desired) -> Mandate {
    match offer(held, desired) {
        Admission::Changed(mandate) | Admission::Restamped(mandate) => mandate,
        other => panic!("{other:?}"),
    }
}

fn confirmed(desired: &Desired) -> Mandate {
    let mut mandate = after(None, desired);
    mandate.confirm(&BTreeSet::new());
    mandate
}

fn undone(mut mandate: Mandate) -> Vec<Resource> {
    mandate.trial.as_mut().unwrap().stage = Stage::Undone;
    mandate.in_force().to_vec()
}

#[test]
fn a_late_or_doubled_state_does_no_harm() {
    let held = confirmed(&state(5, 1, "a", true));
    assert_eq!(offer(Some(&held), &state(4, 2, "b", true)), Admission::Older);
    assert_eq!(offer(Some(&held), &state(5, 1, "a", true)), Admission::Repeat);
    let as_another_node = Mandate::admit(Some(&held), &NodeId::from_bytes([2; 6]), &state(1, 2, "b", true));
    assert!(matches!(as_another_node, Admission::Changed(_)));
}

#[test]
fn only_a_new_revision_is_put_on_trial() {
    let held = confirmed(&state(1, 1, "a", true));
    assert_eq!(after(Some(&held), &state(2, 1, "b", true)).stage(), None);
    assert_eq!(after(Some(&held), &state(2, 2, "b", true)).stage(), Some(Stage::Trying));
    let mut after_a_restore = state(2, 1, "b", true);
    after_a_restore.header.generation.epoch = 2;
    assert_eq!(after(Some(&held), &after_a_restore).stage(), Some(Stage::Trying));
}

#[test]
fn an_undo_goes_back_to_what_was_last_enforced_and_confirmed() {
    let first = state(1, 1, "a", true);
    assert_eq!(undone(after(None, &first)), []);
    let unconfirmed = after(Some(&confirmed(&first)), &state(2, 2, "b", true));
    assert_eq!(undone(after(Some(&unconfirmed), &state(3, 3, "c", true))), first.resources);
    let only_observed = after(None, &state(1, 1, "a", false));
    assert_eq!(undone(after(Some(&only_observed), &state(2, 2, "a", true))), []);
}

#[test]
fn a_resource_earns_its_keep_only_once_a_state_with_it_is_confirmed() {
    let with_kept = |revision, name| {
        let mut desired = state(revision, revision, name, true);
        let spec = KeepalivedSpec {
            content: Some(Blob::of(b"")),
            generated: None,
            on_remove: OnRemove::Keep,
            sensitive: false,
        };
        desired.resources.push(Resource::Keepalived(spec));
        desired
    };
    let mut held = after(Some(&confirmed(&state(1, 1, "a", true))), &with_kept(2, "b"));
    let taken_back = state(3, 3, "a", true);
    assert_eq!(after(Some(&held), &taken_back).unconfirmed, [Resource::KEEPALIVED_KEY.to_owned()].into());
    held.confirm(&BTreeSet::new());
    assert!(after(Some(&held), &taken_back).unconfirmed.is_empty());
    assert!(after(Some(&held), &with_kept(3, "c")).unconfirmed.is_empty());
}

#[test]
fn a_blamed_state_is_not_tried_again_under_a_new_generation() {
    let mut held = after(None, &state(1, 1, "a", true));
    held.trial.as_mut().unwrap().stage = Stage::Blamed;
    assert_eq!(after(Some(&held), &state(2, 1, "a", true)).stage(), Some(Stage::Blamed));
    assert_eq!(after(Some(&held), &state(2, 2, "b", true)).stage(), Some(Stage::Trying));
}

#[test]
fn a_kind_stored_by_a_later_build_is_unknown_until_the_state_comes_again() {
    let desired = state(1, 1, "a", true);
    let json = String::from_utf8(confirmed(&desired).to_json().unwrap()).unwrap();
    assert_eq!(Mandate::from_json(json.as_bytes()).unwrap(), confirmed(&desired));

    let read = Mandate::from_json(json.replace(r#"{"hostname":"#, r#"{"later":"#).as_bytes()).unwrap();
    assert_eq!(*read.in_force(), [Resource::Unknown { key: "hostname".into(), kind: "later".into() }]);
    assert!(!read.is_understood());
    assert_eq!(after(Some(&read), &desired).stage(), Some(Stage::Trying));
}

#[test]
fn a_change_that_fails_at_first_has_its_trial_when_it_gets_through() {
    let first = state(1, 1, "a", true);
    let key = first.resources[0].key();
    let seen = |state| [ResourceStatus { key: key.clone(), state, message: None, diff: None, repairs: 0 }];
    let mut held = after(Some(&confirmed(&first)), &state(2, 2, "b", true));
    held.confirm(&[key.clone()].into());
    assert!(!held.try_deferred(&seen(ResourceState::Failed)) && !held.try_deferred(&seen(ResourceState::Pending)));

    let mut held = after(Some(&held), &state(3, 2, "c", true));
    assert_eq!(held.stage(), None, "a live change starts no trial");
    assert!(held.try_deferred(&seen(ResourceState::Converged)));
    assert_eq!(undone(held.clone()), first.resources);
    held.confirm(&BTreeSet::new());
    assert!(!held.try_deferred(&seen(ResourceState::Converged)) && held.confirmed.is_none());
}
