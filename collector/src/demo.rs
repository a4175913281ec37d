//! `profcol demo`: the profiler and the viewer, with nothing to configure.

use profcol_pipeline::Registry;

use crate::cli::{Demo, Sources};
use crate::terminal::{print, url_of};
use crate::{Failure, serve};

const CONFIG: &str = include_str!("demo.yaml");

pub async fn run(options: Demo, registry: &Registry) -> Result<(), Failure> {
    let endpoint =
        serde_json::json!({"exporters": {"viewer": {"endpoint": options.endpoint.replace('$', "$$")}}});
    let config = vec![format!("yaml:{CONFIG}"), format!("yaml:{endpoint}")];
    let greeting = format!(
        "Open {} to see where the CPU time goes. Ctrl-C stops.\n\
         Send an application's traces here over OTLP, and the page shows its CPU by span too.\n",
        url_of(&options.endpoint)
    );
    serve::run(&Sources { config, set: options.set, ..Sources::default() }, registry, || _ = print(&greeting))
        .await
}
