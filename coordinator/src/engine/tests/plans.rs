use super::sim::Sim;
use crate::plan::preview::Plan;

const FLEET: &str = "[pools.web]\n[[files]]\npath = '/etc/app'\ncontent = \"a\\nb\\n\"\n";

fn text(plan: &Plan) -> String {
    let lines = plan.changes.iter().map(|change| {
        let diff = change.diff.clone().unwrap_or_default();
        format!("{:?} {} {:?}: {}\n{diff}", change.action, change.subject, change.nodes, change.details.join("; "))
    });
    lines.collect()
}

#[test]
fn a_plan_shows_each_change_once_with_its_diff_and_is_empty_afterwards() {
    let mut sim = Sim::converged(&format!("{FLEET}[[files]]\npath = '/gone'\ncontent = ''"), &[("web", 2)]);
    let fleet = FLEET.replace("b\\n", "c\\n")
        + "mode = '0600'\nreload = 'app'\n[[files]]\nnodes = 'web-2'\npath = '/key'\ncontent = 'hush'\nsensitive = true";
    assert_eq!(
        text(&sim.plan(&fleet)),
        r#"Change file:/etc/app ["web-1", "web-2"]: mode: 0600; then: reload app.service
@@ -1,2 +1,2 @@
 a
-b
+c
Remove file:/gone ["web-1", "web-2"]: what was there before Muster is put back
Add file:/key ["web-2"]: 
(sensitive content)
"#
    );
    let revision = sim.apply(&fleet);
    sim.settle();
    assert_eq!(sim.plan(&fleet).changes, []);
    assert_eq!(sim.apply(&fleet), revision, "applying nothing makes no revision");
}

#[test]
fn a_plan_goes_stale_when_somebody_else_applies_or_a_node_joins() {
    let fleet = FLEET.replace("a\\n", "");
    let meanwhile: [fn(&mut Sim); 2] =
        [|sim| _ = sim.apply(&format!("vars.x = 1\n{FLEET}")), |sim| _ = sim.join("web", "x86_64")];
    for happen in meanwhile {
        let mut sim = Sim::converged(FLEET, &[("web", 1)]);
        let (proposal, stale) = (sim.proposal(&fleet), sim.plan(&fleet).fingerprint);
        happen(&mut sim);
        sim.advance(5);
        assert!(sim.submit(proposal.clone(), Some(stale), false, false).unwrap_err().to_string().contains("stale"));
        let fresh = sim.plan(&fleet).fingerprint;
        assert!(sim.submit(proposal, Some(fresh), false, false).is_ok());
    }
}

#[test]
fn variables_of_a_node_win_over_its_pools_and_those_over_the_fleets() {
    let fleet = "[vars]\na = 'fleet'\nb = 'fleet'\nc = { x = 'fleet', y = 'fleet' }\n[pools.web.vars]\nb = 'pool'\nc.x = 'pool'\n\
                 [nodes.web-2]\nvars.b = 'Zürich'\ntags = 'special'\n[[files]]\npath = '/etc/app'\ntemplate = 'app.j2'\n\
                 --- app.j2\n{{ vars.a }} {{ vars.b }} {{ vars.c.x }} {{ vars.c.y }} {{ node.index }} {{ node.tags | join }}";
    let mut sim = Sim::converged(fleet, &[("web", 2)]);
    assert_eq!(sim.puppet("web-1").app, "fleet pool pool fleet 1 ");
    assert_eq!(sim.puppet("web-2").app, "fleet Zürich pool fleet 2 special");
}

#[test]
fn a_runaway_template_is_an_error_and_not_an_outage() {
    for (template, cause) in [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "too much time"),
        ("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "more than 16.0 MiB"),
        ("{{ node.zone }}", "undefined"),
    ] {
        let mut sim = Sim::converged(FLEET, &[("web", 1)]);
        let plan =
            text(&sim.plan(&format!("[pools.web]\n[[files]]\npath = '/etc/app'\ntemplate = 't'\n--- t\n{template}")));
        assert!(plan.starts_with("Hold file:/etc/app") && plan.contains(cause), "{plan}");
    }
}

#[test]
fn dropping_a_pool_with_nodes_needs_allow_destroy_and_protect_refuses_even_that() {
    let mut sim = Sim::converged("[pools.web]\n[pools.db]\nprotect = true", &[("web", 1), ("db", 1)]);
    let (without_web, without_db) = (sim.proposal("[pools.db]\nprotect = true"), sim.proposal("[pools.web]"));
    assert!(sim.submit(without_web.clone(), None, false, false).unwrap_err().to_string().contains("--allow-destroy"));
    assert!(sim.submit(without_db, None, false, true).unwrap_err().to_string().contains("pool db is protected"));
    assert_eq!(sim.names(|_| true), ["web-1", "db-1"]);

    sim.submit(without_web, None, false, true).unwrap();
    assert_eq!(sim.names(|_| true), ["db-1"]);
}

#[test]
fn renaming_a_pool_changes_nothing_on_its_nodes_and_neither_does_rolling_that_back() {
    let fleet = |pool: &str, more: &str| {
        format!(
            "[pools.{pool}]\nhostname = '{{pool}}-{{index}}'\n{more}\n[[files]]\npools = '{pool}'\npath = '/etc/app'\ncontent = 'x'"
        )
    };
    let mut sim = Sim::converged(&fleet("web", ""), &[("web", 2)]);
    let renamed = fleet("www", "renamed_from = 'web'");
    assert_eq!(text(&sim.plan(&renamed)), "Change pool:www []: renamed from web\n");
    sim.apply(&renamed);
    sim.advance(5);
    assert_eq!(sim.node("web-2").pool.as_str(), "www");

    sim.submit(crate::engine::Proposal::Rollback(None), None, false, false).unwrap();
    sim.advance(5);
    assert_eq!(sim.node("web-2").pool.as_str(), "web");
    assert!(sim.puppets.iter().all(|puppet| puppet.received == 1));
}

#[test]
fn a_plan_shows_a_webhook_or_a_guard_that_changes_and_no_url() {
    let hook = |name: &str, more: &str| format!("[webhooks.{name}]\nurl = 'https://127.0.0.1/{name}'\n{more}\n");
    let old = format!("agent.exec = false\n[pools.web]\nprotect = true\n{}{}", hook("gone", ""), hook("ops", ""));
    let ops = hook("ops", "lost_after = '1h'").replace("/ops", "/elsewhere");
    let new = format!("[pools.web]\n{ops}{}", hook("pager", "events = ['node_lost', 'node_back']"));
    let mut sim = Sim::converged(&old, &[("web", 1)]);
    assert_eq!(
        text(&sim.plan(&new)),
        "Change pool:web []: protect: true -> false
Change agent []: exec: false -> true
Remove webhook:gone []: it is told nothing more, and its queue is dropped
Change webhook:ops []: other url, lost_after
Add webhook:pager []: it is told of node_lost, node_back
"
    );
    sim.apply(&new);
    assert_eq!(sim.plan(&new).changes, []);
}
