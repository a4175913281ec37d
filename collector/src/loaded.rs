//! From the command line's sources to a checked configuration.

use profcol_config::{Config, Error, suggestion};
use profcol_pipeline::{Plan, Registry, UNSAMPLED};

use crate::cli::Sources;
use crate::telemetry;

/// The Go collector's gates for what profcol always does.
pub const FEATURE_GATES: [(&str, &str); 2] = [
    ("service.profilesSupport", "Pipelines can carry profiles."),
    ("otelcol.printInitialConfig", "The print-config command exists."),
];

pub struct Loaded {
    pub plan: Plan,
    pub telemetry: telemetry::Settings,
}

impl Loaded {
    pub fn new(sources: &Sources, registry: &Registry) -> Result<Self, Error> {
        for gate in sources.feature_gates.iter().map(|gate| gate.trim()).filter(|gate| !gate.is_empty()) {
            let (id, _) = feature_gate(gate.trim_start_matches(['+', '-']))?;
            if gate.starts_with('-') {
                return Err(Error::new(format!("the feature gate `{id}` cannot be turned off")));
            }
        }
        let plan = Plan::new(Config::load(&sources.config, &sources.set)?, registry)?;
        Ok(Self { telemetry: telemetry::Settings::read(&plan.config)?, plan })
    }

    pub fn log_warnings(&self) {
        let mut warnings = self.plan.config.take_warnings();
        // A processor in several pipelines is created, and warns, once for each.
        warnings.sort();
        warnings.dedup();
        warnings.iter().for_each(|warning| tracing::warn!(target: UNSAMPLED, "{warning}"));
    }
}

pub fn feature_gate(id: &str) -> Result<(&'static str, &'static str), Error> {
    FEATURE_GATES.into_iter().find(|(known, _)| *known == id).ok_or_else(|| {
        Error::new(format!(
            "unknown feature gate `{id}`; {}",
            suggestion(id, FEATURE_GATES.map(|gate| gate.0))
        ))
    })
}
