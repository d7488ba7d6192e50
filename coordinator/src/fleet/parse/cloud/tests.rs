use std::fs;

use super::*;
use crate::fleet::{Bundle, Pattern, load};

const HETZNER: &str = "[providers.c]\nkind = 'hetzner'\ntoken = { secret = 't' }\n";
const POOL: &str = "[pools.web]\nprovider = 'c'\nsize = 2\nimage = 'i'\n";
const IBM: &str = "[providers.c]\nkind = 'ibm'\ncredentials = 'file'\n";

fn load_with(fleet: &str, file: &str) -> Result<Bundle, String> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("fleet.toml"), format!("name = 'prod'\n{fleet}")).unwrap();
    fs::write(directory.path().join("file"), file).unwrap();
    load(&directory.path().join("fleet.toml")).map_err(|error| error.to_string())
}

#[test]
fn each_mistake_is_named_once() {
    let typed = format!("{HETZNER}{POOL}type = 't'\n");
    let whole = format!("{typed}zones = ['a']\n");
    let ibm = format!("{IBM}{POOL}zone = 'a'\ncpus = 1\nmemory_mb = 1024\n");
    let with = |key: &str| whole.replace(POOL, &format!("{key}\n{POOL}"));
    for (text, cause) in [
        (format!("{whole}cpus = 2"), "`cpus` is a key for IBM Cloud, and this pool is at Hetzner"),
        (format!("{ibm}domain = 'x.y'\ntype = 't'"), "`type` is a key for Hetzner and cloudscale"),
        (ibm.clone(), "`domain` is missing"),
        (format!("domain = 'x.y'\n{}", ibm.replace("1024", "4")), "from 1024"),
        (typed.clone(), "pool web has no zone"),
        (format!("{}control_plane = true", with("zones.a.control_plane = false")), "no eligible zone"),
        (format!("{whole}control_plane = true\nprotect = false"), "always protected"),
        (format!("{whole}machines = ['a']"), "makes its own machines"),
        (format!("{whole}hostname = 'web'"), "same name"),
        (format!("{whole}[pools.x]\nhostname = 'web-{{index}}'"), "also names its first node web-1"),
        (whole.replace("size = 2", "size = 100001"), "from 0 to 100000"),
        (whole.replace("hetzner", "aws"), "use \"static\" or \"hetzner\""),
        (whole.replace("provider = 'c'", "provider = 'd'"), "there is no provider d"),
        (whole.replace("token = { secret = 't' }", ""), "add token = { secret = \"c\" }"),
        (whole.replace("hetzner", "cloudscale") + "ssh_keys = 'file'", "not a public SSH key"),
        (with("endpoint = 'https://user:pass@x/v1'"), "not the URL of an API"),
    ] {
        let error = load_with(&text, "user:key").err().unwrap_or_else(|| panic!("accepted:\n{text}"));
        assert!(error.contains(cause) && error.matches("error: ").count() == 1, "{text}\n{error}");
    }
}

#[test]
fn a_control_plane_is_protected_and_keeps_to_the_zones_that_take_it() {
    let zones = "zones = { A = {}, b = { control_plane = false }, c = {} }\n";
    let pool = |keys: &str| {
        let fleet = load_with(&format!("{HETZNER}{zones}{POOL}type = 't'\n{keys}"), "").unwrap().fleet;
        let pool = &fleet.pools["web"];
        assert_eq!(pool.hostname, Some(Pattern::fallback()));
        (pool.protect, pool.cloud.as_ref().unwrap().zones.iter().map(Name::as_str).collect::<String>())
    };
    assert_eq!(pool(""), (false, "abc".to_owned()));
    assert_eq!(pool("control_plane = true"), (true, "ac".to_owned()));
    assert_eq!(pool("zones = ['a', 'c']\nzone = 'b'"), (false, "b".to_owned()));
}

#[test]
fn clouds_yaml_is_read_in_its_usual_forms_and_never_quoted() {
    let read = |file: &str| load_with(IBM, file).map(|bundle| bundle.secrets.into_values().collect::<String>());
    for file in [
        "userName: ops\napiKey: hush\n",
        "\u{feff}---\r\n# ours\r\nclouds:\r\n  ibmcloud:\r\n    auth: { username: 'ops', api_key: \" hush\" }\r\n",
        "{\"userName\":\"ops\",\"apiKey\":\"hush\"}",
        "ops:hush\n",
    ] {
        assert_eq!(read(file).as_deref(), Ok("ops:hush"), "{file}");
    }
    for (file, cause) in [
        ("apiKey: hush", "no `userName`"),
        ("userName: 007\napiKey: hush\napiKey: hush", "line 3"),
        ("userName: 1e3\napiKey: hush", "must be in quotes"),
        ("a: { userName: x, apiKey: hush }\nb: { userName: y, apiKey: hush }", "2 accounts"),
        ("userName: ops\napiKey: 'hush", "not valid YAML"),
    ] {
        let error = read(file).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hush"), "{error}");
    }
}
