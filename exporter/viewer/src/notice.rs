//! Why a question has no samples to show.

use profcol_analysis::{Amount, Condition, Selection, TRACE_ID, extent, types};
use profcol_model::Profiles;

use crate::question::Question;

pub fn about(batches: [&[Profiles]; 2], question: &Question, amounts: [Amount; 2]) -> Option<String> {
    if amounts[0].value == 0 {
        return Some(why_none(batches[0], &question.subject));
    }
    let base = question.base.as_ref().filter(|_| amounts[1].value == 0)?;
    let why = match extent(batches[1]) {
        Some(times) if base.range.end <= times.start => {
            "The baseline has expired: it lies before the oldest sample"
        }
        _ => "The baseline is empty: no sample in it matches the filters",
    };
    Some(format!("{why}. Nothing is compared."))
}

fn why_none(batches: &[Profiles], selection: &Selection) -> String {
    let Some(times) = extent(batches) else {
        return "There are no samples yet. They arrive every few seconds, from processes that use the CPU."
            .to_owned();
    };
    if selection.range.end <= times.start {
        return "This range has expired: it lies before the oldest sample.".to_owned();
    }
    let Some(trace) = selection.wanted(TRACE_ID) else {
        return "No sample matches these filters.".to_owned();
    };
    let has_any = |condition: Condition| {
        let of_type = |value_type: &String| Selection {
            conditions: vec![condition.clone()],
            ..Selection::all(value_type)
        };
        types(batches).iter().any(|value_type| of_type(value_type).amount(batches).samples > 0)
    };
    if has_any(Condition::equal(TRACE_ID, trace)) {
        return "This trace has samples, but the type, the time range or another filter leaves them out."
            .to_owned();
    }
    if !profcol_analysis::attribute_keys(batches).contains(TRACE_ID) {
        return "No sample here is linked to any trace. `profcol explain PID` says whether the spans of a process can be read.".to_owned();
    }
    let period =
        batches.iter().flat_map(Profiles::iter).map(|(_, _, profile)| profile.period).max().unwrap_or(0);
    format!(
        "Other traces have samples, and this one has none. It used less than the {} ms of CPU between two samples, \
         ran elsewhere or before the last {} s, or its samples are still on their way.",
        period / 1_000_000,
        (times.end - times.start).div_ceil(1_000_000_000)
    )
}
