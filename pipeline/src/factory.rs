use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Component, Consumer, Context, Next, Outputs, Signal};

/// A setting that parses but cannot be used. The collector adds the file and line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {message}")]
pub struct Invalid {
    pub(crate) key: String,
    pub(crate) message: String,
}

impl Invalid {
    /// `key` is a path with dots, from the component's own section. It is empty for the section itself.
    pub fn new(key: &str, message: impl Into<String>) -> Self {
        Self { key: key.to_owned(), message: message.into() }
    }

    /// Fails with `message` unless `holds`.
    pub fn unless(holds: bool, key: &str, message: impl Into<String>) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(key, message)) }
    }

    /// The same error, seen from the section above.
    pub fn under(self, section: &str) -> Self {
        Self { key: format!("{section}.{}", self.key), ..self }
    }
}

/// What every kind of factory states.
pub trait Factory: Send + Sync + 'static {
    /// The component's section of the YAML.
    type Config: DeserializeOwned + Serialize + Send + Sync;
    const NAME: &str;
    const ALIASES: &[&str] = &[];
    const SIGNALS: &[Signal] = Signal::ALL;
}

/// One receiver serves all the pipelines that name it.
pub trait ReceiverFactory: Factory {
    fn create(
        &self,
        config: &Self::Config,
        context: &mut Context<'_>,
        outputs: Outputs,
    ) -> Result<Arc<dyn Component>, Invalid>;
}

/// Each pipeline gets a processor of its own.
pub trait ProcessorFactory: Factory {
    fn create(
        &self,
        config: &Self::Config,
        context: &mut Context<'_>,
        next: Next,
    ) -> Result<Arc<dyn Consumer>, Invalid>;
}

/// One exporter serves all the pipelines that name it.
pub trait ExporterFactory: Factory {
    fn create(&self, config: &Self::Config, context: &mut Context<'_>) -> Result<Arc<dyn Consumer>, Invalid>;
}

pub trait ExtensionFactory: Factory {
    fn create(&self, config: &Self::Config, context: &mut Context<'_>)
    -> Result<Arc<dyn Component>, Invalid>;
}
