//! Losing the coordinator, and finding it again.

use muster_tests::Coordinator;

use crate::browser::{Browser, ENTER};

#[test]
fn the_page_says_when_the_coordinator_dies_hangs_or_revokes_its_token_and_catches_up_by_itself() {
    let mut coordinator = Coordinator::start_with_http();
    coordinator.apply("name = 'before'\n[pools.web]");
    let browser = Browser::signed_in(&coordinator);
    assert_eq!(browser.eval("location.hash"), "#/", "the token stays in the address");
    browser.sees(".pool", "web");

    coordinator.kill();
    browser.sees("[role=alert]", "Lost the coordinator");
    browser.sees(".banner", "This is the fleet as of");
    browser.sees("main[data-stale] .pool", "web");
    browser.sees("title", "Disconnected");
    coordinator.restart();
    coordinator.apply("name = 'before'\n[pools.web]\n[pools.db]");
    browser.sees("main:not([data-stale]) .pool", "db");
    browser.sees(".events", "revision 2");

    coordinator.suspend();
    browser.sees("[role=alert]", "it has not answered for 10 s");
    coordinator.wake();
    browser.sees("#connection", "Live");
    assert!(browser.texts(".banner").is_empty());

    coordinator.run(&["api-token", "revoke", "page"]).ok();
    browser.sees("[role=alert]", "refuses the token");
    assert!(!browser.texts("body")[0].contains("before"));
    assert_eq!(browser.eval("sessionStorage.length"), 0);
    browser.press(&format!("{}{ENTER}", coordinator.api_token("next", "read")));
    browser.sees(".pool", "db");
}
