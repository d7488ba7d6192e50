//! Shows that each checker can fail: it is given a real look with one thing wrong.

use crate::fleet::{BY_HAND, BYSTANDERS, CONFIG, KEEPALIVED, LARGE, MOTD, PRIVATE_TO};
use crate::look::{Look, Told};
use crate::name;
use crate::rules::{Memory, RULES, TO_MEND};

type Sabotage = fn(&mut Memory, &mut Look);

fn put(look: &mut Look, path: &str, content: &str) {
    look.machines[0].files.insert(path.to_owned(), content.to_owned());
}

fn told(look: &mut Look) -> &mut Told {
    look.told.as_mut().unwrap()
}

/// The rule, and words of its complaint.
const SABOTAGES: &[(usize, &str, Sabotage)] = &[
    (1, "the nodes are now", |_, look| drop(told(look).nodes.pop())),
    (1, "passes for well", |_, look| told(look).nodes[0].online = false),
    (1, "cannot have called", |memory, _| memory.note_start()),
    (1, "just after a start", |memory, look| {
        memory.note_start();
        let node = &mut told(look).nodes[0];
        (node.online, node.healthy, node.converged) = (false, false, false);
        node.json["state"] = "offline".into();
        node.reason = Some(format!("offline since {} UTC: not heard from", memory.started_at));
    }),
    (2, "lost its VIP", |_, look| put(look, KEEPALIVED, "")),
    (2, "has lost /srv/large", |_, look| drop(look.machines[0].files.remove(LARGE))),
    (2, "does not put", |memory, look| {
        put(look, CONFIG, BY_HAND);
        memory.by_hand.insert((0, CONFIG));
        memory.wrong_since.insert((0, CONFIG), look.at);
        look.at += TO_MEND * 2;
    }),
    (3, "validator rejects", |_, look| put(look, CONFIG, "Invalid 1.")),
    (3, "whose trigger fails", |memory, look| {
        put(look, CONFIG, "Poison 1.");
        memory.wrong_since.insert((0, "poison"), look.at);
        look.at += TO_MEND * 2;
    }),
    (3, "has gone out", |memory, look| memory.bad_revisions.extend(told(look).rollout["revision"].as_u64())),
    (4, "local.conf", |_, look| put(look, BYSTANDERS[0], "")),
    (4, MOTD, |_, look| drop(look.machines[0].files.remove(MOTD))),
    (4, "stray", |_, look| put(look, "/etc/app/app.conf.new", "")),
    (5, "private to node-01", |_, look| look.machines[0].small_blobs.push(format!("{PRIVATE_TO}{}", name(1)))),
    (6, "one wave has", |_, look| told(look).rollout["in_flight"] = [name(0), name(2)].into()),
    (7, "is torn", |_, look| put(look, LARGE, "large 1\nlar")),
    (7, "slots.json", |_, look| drop(look.machines[0].records.insert("/slots.json".into(), "{".into()))),
    (7, "from generation", |memory, look| {
        look.machines[0].records = memory.first.as_ref().unwrap().machines[0].records.clone();
    }),
    (7, "is lost", |memory, _| memory.acknowledged_revision += 1),
    (7, "ended by itself", |_, look| look.machines[0].has_died = true),
    (8, "kept the faulty agent exits", |_, look| {
        let slots = r#"{"kept":[{"label":"{\"commit\":\"exits\"}"}]}"#;
        look.machines[0].records.insert("/slots.json".into(), slots.into());
    }),
    (8, "the good agent", |memory, look| {
        memory.kills[0] = 1;
        let history = r#"{"failed":{"commit":"next","cause":"it was killed by SIGKILL"}}"#;
        look.machines[0].records.insert("/upgrade.json".into(), history.into());
    }),
    (8, "the good agent", |_, look| {
        let history = r#"{"failed":{"commit":"next","cause":"it exited with status 1"}}"#;
        look.machines[0].records.insert("/upgrade.json".into(), history.into());
    }),
    (9, "has written", |_, look| look.machines[0].private_stamp = Some((1, 2, 3))),
];

/// `look` is of a fleet that has converged. Gives how many sabotages were caught.
pub fn each_is_caught(memory: &Memory, look: &Look) -> usize {
    for (rule, words, sabotage) in SABOTAGES {
        let (mut memory, mut look) = (memory.clone(), look.clone());
        sabotage(&mut memory, &mut look);
        let verdict = RULES[rule - 1].1(&mut memory, &look);
        assert!(verdict.as_ref().is_err_and(|why| why.contains(words)), "rule {rule} missed {words:?}: {verdict:?}");
    }
    SABOTAGES.len()
}
