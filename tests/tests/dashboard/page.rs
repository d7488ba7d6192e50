//! The page with a small fleet, one of whose nodes is hostile.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use muster_shared::report::{BackendStatus, ResourceState, ResourceStatus, Status, VrrpState};
use muster_tests::Coordinator;
use serde_json::json;

use crate::browser::{Browser, DOWN, ENTER, ESCAPE, TAB};
use crate::puppet::{Puppet, VIP, failing, peer};

const HOSTILE: &str = "<img src=//127.0.0.1:9/ onerror=hacked=1><script>hacked=1</script>&amp;\"'";
const VIEWS: [(&str, &str); 6] = [
    ("#/", "Needs attention"),
    ("#/nodes", "web-2"),
    ("#/nodes/web-2", "Conditions"),
    ("#/rollouts", "History"),
    ("#/vips", "Peers"),
    ("#/events", "joined"),
];

#[test]
fn an_operator_sees_the_fleet_by_keyboard_on_a_phone_and_in_the_dark_and_no_node_or_site_can_abuse_the_page() {
    let coordinator = Coordinator::start_with_http();
    coordinator.apply(&format!(
        "name = 'shop'\n[pools.lb]\n[pools.web]\n[vips.front]\npool = 'lb'\naddress = '{VIP}/24'
         [vips.front.services.http]\nport = 80\nbackends = {{ pools = ['web'], port = 8080 }}"
    ));
    let _web = Puppet::join(&coordinator, "web", "web-1", 1, "Debian");
    let hostile = Puppet::join(&coordinator, "web", "web-2", 2, HOSTILE);
    let balancer = Puppet::join(&coordinator, "lb", "lb-1", 3, "Debian");

    let browser = Browser::start();
    a_shared_link_opens_after_signing_in(&browser, &coordinator);
    what_nodes_say_arrives_by_itself_and_stays_text(&browser, &hostile, &balancer);
    no_two_states_differ_in_colour_alone(&browser);
    keys_are_enough(&browser);
    nothing_is_wider_than_a_phone(&browser);
    the_theme_follows_the_system_until_it_is_chosen(&browser);

    assert_eq!(browser.complaints(), [""; 0]);
    let (requests, origin) = (browser.requests(), format!("{}/", coordinator.http_url()));
    assert!(requests.iter().any(|url| url.contains("/v1/stream")), "{requests:?}");
    // The browser's first tab shows a page of its own.
    let mut of_the_page = requests.iter().skip_while(|url| !url.starts_with(&origin));
    assert_eq!(of_the_page.find(|url| !url.starts_with(&origin)), None);
    assert!(!requests.iter().any(|url| url.ends_with("/v1/nodes")), "{requests:?}");

    a_failed_lookup_is_not_shown_as_empty(&browser);
    another_origin_can_do_nothing(&browser, &coordinator);
    a_remembered_token_outlasts_a_false_link_but_not_signing_out(&browser, &coordinator);
}

fn a_shared_link_opens_after_signing_in(browser: &Browser, coordinator: &Coordinator) {
    browser.open(&format!("{}/#/nodes/web-1", coordinator.http_url()));
    browser.sees("h1", "Sign in");
    browser.press(&format!("wrong{ENTER}"));
    browser.sees("[role=alert]", "refuses the token");
    assert!(browser.complaints().iter().any(|complaint| complaint.contains("401")));

    browser.press(&format!("{}{ENTER}", coordinator.api_token("page", "read")));
    browser.sees("h1", "web-1");
    browser.sees("figcaption", "1.50, 1.25, 1.00 on 4 CPUs");
    browser.sees(".bars:has(i[title^='25%'])", "100%");
    assert_eq!(browser.eval("[localStorage.length, document.cookie]"), json!([0, ""]));
}

fn what_nodes_say_arrives_by_itself_and_stays_text(browser: &Browser, hostile: &Puppet, balancer: &Puppet) {
    browser.go("#/");
    browser.sees(".tile", "web-2converged");
    browser.sees(".detail", "http: 2 backends, state unknown");
    let text = format!("{HOSTILE}{}", "W".repeat(100));
    let (message, diff) = (Some(text.clone()), Some(text.clone()));
    let resource = ResourceStatus { key: text.clone(), state: ResourceState::Failed, message, diff, repairs: 0 };
    hostile.report(Status { resources: vec![resource], ..failing("app", &text) });
    let backend = |host: u8| BackendStatus {
        vip: "front".parse().unwrap(),
        service: "http".parse().unwrap(),
        address: ([10, 77, 0, host], 8080).into(),
        up: host == 1,
        message: (host == 2).then(|| text.clone()),
        connections: None,
    };
    balancer.report(Status { backends: vec![backend(1), backend(2)], ..peer(VrrpState::Master) });
    browser.sees(".tile", "web-2failed");
    let shapes = "new Set([...document.querySelectorAll('.tile path')].map(path => path.getAttribute('d'))).size";
    assert!(browser.eval(shapes).as_u64() > Some(1), "states differ in colour alone");

    let hostile_link = format!("#/nodes?pool={}", HOSTILE.replace('&', "%26"));
    let views: [(&str, &[&str]); 6] = [
        ("#/", &[".detail"]),
        ("#/nodes", &[".reason"]),
        ("#/nodes/web-2", &[".name code", ".detail", "pre", ".disks", "dd"]),
        ("#/events", &[".message"]),
        (hostile_link.as_str(), &["option"]),
        ("#/vips/front", &[".detail"]),
    ];
    for (view, places) in views {
        browser.go(view);
        places.iter().for_each(|place| browser.sees(place, HOSTILE));
        assert_eq!(
            browser.eval("[document.querySelectorAll('main img, main script').length, 'hacked' in window]"),
            json!([0, false])
        );
    }
    browser.sees("main", "held by lb-1");
    browser.sees("main", "1 of 2 backends up");
}

fn no_two_states_differ_in_colour_alone(browser: &Browser) {
    let clashes = "import('/assets/states.js').then(({ NODE_STATES: all, lookOf }) => [all.length > 10, all.filter(
        a => all.some(b => lookOf(a).shape === lookOf(b).shape && lookOf(a).tone !== lookOf(b).tone))])";
    assert_eq!(browser.eval(clashes), json!([true, []]));
}

fn a_failed_lookup_is_not_shown_as_empty(browser: &Browser) {
    browser.devtools("Network.enable", json!({}));
    browser.devtools("Network.setBlockedURLs", json!({"urls": ["*/load", "*/events?node=*"]}));
    browser.go("#/nodes/lb-1");
    browser.sees(".notice", "Cannot read its load");
    browser.go("#/events?node=lb-1");
    browser.sees(".notice", "Cannot read its events");
    assert!(!browser.texts("main")[0].contains("No events"));
    browser.devtools("Network.setBlockedURLs", json!({"urls": []}));
    browser.sees(".events", "joined");
}

fn a_remembered_token_outlasts_a_false_link_but_not_signing_out(browser: &Browser, coordinator: &Coordinator) {
    let kept = || browser.eval("[sessionStorage.length, localStorage.getItem('muster-token')]");
    browser.click(".tool.out");
    assert_eq!(kept(), json!([0, null]));
    assert!(!browser.texts("body")[0].contains("shop"));
    let token = coordinator.api_token("remembered", "read");
    browser.press(&format!("{token}{TAB} {TAB}{ENTER}"));
    browser.sees("#connection", "Live");

    browser.go("#token=false");
    browser.sees("[role=alert]", "refuses the token");
    assert_eq!(kept(), json!([0, token]));
    browser.open(&coordinator.http_url());
    browser.sees("#connection", "Live");
    browser.click(".tool.out");
    assert_eq!(kept(), json!([0, null]));
    assert!(!browser.requests().iter().any(|url| url.contains(&token)));
}

fn keys_are_enough(browser: &Browser) {
    browser.press("/");
    browser.press("web -failed");
    assert_eq!(browser.texts(".rows .name"), ["web-1"]);
    browser.press(DOWN);
    browser.press(ENTER);
    browser.sees("h1", "web-1");
    browser.press(ESCAPE);
    assert_eq!(browser.eval("location.hash"), "#/nodes?q=web+-failed");
    assert_eq!(browser.texts(":focus [aria-selected=true] .name"), ["web-1"]);
    browser.press("4");
    browser.sees("nav [aria-current]", "VIPs");
    browser.press("?");
    browser.sees("dialog[open]", "Search");
    browser.press(ESCAPE);
    assert!(browser.texts("dialog[open]").is_empty());
}

fn nothing_is_wider_than_a_phone(browser: &Browser) {
    browser.resize(360, 740);
    for (view, text) in VIEWS {
        browser.go(view);
        browser.sees("main", text);
        let overflows = "[document.documentElement, ...document.querySelectorAll('.card, nav')]
            .filter(box => box.scrollWidth > box.clientWidth).map(box => box.textContent)";
        assert_eq!(browser.eval(overflows), json!([]), "{view}");
    }
}

fn the_theme_follows_the_system_until_it_is_chosen(browser: &Browser) {
    let is_dark = || {
        let reds = r"['backgroundColor', 'color'].map(key => +getComputedStyle(document.body)[key].match(/\d+/)[0])";
        let [ground, text]: [u8; 2] = serde_json::from_value(browser.eval(reds)).unwrap();
        assert!(ground.abs_diff(text) > 180);
        ground < text
    };
    browser.prefer("light");
    assert!(!is_dark());
    browser.prefer("dark");
    muster_tests::wait_for("the dark theme", is_dark);
    browser.press("t");
    assert!(!is_dark());
    browser.open(browser.eval("location.origin").as_str().unwrap());
    browser.sees("#connection", "Live");
    assert!(!is_dark());
}

/// Not even with an admin's token.
fn another_origin_can_do_nothing(browser: &Browser, coordinator: &Coordinator) {
    let site = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = site.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut caller in site.incoming().flatten() {
            std::thread::spawn(move || {
                BufReader::new(&caller).lines().map_while(Result::ok).find(String::is_empty);
                caller.write_all(
                    b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\nconnection: close\r\n\r\n<p>Another site",
                )
            });
        }
    });
    browser.open(&format!("http://{address}/"));
    browser.sees("p", "Another site");
    let (api, token) = (coordinator.http_url(), coordinator.api_token("leaked", "admin"));
    let attempts = format!(
        "(async () => {{
            const headers = {{ Authorization: 'Bearer {token}' }};
            const outcome = (path, options) => fetch('{api}' + path, options).then(answer => answer.type, () => 'blocked');
            const frame = Object.assign(document.createElement('iframe'), {{ src: '{api}/' }});
            await new Promise(loaded => {{ frame.onload = loaded; document.body.append(frame); }});
            await outcome('/v1/freeze', {{ method: 'POST', mode: 'no-cors', credentials: 'include', headers }});
            return [
                await outcome('/v1/nodes', {{ credentials: 'include' }}),
                await outcome('/v1/stream', {{ headers }}),
                await outcome('/v1/freeze', {{ method: 'POST', headers }}),
            ];
        }})()"
    );
    assert_eq!(browser.eval(&attempts), json!(["blocked", "blocked", "blocked"]));
    assert!(coordinator.status()["frozen_by"].is_null());
    assert!(browser.complaints().iter().any(|complaint| complaint.contains("frame-ancestors")));

    // A link from there still leads to the page.
    browser.eval(&format!("location.href = '{api}/#/vips'"));
    browser.sees("main", "held by lb-1");
}
