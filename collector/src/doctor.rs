//! `profcol doctor`: whether this machine can be profiled, and whether the backends take profiles.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use profcol_model::INCOMPLETE_PREFIX;
use profcol_pipeline::{Graph, Registry, Shared};
use profcol_profiling_receiver::{Follow, ProfilingFactory, Verdict, examine_host};

use crate::Failure;
use crate::cli::Sources;
use crate::loaded::Loaded;
use crate::record::Recorder;
use crate::terminal::{as_text, print};

const PROOF_TIME: Duration = Duration::from_millis(300);

pub async fn run(sources: &Sources, registry: Registry) -> Result<ExitCode, Failure> {
    let mut has_failed = false;
    let mut report = |subject: &str, verdict: Verdict| {
        has_failed |= matches!(verdict, Verdict::Failed(_));
        let (word, text) = match &verdict {
            Verdict::Fine(text) => ("ok", text),
            Verdict::Limited(text) => ("warn", text),
            Verdict::Failed(text) => ("FAIL", text),
        };
        print(&format!("{word:<5} {subject:<18} {}\n", as_text(text)))
    };
    let configured = (!sources.config.is_empty()).then(|| {
        let loaded = Loaded::new(sources, &registry)?;
        Graph::build(&loaded.plan, &Shared::default()).map(|graph| (loaded, graph))
    });
    let profiles = |loaded: &Loaded| {
        crate::explain::first_of(&loaded.plan.settings(), "receivers", &["profiling"]).is_some()
    };
    // A gateway needs nothing of the kernel.
    if !matches!(&configured, Some(Ok((loaded, _))) if !profiles(loaded)) {
        let findings = examine_host();
        let can_work = !findings.iter().any(|(_, verdict)| matches!(verdict, Verdict::Failed(_)));
        findings.into_iter().try_for_each(|(subject, verdict)| report(subject, verdict))?;
        if can_work {
            report(
                "own sample",
                sample_ourselves(registry).await.unwrap_or_else(|error| Verdict::Failed(error.to_string())),
            )?;
        }
    }
    match configured {
        None => {}
        Some(Err(error)) => error
            .separated()
            .iter()
            .try_for_each(|error| report("configuration", Verdict::Failed(error.to_string())))?,
        Some(Ok((loaded, graph))) => {
            report("configuration", Verdict::Fine("is valid".to_owned()))?;
            loaded
                .plan
                .config
                .take_warnings()
                .into_iter()
                .try_for_each(|text| report("configuration", Verdict::Limited(text)))?;
            for (id, result) in graph.probe().await {
                report(
                    &id,
                    result.map_or_else(Verdict::Failed, |()| Verdict::Fine("takes profiles".to_owned())),
                )?;
            }
        }
    }
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

#[inline(never)]
fn spin_for_the_proof() {
    let start = Instant::now();
    while start.elapsed() < PROOF_TIME {
        (0..10_000).for_each(|turn| _ = std::hint::black_box(turn));
    }
}

async fn sample_ourselves(registry: Registry) -> Result<Verdict, Failure> {
    let factory = ProfilingFactory {
        follow: Follow::Processes(vec![std::process::id()]),
        losses_are_known: true,
        ..ProfilingFactory::default()
    };
    let mut recorder = Recorder::start(registry, factory, Recorder::config(199)).await?;
    spin_for_the_proof();
    let profiles = recorder.finish().await;
    let (mut taken, mut whole, mut named) = (0, 0, 0);
    for sample in profiles.iter().flat_map(|(_, _, profile)| profile.samples.iter()) {
        let has = |text| profiles.dictionary.frames(sample.stack).any(|frame| frame.name.contains(text));
        taken += sample.total();
        whole += if has(INCOMPLETE_PREFIX) { 0 } else { sample.total() };
        named += if has("spin_for_the_proof") { sample.total() } else { 0 };
    }
    let counts = format!("{taken} samples of profcol itself, {whole} whole and {named} named");
    Ok(match () {
        () if taken == 0 => Verdict::Failed(
            "the clock events gave no sample; a sandbox such as gVisor has none, so run on the host's kernel"
                .to_owned(),
        ),
        () if whole * 2 < taken => {
            Verdict::Failed(format!("{counts}; `profcol explain` on any process gives the reason"))
        }
        () if named == 0 => {
            Verdict::Limited(format!("{counts}, as is to be expected if this binary was stripped"))
        }
        () => Verdict::Fine(counts),
    })
}
