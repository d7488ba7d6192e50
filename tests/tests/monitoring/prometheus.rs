//! Real Prometheus and promtool, with the files that are shipped.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use muster_shared::report::VrrpState::{self, Backup, Master};
use muster_tests::cloud::{Call, Cloud, Fault, Simulator};
use muster_tests::{Agent, Coordinator, Http, Process, repository, run, run_with_input, wait_for, wait_for_some};
use serde_json::json;

use crate::Peer;
use crate::receiver::Receiver;

struct Prometheus {
    _process: Process,
    url: String,
}

impl Prometheus {
    /// With the `prometheus.yml` in this directory, on a free port.
    fn start(directory: &Path) -> Self {
        let (mut serve, log) = (Command::new("prometheus"), directory.join("prometheus.log"));
        serve.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]);
        let _process = Process::spawn(serve.current_dir(directory), &log);
        let url = wait_for_some("Prometheus to listen", || {
            let log = fs::read_to_string(&log).ok()?;
            let (_, rest) = log.split_once("\"Listening on\"")?.1.split_once("address=")?;
            Some(format!("http://{}", rest.split_once(char::is_whitespace)?.0))
        });
        Self { _process, url }
    }

    /// Until the query finds something.
    #[track_caller]
    fn wait_for(&self, query: &str) {
        let encoded = muster_shared::text::percent_encoded(query, b"");
        wait_for(query, || {
            let reply = Http::new(&self.url, None).get(&format!("/api/v1/query?query={encoded}"));
            // It listens before it is ready.
            reply.status != 503 && reply.json()["data"]["result"][0].is_object()
        });
    }
}

fn shipped(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("muster_")).collect()
}

#[test]
fn the_alert_rules_pass_their_own_tests() {
    for arguments in
        [["check", "rules", "monitoring/alerts.yml"], ["test", "rules", "tests/tests/monitoring/alerts.test.yml"]]
    {
        run(Command::new("promtool").args(arguments).current_dir(repository())).ok();
    }
}

#[test]
fn prometheus_scrapes_the_fleet_discovers_its_nodes_and_alerts_with_a_read_token() {
    let (coordinator, exporter, cloud) =
        (Coordinator::start_with_http(), Receiver::start(), Simulator::start(Cloud::Hetzner));
    let token = coordinator.api_token("prometheus", "read");
    coordinator.set_secret("c", cloud.cloud.token());
    let fleet = format!(
        "name = 'test'\nrollout.soak = '0s'\nwebhooks.ops.url = 'http://127.0.0.1:{}/hook'\npools.web = {{}}\n\
         pools.edge = {{}}\nnodes.lb-2.tags = ['exporter']\n{}join_address = '{}'\n{}\n\
         [[files]]\npools = ['web']\npath = '/etc/motd'\ncontent = 'hello'\n",
        exporter.port,
        cloud.provider("c"),
        coordinator.address(),
        cloud.pool("spare", "c", 0),
    );
    coordinator.apply(&fleet);
    let mut agent = Agent::join(&coordinator, "web", "web-1");
    agent.write("/etc/motd", "changed by hand");
    wait_for("the file to be put back", || coordinator.run(&["events"]).ok().contains("put back"));
    let refused = fleet.replace("'hello'", "'bad'\nvalidate = ['false', '{path}']");
    coordinator.try_apply(&refused, &[]).fails(1);
    let hostile = r#"a"} 1\"#;
    let mut peers = ["lb-1", "lb-2"].map(|name| Peer::join(&coordinator, name, ""));
    peers.iter_mut().zip([Master, Backup]).for_each(|(peer, state)| peer.report_vrrp(hostile, state));

    // Only the scripted node is discovered, because the real one has this machine's addresses.
    let config = shipped("monitoring/prometheus.yml")
        .replace("127.0.0.1:7448", coordinator.http_url().trim_start_matches("http://"))
        .replace("port=9100", &format!("port={}&tag=exporter&pool=spare", exporter.port))
        .replace("15s", "1s");
    coordinator.write("prometheus.yml", format!("global: {{ evaluation_interval: 1s }}\n{config}"));
    // promtool tests how long each alert waits. Here they meet the real series.
    let alerts = shipped("monitoring/alerts.yml");
    let at_once: Vec<_> = alerts.lines().filter(|line| !line.trim_start().starts_with("for:")).collect();
    coordinator.write("alerts.yml", at_once.join("\n"));
    coordinator.write("muster.token", format!("{token}\n"));
    let prometheus = Prometheus::start(&coordinator.fleet_dir());

    let get = |path: &str| coordinator.http(Some(&token)).get(path);
    assert_eq!([coordinator.http(None).get("/metrics").status, get("/v1/targets").status], [401, 400]);
    for wrong in ["port=0", "port=1&pools=web", "port=1&pool=a%20b", "port=1&address=any"] {
        assert_eq!(get(&format!("/v1/targets?{wrong}")).status, 400, "{wrong}");
    }
    assert_eq!(get("/v1/targets?port=1&pool=edge&address=public").json(), json!([]));
    let targets = get("/v1/targets?port=80&pool=edge&pool=spare").json();
    assert_eq!(targets[1]["targets"], json!(["127.0.0.1:80"]));
    assert_eq!(targets[1]["labels"]["__meta_muster_tags"], ",exporter,");

    let expectations = [
        r#"muster_nodes{pool="web",state="failed"} == 1"#.to_owned(),
        "sum(muster_nodes) == 3 and sum(muster_nodes_by_commit) == 3 and sum(muster_leader) == 1".to_owned(),
        "muster_drift_repairs_total >= 1".to_owned(),
        format!("muster_vip_holder_info{{vip={hostile:?},node='lb-1'}} and ignoring (node) muster_vip_backups == 1"),
        r#"muster_provider_calls_total{provider="c",call="list",outcome="ok"} > 0 and on (provider) muster_provider_up == 1"#.to_owned(),
        r#"muster_node_certificate_expiry_timestamp_seconds{pool="web"} - time() > 360 * 86400"#.to_owned(),
        r#"muster_webhook_requests_total{outcome="ok"} >= 1 and on (webhook) muster_webhook_up == 1"#.to_owned(),
        r#"up{job="node",instance="lb-2",pool="edge"} == 1 and on () count(up{job="node"}) == 1"#.to_owned(),
    ];
    expectations.iter().for_each(|query| prometheus.wait_for(query));

    let sheet = get("/metrics").body;
    run_with_input(Command::new("promtool").args(["check", "metrics"]), &sheet).ok();
    let declared = sheet.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    // No balancer runs here. The engine's tests have that series.
    let declared: BTreeSet<_> = declared.chain(["muster_vip_backends"]).collect();
    assert_eq!(metric_names(&shipped("docs/monitoring.md")), declared);
    assert!(metric_names(&shipped("monitoring/alerts.yml")).is_subset(&declared));

    let fires = |alert: &str| prometheus.wait_for(&format!("ALERTS{{alertname='Muster{alert}',alertstate='firing'}}"));
    ["RolloutHalted", "NodesFailed"].into_iter().for_each(fires);
    agent.write("/etc/motd", "changed again");
    peers[1].report_vrrp(hostile, Master);
    cloud.inject(Call::ListServers, Fault::Refuse(500), usize::MAX);
    exporter.answer_with(500);
    coordinator.run(&["webhook", "test", "ops"]).fails(1);
    ["DriftRecurs", "VipSplit", "ProviderDown", "WebhookFailing"].into_iter().for_each(fires);
    peers[1].report_vrrp(hostile, VrrpState::Fault);
    agent.stop();
    ["NodesUnhealthy", "VipWithoutBackup", "NodesMissing"].into_iter().for_each(fires);
    peers[0].report_vrrp(hostile, Backup);
    fires("VipUnheld");
    coordinator.run(&["api-token", "revoke", "prometheus"]).ok();
    ["CoordinatorDown", "NoLeader"].into_iter().for_each(fires);
}
