//! The settings of `probes`, `memory` and `network`.

use std::path::PathBuf;
use std::time::Duration;

use profcol_config::{ComponentId, TextOrMap};
use profcol_model::{is_level, keys};
use profcol_pipeline::{Context, Factory, Invalid};
use profcol_profiler::{Counted, Event, Origin, Settings, Weight};
use serde::{Deserialize, Serialize};

use crate::off_cpu::{OffCpuFactory, OffCpuProbe};

pub(crate) const MAX_PROBES: usize = 24;
/// Each is for one CPU. A probe's counts are exact up to its own. The others are sums, which stay close with fewer.
const PROBE_SAMPLES_PER_SECOND: u32 = 10_000;
const USUAL_SAMPLES_PER_SECOND: u32 = 250;
const MOST_SAMPLES_PER_SECOND: u32 = 10_000_000;
const MAX_PERIOD: u64 = 1 << 40;
/// About one for each 512 KiB, and a prime.
const PAGE_FAULT_PERIOD: u64 = 127;

fn check_rate(samples_per_second: u32) -> Result<(), Invalid> {
    let is_fit = (8..=MOST_SAMPLES_PER_SECOND).contains(&samples_per_second);
    Invalid::unless(
        is_fit,
        "max_samples_per_second",
        format!("must lie between 8 and {MOST_SAMPLES_PER_SECOND}"),
    )
}

fn plain_event(name: &str, unit: &str, origin: Origin, period: u64, samples_per_second: u32) -> Event {
    let sample_type = [name, unit].map(str::to_owned);
    Event { name: name.to_owned(), origin, weight: Weight::Count, period, samples_per_second, sample_type }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    interval: Duration,
    page_faults: bool,
    max_samples_per_second: u32,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(15),
            page_faults: true,
            max_samples_per_second: USUAL_SAMPLES_PER_SECOND,
        }
    }
}

impl Memory {
    pub fn add_to(&self, settings: &mut Settings) -> Result<(), Invalid> {
        check_rate(self.max_samples_per_second)?;
        Invalid::unless(
            (1..=3600).contains(&self.interval.as_secs()),
            "interval",
            "must lie between 1s and 1h",
        )?;
        settings.add_memory(self.interval, self.max_samples_per_second);
        if let Some(faults) = Counted::named("page-faults").filter(|_| self.page_faults).map(Origin::Counter)
        {
            settings.add_event(plain_event(
                "page_faults",
                "count",
                faults,
                PAGE_FAULT_PERIOD,
                self.max_samples_per_second,
            ));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Network {
    max_samples_per_second: u32,
}

impl Default for Network {
    fn default() -> Self {
        Self { max_samples_per_second: USUAL_SAMPLES_PER_SECOND }
    }
}

impl Network {
    pub fn add_to(&self, settings: &mut Settings) -> Result<(), Invalid> {
        check_rate(self.max_samples_per_second)?;
        for (name, origin) in [
            (profcol_model::keys::NETWORK_SENT, Origin::Sent),
            (profcol_model::keys::NETWORK_RECEIVED, Origin::Received),
        ] {
            settings.add_event(plain_event(name, "bytes", origin, 1, self.max_samples_per_second));
        }
        Ok(())
    }
}

/// An entry of `probes`: an extension, or its own keys.
pub(crate) type Probe = TextOrMap<ComponentId, Inline>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Inline {
    r#type: String,
    mode: Option<String>,
    symbol: Option<String>,
    target: Option<PathBuf>,
    period: Option<u64>,
    weight: Option<String>,
    name: Option<String>,
    unit: Option<String>,
    max_samples_per_second: Option<u32>,
    threshold: Option<f64>,
}

pub(crate) enum Asked {
    Waits { threshold: f64 },
    Event(Event),
}

impl Asked {
    pub fn by(probe: &Probe, context: &Context<'_>) -> Result<Asked, Invalid> {
        let waits = match probe {
            Probe::Text(id) => *context.extension::<OffCpuProbe>(id).ok_or_else(|| {
                Invalid::new(
                    "",
                    format!(
                        "`{id}` is no `offcpu` extension in service.extensions; write other probes as maps"
                    ),
                )
            })?,
            Probe::Map(it) if it.r#type == OffCpuFactory::NAME => {
                let alone =
                    Inline { r#type: it.r#type.clone(), threshold: it.threshold, ..Inline::default() };
                Invalid::unless(*it == alone, "", "`offcpu` has only a `threshold`")?;
                OffCpuProbe { threshold: it.threshold.unwrap_or_default() }.checked()?
            }
            Probe::Map(it) => return it.event().map(Asked::Event),
        };
        Ok(Asked::Waits { threshold: waits.threshold })
    }
}

impl Inline {
    /// With the kind of probe. Upstream has the type `kprobe` for four, and tells them apart by `mode`.
    fn origin(&self) -> Result<(String, Origin), Invalid> {
        const KINDS: [&str; 7] = ["kprobe", "kretprobe", "uprobe", "uretprobe", "usdt", "tracepoint", "perf"];
        let mode = self.mode.as_ref().filter(|mode| !mode.is_empty());
        Invalid::unless(mode.is_none() || self.r#type == "kprobe", "mode", "only the type `kprobe` has one")?;
        let (key, kind) = mode.map_or(("type", self.r#type.clone()), |mode| ("mode", mode.to_lowercase()));
        let unknown = format!("unknown probe `{kind}`; {}", profcol_config::suggestion(&kind, KINDS));
        Invalid::unless(KINDS.contains(&&*kind), key, unknown)?;

        let symbol =
            self.symbol.clone().filter(|it| !it.is_empty()).ok_or(Invalid::new("symbol", "is missing"))?;
        let (target, is_return) = (self.target.clone().filter(|it| it != ""), kind.ends_with("retprobe"));
        let origin = match (&*kind, target) {
            ("uprobe" | "uretprobe", Some(file)) => Origin::User { file, symbol, is_return },
            ("usdt", Some(file)) => Origin::Usdt { file, name: symbol },
            ("uprobe" | "uretprobe" | "usdt", None) => {
                return Err(Invalid::new("target", "is missing: give the file's path"));
            }
            (_, Some(_)) => return Err(Invalid::new("target", format!("a {kind} is in no file"))),
            ("tracepoint", None) => Origin::Tracepoint(symbol),
            ("perf", None) => Origin::Counter(Counted::named(&symbol).ok_or_else(|| {
                let names: Vec<_> = Counted::all().map(|(name, _)| name).collect();
                let advice = profcol_config::suggestion(&symbol, names.iter().map(String::as_str));
                Invalid::new("symbol", format!("unknown event `{symbol}`; {advice}"))
            })?),
            (_, None) => Origin::Kernel { symbol, is_return },
        };
        Ok((kind, origin))
    }

    fn event(&self) -> Result<Event, Invalid> {
        let ((kind, origin), symbol) = (self.origin()?, self.symbol.as_deref().unwrap_or_default());
        Invalid::unless(self.threshold.is_none(), "threshold", "only `offcpu` has one")?;
        let weight = self
            .weight
            .as_deref()
            .map_or(Ok(Weight::Count), str::parse)
            .map_err(|why| Invalid::new("weight", why))?;
        let (name, usual_type, usual_period, least_period) = match (&origin, &weight) {
            (Origin::Counter(it), _) => (
                symbol.to_owned(),
                [&*symbol.replace('-', "_"), it.unit].map(str::to_owned),
                it.usual_period,
                it.least_period(),
            ),
            (_, weight) => {
                let usual_type = match weight {
                    Weight::Count => ["events", "count"],
                    Weight::Duration => ["duration", "nanoseconds"],
                    Weight::Operand(..) => ["weight", "count"],
                };
                (format!("{kind}:{symbol}"), usual_type.map(str::to_owned), 1, 1)
            }
        };
        let [usual_name, usual_unit] = usual_type;
        let sample_type = [self.name.clone().unwrap_or(usual_name), self.unit.clone().unwrap_or(usual_unit)];
        for (key, text) in ["name", "unit"].into_iter().zip(&sample_type) {
            let is_fit = (1..=64).contains(&text.len())
                && text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
            Invalid::unless(is_fit, key, "must be 1 to 64 letters, digits or `_`")?;
        }
        let is_taken =
            is_level(&sample_type[0]) || ["samples", "cpu", keys::OFF_CPU].contains(&&*sample_type[0]);
        Invalid::unless(!is_taken, "name", "that type has a meaning of its own")?;
        let period = self.period.unwrap_or(usual_period);
        let range = format!("must lie between {least_period} and {MAX_PERIOD}");
        Invalid::unless((least_period..=MAX_PERIOD).contains(&period), "period", range)?;
        let samples_per_second = self.max_samples_per_second.unwrap_or(PROBE_SAMPLES_PER_SECOND);
        check_rate(samples_per_second)?;
        Ok(Event { name, origin, weight, period, samples_per_second, sample_type })
    }
}
