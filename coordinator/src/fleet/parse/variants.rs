//! A file as people and their editors save it gives the clean file's result, or a message that names the cause.

use std::fs;

use super::properties::read;
use super::{Bundle, load};

const CLEAN: &str = include_str!("everything.toml");

fn saved_in_every_way(clean: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let texts = [&windows, &format!("\u{feff}{clean}"), &clean.replace('\n', "\r"), &clean.replacen('\n', "\r\n", 2)];
    texts
        .map(|text| text.clone().into_bytes())
        .into_iter()
        .chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)])
        .collect()
}

fn changed(from: &str, to: &str) -> Result<Bundle, String> {
    assert!(CLEAN.contains(from), "{from}");
    read(CLEAN.replace(from, to).as_bytes()).map_err(|error| error.to_string())
}

/// A fleet file that names `file`.
fn beside(fleet: &str, file: &[u8]) -> Result<Bundle, String> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("fleet.toml"), format!("name = 'x'\n{fleet}")).unwrap();
    fs::write(directory.path().join("file"), file).unwrap();
    load(&directory.path().join("fleet.toml")).map_err(|error| error.to_string())
}

#[test]
fn encoding_spaces_and_meaningless_case_change_nothing_in_any_table() {
    let clean = read(CLEAN.as_bytes()).unwrap().fleet;
    assert_eq!((clean.vars["site"].as_str(), clean.pools.len(), clean.vips.len()), (Some("Zürich"), 4, 2));
    for bytes in saved_in_every_way(CLEAN) {
        assert_eq!(read(&bytes).unwrap().fleet, clean);
    }
    for (from, to) in [
        (" = ", "\t=\t"),
        ("\n[", "\n \t\n\t["),
        ("]\n", "]  \t# Größe\n"),
        ("\"prod\"", "\" prod\u{a0}\""),
        ("\"example.net\"", "\"Example.NET \""),
        ("\"1m 30s\"", "\" 1Min\u{a0}30S\""),
        ("\"10%\"", "\"10\u{202f}%\""),
        ("\"sat\"", "\"Saturday\""),
        ("\"Europe/Zurich\"", "\"europe/zurich\""),
        ("\"static\"", "\"Static\""),
        ("\"hetzner\"", "\" HETZNER\""),
        ("\"fsn1\"", "\"FSN1\""),
        ("\"lb.example.net\"", "\" LB.example.net\""),
        ("\"2001:db8::d\"", "\"[2001:DB8:0::D]\""),
        ("\"lb-{index}\"", "\"LB-{Index}\""),
        ("shop-17", "SHOP-17"),
        ("\"0644\"", "\" 644\""),
        ("\"0644\"", "0o644"),
        ("\"nginx.service\"", "\"nginx \""),
        ("\"keep\"", "\"Keep\""),
        ("\"http://127.0.0.1:8080", "\" HTTP://127.0.0.1:8080"),
        ("\"v2\"", "\"V2\""),
        ("\"running\"", "\"RUNNING\""),
        ("\"tcp\"", "\"TCP\""),
        ("\"8000-8100\"", "\"8000 - 8100\""),
        ("\"motd.j2\"", "\" ./motd.j2 \""),
    ] {
        assert_eq!(changed(from, to).unwrap().fleet, clean, "{to}");
    }
}

#[test]
fn what_is_ambiguous_or_only_looks_right_is_named() {
    for (from, to, cause) in [
        ("\"0644\"", "644", "could be octal or decimal"),
        ("\"0644\"", "0644", "modes go in double quotes"),
        ("\"0644\"", "\"+644\"", "octal digits"),
        ("\"1m 30s\"", "\"1M\"", "minutes or months"),
        ("\"prod\"", "“prod”", "curly quotes"),
        ("\"prod\"", "„prod“", "curly quotes"),
        ("name = \"prod\"", "name\u{a0}= \"prod\"", "no-break space"),
        ("name = \"prod\"", "name =\u{202f}\"prod\"", "no-break space"),
        ("\n[agent]", "\n\u{feff}[agent]", "invisible character"),
        ("\n[agent]", "\n; ours\n[agent]", "a comment begins with #"),
        ("exec = false", "exec = False", "true and false are lower case"),
        ("exec = false", "Exec = false", "did you mean `exec`?"),
        ("provider = \"rack\"", "provider = \"Rack\"", "did you mean `rack`?"),
        ("\"prod\"", "\"Zürich\"", "letters from a to z"),
        ("source = \"tree\"", "source = 'tree\\a'", "forward slashes"),
        ("source = \"tree\"", "source = \"tree\\sub\"", "use single quotes"),
        ("source = \"tree\"", "source = \"zu\u{308}rich\"", "an accent can be stored in two ways"),
    ] {
        let error = changed(from, to).err().unwrap_or_else(|| panic!("accepted {to}"));
        assert!(error.contains(cause), "{to}:\n{error}");
    }
    let latin1: Vec<_> = CLEAN.chars().map(|c| c as u8).collect();
    assert!(read(&latin1).err().unwrap().to_string().contains("line 12 is not UTF-8; save the file as UTF-8"));
    let unmarked: Vec<_> = CLEAN.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(read(&unmarked).err().unwrap().to_string().contains("UTF-16 with no byte-order mark"));
}

#[test]
fn an_accent_stays_as_it_was_typed() {
    assert_eq!(changed("Zürich", "Zu\u{308}rich").unwrap().fleet.vars["site"], "Zu\u{308}rich");
}

#[test]
fn a_template_is_the_same_however_it_was_saved_and_keeps_its_spaces() {
    const FLEET: &str = "[[files]]\npath = '/a'\ntemplate = 'file'";
    let clean = "# “Zürich”\u{a0} \n{% if vars %}\n\t{{ node.name }}\n{% endif %}\n\n";
    for bytes in saved_in_every_way(clean) {
        assert_eq!(beside(FLEET, &bytes).unwrap().fleet.templates["file"], clean);
    }
    for (template, cause) in [
        ("\n{{ secret(“db”) }}".as_bytes(), "curly quotes"),
        ("\n{{ a\u{200b} }}".as_bytes(), "invisible character"),
        (b"\nZ\xfcrich", "is not UTF-8"),
    ] {
        let error = beside(FLEET, template).err().unwrap();
        assert!(error.contains(cause) && error.contains("line 2"), "{error}");
    }
}

fn secret(fleet: &str, file: &[u8]) -> Result<String, String> {
    beside(fleet, file).map(|bundle| bundle.secrets.into_values().collect())
}

#[test]
fn clouds_yaml_is_the_same_however_it_was_saved() {
    const FLEET: &str = "[providers.c]\nkind = 'ibm'\ncredentials = 'file'";
    let clean = "# “Zürich”\nclouds:\n  ibm:\n    userName: ops\n    apiKey: \"hush\"\n";
    let edits = [
        ("userName", "USER_NAME "),
        (": ops", ": \tops\t# Zoë’s"),
        ("clouds:", "note: Zoë’s username\nclouds:"),
        ("\n", "  \n\n"),
        ("hush", " hush\\n"),
    ];
    for bytes in saved_in_every_way(clean).into_iter().chain(edits.map(|(from, to)| clean.replace(from, to).into())) {
        assert_eq!(secret(FLEET, &bytes).as_deref(), Ok("ops:hush"));
    }
    for (from, to, cause) in [
        ("    apiKey", "\tapiKey", "line 5 of this file is not valid YAML: indent with spaces"),
        ("\"hush\"", "“hush”", "curly quotes"),
        (": ops", ":\u{a0}ops", "no-break space"),
        ("    ", "\u{a0}\u{a0}\u{a0}\u{a0}", "no-break space"),
        ("ops", "ops\n    userName: other", "repeats a key"),
        ("ops", "öps", "not one word of plain characters"),
    ] {
        let error = secret(FLEET, clean.replace(from, to).as_bytes()).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hush"), "{to}: {error}");
    }
}

#[test]
fn a_token_or_key_in_a_file_is_the_same_however_it_was_pasted() {
    let key = "-----BEGIN OPENSSH PRIVATE KEY-----\nhush\n-----END OPENSSH PRIVATE KEY-----\n";
    for (fleet, clean) in [
        ("[providers.c]\nkind = 'hetzner'\ntoken = 'file'", "hush"),
        ("[providers.c]\nkind = 'ibm'\ncredentials = 'file'", "ops:hush"),
        ("[providers.r]\nkind = 'static'\nbootstrap_key = 'file'", key),
    ] {
        for pasted in [clean.trim().to_owned(), format!("{clean}\n"), format!("\n {clean} \n\n")] {
            for bytes in saved_in_every_way(&pasted) {
                assert_eq!(secret(fleet, &bytes).as_deref(), Ok(clean));
            }
        }
    }
}
