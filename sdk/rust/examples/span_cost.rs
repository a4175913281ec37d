//! Prints the nanoseconds that starting, entering and ending a span takes. With `publish`, it publishes them.

use std::time::Instant;

use opentelemetry::trace::{Tracer, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};

const SPANS: u32 = 1_000_000;

#[derive(Debug)]
struct Discard;

impl SpanExporter for Discard {
    async fn export(&self, _: Vec<SpanData>) -> OTelSdkResult {
        Ok(())
    }
}

fn main() -> std::io::Result<()> {
    if std::env::args().any(|argument| argument == "publish") {
        profcol_otel::install(&Resource::builder().build())?;
    }
    let provider = SdkTracerProvider::builder().with_batch_exporter(Discard).build();
    let (tracer, start) = (provider.tracer("cost"), Instant::now());
    (0..SPANS).for_each(|_| tracer.in_span("span", |_| ()));
    println!("{}", start.elapsed().as_nanos() as f64 / f64::from(SPANS));
    Ok(())
}
