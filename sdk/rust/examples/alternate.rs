//! Tasks that move between tokio's threads, in spans of `opentelemetry` and of `tracing`, and in none.
//! It prints the function, trace id and span id of each span.

use std::hint::black_box;
use std::time::{Duration, Instant};

use opentelemetry::Context;
use opentelemetry::trace::{FutureExt, TraceContextExt, Tracer, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Instrument;
use tracing_subscriber::prelude::*;

macro_rules! spinners {
    ($($name:ident),*) => {$(
        #[inline(never)]
        fn $name() {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(1) {
                for _ in 0..2000 {
                    black_box(stringify!($name));
                }
            }
        }
    )*};
}

spinners!(in_a, in_b, outside);

async fn work(name: &str, spin: fn()) {
    let span = Context::current().span().span_context().clone();
    println!("{name} {} {}", span.trace_id(), span.span_id());
    spin();
    tokio::task::yield_now().await;
    spin();
}

#[tokio::main(worker_threads = 3)]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let resource = Resource::builder().with_service_name("alternate").build();
    profcol_otel::install(&resource)?;
    let provider = SdkTracerProvider::builder().with_resource(resource).build();
    tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("tracing")))
        .init();

    let tasks = [(); 5].map(|()| {
        let tracer = provider.tracer("api");
        tokio::spawn(async move {
            let start = Instant::now();
            while start.elapsed() < Duration::from_secs(3) {
                work("in_a", in_a).with_context(Context::current_with_span(tracer.start("a"))).await;
                work("in_b", in_b).instrument(tracing::info_span!("b")).await;
                outside();
            }
        })
    });
    for task in tasks {
        task.await?;
    }
    Ok(())
}
