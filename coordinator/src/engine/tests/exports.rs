//! Records go from one node to the files of others.

use std::sync::Arc;

use muster_shared::desired::Resource;
use muster_shared::exports::{self, Record};

use super::sim::{Sim, author};
use crate::engine::Report;
use crate::fleet::ExportFilter;
use crate::world::EventKind;

pub const POOLS: &str = "[pools.web]\nhostname = 'web-{index}'\n[pools.lb]\nhostname = 'lb-{index}'\n";
pub const LIST: &str = "{% for r in exports(kind='key') %}{{ r.node }}={{ r.value }} {% endfor %}";

/// `/etc/app` is this template, on every node unless `settings` select some.
pub fn fleet(settings: &str, template: &str) -> String {
    format!("{POOLS}[[files]]\npath = '/etc/app'\ntemplate = 'app'\n{settings}\n--- app\n{template}")
}

impl Sim {
    /// Each record is "KIND/NAME=VALUE".
    pub fn export(&mut self, node: &str, records: &[impl AsRef<str>]) {
        let record = |text: &str| {
            let ((kind, rest), own) = (text.split_once('/').unwrap(), str::to_owned);
            rest.split_once('=')
                .map(|(name, value)| Record { kind: own(kind), name: own(name), value: own(value) })
                .unwrap()
        };
        let mut records: Vec<_> = records.iter().map(|text| record(text.as_ref())).collect();
        records.sort();
        let (id, session) = (self.puppet(node).id.clone(), self.puppet(node).session.unwrap());
        self.act(|engine, now| {
            engine.report(&id, session, Report::Exports(exports::check_set(&records).map(|()| records)), now)
        });
    }

    /// The text of a rendered file in the last state that the node was sent.
    pub fn sent(&mut self, node: &str, path: &str) -> Option<String> {
        let (_, state) = self.puppet(node).state.clone()?;
        let blob = state.resources.iter().find(|resource| resource.key() == format!("file:{path}"))?.content()?;
        Some(String::from_utf8_lossy(&state.contents[&blob.hash]).into_owned())
    }

    pub fn export_events(&self) -> Vec<String> {
        let events = self.engine.world.events.values().filter(|event| event.kind == EventKind::Export);
        events.map(|event| format!("{}: {}", event.node.as_ref().unwrap(), event.message)).collect()
    }

    fn listed(&self, filter: serde_json::Value) -> String {
        let found = self.engine.exports().find(&serde_json::from_value::<ExportFilter>(filter).unwrap(), None);
        found.iter().map(|f| format!("{}:{}/{} ", f.publisher.name, f.record().kind, f.record().name)).collect()
    }

    fn states_sent(&self) -> Vec<usize> {
        self.puppets.iter().map(|puppet| puppet.received).collect()
    }
}

#[test]
fn a_set_is_replaced_in_one_commit_and_the_same_set_again_costs_nothing() {
    let mut sim = Sim::converged(&fleet("pools = ['lb']", LIST), &[("web", 2), ("lb", 1)]);
    let commits = sim.store.commits;
    sim.export("web-1", &["key/a=1", "key/b=2", "port/http=80"]);
    assert_eq!((sim.sent("lb-1", "/etc/app").unwrap(), sim.store.commits), ("web-1=1 web-1=2 ".into(), commits + 1));

    sim.advance(5);
    let before = (sim.store.commits, sim.states_sent(), sim.engine.exports().version);
    sim.export("web-1", &["key/a=1", "key/b=2", "port/http=80"]);
    sim.advance(5);
    assert_eq!((sim.store.commits, sim.states_sent(), sim.engine.exports().version), before);

    sim.export("web-1", &["key/b=3"]);
    assert_eq!(sim.sent("lb-1", "/etc/app").unwrap(), "web-1=3 ");
    let keys: Vec<_> = sim.store.records.keys().filter(|key| key.starts_with("exports/")).collect();
    assert_eq!(keys, [&format!("exports/{}/key", sim.node("web-1").id)]);

    (0..2).for_each(|_| sim.export("web-1", &["/b=4"]));
    sim.advance(5);
    assert_eq!(sim.sent("lb-1", "/etc/app").unwrap(), "web-1=3 ");
    assert_eq!(
        sim.export_events(),
        ["web-1: its exports are refused, and the last set stands: the kind of an export cannot be empty"]
    );
}

#[test]
fn filters_combine_and_the_order_is_stable() {
    let mut sim = Sim::converged(POOLS, &[("web", 2), ("lb", 1)]);
    for node in ["web-2", "lb-1", "web-1"] {
        sim.export(node, &["k/y=", "k-2/x=", "k/x="]);
    }
    assert_eq!(sim.listed(serde_json::json!({})).split(' ').count(), 10);
    for (filter, wanted) in [
        (r#"{"kinds": ["k-2"]}"#, "lb-1:k-2/x web-1:k-2/x web-2:k-2/x "),
        (r#"{"pools": ["web"], "names": ["y"]}"#, "web-1:k/y web-2:k/y "),
        (r#"{"nodes": ["web-2", "lb-1"], "pools": ["lb"], "kinds": ["k", "k-2"]}"#, "lb-1:k/x lb-1:k/y lb-1:k-2/x "),
        (r#"{"nodes": ["web-9"]}"#, ""),
    ] {
        assert_eq!(sim.listed(filter.parse().unwrap()), wanted);
    }
}

#[test]
fn records_count_once_approved_follow_renames_outlive_outages_and_go_with_their_node() {
    let story = fleet("pools = ['lb']", &LIST.replace("kind='key'", "pool='web'"));
    let mut sim = Sim::converged(&story, &[("lb", 1)]);
    let secret = sim.token("web", |request| request.needs_approval = true);
    sim.join_with(secret, "", "x86_64");
    sim.advance(2);
    sim.export("web-1", &["key/a=1"]);
    sim.advance(5);
    assert_eq!((sim.puppet("lb-1").app.clone(), sim.listed(serde_json::json!({}))), Default::default());
    sim.act(|engine, now| engine.approve("web-1", &author(), now)).unwrap();
    sim.advance(5);
    assert_eq!(sim.puppet("lb-1").app, "web-1=1 ");

    let renamed = story
        .replace("[pools.web]", "[pools.shop]\nrenamed_from = 'web'")
        .replace("'web-{", "'shop-{")
        .replace("pool='web'", "pool='shop'");
    sim.apply(&renamed);
    sim.settle();
    sim.advance(5);
    assert_eq!(sim.puppet("lb-1").app, "shop-1=1 ");

    sim.puppet("shop-1").powered = false;
    sim.advance(5);
    let sent = sim.states_sent();
    sim.restart();
    sim.advance(60);
    assert_eq!(
        (sim.listed(serde_json::json!({ "pools": ["shop"] })), sim.states_sent()),
        ("shop-1:key/a ".into(), sent)
    );

    sim.act(|engine, now| engine.remove("shop-1", false, &author(), now)).unwrap();
    sim.advance(2);
    assert_eq!(sim.puppet("lb-1").history, ["web-1=1 ", "shop-1=1 ", ""]);
    assert!(!sim.store.records.keys().any(|key| key.starts_with("exports/")));
}

#[test]
fn only_readers_are_rendered_again_and_equal_renders_are_shared() {
    let template = "{{ node.pool }} {{ exports(kind='key', pool=node.pool, name='a') | length }}";
    let mut sim = Sim::converged(&fleet("", template), &[("web", 2), ("lb", 2)]);
    let rendered_after = |sim: &mut Sim, records: &[&str]| {
        let before = sim.engine.outputs.clone();
        sim.export("web-1", records);
        sim.advance(5);
        sim.names(|puppet| !Arc::ptr_eq(&before[&puppet.id], &sim.engine.outputs[&puppet.id]))
    };
    assert!(rendered_after(&mut sim, &["key/b=1", "other/a=1"]).is_empty());
    assert_eq!(rendered_after(&mut sim, &["key/a=1"]), ["web-1", "web-2"]);
    assert_eq!((sim.puppet("web-2").app.clone(), sim.puppet("lb-2").app.clone()), ("web 1".into(), "lb 0".into()));
    let content = |node| sim.engine.outputs[&sim.node(node).id].contents.values().next().unwrap().clone();
    assert!(Arc::ptr_eq(&content("web-1"), &content("web-2")));

    let sent = sim.states_sent();
    assert_eq!(rendered_after(&mut sim, &["key/a=2"]).len(), 2);
    assert_eq!(sim.states_sent(), sent, "the result is the same");
}

#[test]
fn a_wave_of_joins_gives_each_node_a_few_states() {
    let mut sim = Sim::converged(&fleet("", "{{ pools.web | length }} {{ exports() | length }}"), &[("lb", 1)]);
    for wave in 0..6 {
        (0..20).for_each(|_| _ = sim.join("web", "x86_64"));
        sim.advance(1);
        (1..=20).for_each(|n| sim.export(&format!("web-{}", wave * 20 + n), &["key/a=1"]));
    }
    sim.advance(3);
    assert_eq!(sim.names(|puppet| puppet.app == "120 120").len(), 121);
    assert!(sim.states_sent().iter().all(|states| *states <= 5), "{:?}", sim.states_sent());
}

#[test]
fn one_nodes_bad_record_is_reported_once_and_the_others_arrive() {
    let story = fleet("pools = ['lb']", LIST);
    let mut sim = Sim::converged(&story, &[("web", 2), ("lb", 2)]);
    sim.export("web-1", &["key/a=good", "key/b=x\n@cert-authority *"]);
    for value in ["1", "2"] {
        sim.export("web-2", &[format!("key/a={value}")]);
        sim.advance(3);
        assert_eq!(sim.puppet("lb-2").app, format!("web-1=good web-2={value} "));
    }
    let [event] = &sim.export_events()[..] else { panic!("{}", sim.trail()) };
    assert!(event.starts_with("web-1: export key/b of web-1 is left out: template app: a line break"), "{event}");
    assert_eq!(sim.plan(&(story + "#")).warnings, sim.engine.export_problems());
    assert_eq!(sim.engine.export_problems().len(), 1);

    sim.export("web-1", &["key/a=good"]);
    sim.advance(3);
    assert!(sim.engine.export_problems().is_empty());
}

#[test]
fn collected_files_come_and_go_and_a_full_directory_is_cut_from_those_who_filled_it() {
    let entry = "[[collect]]\npools = ['lb']\nfrom = { kinds = ['key'] }\ndirectory = '/keys/'\nsuffix = '.pub'\nmode = '0640'\n";
    // Nine entries share a node's room, which leaves 2,111 files for each.
    let others = "[[collect]]\nnodes = ['none']\ndirectory = '/other'\n".repeat(8);
    let mut sim = Sim::converged(&format!("{POOLS}{entry}{others}"), &[("web", 4), ("lb", 1)]);
    sim.export("web-4", &["key/../../etc/passwd=two\nlines\n", "other/x=1"]);
    let path = "/keys/web-4_key_..%2F..%2Fetc%2Fpasswd.pub";
    assert_eq!(sim.sent("lb-1", path).unwrap(), "two\nlines\n");
    let files = |sim: &mut Sim| sim.puppet("lb-1").state.clone().unwrap().1.resources.to_vec().split_off(1);
    assert!(matches!(&files(&mut sim)[..], [Resource::File(file)] if file.mode == Some(0o640)));

    let many: Vec<_> = (0..1000).map(|n| format!("key/{n}=")).collect();
    ["web-1", "web-2", "web-3"].into_iter().for_each(|node| sim.export(node, &many));
    sim.advance(3);
    assert_eq!((files(&mut sim).len(), sim.sent("lb-1", path).is_some()), (2111, true));
    assert_eq!(sim.engine.export_problems().len(), 3);

    sim.export("web-4", &["other/x=1"]);
    sim.advance(3);
    assert_eq!(sim.sent("lb-1", path), None);
}

#[test]
fn a_nodes_facts_neither_add_a_line_nor_hold_up_the_file() {
    let mut sim = Sim::converged(
        &fleet("pools = ['lb']", "{{ pools.web | map(attribute='facts.os') | join }}"),
        &[("web", 1), ("lb", 1)],
    );
    let facts = muster_shared::report::Facts { os: "a\nb\u{2028}c\u{fdd0}".into(), ..Default::default() };
    let (id, session) = (sim.puppet("web-1").id.clone(), sim.puppet("web-1").session.unwrap());
    sim.act(|engine, now| engine.report(&id, session, Report::Facts(facts).tamed(), now));
    assert_eq!(sim.sent("lb-1", "/etc/app").unwrap(), "a b c\u{fffd}");
}
