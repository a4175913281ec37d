//! The span that a sample's notes name.

use crate::{Note, Notes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Some writers of Go labels leave it out.
    pub trace_id: Option<[u8; 16]>,
    pub span_id: [u8; 8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanFault {
    Unreadable,
    Invalid,
}

fn id<const N: usize>(bytes: [u8; N]) -> Result<[u8; N], SpanFault> {
    if bytes == [0; N] { Err(SpanFault::Invalid) } else { Ok(bytes) }
}

fn from_hex<const N: usize>(text: &[u8]) -> Result<[u8; N], SpanFault> {
    let mut bytes = [0; N];
    hex::decode_to_slice(text, &mut bytes).map_or(Err(SpanFault::Invalid), |()| id(bytes))
}

impl Span {
    /// The keys of labels that hold ids.
    pub(crate) const KEYS: [&str; 4] = ["trace_id", "span_id", "profile_id", "span id"];

    /// BPF writes the notes in order of trust, and the first source that names a span decides.
    pub fn of(notes: Notes<'_>) -> Result<Option<Self>, SpanFault> {
        let (mut trace_id, mut span_id, mut fault) = (None, None, None);
        for note in notes {
            match note {
                Note::Ids(ids) if span_id.is_none() => {
                    let (trace_id, span_id) =
                        (id(std::array::from_fn(|at| ids[at]))?, id(std::array::from_fn(|at| ids[16 + at]))?);
                    return Ok(Some(Self { trace_id: Some(trace_id), span_id }));
                }
                Note::UnreadableSpan => fault = Some(SpanFault::Unreadable),
                Note::InvalidSpan => fault = Some(SpanFault::Invalid),
                Note::Label { key: b"trace_id", value } => trace_id = Some(from_hex(value)),
                Note::Label { key: b"span_id", value } => span_id = Some(from_hex(value)),
                Note::Label { key: b"profile_id", value } => span_id = span_id.or(Some(from_hex(value))),
                Note::Label { key: b"span id", value } => {
                    let number = str::from_utf8(value).ok().and_then(|text| text.parse::<u64>().ok());
                    span_id = span_id.or(Some(id(number.unwrap_or(0).to_be_bytes())));
                }
                _ => {}
            }
        }
        match (span_id, fault) {
            (Some(span_id), _) => Ok(Some(Self { trace_id: trace_id.transpose()?, span_id: span_id? })),
            (None, Some(fault)) => Err(fault),
            (None, None) => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_labels(labels: &[(&str, &str)]) -> Result<Option<Span>, SpanFault> {
        let mut words = Vec::new();
        for (key, value) in labels {
            let mut bytes = [key.as_bytes(), value.as_bytes()].concat();
            words.push(4 | (key.len() as u64) << 16 | (bytes.len() as u64) << 32);
            bytes.resize(bytes.len().next_multiple_of(8), 0);
            words.extend(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        }
        Span::of(Notes(&words))
    }

    #[test]
    fn labels_give_whole_ids_or_none() {
        let span = |trace_id| Ok(Some(Span { trace_id, span_id: [0, 0, 0, 0, 0, 0, 1, 0xab] }));
        assert_eq!(
            of_labels(&[("span_id", "00000000000001AB"), ("trace_id", &"07".repeat(16))]),
            span(Some([7; 16]))
        );
        assert_eq!(of_labels(&[("span id", "427")]), span(None));
        assert_eq!(of_labels(&[("trace_id", &"07".repeat(16)), ("user", "x")]), Ok(None));
        for bad in ["1ab", "0000000000000000", "zzzzzzzzzzzzzzzz"] {
            assert_eq!(of_labels(&[("span_id", bad)]), Err(SpanFault::Invalid));
        }
    }
}
