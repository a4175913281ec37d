//! Publishes the active OpenTelemetry span and the process's resource, as OpenTelemetry's thread context
//! and process context, so that a profiler can link its samples to them.
//!
//! ```
//! # let resource = opentelemetry_sdk::Resource::builder().with_service_name("shop").build();
//! profcol_otel::install(&resource)?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! It works on Linux on x86-64 and arm64, and does nothing elsewhere.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod process_context;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod thread_context;

/// Call it before the first span, with the tracer provider's resource. Call it again to replace the
/// resource, and in a child that was forked without an exec.
///
/// It takes `opentelemetry`'s one global context observer. An error means that the resource could not be published.
pub fn install(resource: &opentelemetry_sdk::Resource) -> std::io::Result<()> {
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        thread_context::observe();
        process_context::publish(resource)
    }
    #[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
    {
        let _ = resource;
        Ok(())
    }
}
