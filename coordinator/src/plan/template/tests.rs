use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use minijinja::Value;
use muster_shared::exports::Record;
use muster_shared::names::{Name, NodeId};
use serde_json::json;

use super::*;
use crate::fleet::{self, Fleet, SecretRef};
use crate::plan::exports::{Index, Publisher};
use crate::world::Unsealed;

const AWKWARD: &[&str] = &[
    "",
    "plain",
    "it's \"quoted\" \\ $HOME `id` $(id) ; # {a: b} *",
    "two\nlines\r\n\ttab",
    "no",
    "1e3",
    "- ~",
    "zü 😀 \x1b\x7f\u{85}\u{a0}\u{2028}\u{feff}\u{ffff}",
];

#[derive(Debug)]
struct NoPools;

impl Rosters for NoPools {
    fn roster(&self, _: &Name) -> Option<Value> {
        None
    }
}

/// The first file is the fleet's one template.
fn load(files: &[(&str, &str)]) -> Result<Fleet, String> {
    let directory = tempfile::tempdir().unwrap();
    let text = format!("name = 'x'\n[pools.web]\n[[files]]\npath = '/x'\ntemplate = '{}'", files[0].0);
    for (name, content) in files.iter().chain([&("fleet.toml", &*text)]) {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, content)).unwrap();
    }
    fleet::load(&directory.path().join("fleet.toml")).map(|bundle| bundle.fleet).map_err(|error| error.to_string())
}

/// Node `nN` exports the Nth value.
fn render_all(files: &[(&str, &str)], values: &[&str]) -> Sifted {
    let (fleet, mut exports, secrets) = (load(files).unwrap(), Index::default(), Unsealed::default());
    for (at, value) in values.iter().enumerate() {
        let (id, name) = (NodeId::from_bytes([0, 0, 0, 0, 0, at as u8]), format!("n{at:03}").parse().unwrap());
        let records = [Record { kind: "k".into(), name: value.to_string(), value: value.to_string() }].into();
        exports.replace(
            &id.clone(),
            Some(Publisher { id, name, pools: vec!["web".parse().unwrap()], address: None, records }),
        );
    }
    secrets.fill([(SecretRef::Named("db".parse().unwrap()), b"hunter2"[..].into())].into());
    let (templates, name) = (Templates::new(&fleet.templates), fleet.entries[0].template.clone().unwrap());
    let (node, globals) = (Value::UNDEFINED, Value::UNDEFINED);
    let inputs =
        Inputs { node, globals, fleet: fleet.into(), pools: Arc::new(NoPools), exports: exports.into(), secrets };
    templates.render(&name, &inputs, &BTreeSet::new())
}

fn render(template: &str, values: &[&str]) -> Result<String, String> {
    render_all(&[("t.j2", template)], values).text
}

fn each(expression: &str) -> String {
    format!("{{% for r in exports() %}}{{{{ {expression} }}}};{{% endfor %}}")
}

fn output_of(program: &str, script: &str, input: &str) -> String {
    let command = Command::new(program)
        .args(["-c", script])
        .env("PYTHONUTF8", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn();
    let mut child = command.unwrap_or_else(|error| panic!("{program}: {error}; scripts/test installs it"));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{program} refused {script} with {input}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn real_parsers_read_back_what_the_quoting_filters_write() {
    let value = "{'texts': exports() | map(attribute='value'), 'a b': {'n': [-3, 0.5, 1e20, true], 'e': {}}}";
    let wanted = json!({ "v": { "texts": AWKWARD, "a b": { "n": [-3, 0.5, 1e20, true], "e": {} } } });
    for (before, filter, after, parser) in [
        ("{\"v\": ", "json", "}", "json.loads"),
        ("{\"v\": ", "tojson(indent=2)", "}", "json.loads"),
        ("v: ", "yaml", "", "__import__('yaml').safe_load"),
        ("v = ", "toml", "", "__import__('tomllib').loads"),
    ] {
        let text = render(&format!("{before}{{{{ {value} | {filter} }}}} {after}"), AWKWARD).unwrap();
        assert_eq!(text.contains('\n'), filter.contains("indent"), "{text}");
        let read = output_of(
            "/usr/bin/python3",
            &format!("import json, sys; print(json.dumps({parser}(sys.stdin.read())))"),
            &text,
        );
        assert_eq!(serde_json::from_str::<serde_json::Value>(&read).unwrap(), wanted, "{filter}");
    }
    let script = render("printf '%s|' {{ exports() | map(attribute='value') | map('multiline') | shell }}", AWKWARD);
    assert_eq!(output_of("sh", &script.unwrap(), ""), AWKWARD.join("|") + "|");
    for filter in ["shell", "json", "yaml", "toml"] {
        assert!(render(&format!("{{{{ nothing | {filter} }}}}"), &[]).unwrap_err().contains("undefined"), "{filter}");
    }
}

#[test]
fn a_nodes_line_break_gets_into_a_file_only_if_the_template_asks() {
    for expression in [
        "r.value",
        "r.name | lower",
        "'' ~ r.value",
        "[r.value] | join",
        "r.value | safe | trim",
        "r.value[:3]",
        "'%s' | format(r.value)",
        "r.value | shell | replace(\"'\", '')",
    ] {
        let sifted = render_all(&[("t.j2", &each(expression))], &["a\nb", "ok", "c\rd", "e\u{2028}f"]);
        assert_eq!((sifted.text.unwrap(), sifted.left_out.len()), ("ok;".to_owned(), 3), "{expression}");
        assert!(sifted.left_out[0].to_string().contains("| multiline"));
    }
    for (expression, text) in
        [("r.value | multiline", "a\r\nb;"), ("r.value | oneline", "a b;"), ("r.value | lines | join('+')", "a+b;")]
    {
        assert_eq!(render(&each(expression), &["a\r\nb\n"]).unwrap(), text);
    }
    assert_eq!(render(&each("r.value"), &["as a file ends\n"]).unwrap(), "as a file ends;");
}

#[test]
fn bad_records_are_left_out_and_a_bad_template_is_not_blamed_on_them() {
    let mut values = vec!["1"; 200];
    (values[0], values[77], values[199]) = ("one", "", "99999999999");
    let sifted = render_all(&[("t.j2", &each("'x' * (r.value | int)"))], &values);
    let blamed: BTreeSet<_> = sifted.left_out.iter().map(|record| record.found.publisher.name.as_str()).collect();
    assert_eq!((sifted.text.unwrap(), blamed), ("x;".repeat(197), ["n000", "n077", "n199"].into()));

    assert_eq!(render("{{ (exports() | first).value | int }}", &["bad", "7"]).unwrap(), "7");
    assert_eq!(render(&each("r.weight | default(1) ~ r.value | int"), &["bad", "7"]).unwrap(), "17;");
    assert!(render(&each("r.vlaue"), &["a"]).unwrap_err().contains("r.vlaue"));
    assert!(render(&(each("r.value") + "{{ typo }}"), &["a"]).unwrap_err().contains("typo"));
    assert!(render(&each("r.value"), &["a\nb"; 50]).unwrap_err().contains("line break"));
    assert!(render("{{ exports(pool='wbe') }}", &[]).unwrap_err().contains("no pool wbe"));
    assert!(render("{{ exports(kind=typo) }}", &[]).is_err() && render("{{ exports(kinds='k') }}", &[]).is_err());
    assert_eq!(
        render("{{ exports(node=[]) | length }} {{ exports(node=['n001', 'x'], kind='k') | length }}", &["a", "b"])
            .unwrap(),
        "0 1"
    );
}

#[test]
fn time_size_and_memory_are_bounded() {
    for (template, error) in [
        ("{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "too much"),
        (
            "{% for _ in range(99999) %}{% for _ in range(99999) %}{% set x = 'x' * 9999 %}{% endfor %}{% endfor %}",
            "too much",
        ),
        ("{{ 'x' * 17000000 }}", "more than 16.0 MiB"),
        ("{% include 't.j2' %}", "recursion"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
    ] {
        let given = render(template, &[]).map(|text| text.len()).unwrap_err();
        assert!(given.contains(error), "{template}: {given}");
    }
}

#[test]
fn templates_find_each_other_beside_themselves_then_beside_the_fleet_file() {
    let page = "{% extends '../base.j2' %}{% block b %}{%- from \"lib.j2\" import hi -%}{{ hi() }} {% include ['no', 'top.j2'] %}\
        {% include 'no' ignore missing %}{# {% include 'no' %} #}{% raw %}{% include x %}{% endraw %}{{ '{% include y %}' }}{% endblock %}";
    let lib = "{% macro hi() %}{{ secret('db') | length }}{% endmacro %}";
    let files = [
        ("./web/page.j2", page),
        ("base.j2", "<{% block b %}{% endblock %}>"),
        ("web/lib.j2", lib),
        ("lib.j2", "wrong"),
        ("top.j2", "top"),
    ];
    assert_eq!(render_all(&files, &[]).text.unwrap(), "<7 top{% include x %}{% include y %}>");
    let secrets = load(&files).unwrap().template_secrets;
    assert!(secrets.named.contains("db") && !secrets.computed);
    assert!(load(&[("t", "{{ secret(node.name) }}")]).unwrap().template_secrets.computed);

    for (inner, error) in [
        ("\n{% include vars.x ~ '.j2' %}", "template in.j2 line 2: the name of a template cannot be computed"),
        ("{% import 'gone.j2' as g %}", "template in.j2 line 1: there is no template gone.j2"),
        ("{% if %}", "template in.j2 line 1: syntax error"),
    ] {
        assert!(load(&[("t", "{% include 'in.j2' %}"), ("in.j2", inner)]).unwrap_err().contains(error), "{error}");
    }
    let error = render_all(&[("t", "{% include 'in.j2' %}"), ("in.j2", "\n{{ typo }}")], &[]).text.unwrap_err();
    assert!(error.starts_with("template in.j2 line 2: undefined"), "{error}");
}

#[test]
fn an_error_quotes_no_secret_however_it_was_changed() {
    let error = render("{{ exports(pool=secret('db') | upper) }}", &[]).unwrap_err();
    assert!(!error.contains("HUNTER") && error.contains("line 1"), "{error}");
    assert!(render("{{ secret('other') }}", &[]).unwrap_err().contains("`muster secret set other`"));
}

#[test]
fn a_bad_record_is_found_also_if_the_template_needs_a_certain_good_one() {
    let (needs, lists) = ("{{ (exports(node='n011') | first).value }}:", each("r.value"));
    for bad in [0, 10, 12, 19] {
        let mut values = ["1"; 20];
        values[bad] = "a\nb";
        let all = "1;".repeat(19);
        for (template, text) in
            [(format!("{needs}{lists}"), format!("1:{all}")), (format!("{lists}{needs}"), format!("{all}1:"))]
        {
            let sifted = render_all(&[("t.j2", &template)], &values);
            assert_eq!((sifted.text, sifted.left_out.len()), (Ok(text), 1), "{bad} in {template}");
        }
    }
}
