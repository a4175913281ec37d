//! Samples as a file holds them, with each text and each stack once.

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::json::{Frame, Origin};

/// A position among a table's texts. The empty one is at 0.
pub(crate) type Text = u32;

/// The columns of text that a sample has, in the order of the schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Texts {
    pub kind: Text,
    pub unit: Text,
    pub resource: Text,
    pub attributes: Text,
    pub trace_id: Text,
    pub span_id: Text,
    pub profile: Text,
}

impl Texts {
    pub const COUNT: usize = 7;

    pub fn in_order(self) -> [Text; Self::COUNT] {
        [self.kind, self.unit, self.resource, self.attributes, self.trace_id, self.span_id, self.profile]
    }

    pub fn from_order(
        [kind, unit, resource, attributes, trace_id, span_id, profile]: [Text; Self::COUNT],
    ) -> Self {
        Self { kind, unit, resource, attributes, trace_id, span_id, profile }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub service: Text,
    pub stack: u32,
    /// In microseconds since the epoch.
    pub time: i64,
    pub value: i64,
    pub texts: Texts,
}

pub(crate) struct Table {
    texts: IndexSet<Box<str>, RandomState>,
    /// Each is frames, leaf first.
    stacks: IndexSet<Box<[Text]>, RandomState>,
    pub samples: Vec<Sample>,
    /// For each text, a bit for each role in which it is known to be sound.
    checked: Vec<u8>,
    /// Of the texts and the stacks.
    bytes: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            texts: IndexSet::from_iter(["".into()]),
            stacks: IndexSet::default(),
            samples: Vec::new(),
            checked: Vec::new(),
            bytes: 0,
        }
    }
}

const BYTES_PER_ENTRY: usize = 56;

impl Table {
    pub fn add_text(&mut self, text: &str) -> Text {
        let position = self.texts.get_index_of(text).unwrap_or_else(|| {
            self.bytes += BYTES_PER_ENTRY + text.len();
            self.texts.insert_full(text.into()).0
        });
        position as Text
    }

    pub fn add_stack(&mut self, frames: &[Text]) -> u32 {
        let position = self.stacks.get_index_of(frames).unwrap_or_else(|| {
            self.bytes += BYTES_PER_ENTRY + size_of_val(frames);
            self.stacks.insert_full(frames.into()).0
        });
        position as u32
    }

    pub fn text(&self, text: Text) -> &str {
        &self.texts[text as usize]
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.texts.iter().map(|text| &**text)
    }

    pub fn stack(&self, stack: u32) -> &[Text] {
        &self.stacks[stack as usize]
    }

    /// Whether the texts of the samples from `first` on are what their columns hold. Damage has to be found before
    /// a file's samples are mixed with those of others.
    pub fn check_from(&mut self, first: usize) -> Result<(), &'static str> {
        fn is_json<'a, T: Deserialize<'a>>(text: &'a str) -> bool {
            serde_json::from_str::<T>(text).is_ok()
        }
        let is_id =
            |text: &str, digits| text.len() == digits && text.bytes().all(|it| it.is_ascii_hexdigit());
        self.checked.resize(self.texts.len(), 0);
        let mut holds = |text: Text, role: u8, test: fn(&str) -> bool| {
            let known = &mut self.checked[text as usize];
            *known |= u8::from(*known >> role & 1 == 1 || test(&self.texts[text as usize])) << role;
            *known >> role & 1 == 1
        };
        let is_sound = self.samples[first..].chunk_by(|a, b| a.stack == b.stack).all(|row| {
            self.stacks[row[0].stack as usize]
                .iter()
                .all(|frame| holds(*frame, 0, |it| is_json::<Frame<'_>>(it)))
                && row.iter().all(|Sample { texts, .. }| {
                    let [trace, span] = [texts.trace_id, texts.span_id].map(|id| &*self.texts[id as usize]);
                    [texts.resource, texts.attributes]
                        .iter()
                        .all(|it| holds(*it, 1, |it| is_json::<Map<String, Value>>(it)))
                        && holds(texts.profile, 2, |it| is_json::<Origin>(it))
                        && (trace.is_empty() || (is_id(trace, 32) && is_id(span, 16)))
                })
        });
        is_sound.then_some(()).ok_or("a frame, an attribute or an id in it is damaged")
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes + size_of_val(&self.samples[..])
    }
}
