//! The parameters of a URL, which every route reads alike.

use std::sync::Arc;

use profcol_analysis::{
    Amount, Condition, Frames, RAN_AND_WAITED, Selection, TimedSpan, default_type, extent, types,
};
use profcol_model::Profiles;

const MAX_PARAMETERS: usize = 200;

/// How a base is made comparable.
#[derive(Clone, Copy, Default)]
pub enum Scaling {
    #[default]
    AsItIs,
    /// By the lengths of the two ranges.
    ByTime,
    ToTotal,
}

#[derive(Clone)]
pub struct Question {
    pub subject: Selection,
    pub base: Option<Selection>,
    /// Of the subject's file and the base's, if they are two.
    pub names: [String; 2],
    pub scaling: Scaling,
    pub frames: Frames,
    pub(crate) is_inverted: bool,
    pub(crate) breakdown_key: Option<String>,
    /// The name and the home of the function whose calls and lines are wanted.
    pub(crate) focus: Option<[String; 2]>,
    /// Those that it can be answered with.
    pub(crate) spans: Vec<Arc<[TimedSpan]>>,
    /// The totals of a history, and the time at which the window takes over from them.
    pub(crate) overview: Option<(Profiles, u64)>,
}

impl Question {
    pub fn about(subject: Selection) -> Self {
        Self {
            subject,
            base: None,
            names: Default::default(),
            scaling: Scaling::default(),
            frames: Frames::default(),
            is_inverted: false,
            breakdown_key: None,
            focus: None,
            spans: Vec::new(),
            overview: None,
        }
    }

    pub(crate) fn parse(
        query: &str,
        batches: &[Profiles],
        spans: Vec<Arc<[TimedSpan]>>,
    ) -> Result<Self, String> {
        let parameters: Vec<_> =
            form_urlencoded::parse(query.as_bytes()).filter(|(_, value)| !value.is_empty()).collect();
        if parameters.len() > MAX_PARAMETERS {
            return Err(format!("give at most {MAX_PARAMETERS} parameters"));
        }
        let get = |name: &str| parameters.iter().find(|(key, _)| key == name).map(|(_, value)| &**value);
        let known = types(batches);
        let value_type = match get("type") {
            Some(wanted) => full_type(wanted, &known)?,
            None if get("trace").is_some() && known.iter().any(|each| each == RAN_AND_WAITED) => {
                RAN_AND_WAITED.to_owned()
            }
            None => default_type(batches),
        };
        let under = |prefix| {
            parameters.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, &**value)))
        };
        let mut subject = changed(Selection::all(&value_type), under(""), batches)?;
        let is_comparing = get("compare").is_some() && under("base.").next().is_some();
        let mut base = is_comparing.then(|| changed(subject.clone(), under("base."), batches)).transpose()?;
        if let Some(base) = base.as_mut().filter(|_| get("swap").is_some()) {
            std::mem::swap(&mut subject, base);
        }
        Ok(Self {
            base,
            scaling: if get("normalize").is_some() { Scaling::ToTotal } else { Scaling::ByTime },
            frames: get("frames").map_or(Ok(Frames::default()), str::parse)?,
            is_inverted: get("invert").is_some(),
            breakdown_key: get("by").map(str::to_owned),
            focus: get("focus").map(|name| [name, get("home").unwrap_or_default()].map(str::to_owned)),
            spans,
            ..Self::about(subject)
        })
    }

    /// What the base's values are multiplied by. There is none if a side is empty, as all would seem to have changed.
    pub(crate) fn scale(&self, batches: &[Profiles], amounts: [Amount; 2]) -> Option<f64> {
        let base = self.base.as_ref().filter(|_| amounts.iter().all(|amount| amount.value != 0))?;
        let [ours, theirs] = match self.scaling {
            Scaling::ToTotal => amounts.map(|amount| amount.value as f64),
            // The mean of a level is a rate already.
            Scaling::ByTime if !base.is_of_level() => [&self.subject, base]
                .map(|it| it.times_in(batches))
                .map(|times| (times.end - times.start) as f64),
            _ => [1.0; 2],
        };
        Some(if ours > 0.0 && theirs > 0.0 { ours / theirs } else { 1.0 })
    }
}

/// A parameter takes the place of what the selection has for the same thing, and all else stays.
fn changed<'a>(
    mut selection: Selection,
    parameters: impl Iterator<Item = (&'a str, &'a str)>,
    batches: &[Profiles],
) -> Result<Selection, String> {
    let (mut range, mut conditions) = (None, Vec::<Condition>::new());
    for (key, value) in parameters {
        match key {
            "from" => range.get_or_insert(0..u64::MAX).start = nanoseconds(key, value, 1_000_000)?,
            "to" => range.get_or_insert(0..u64::MAX).end = nanoseconds(key, value, 1_000_000)?,
            "seconds" => {
                let end = extent(batches).map_or(0, |times| times.end);
                range = Some(end.saturating_sub(nanoseconds(key, value, 1_000_000_000)?)..end);
            }
            "function" => selection.function = value.to_owned(),
            "where" => conditions.push(value.parse()?),
            "trace" => conditions.push(Condition::of_trace(value)?),
            _ => {}
        }
    }
    selection.conditions.retain(|old| conditions.iter().all(|new| new.key != old.key));
    selection.conditions.extend(conditions);
    Ok(Selection { range: range.unwrap_or(selection.range), ..selection })
}

/// An empty window knows no types yet, and so refuses none.
fn full_type(wanted: &str, known: &[String]) -> Result<String, String> {
    if known.is_empty() { Ok(wanted.to_owned()) } else { profcol_analysis::find_type(wanted, known) }
}

fn nanoseconds(key: &str, text: &str, unit: u64) -> Result<u64, String> {
    text.parse::<u64>()
        .map(|number| number.saturating_mul(unit))
        .map_err(|_| format!("`{key}` must be a whole number"))
}
