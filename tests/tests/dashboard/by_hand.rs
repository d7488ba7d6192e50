//! Not tests: what makes the picture and the figures of `docs/dashboard.md`.

use std::time::Duration;

use muster_shared::report::{BackendStatus, ResourceState, ResourceStatus, Status, VrrpState};
use muster_tests::{Coordinator, Depth, SimulatedFleet, wait_for, wait_within};
use serde_json::json;

use crate::browser::Browser;
use crate::large_fleet;
use crate::puppet::{Puppet, VIP, failing, peer};

fn shop(config: &str) -> String {
    format!(
        "name = 'shop'\n[rollout]\nwaves = [1, '5%', '25%', '100%']\nsoak = '4s'
         [pools.web]\nhostname = 'web-{{index}}'\n[pools.workers]\nhostname = 'worker-{{index}}'\n[pools.db]\n[pools.lb]
         [vips.front]\npool = 'lb'\naddress = '{VIP}/24'
         [vips.front.services.postgres]\nport = 5432\nbackends = {{ pools = ['db'], port = 5432 }}
         [[files]]\npools = ['web']\npath = '/etc/nginx/nginx.conf'\ncontent = '{config}'
         [[checks]]\npools = ['web']\nname = 'nginx'\ntcp = '127.0.0.1:80'"
    )
}

/// Simulated nodes, some with troubles, and a rollout that has just begun.
fn with_a_fleet(then: impl FnOnce(&Coordinator)) {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&shop("one"));
    let (mut simulated, mut count) = (Vec::new(), 0);
    for (pool, nodes) in [("web", 420), ("workers", 70), ("workers", 6), ("workers", 104)] {
        simulated.push(SimulatedFleet::join(&coordinator, pool, nodes, Depth::Links));
        count += nodes;
        coordinator.wait_until_converged(count);
    }
    simulated.remove(2);
    let join = |pool: &str, name: &str, host: u8| Puppet::join(&coordinator, pool, name, host, "Debian GNU/Linux 12");
    let db = Vec::from_iter((1..=6).map(|index| join("db", &format!("db-{index}"), 10 + index)));
    let lb = [join("lb", "lb-1", 1), join("lb", "lb-2", 2)];

    let backend = |host: u8| BackendStatus {
        vip: "front".parse().unwrap(),
        service: "postgres".parse().unwrap(),
        address: ([10, 77, 0, host], 5432).into(),
        up: host != 14,
        message: (host == 14).then(|| "connection refused".into()),
        connections: None,
    };
    lb[0].report(Status { backends: (11..=16).map(backend).collect(), ..peer(VrrpState::Master) });
    lb[1].report(peer(VrrpState::Backup));
    db[3].report(failing("postgres", "connection refused"));
    let (key, message) = ("package:pgbackrest".into(), Some("no space left on device".into()));
    let resource = ResourceStatus { key, state: ResourceState::Failed, message, diff: None, repairs: 0 };
    db[1].report(Status { resources: vec![resource], ..Status::default() });
    coordinator.run(&["node", "drain", "worker-23"]).ok();
    wait_for("six to be offline", || coordinator.nodes().iter().filter(|node| !node.online).count() == 6);
    coordinator.try_apply(&shop("two"), &["--wait", "none"]).ok();
    then(&coordinator);
}

#[test]
#[ignore = "rewrites docs/dashboard.png"]
fn screenshot() {
    with_a_fleet(|coordinator| {
        let browser = Browser::signed_in(coordinator);
        browser.resize(1280, 880);
        browser.prefer("light");
        browser.devtools("Emulation.setScrollbarsHidden", json!({"hidden": true}));
        browser.sees(".waves li", "Wave 3soaking");
        std::fs::write("../docs/dashboard.png", browser.screenshot()).unwrap();
    });
}

#[test]
#[ignore = "stays up to be looked at"]
fn playground() {
    with_a_fleet(|coordinator| {
        println!("{}/#token={}", coordinator.http_url(), coordinator.api_token("page", "read"));
        println!("The coordinator's state is in {}. Enter ends it.", coordinator.state_dir().display());
        std::io::stdin().read_line(&mut String::new()).unwrap();
    });
}

/// Makes the stream's first list of nodes `COPIES` times as long, before the page reads it.
const MULTIPLIER: &str = r"{
    const real = fetch;
    const multiplied = message => {
        const [head, json] = message.split('data: '), data = JSON.parse(json), nodes = data.changed;
        data.changed = Array.from({ length: COPIES }, (_, copy) => nodes.map(node => copy === 0 ? node : {
            ...node,
            id: `${node.id}-${copy}`,
            name: node.name.replace(/\d+/, index => +index + copy * nodes.length),
            address: node.address.replace('.0.', `.${copy}.`),
        })).flat();
        return `${head}data: ${JSON.stringify(data)}`;
    };
    window.fetch = async (path, options) => {
        const answer = await real(path, options);
        if (!path.includes('stream')) return answer;
        let [rest, lists] = ['', 0];
        const transform = (text, out) => {
            const messages = (rest + text).split('\n\n');
            rest = messages.pop();
            for (const message of messages) {
                out.enqueue(`${message.startsWith('event: nodes') && !lists++ ? multiplied(message) : message}\n\n`);
            }
        };
        const stages = [new TextDecoderStream(), new TransformStream({ transform }), new TextEncoderStream()];
        return new Response(stages.reduce((body, stage) => body.pipeThrough(stage), answer.body));
    };
}";

#[test]
#[ignore = "measures"]
fn smoothness() {
    let large = if std::env::var_os("ALL_CONNECTED").is_some() { (10_000, 1) } else { (100, 100) };
    for (nodes, copies) in [(100, 1), large] {
        let coordinator = Coordinator::start_with_http();
        coordinator.apply(&large_fleet::fleet("one", "1ms"));
        let _nodes = SimulatedFleet::join(&coordinator, "web", nodes, Depth::Links);
        wait_within(Duration::from_secs(900), "all to converge", || {
            std::thread::sleep(Duration::from_secs(5));
            (coordinator.status()["nodes"]["converged"] == nodes).then_some(())
        });
        let browser = Browser::start();
        if copies > 1 {
            let source = MULTIPLIER.replace("COPIES", &copies.to_string());
            browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": source}));
        }
        browser.sign_in(&coordinator);
        println!("{}", browser.texts(".tally")[0]);
        browser.devtools("Performance.enable", json!({"timeDomain": "threadTicks"}));
        measure_steps(&browser);
        measure_a_change(&browser, &coordinator);
    }
}

/// The processor time of the page's main thread so far, in milliseconds.
fn busy(browser: &Browser) -> f64 {
    let metrics = browser.devtools("Performance.getMetrics", json!({}))["metrics"].take();
    let tasks = metrics.as_array().unwrap().iter().find(|metric| metric["name"] == "TaskDuration");
    tasks.unwrap()["value"].as_f64().unwrap() * 1000.0
}

fn measure_a_change(browser: &Browser, coordinator: &Coordinator) {
    browser.go("#/nodes");
    let before = busy(browser);
    for (command, state) in [("drain", "drained"), ("undrain", "converged")].repeat(5) {
        coordinator.run(&["node", command, "web-1"]).ok();
        browser.eval(&format!(
            "new Promise(done => {{
                const cell = document.querySelector('.rows .state'), look = () => cell.textContent === '{state}' && done();
                new MutationObserver(look).observe(cell, {{ subtree: true, characterData: true }});
                look();
            }})"
        ));
    }
    println!("  a node changes: {:.1} ms of the page's thread", (busy(browser) - before) / 10.0);
}

fn measure_steps(browser: &Browser) {
    browser.go("#/nodes");
    for (what, count, step) in [
        ("a frame, scrolling by 3 rows", 300, "$('.grid').scrollBy(0, Math.floor(i / 25) % 2 ? -108 : 108)"),
        ("a frame, jumping from end to end", 40, "$('.grid').scrollTo(0, i % 2 ? 0 : 1e6)"),
        ("a sort", 28, "$(`.heads > :nth-child(${1 + (i >> 1) % 7}) button`).click()"),
        (
            "a key in the search",
            45,
            "$('input').value = 'web-1234'.slice(0, (i + 1) % 9); $('input').dispatchEvent(new Event('input'))",
        ),
        (
            "from the table to the map, or back",
            20,
            "location.hash = i % 2 ? '#/nodes' : '#/'; await new Promise(done => onhashchange = done)",
        ),
    ] {
        let before = busy(browser);
        let elapsed = browser.eval(&format!(
            "(async () => {{
                const $ = selector => document.querySelector(selector), began = performance.now();
                for (let i = 0; i < {count}; i++) {{ {step}; await new Promise(requestAnimationFrame); }}
                return Math.round((performance.now() - began) / {count});
            }})()"
        ));
        let each = (busy(browser) - before) / f64::from(count);
        println!("  {what}: {each:.1} ms of the page's thread, {elapsed} ms in all");
    }
    println!("  elements with the table: {}", browser.eval("document.querySelectorAll('*').length"));
}
