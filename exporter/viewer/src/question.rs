//! The parameters of a URL, which every route reads alike.

use std::sync::Arc;

use profcol_analysis::{
    Condition, RAN_AND_WAITED, Selection, TRACE_ID, TimedSpan, default_type, extent, types,
};
use profcol_model::Profiles;

const MAX_PARAMETERS: usize = 200;

pub struct Question {
    pub subject: Selection,
    pub base: Option<Selection>,
    /// Scales the base to the subject's total, and not by the lengths of their ranges.
    pub normalizes: bool,
    pub is_inverted: bool,
    pub breakdown_key: Option<String>,
    pub trace: Option<String>,
    /// Those that it can be answered with.
    pub spans: Vec<Arc<[TimedSpan]>>,
}

impl Question {
    pub fn about(subject: Selection) -> Self {
        Self {
            subject,
            base: None,
            normalizes: false,
            is_inverted: false,
            breakdown_key: None,
            trace: None,
            spans: Vec::new(),
        }
    }

    pub fn parse(query: &str, batches: &[Profiles], spans: Vec<Arc<[TimedSpan]>>) -> Result<Self, String> {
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
        let select = |prefix: &str| {
            let mut selection = Selection::all(&value_type);
            for (key, value) in
                parameters.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value)))
            {
                match key {
                    "from" => selection.range.start = nanoseconds(key, value, 1_000_000)?,
                    "to" => selection.range.end = nanoseconds(key, value, 1_000_000)?,
                    "seconds" => {
                        let end = extent(batches).map_or(0, |times| times.end);
                        selection.range = end.saturating_sub(nanoseconds(key, value, 1_000_000_000)?)..end;
                    }
                    "function" => selection.function = value.to_string(),
                    "where" => selection.conditions.push(value.parse()?),
                    "trace" => selection.conditions.push(Condition::equal(TRACE_ID, &trace_id(value)?)),
                    _ => {}
                }
            }
            Ok::<_, String>(selection)
        };
        Ok(Self {
            subject: select("")?,
            base: get("compare").map(|_| select("base.")).transpose()?,
            normalizes: get("normalize").is_some(),
            is_inverted: get("invert").is_some(),
            breakdown_key: get("by").map(str::to_owned),
            trace: get("trace").map(trace_id).transpose()?,
            spans,
        })
    }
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

/// Takes what people copy: either case, 64 bits, a UUID or a whole `traceparent`.
fn trace_id(text: &str) -> Result<String, String> {
    let text =
        text.trim_matches(|character: char| character.is_whitespace() || character == '"').to_lowercase();
    let digits = text.split('-').find(|part| part.len() == 32).map_or(text.replace('-', ""), str::to_owned);
    let digits = digits.trim_start_matches("0x");
    if (15..=32).contains(&digits.len()) && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        Ok(format!("{digits:0>32}"))
    } else {
        Err("That is no trace id. One has 32 hexadecimal digits.".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::trace_id;

    #[test]
    fn a_trace_id_is_read_as_people_copy_it() {
        let id = "0af7651916cd43dd8448eb211c80319c";
        for text in [
            " 0AF7651916CD43DD8448EB211C80319C\n",
            "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
            "0af76519-16cd-43dd-8448-eb211c80319c",
            &id[1..],
        ] {
            assert_eq!(trace_id(text).as_deref(), Ok(id));
        }
        assert!(trace_id("checkout").is_err());
    }
}
