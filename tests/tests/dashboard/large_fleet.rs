//! The page with more nodes than fit on a screen, or in one message.

use muster_tests::{Coordinator, Depth, SimulatedFleet, wait_for};

use crate::browser::{Browser, END, ENTER, RIGHT, TAB};

pub fn fleet(content: &str, soak: &str) -> String {
    format!(
        "name = 'test'\n[rollout]\nwaves = [1, '10%', '100%']\nsoak = '{soak}'\n[pools.web]\nhostname = 'web-{{index}}'
         [[files]]\npath = '/config'\ncontent = '{content}'\n[[checks]]\nname = 'app'\ntcp = '127.0.0.1:1'"
    )
}

#[test]
fn a_large_fleet_needs_few_elements_and_its_rollout_shows_wave_by_wave() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&fleet("one", "1h"));
    let _nodes = SimulatedFleet::join(&coordinator, "web", 350, Depth::Links);
    coordinator.wait_until_converged(350);
    let browser = Browser::signed_in(&coordinator);
    let elements = || browser.eval("document.querySelectorAll('*').length").as_u64().unwrap();

    browser.sees(".tally", "350 converged");
    assert!(elements() < 300);
    wait_for("Tab to reach the map", || {
        browser.press(TAB);
        browser.eval("document.activeElement.localName") == "canvas"
    });
    browser.press(RIGHT);
    browser.sees(".tip", "web-2 converged");
    browser.press(ENTER);
    browser.sees("h1", "web-2");

    browser.press("2");
    browser.press(END);
    browser.sees("[aria-selected=true]", "web-350");
    assert!(elements() < 700 && !browser.texts(".rows .name").contains(&"web-1".to_owned()));
    let is_in_sight = "(row => row.contains(document.elementFromPoint(600, row.getBoundingClientRect().bottom - 5)))
        (document.querySelector('[aria-selected=true]'))";
    assert_eq!(browser.eval(is_in_sight), true);
    browser.click(".heads .name button");
    assert_eq!(browser.texts(".rows .name")[..2], ["web-350", "web-349"]);
    browser.press("/");
    browser.press("WEB-10");
    browser.sees("[role=status]", "11 of 350 nodes");
    assert_eq!(browser.eval("location.hash"), "#/nodes?sort=-name&q=WEB-10");

    browser.go("#/");
    let pixels = "document.querySelector('canvas').toDataURL()";
    let all_converged = browser.eval(pixels);
    coordinator.try_apply(&fleet("two", "1h"), &["--wait", "none"]).ok();
    browser.sees(".tally", "349 queued");
    assert_ne!(browser.eval(pixels), all_converged);
    browser.press("3");
    browser.sees(".waves li", "Wave 1soaking · 1 of 1 node");
    browser.sees(".waves li", "To come349 nodes");
    browser.sees(".progress", "0%349 nodes to go");
    browser.sees(".waiting", "wave 1 soaks for");

    coordinator.run(&["rollout", "abort"]).ok();
    browser.sees(".waves li", "Wave 1stopped");
    coordinator.apply(&fleet("three", "1ms"));
    browser.sees(".heading", "Revision 3done");
    for wave in ["Wave 1passed · 1 node", "Wave 2passed · 35 nodes", "Wave 3passed · 314 nodes"] {
        browser.sees(".waves li", wave);
    }
    browser.go("#/rollouts/2");
    browser.sees(".notice", "aborted by");
    assert_eq!(browser.complaints(), [""; 0]);
}
