//! The text formats of other profilers.

pub mod cpuprofile;
pub mod perf_script;
pub mod speedscope;

use profcol_model::{
    DictionaryBuilder, Function, Line, Location, LocationIndex, Profile, Profiles, ResourceProfiles, Samples,
    ScopeProfiles, StackIndex,
};

use crate::error::{DecodeError, Result};
use crate::limits::{Budget, check_expansion};

/// About what a frame takes in the dictionary, beside its text.
const BYTES_PER_FRAME: usize = 128;
const COUNT: (&str, &str) = ("samples", "count");

fn parse<'a, T: serde::Deserialize<'a>>(text: &'a str, format: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| DecodeError::Invalid(format!("it is a damaged {format}: {error}")))
}

/// The batch of one file.
struct Draft {
    builder: DictionaryBuilder,
    budget: Budget,
    profiles: Vec<Profile>,
}

impl Draft {
    fn new(text: &str) -> Self {
        Self {
            builder: DictionaryBuilder::default(),
            budget: Budget::for_message(text.as_bytes()),
            profiles: Vec::new(),
        }
    }

    fn line(&mut self, name: &str, file: &str, line: i64) -> Line {
        let (name, filename) = (self.builder.string(name), self.builder.string(file));
        Line {
            function: self.builder.function(Function { name, filename, ..Function::default() }),
            line,
            column: 0,
        }
    }

    fn frame(&mut self, name: &str, file: &str, line: i64) -> Result<LocationIndex> {
        self.budget.spend(BYTES_PER_FRAME)?;
        let lines = &[self.line(name, file, line)];
        Ok(self.builder.location(Location { lines, ..Location::default() }))
    }

    /// Leaf first. A tree or a list of events can stand for far more frames than it has bytes.
    fn stack(&mut self, locations: &[LocationIndex]) -> Result<StackIndex> {
        self.budget.spend(size_of_val(locations))?;
        Ok(self.builder.stack(locations))
    }

    fn add(&mut self, (kind, unit): (&str, &str), samples: Samples) {
        let sample_type = self.builder.value_type(kind, unit);
        self.profiles.push(Profile { sample_type, samples: samples.into(), ..Profile::default() });
    }

    /// The first type is the one that the file is shown in.
    fn finish(mut self) -> Result<Profiles> {
        self.profiles.retain(|profile| !profile.samples.is_empty());
        if self.profiles.is_empty() {
            return Err(DecodeError::Invalid("it holds no samples".into()));
        }
        let times = || self.profiles.iter().flat_map(|profile| profile.samples.timestamps.items()).copied();
        let (start, end) =
            (times().min().unwrap_or(0), times().max().map_or(0, |last| last.saturating_add(1)));
        self.profiles.iter_mut().for_each(|it| (it.time_unix_nano, it.duration_nano) = (start, end - start));
        let scopes = vec![ScopeProfiles { profiles: self.profiles, ..ScopeProfiles::default() }];
        let resources = vec![ResourceProfiles { scopes, ..ResourceProfiles::default() }];
        let batch = Profiles { dictionary: self.builder.finish().into(), resources };
        check_expansion(&batch).map(|()| batch)
    }
}

/// The same rows, each as one sample.
fn counted(samples: &Samples) -> Samples {
    samples.iter().map(|sample| profcol_model::Sample { values: &[1], ..sample }).collect()
}

#[cfg(test)]
fn described(batch: &Profiles) -> Vec<String> {
    let rows =
        batch.iter().flat_map(|(.., profile)| profile.samples.iter().map(move |sample| (profile, sample)));
    let describe = |(profile, sample): (&Profile, profcol_model::Sample<'_>)| {
        let frames =
            batch.dictionary.frames(sample.stack).map(|it| format!("{} {}:{}", it.name, it.file, it.line));
        let frames: Vec<_> = frames.map(|text| text.trim_end_matches(" :0").to_owned()).collect();
        let attributes: String =
            batch.dictionary.entries(sample.attributes).map(|(_, it)| format!(" {it}")).collect();
        format!(
            "{} {}{attributes}: {}",
            sample.total(),
            batch.dictionary.string(profile.sample_type.kind),
            frames.join(" < ")
        )
    };
    rows.map(describe).collect()
}
