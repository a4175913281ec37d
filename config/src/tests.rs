use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::*;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Server {
    port: u16,
    token: Secret,
    tags: Vec<String>,
    buffer: Ignored,
    tpm: Unsupported,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Timing {
    timeout: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(5) }
    }
}

type Section = BTreeMap<String, Optional<Joined<Server, Timing>>>;

fn load(documents: &[&str], overrides: &[&str]) -> Result<Config, Error> {
    let variables = [
        ("PORT", "0123"),
        ("EMPTY", ""),
        ("NAME", "PORT"),
        ("LIST", "[a, b]"),
        ("LOOP", "${LOOP}"),
        ("GROW", "x${GROW}"),
    ];
    let env = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
    let uris: Vec<_> = documents.iter().map(|text| format!("yaml:{text}")).collect();
    Config::load_with(&uris, &overrides.iter().map(|text| text.to_string()).collect::<Vec<_>>(), &env)
}

fn printed(text: &str, reveal: bool) -> Result<Value, String> {
    let section =
        load(&[text], &[]).and_then(|config| config.decode::<Section>(&[])).map_err(|e| e.to_string())?;
    Ok(printable(serde_json::to_value(section).unwrap(), reveal))
}

fn tree(documents: &[&str], overrides: &[&str]) -> Value {
    load(documents, overrides).unwrap().decode(&[]).unwrap()
}

#[test]
fn later_sources_merge_into_earlier_ones() {
    let merged = tree(
        &["{a: {x: 1, y: [1]}, b: {x: 1}, c: {x: 1}}", "{a::y: [2], b: , c: {}}"],
        &["a.z=[3]", "d=x=y"],
    );
    assert_eq!(merged, json!({"a": {"x": 1, "y": [2], "z": [3]}, "b": null, "c": {"x": 1}, "d": "x=y"}));
}

#[test]
fn anchors_and_merge_keys_are_resolved() {
    assert_eq!(tree(&["a: &base {x: 1, y: 2}\nb:\n  <<: *base\n  y: 3"], &[])["b"], json!({"x": 1, "y": 3}));
}

#[test]
fn references_expand() {
    for (text, expected) in [
        ("${PORT}", json!(123)),
        ("a${env:PORT}b", json!("a0123b")),
        ("${env:${NAME}}", json!(123)),
        ("${env:UNSET:-http://x:1}", json!("http://x:1")),
        ("x${env:EMPTY:-d}", json!("x")),
        ("${env:LIST}", json!(["a", "b"])),
        ("$${PORT} $$1 $PORT ${PORT}", json!("${PORT} $1 $PORT 0123")),
        ("${UNSET}", json!(null)),
    ] {
        assert_eq!(tree(&[&format!("v: {text}")], &[])["v"], expected, "{text}");
    }
}

#[test]
fn the_setting_decides_the_type() {
    let text = "a:\n  port: '80'\n  token: ${PORT}\n  tags: x, y\n  timeout:\nb:\nc: {enabled: false}";
    let expected = json!({
        "a": {"port": 80, "token": "0123", "tags": ["x", "y"], "timeout": "5s"},
        "b": {"port": 0, "token": "", "tags": [], "timeout": "5s"},
        "c": {"enabled": false},
    });
    assert_eq!(printed(text, true).unwrap(), expected);
    assert_eq!(printed(text, false).unwrap()["a"]["token"], "[REDACTED]");
}

#[test]
fn errors_name_line_key_and_cause() {
    let bomb = (0..30)
        .fold("k0: &k0 xxxxxxxx".to_owned(), |text, n| format!("{text}\nk{0}: &k{0} [*k{n}, *k{n}]", n + 1));
    for (text, expected) in [
        ("a:\n  port: 1\n  timout: 1s", ":3: a.timout: unknown key; did you mean `timeout`?"),
        ("a:\n  port: 70000", ":2: a.port: 70000 is over 65535"),
        ("a:\n  port: -1", ":2: a.port: expected a whole number, 0 or more, found `-1`"),
        ("a:\n  timeout: 1w", ":2: a.timeout: `1w` is no duration"),
        ("a:\n  tags:\n  - x\n  - [y]", ":4: a.tags.1: expected text, found a list"),
        ("a:\n  tpm: {enabled: true}", ":2: a.tpm: profcol does not have this feature"),
        ("a:\n  port: 1\n  port: 2", ":3: the key `port` is given twice"),
        ("a:\n  token: ${X:-d}", ":2: a.token: a default needs the long form"),
        ("a:\n  token: ${LOOP}", "refers to itself"),
        ("a:\n  token: ${GROW}", "refers to itself"),
        ("a: [\nb: 1", "invalid YAML"),
        ("a:\n---\nb:", ":3: a second document"),
        (&format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "nested deeper than 64"),
        (&bomb, "over 16 MiB"),
    ] {
        let message = printed(text, false).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn keys_without_effect_and_unset_variables_are_warned_about_once() {
    let config = load(&["a:\n  buffer: 1\n  port: ${UNSET}\n  tpm: {enabled: false}"], &[]).unwrap();
    config.decode::<Section>(&[]).unwrap();
    let warnings = config.take_warnings();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].contains(":3: a.port: the variable UNSET is not set"));
    assert!(warnings[1].contains(":2: a.buffer: has no effect"));
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let clean = "a:\n  token: |\n    é\n    x\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let read = |bytes: &[u8]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Config::load(&[file.path().display().to_string()], &[]).and_then(|config| config.decode::<Value>(&[]))
    };
    for bytes in [windows.as_bytes(), &utf16] {
        assert_eq!(read(bytes), read(clean.as_bytes()));
    }
    assert!(read(b"a:\n  token: \xe9").unwrap_err().to_string().contains("line 2 is not valid UTF-8"));
}

#[test]
fn an_error_carries_the_warning_about_its_key() {
    let sources = ["yaml:a: {timeout: 5, port: '${UNSET}x'}".to_owned()];
    let config = Config::load_with(&sources, &["b.port=x".to_owned()], &|_| None).unwrap();
    let unset = config.decode::<u16>(&["a", "port"]).unwrap_err().to_string();
    assert!(unset.ends_with(" (the variable UNSET is not set)"), "{unset}");
    config.decode::<Duration>(&["a", "timeout"]).unwrap();
    assert_eq!(
        config.error_at(&["a", "timeout"], "is too short").to_string(),
        "--config yaml:1: a.timeout: is too short (5 has no unit and counts as nanoseconds)"
    );
    assert_eq!(config.error_at(&["b", "port"], "is wrong").to_string(), "--set b.port: is wrong");
}

#[test]
fn a_reference_that_fails_is_an_error_only_where_it_is_read() {
    let config =
        load(&["{ours: {port: 1}, theirs: {token: '${vault:a}', tags: '${file:/none}'}}"], &[]).unwrap();
    assert_eq!(config.decode::<Server>(&["ours"]).unwrap().port, 1);
    assert_eq!(config.decode::<Server>(&["theirs"]).unwrap_err().separated().len(), 2);
}

#[test]
fn patterns_read_as_in_go() {
    for (pattern, matched, other) in [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        ("^a{b}{2}$", "a{b}}", "ab"),
        (r"^\Qa.b\E+$", "a.bb", "axb"),
        (r"^[a&&b[]\<\p{Greek}[]x]$", "&<α]", "a<a]"),
        (r"^[^[:digit:]]{1,2}$", "ab", "a1"),
    ] {
        let pattern = Pattern::try_from(pattern.to_owned()).unwrap();
        assert!(pattern.is_match(matched) && !pattern.is_match(other), "{pattern:?}");
    }
}
