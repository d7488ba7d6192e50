//! Headless Chromium, through chromedriver's WebDriver protocol.

use std::fs;
use std::process::Command;

use base64::Engine;
use muster_tests::{Coordinator, Process, wait_for, wait_for_some};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const END: &str = "\u{e010}";
pub const RIGHT: &str = "\u{e014}";
pub const DOWN: &str = "\u{e015}";

const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub struct Browser {
    _driver: Process,
    _directory: TempDir,
    runtime: Runtime,
    client: reqwest::Client,
    session: String,
}

impl Browser {
    pub fn start() -> Self {
        let directory = tempfile::Builder::new().prefix("muster-browser-").tempdir().unwrap();
        let (log, mut command) = (directory.path().join("log"), Command::new("chromedriver"));
        command.arg("--port=0").envs(["HOME", "TMPDIR"].map(|name| (name, directory.path())));
        let mut driver = Process::spawn(&mut command, &log);
        let port: u16 = wait_for_some("chromedriver to listen", || {
            let log = fs::read_to_string(&log).unwrap();
            assert_eq!(driver.exit_status(), None, "{log}");
            log.split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        });
        let ((runtime, client), session) = (crate::http_client(), format!("http://127.0.0.1:{port}/session"));
        let mut browser = Self { _driver: driver, _directory: directory, runtime, client, session };

        // Chromium does not start as root with its sandbox.
        let flags = Vec::from_iter(FLAGS.into_iter().chain(nix::unistd::geteuid().is_root().then_some("--no-sandbox")));
        // Below INFO is Chromium's own advice, which comes at a time of its choosing and changes with its version.
        let logs = json!({"browser": "INFO", "performance": "ALL"});
        let wanted =
            json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": logs, "timeouts": {"script": 120_000}});
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.resize(1280, 800);
        browser
    }

    pub fn signed_in(coordinator: &Coordinator) -> Self {
        let browser = Self::start();
        browser.sign_in(coordinator);
        browser
    }

    /// With a new token called `page`, which it is given as the demo gives it.
    pub fn sign_in(&self, coordinator: &Coordinator) {
        self.open(&format!("{}/#token={}", coordinator.http_url(), coordinator.api_token("page", "read")));
        self.sees("#connection", "Live");
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let request = self.client.post(format!("{}{path}", self.session)).json(&body);
        let answer = self.runtime.block_on(async { request.send().await?.json::<Value>().await });
        let value = answer.unwrap()["value"].take();
        assert!(value.get("stacktrace").is_none(), "{path} with {body}: {}", value["message"]);
        value
    }

    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    /// Changes the fragment, as a link does, and waits until the page has been drawn.
    pub fn go(&self, fragment: &str) {
        self.eval(&format!("location.hash = {}", json!(fragment)));
        self.settle();
    }

    fn settle(&self) {
        self.eval("new Promise(done => setTimeout(() => requestAnimationFrame(() => requestAnimationFrame(done))))");
    }

    /// A promise is waited for.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// The text of all that the selector finds.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let found = format!("[...document.querySelectorAll({})].map(found => found.textContent)", json!(selector));
        serde_json::from_value(self.eval(&found)).unwrap()
    }

    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) {
        wait_for(&format!("{selector} to say {text:?}"), || self.texts(selector).iter().any(|own| own.contains(text)));
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        let found = self.post("/element", json!({"using": "css selector", "value": selector}));
        let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{element}/click"), json!({}));
        self.settle();
    }

    /// Real key presses, to whatever has the focus.
    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.post("/actions", json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(strokes)}]}));
        self.settle();
    }

    pub fn resize(&self, width: u32, height: u32) {
        let metrics = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", metrics);
    }

    pub fn prefer(&self, scheme: &str) {
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
        self.settle();
    }

    pub fn screenshot(&self) -> Vec<u8> {
        let shot = self.devtools("Page.captureScreenshot", json!({}));
        base64::engine::general_purpose::STANDARD.decode(shot["data"].as_str().unwrap()).unwrap()
    }

    fn log(&self, kind: &str) -> Vec<String> {
        let entries = self.post("/se/log", json!({"type": kind}));
        entries.as_array().unwrap().iter().map(|entry| entry["message"].as_str().unwrap().to_owned()).collect()
    }

    /// What has been logged since the last call: exceptions, failed requests, and breaches of the page's policy.
    pub fn complaints(&self) -> Vec<String> {
        self.log("browser")
    }

    /// The URLs that have been asked for since the last call.
    pub fn requests(&self) -> Vec<String> {
        let url = |entry: &String| {
            let message = serde_json::from_str::<Value>(entry).unwrap()["message"].take();
            let url = message["params"]["request"]["url"].as_str()?;
            (message["method"] == "Network.requestWillBeSent").then(|| url.to_owned())
        };
        self.log("performance").iter().filter_map(url).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Not through `post`, whose panic would abort the run.
            let script = json!({"script": "return location.href + '\\n' + document.body.innerText", "args": []});
            for (path, body) in [("execute/sync", script), ("se/log", json!({"type": "browser"}))] {
                let request = self.client.post(format!("{}/{path}", self.session)).json(&body);
                let answer = self.runtime.block_on(async { request.send().await?.text().await });
                eprintln!("──── the browser\n{}", answer.unwrap_or_default().replace("\\n", "\n"));
            }
        }
    }
}
