//! TLS for both sides. Files are looked at again when a connection opens, so renewed certificates take effect.

mod build;
mod settings;
mod verify;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use profcol_pipeline::lock;
pub(crate) use settings::{ClientSettings, ServerSettings};
use settings::{Common, Material};

pub(crate) type ClientTls = Reloading<rustls::ClientConfig>;
pub(crate) type ServerTls = Reloading<rustls::ServerConfig>;
type Build<T> = Box<dyn Fn(&Common, &Material) -> Result<T, String> + Send + Sync>;

struct Loaded<T> {
    config: Arc<T>,
    /// What the files held when they were last read, whether or not that was usable.
    material: Result<Material, String>,
    read_at: Instant,
}

pub(crate) struct Reloading<T> {
    common: Common,
    client_ca_file: String,
    build: Build<T>,
    loaded: Mutex<Option<Loaded<T>>>,
}

impl<T> Reloading<T> {
    /// Only the first call can fail. Later ones keep the last good certificates.
    pub fn current(&self) -> Result<Arc<T>, String> {
        let mut loaded = lock(&self.loaded);
        if let Some(fresh) = loaded.as_ref().filter(|it| it.read_at.elapsed() < self.common.reload_interval) {
            return Ok(fresh.config.clone());
        }
        let material = self.common.read(&self.client_ca_file);
        let build = || (self.build)(&self.common, material.as_ref()?).map(Arc::new);
        let config = match &*loaded {
            None => build()?,
            Some(old) if old.material == material => old.config.clone(),
            Some(old) => build().unwrap_or_else(|error| {
                tracing::warn!("the previous certificates stay in use: {error}");
                old.config.clone()
            }),
        };
        *loaded = Some(Loaded { config: config.clone(), material, read_at: Instant::now() });
        Ok(config)
    }
}
