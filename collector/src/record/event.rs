//! `--event`, as an entry of the receiver's `probes`.

use serde_json::{Value, json};

const NUMBERS: [&str; 2] = ["period", "max_samples_per_second"];
const TEXTS: [&str; 3] = ["weight", "name", "unit"];

pub fn parse_event(text: &str) -> Result<Value, String> {
    // A path or a symbol can have a comma too, but hardly one before `KEY=`.
    let first_option = text
        .match_indices(',')
        .map(|(at, _)| at)
        .find(|at| text[at + 1..].split(',').next().is_some_and(|it| it.contains('=')));
    let (place, options) = text.split_at(first_option.unwrap_or(text.len()));
    let mut probe = match place.split_once(':') {
        None => json!({"type": "perf", "symbol": place}),
        Some((kind @ ("kprobe" | "kretprobe" | "tracepoint"), symbol)) => {
            json!({"type": kind, "symbol": symbol})
        }
        Some((kind @ ("uprobe" | "uretprobe" | "usdt"), rest)) => {
            let form = if kind == "usdt" { "PROVIDER:NAME" } else { "SYMBOL" };
            let (target, symbol) = rest.split_once(':').ok_or(format!("write it as {kind}:PATH:{form}"))?;
            json!({"type": kind, "target": target, "symbol": symbol})
        }
        Some(_) => json!({"type": "tracepoint", "symbol": place}),
    };
    for option in options.split(',').skip(1) {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        probe[key] = match key {
            _ if NUMBERS.contains(&key) => {
                value.parse::<u64>().map_err(|_| format!("`{key}` takes a whole number"))?.into()
            }
            _ if TEXTS.contains(&key) => value.into(),
            _ => {
                return Err(format!(
                    "unknown option `{key}`; {}",
                    profcol_config::suggestion(key, NUMBERS.into_iter().chain(TEXTS))
                ));
            }
        };
    }
    Ok(probe)
}
