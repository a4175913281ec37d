//! Log lines in the Go collector's two encodings, sampled as it samples them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use profcol_config::{Config, Error, Ignored, Skipped};
use profcol_pipeline::{UNSAMPLED, lock};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tracing::callsite::Identifier;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, span};

use crate::terminal::as_text;

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    level: Level,
    encoding: Encoding,
    output_paths: Vec<String>,
    sampling: Sampling,
    initial_fields: BTreeMap<String, Value>,
    disable_zap_resource: bool,
    error_output_paths: Ignored,
    development: Ignored,
    disable_caller: Ignored,
    disable_stacktrace: Ignored,
    processors: Skipped,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            level: Level::Info,
            encoding: Encoding::Console,
            output_paths: vec!["stderr".to_owned()],
            sampling: Sampling::default(),
            initial_fields: BTreeMap::new(),
            disable_zap_resource: false,
            error_output_paths: Ignored,
            development: Ignored,
            disable_caller: Ignored,
            disable_stacktrace: Ignored,
            processors: Skipped,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Debug,
    Info,
    #[serde(alias = "warning")]
    Warn,
    Error,
    #[serde(alias = "panic", alias = "dpanic")]
    Fatal,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Console,
    Json,
}

/// In each `tick`, a message is written `initial` times, and then every `thereafter`th time.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
struct Sampling {
    enabled: bool,
    tick: Duration,
    initial: u64,
    thereafter: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { enabled: true, tick: Duration::from_secs(10), initial: 10, thereafter: 100 }
    }
}

impl Sampling {
    fn admits(&self, (tick_start, count): &mut (Instant, u64), now: Instant) -> bool {
        if now.duration_since(*tick_start) >= self.tick {
            (*tick_start, *count) = (now, 0);
        }
        *count += 1;
        !self.enabled || *count <= self.initial || (*count - self.initial).is_multiple_of(self.thereafter)
    }
}

enum Destination {
    Stdout,
    Stderr,
    File(File),
}

#[derive(Clone)]
pub struct Logger {
    settings: Settings,
    destinations: Arc<[Destination]>,
    /// What every line carries.
    fields: Map<String, Value>,
    seen: HashMap<Identifier, (Instant, u64)>,
}

static CURRENT: LazyLock<Mutex<Logger>> = LazyLock::new(|| {
    let destinations = Arc::new([Destination::Stderr]);
    Mutex::new(Logger {
        settings: Settings::default(),
        destinations,
        fields: Map::new(),
        seen: HashMap::default(),
    })
});

/// Logs go to stderr until a configuration says otherwise. A custom binary may have set its own subscriber.
pub fn install() {
    let _ = tracing::subscriber::set_global_default(Subscriber);
}

/// For commands that have a summary of their own.
pub fn keep_to_warnings() {
    lock(&CURRENT).settings.level = Level::Warn;
    tracing::callsite::rebuild_interest_cache();
}

impl Logger {
    pub fn open(telemetry: &super::Settings, config: &Config) -> Result<Self, Error> {
        let settings = telemetry.logs.clone();
        let open = |path: &String| match path.strip_prefix("file://").unwrap_or(path) {
            "stdout" => Ok(Destination::Stdout),
            "stderr" => Ok(Destination::Stderr),
            path => {
                File::options().append(true).create(true).open(path).map(Destination::File).map_err(|error| {
                    super::error_at(config, &["logs", "output_paths"], format!("cannot open {path}: {error}"))
                })
            }
        };
        let destinations = settings.output_paths.iter().map(open).collect::<Result<_, _>>()?;
        let mut fields: Map<_, _> = settings.initial_fields.clone().into_iter().collect();
        // People read the console encoding, and know whose log it is.
        if settings.encoding == Encoding::Json && !settings.disable_zap_resource {
            fields.insert("resource".to_owned(), telemetry.resource().into());
        }
        Ok(Self { settings, destinations, fields, seen: HashMap::default() })
    }

    pub fn take_over(&self) {
        *lock(&CURRENT) = self.clone();
        tracing::callsite::rebuild_interest_cache();
    }

    fn line(
        &self,
        level: tracing::Level,
        Fields { message, mut others }: Fields,
        now: jiff::Timestamp,
    ) -> String {
        let level = level.as_str().to_lowercase();
        others.extend(self.fields.clone());
        match self.settings.encoding {
            Encoding::Json => {
                let mut line = json!({"level": level, "ts": format!("{now:.3}"), "msg": message});
                others.into_iter().for_each(|(key, value)| line[key] = value);
                format!("{line}\n")
            }
            Encoding::Console => {
                let fields = if others.is_empty() { String::new() } else { Value::from(others).to_string() };
                // Only the debug exporter's listings have several lines.
                let lines: Vec<_> = message.split('\n').map(as_text).collect();
                let line = format!("{now:.3}\t{level}\t{}\t{}", lines.join("\n  "), as_text(&fields));
                format!("{}\n", line.trim_end())
            }
        }
    }
}

#[derive(Default)]
struct Fields {
    message: String,
    others: Map<String, Value>,
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.to_owned(),
            name => drop(self.others.insert(name.to_owned(), value.into())),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.others.insert(field.name().to_owned(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.others.insert(field.name().to_owned(), value.into());
    }
}

/// Takes events alone: `tracing-subscriber` would keep a record of each span that the HTTP libraries open.
struct Subscriber;

impl tracing::Subscriber for Subscriber {
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(match lock(&CURRENT).settings.level {
            Level::Debug => LevelFilter::DEBUG,
            Level::Info => LevelFilter::INFO,
            Level::Warn => LevelFilter::WARN,
            Level::Error => LevelFilter::ERROR,
            Level::Fatal => LevelFilter::OFF,
        })
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // The libraries' debug lines describe every frame on the wire, headers included.
        let is_library = ["h2", "hyper", "tonic", "tower", "rustls"]
            .iter()
            .any(|name| metadata.target().starts_with(name));
        metadata.is_event() && !(is_library && *metadata.level() > tracing::Level::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, now, mut fields) = (event.metadata(), Instant::now(), Fields::default());
        event.record(&mut fields);
        let logger = &mut *lock(&CURRENT);
        let seen = logger.seen.entry(metadata.callsite()).or_insert((now, 0));
        if metadata.target() != UNSAMPLED && !logger.settings.sampling.admits(seen, now) {
            return;
        }
        let line = logger.line(*metadata.level(), fields, jiff::Timestamp::now());
        for destination in logger.destinations.iter() {
            // There is nowhere to report a failure.
            let _ = match destination {
                Destination::Stdout => std::io::stdout().write_all(line.as_bytes()),
                Destination::Stderr => std::io::stderr().write_all(line.as_bytes()),
                Destination::File(file) => (&*file).write_all(line.as_bytes()),
            };
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_thinned_until_the_next_tick() {
        let (sampling, start) = (Sampling::default(), Instant::now());
        let mut seen = (start, 0);
        assert_eq!((0..310).filter(|_| sampling.admits(&mut seen, start)).count(), 13);
        assert!(sampling.admits(&mut seen, start + sampling.tick));
    }

    #[test]
    fn a_message_cannot_forge_a_line() {
        let fields = Fields { message: "a\n2026\terror\x1b".to_owned(), others: Map::new() };
        let line = lock(&CURRENT).line(tracing::Level::WARN, fields, jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(line, "1970-01-01T00:00:00.000Z\twarn\ta\n  2026\\terror\\u{1b}\n");
    }
}
