//! The `frames` processor: selects samples by their frames, and hides or prunes frames, as pprof does.

use std::sync::Arc;

use foldhash::HashMap;
use profcol_config::Pattern;
use profcol_model::{
    DictionaryBuilder, INCOMPLETE_PREFIX, Location, LocationIndex, Profiles, Sample, StackIndex,
};
use profcol_pipeline::{Consumer, Context, Data, Factory, Invalid, Next, ProcessorFactory, Signal};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    focus: Option<Pattern>,
    ignore: Option<Pattern>,
    hide: Option<Pattern>,
    prune: Option<Pattern>,
    prune_from: Option<Pattern>,
}

pub struct FramesFactory;

impl Factory for FramesFactory {
    type Config = Config;
    const NAME: &str = "frames";
    const SIGNALS: &[Signal] = &[Signal::Profiles];
}

impl ProcessorFactory for FramesFactory {
    fn create(&self, config: &Config, _: &mut Context<'_>, next: Next) -> Result<Arc<dyn Consumer>, Invalid> {
        let Config { focus, ignore, hide, prune, prune_from } = config;
        let has_rule = [focus, ignore, hide, prune, prune_from].iter().any(|rule| rule.is_some());
        Invalid::unless(has_rule, "", "give `focus`, `ignore`, `hide`, `prune` or `prune_from`")?;
        let config = config.clone();
        Ok(next.after(move |batch| {
            if let Data::Profiles(profiles) = &mut batch.data {
                apply(&config, Arc::make_mut(profiles));
            }
            Ok(())
        }))
    }
}

/// A line of a location, and the rules that match it.
#[derive(Clone, Copy)]
struct Frame {
    location: LocationIndex,
    line: usize,
    focus: bool,
    ignore: bool,
    hide: bool,
    prune: bool,
    prune_from: bool,
    /// The root that says why a stack is incomplete. Without it the stack would pass for whole.
    is_marker: bool,
}

fn apply(config: &Config, batch: &mut Profiles) {
    let mut editor = Editor { config, locations: HashMap::default() };
    let mut stacks: HashMap<StackIndex, Option<StackIndex>> = HashMap::default();
    batch.edit_profiles(|_, _, profile, dictionary| {
        let edited = profile.samples.iter().filter_map(|sample| {
            let stack =
                (*stacks.entry(sample.stack).or_insert_with(|| editor.stack(sample.stack, dictionary)))?;
            Some(Sample { stack, ..sample })
        });
        profile.samples = Arc::new(edited.collect());
    });
}

struct Editor<'a> {
    config: &'a Config,
    locations: HashMap<LocationIndex, Vec<Frame>>,
}

impl Editor<'_> {
    fn frames(&mut self, location: LocationIndex, builder: &DictionaryBuilder) -> &[Frame] {
        let (config, dictionary) = (self.config, builder.dictionary());
        self.locations.entry(location).or_insert_with(|| {
            let binary =
                dictionary.string(dictionary.mapping(dictionary.location(location).mapping).filename);
            let judge = |(line, frame): (usize, profcol_model::Frame<'_>)| {
                let is_marker = frame.name.starts_with(INCOMPLETE_PREFIX);
                let by_name = |rule: &Option<Pattern>| {
                    !is_marker && rule.as_ref().is_some_and(|rule| rule.is_match(&frame.name))
                };
                let by_any = |rule: &Option<Pattern>| {
                    rule.as_ref().is_some_and(|rule| {
                        [&frame.name, frame.file, binary]
                            .iter()
                            .any(|text| !text.is_empty() && rule.is_match(text))
                    })
                };
                Frame {
                    location,
                    line,
                    focus: by_any(&config.focus),
                    ignore: by_any(&config.ignore),
                    hide: !is_marker && by_any(&config.hide),
                    prune: by_name(&config.prune),
                    prune_from: by_name(&config.prune_from),
                    is_marker,
                }
            };
            dictionary.frames_at(location).enumerate().map(judge).collect()
        })
    }

    /// Gives nothing if the stack's samples are dropped.
    fn stack(&mut self, stack: StackIndex, builder: &mut DictionaryBuilder) -> Option<StackIndex> {
        let mut frames = Vec::new();
        builder
            .dictionary()
            .stack(stack)
            .iter()
            .for_each(|location| frames.extend_from_slice(self.frames(*location, builder)));
        if frames.iter().any(|frame| frame.ignore)
            || (self.config.focus.is_some() && !frames.iter().any(|frame| frame.focus))
        {
            return None;
        }
        let count = frames.len();
        // The leaf comes first. Matches at the very root stay, so that pruning never empties a stack.
        let outermost_kept = frames.iter().rposition(|frame| !frame.prune && !frame.is_marker).unwrap_or(0);
        frames.drain(
            ..frames[..outermost_kept]
                .iter()
                .rposition(|frame| frame.prune)
                .map_or(0, |position| position + 1),
        );
        frames.retain(|frame| !frame.hide);
        frames.drain(..frames.iter().position(|frame| frame.prune_from).unwrap_or(0));
        if frames.len() == count {
            return Some(stack);
        }
        let of_one_call =
            frames.chunk_by(|inner, outer| inner.location == outer.location && inner.line < outer.line);
        let locations: Vec<_> = of_one_call.map(|kept| with_lines(kept, builder)).collect();
        (!locations.is_empty()).then(|| builder.stack(&locations))
    }
}

/// The location of `kept`, with only their lines.
fn with_lines(kept: &[Frame], builder: &mut DictionaryBuilder) -> LocationIndex {
    let Location { mapping, address, lines, attributes } = builder.dictionary().location(kept[0].location);
    if kept.len() >= lines.len() {
        return kept[0].location;
    }
    let (lines, attributes): (Vec<_>, _) =
        (kept.iter().map(|frame| lines[frame.line]).collect(), attributes.to_vec());
    builder.location(Location { mapping, address, lines: &lines, attributes: &attributes })
}

#[cfg(test)]
mod tests {
    use profcol_model::{Function, Line, Profile, ResourceProfiles, ScopeProfiles};

    use super::*;

    /// Stacks are written root first, with `+` before an inlined function.
    fn after(config: &Config, stack: &str) -> Option<String> {
        let mut dictionary = DictionaryBuilder::default();
        let mut location = |names: &str| {
            let mut line = |name| {
                let function = Function { name: dictionary.string(name), ..Function::default() };
                Line { function: dictionary.function(function), ..Line::default() }
            };
            let lines: Vec<_> = names.rsplit('+').map(&mut line).collect();
            dictionary.location(Location { lines: &lines, ..Location::default() })
        };
        let locations: Vec<_> = stack.rsplit(';').map(&mut location).collect();
        let sample = Sample { stack: dictionary.stack(&locations), values: &[1], ..Sample::default() };
        let profiles =
            vec![Profile { samples: Arc::new([sample].into_iter().collect()), ..Profile::default() }];
        let resources = vec![ResourceProfiles {
            scopes: vec![ScopeProfiles { profiles, ..Default::default() }],
            ..Default::default()
        }];
        let mut batch = Profiles { dictionary: dictionary.finish().into(), resources };
        apply(config, &mut batch);
        let stack = batch.iter().next()?.2.samples.stacks[0];
        let names: Vec<_> = batch.dictionary.frames(stack).map(|frame| frame.name).collect();
        assert!(batch.dictionary.strings.iter().skip(1).all(|text| names.contains(&text.into())));
        Some(names.into_iter().rev().collect::<Vec<_>>().join(";"))
    }

    #[test]
    fn each_rule() {
        let (rule, none) = (|text: &str| Some(Pattern::try_from(text.to_owned()).unwrap()), Config::default);
        for (config, stack, expected) in [
            (Config { focus: rule("B"), ..none() }, "A;B+C", Some("A;B;C")),
            (Config { focus: rule("X"), ..none() }, "A;B+C", None),
            (Config { ignore: rule("C"), ..none() }, "A;B+C", None),
            (Config { hide: rule("B"), ..none() }, "A;B+C;B+C;B", Some("A;C;C")),
            (Config { hide: rule("."), ..none() }, "A", None),
            (Config { hide: rule("."), ..none() }, "[incomplete: x];A", Some("[incomplete: x]")),
            (Config { prune: rule("B"), ..none() }, "B;A+B;C;B;D", Some("B;A")),
            (Config { prune_from: rule("B"), ..none() }, "A;B;C;B+D;E", Some("A;B;C;B")),
        ] {
            assert_eq!(after(&config, stack).as_deref(), expected, "{stack}");
        }
    }
}
