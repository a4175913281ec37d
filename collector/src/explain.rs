//! `profcol explain`: how one process is profiled, and what stands in the way.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;

use profcol_model::{Profiles, incomplete_reason, keys};
use profcol_pipeline::Registry;
use profcol_process::Task;
use profcol_profiling_receiver::{Facts, Follow, ProfilingFactory};
use serde_json::{Value, json};

use crate::Failure;
use crate::cli::Explain;
use crate::loaded::Loaded;
use crate::record::{Recorder, running_process};
use crate::terminal::{as_text, print};

/// The settings of the first component of one of these types, as a user would write them.
pub fn first_of(settings: &Value, section: &str, kinds: &[&str]) -> Option<Value> {
    let mut components = settings[section].as_object()?.iter();
    let (_, found) = components.find(|(id, _)| kinds.contains(&id.split('/').next().unwrap_or_default()))?;
    Some(profcol_config::printable(found.clone(), true))
}

pub async fn run(options: &Explain, registry: Registry) -> Result<(), Failure> {
    let (pid, mut config) = (running_process(options.pid)?, Recorder::config(499));
    if !options.sources.config.is_empty() {
        let plan = Loaded::new(&options.sources, &registry)?.plan;
        let settings = plan.verdict().map(|()| plan.settings())?;
        let receiver = first_of(&settings, "receivers", &["profiling"])
            .ok_or("the configuration has no `profiling` receiver")?;
        for key in
            ["targets", "interpreters", "tracers", "thread_context", "sdk_spans", "no_kernel_version_check"]
        {
            config["receivers"]["profiling"][key] = receiver[key].clone();
        }
        if let Some(pods) = first_of(&settings, "processors", &["k8s_attributes", "k8sattributes"]) {
            config["processors"]["k8s_attributes"] = pods;
            config["service"]["pipelines"]["profiles"]["processors"] = json!(["symbolize", "k8s_attributes"]);
        }
    }
    let found = Arc::default();
    let factory = ProfilingFactory {
        follow: Follow::Processes(vec![pid]),
        facts: Some(Arc::clone(&found)),
        ..ProfilingFactory::default()
    };
    let mut recorder = Recorder::start(registry, factory, config).await?;
    tokio::time::sleep(options.duration).await;
    let profiles = recorder.finish().await;
    Ok(print(&describe(pid, found.get().unwrap_or(&Facts::default()), &profiles))?)
}

/// The samples that pass through one mapping.
#[derive(Default)]
struct Passage {
    samples: i64,
    complete: i64,
    frames: i64,
    named: i64,
    /// Of the stacks that end in it.
    reasons: BTreeMap<String, i64>,
}

fn passages(profiles: &Profiles) -> (Passage, BTreeMap<&str, Passage>) {
    let (dictionary, mut all, mut by_mapping) =
        (&profiles.dictionary, Passage::default(), BTreeMap::<_, Passage>::new());
    for sample in profiles.iter().flat_map(|(_, _, profile)| profile.samples.iter()) {
        let root = dictionary.frames(sample.stack).last().map(|frame| frame.name).unwrap_or_default();
        let reason = incomplete_reason(&root);
        let (count, mut seen, mut outermost) = (sample.total(), BTreeSet::new(), None);
        let complete = if reason.is_none() { count } else { 0 };
        for location in dictionary.stack(sample.stack).iter().map(|index| dictionary.location(*index)) {
            let kind = dictionary.find(location.attributes, keys::FRAME_TYPE).and_then(|kind| kind.as_str());
            if !matches!(kind, Some(keys::FRAME_KERNEL | keys::FRAME_ABORT | "cpython")) {
                let name =
                    *outermost.insert(dictionary.string(dictionary.mapping(location.mapping).filename));
                let passage = by_mapping.entry(name).or_default();
                (passage.frames, passage.named) = (
                    passage.frames + count,
                    passage.named + if location.lines.is_empty() { 0 } else { count },
                );
                if seen.insert(name) {
                    (passage.samples, passage.complete) =
                        (passage.samples + count, passage.complete + complete);
                }
            }
        }
        (all.samples, all.complete) = (all.samples + count, all.complete + complete);
        if let Some(reason) = reason {
            *by_mapping
                .entry(outermost.unwrap_or_default())
                .or_default()
                .reasons
                .entry(reason.to_owned())
                .or_default() += count;
        }
    }
    (all, by_mapping)
}

fn percent(part: i64, whole: i64) -> String {
    format!("{:.1}%", (1000 * part / whole.max(1)) as f64 / 10.0)
}

fn describe(pid: u32, facts: &Facts, profiles: &Profiles) -> String {
    let mut text = format!("Process {pid}\n");
    for (key, value) in facts.attributes.iter().filter(|(key, _)| *key != keys::PROCESS_PID) {
        let _ = writeln!(text, "  {}", as_text(&format!("{key}: {value}")));
    }
    let (all, mut by_mapping) = passages(profiles);
    let _ = writeln!(text, "Target: {}", if facts.is_target { "yes" } else { "no, `targets` leaves it out" });
    let _ = writeln!(text, "Spans: {}", facts.spans.join("; "));
    if all.samples > 0 {
        let samples = profiles.iter().flat_map(|(_, _, profile)| profile.samples.iter());
        let linked = samples.filter(|sample| sample.link.is_set()).map(|sample| sample.total()).sum();
        let _ = writeln!(text, "  {} of the samples had a span just now", percent(linked, all.samples));
    }
    facts.runtimes.iter().for_each(|runtime| _ = writeln!(text, "Runtime: {runtime}"));
    let _ = match all.samples {
        0 => writeln!(text, "Stacks: none, because it was never on a CPU; try a longer --duration"),
        samples => writeln!(text, "Stacks: {samples} samples, {} complete", percent(all.complete, samples)),
    };
    if !Task(pid).is_running() {
        text += "It has ended meanwhile.\n";
    } else if facts.mappings.is_empty() {
        text += "Its mappings cannot be read. That takes CAP_SYS_PTRACE, and a kernel thread has none.\n";
    }
    let mut mappings: Vec<_> = facts
        .mappings
        .iter()
        .map(|mapping| (by_mapping.remove(&*mapping.name).unwrap_or_default(), mapping))
        .collect();
    mappings.sort_by_key(|(passage, _)| -passage.samples);
    for (passage, mapping) in mappings {
        let _ = writeln!(
            text,
            "\n{}",
            if mapping.name.is_empty() { "[generated code]".to_owned() } else { as_text(&mapping.name) }
        );
        let _ = writeln!(text, "  unwound by: {}", mapping.unwound_by);
        let named_by = match &mapping.executable {
            Some(_) if mapping.name == "[vdso]" => "exported symbols alone".to_owned(),
            Some(executable) => profcol_symbolize::describe_names(executable),
            None if passage.named > 0 => "the runtime's perf map or jitdump".to_owned(),
            None => "nothing".to_owned(),
        };
        let _ = writeln!(text, "  named by:   {named_by}");
        if passage.samples > 0 {
            let (complete, named) =
                (percent(passage.complete, passage.samples), percent(passage.named, passage.frames));
            let _ = writeln!(
                text,
                "  in {} stacks, {complete} of them complete; {named} of its frames are named",
                passage.samples
            );
        }
        for (reason, count) in &passage.reasons {
            let _ = writeln!(text, "  {count} of the stacks end here: {reason}");
        }
    }
    text
}
