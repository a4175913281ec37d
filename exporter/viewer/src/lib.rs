//! The `viewer` exporter: keeps recent profiles and the times of spans in memory, and serves a page over them.

mod code;
mod notice;
mod page;
mod past;
mod question;
mod report;
mod routes;
mod spans;
mod wall_time;
mod window;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use page::standalone_page;
pub use past::Past;
use profcol_config::{Joined, TextOrMap};
use profcol_history::Location;
use profcol_model::Profiles;
use profcol_pipeline::{
    Batch, Component, ConsumeError, Consumer, Context, Data, ExporterFactory, Factory, Invalid, Meter,
    Signal, StartError, Stop, async_trait, lock,
};
use profcol_transport::server::{HttpSettings, Placement, Server, http_server};
pub use question::{Question, Scaling};
use routes::Routes;
pub use routes::Sources;
use serde::{Deserialize, Serialize};
use window::{Bounds, SharedWindow, Window};

pub const DEFAULT_ENDPOINT: &str = "localhost:4343";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Keys {
    window: Duration,
    max_memory_mib: u32,
    history: Option<TextOrMap<std::path::PathBuf, Location>>,
    max_history_mib: u32,
}

impl Default for Keys {
    fn default() -> Self {
        Self { window: Duration::from_secs(15 * 60), max_memory_mib: 64, history: None, max_history_mib: 128 }
    }
}

pub struct ViewerFactory;

impl Factory for ViewerFactory {
    type Config = Joined<HttpSettings, Keys>;
    const NAME: &str = "viewer";
    const SIGNALS: &[Signal] = &[Signal::Profiles, Signal::Traces];
}

impl ExporterFactory for ViewerFactory {
    fn create(
        &self,
        Joined(settings, keys): &Self::Config,
        context: &mut Context<'_>,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        Invalid::unless(!keys.window.is_zero(), "window", "must be above 0")?;
        Invalid::unless(keys.max_memory_mib > 0, "max_memory_mib", "must be above 0")?;
        let window: Arc<SharedWindow> = context.shared(context.id().as_str());
        let bounds = Bounds { age: keys.window, bytes: (keys.max_memory_mib as usize) << 20 };
        let endpoint = settings.1.endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT);
        let history = keys.history.as_ref().map(|history| match history {
            TextOrMap::Text(path) => Location::of(path),
            TextOrMap::Map(location) => location.clone(),
        });
        history
            .iter()
            .try_for_each(Location::check)
            .map_err(|(key, why)| Invalid::new(key, why).under("history"))?;
        Invalid::unless(keys.max_history_mib > 0, "max_history_mib", "must be above 0")?;
        let past = history.map(|location| Past::new(&location, (keys.max_history_mib as usize) << 20));
        let routes = Routes::new(window.clone(), past, endpoint, None, Sources::default());
        let viewer = Viewer {
            server: http_server(
                settings,
                Placement { section: "", default_endpoint: DEFAULT_ENDPOINT },
                routes,
                context,
            )?,
            window,
            bounds,
            evicted: context.counter("profcol_viewer_samples_evicted", &[]),
            evicted_spans: context.counter("profcol_viewer_spans_evicted", &[]),
            bytes: context.gauge("profcol_viewer_bytes", &[]),
        };
        profcol_delivery::to_local(viewer, None, context)
    }
}

/// A server, not yet started, for profiles that stay as they are.
pub fn server_over(
    batches: Vec<Profiles>,
    past: Option<Past>,
    title: &str,
    sources: Sources,
    endpoint: &str,
) -> Server {
    let window = Arc::new(SharedWindow::new(Window::holding(batches)));
    Server::http(endpoint, Routes::new(window, past, endpoint, Some(title), sources))
}

struct Viewer {
    server: Server,
    window: Arc<SharedWindow>,
    bounds: Bounds,
    evicted: Meter,
    evicted_spans: Meter,
    bytes: Meter,
}

#[async_trait]
impl Component for Viewer {
    async fn start(&self) -> Result<(), StartError> {
        lock(&self.window).bounds = self.bounds;
        self.server.start().await?;
        tracing::info!(endpoint = self.server.endpoint(), "The viewer is listening.");
        Ok(())
    }

    async fn stop(&self, stop: Stop) {
        self.server.stop(stop).await;
    }
}

#[async_trait]
impl Consumer for Viewer {
    async fn consume(&self, batch: Batch) -> Result<(), ConsumeError> {
        let meter = if matches!(batch.data, Data::Traces(_)) { &self.evicted_spans } else { &self.evicted };
        let (window, data) = (self.window.clone(), batch.data);
        let add = move || {
            let mut window = lock(&window);
            let evicted = match &data {
                Data::Profiles(profiles) => window.add(profiles, Instant::now())?,
                Data::Traces(traces) => window.add_spans(traces, Instant::now()),
                _ => 0,
            };
            Ok((evicted, window.bytes()))
        };
        let added = tokio::task::spawn_blocking(add).await.unwrap_or_else(|error| Err(error.to_string()));
        let (evicted, bytes) = added.map_err(ConsumeError::permanent)?;
        meter.add(evicted);
        self.bytes.set(bytes as u64);
        Ok(())
    }
}
