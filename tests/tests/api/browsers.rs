//! Requests as a browser sends them for another site.

use muster_tests::{Build, Coordinator};

#[test]
fn another_site_is_refused_even_with_a_token_and_is_never_let_read_or_frame_an_answer() {
    let mut coordinator = Coordinator::new(&Build::current());
    coordinator.options.extend(["--http-name".to_owned(), "Muster.test".to_owned()]);
    coordinator.serve_http("127.0.0.1");
    let http = coordinator.http(Some(&coordinator.api_token("admin", "admin")));
    let with = |name, value| http.clone().with(name, value);

    for origin in ["http://other.test", "http://127.0.0.1:1", "null"] {
        with("origin", origin).send("POST", "/v1/freeze", "").fails(403, "other sites");
    }
    for site in ["cross-site", "same-site"] {
        with("sec-fetch-site", site).with("sec-fetch-dest", "iframe").get("/healthz").fails(403, "other sites");
    }
    let rebound = with("host", "other.test:7448").with("origin", "http://other.test:7448");
    rebound.send("POST", "/v1/freeze", "").fails(421, "--http-name");
    rebound.get("/healthz").fails(421, "--http-name");
    assert!(coordinator.status()["frozen_by"].is_null());

    let url = coordinator.http_url();
    let own = with("origin", &url).with("sec-fetch-site", "same-origin").get("/v1/status");
    let proxied = with("host", "muster.test").with("origin", "https://muster.test").get("/v1/status");
    let link = coordinator.http(None).with("sec-fetch-site", "cross-site").with("sec-fetch-dest", "document").get("/");
    let preflight = with("origin", "http://other.test").send("OPTIONS", "/v1/apply", "");
    for (reply, status) in [(own, 200), (proxied, 200), (link, 200), (preflight, 403)] {
        assert_eq!(reply.status, status, "{reply:?}");
        assert!(!reply.headers.keys().any(|name| name.as_str().starts_with("access-control-") || name == "set-cookie"));
        assert!(reply.headers["content-security-policy"].to_str().unwrap().contains("frame-ancestors 'none'"));
        assert_eq!(reply.headers["x-content-type-options"], "nosniff");
    }
}
