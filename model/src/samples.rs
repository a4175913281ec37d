use std::ops::Range;

use crate::{AttributeIndex, LinkIndex, Ragged, StackIndex};

/// One row of [`Samples`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    pub stack: StackIndex,
    pub link: LinkIndex,
    pub attributes: &'a [AttributeIndex],
    pub values: &'a [i64],
    /// Nanoseconds since the Unix epoch.
    pub timestamps: &'a [u64],
}

impl Sample<'_> {
    /// The sum of the values. Without values, each timestamp counts 1.
    pub fn total(&self) -> i64 {
        match self.values {
            [] => self.timestamps.len() as i64,
            values => values.iter().fold(0, |sum, value| sum.saturating_add(*value)),
        }
    }
}

/// The samples of one profile, in columns of equal length.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Samples {
    pub stacks: Vec<StackIndex>,
    pub links: Vec<LinkIndex>,
    pub attributes: Ragged<AttributeIndex>,
    pub values: Ragged<i64>,
    pub timestamps: Ragged<u64>,
}

impl Samples {
    pub fn len(&self) -> usize {
        self.stacks.len()
    }

    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    #[inline]
    pub fn get(&self, position: usize) -> Sample<'_> {
        Sample {
            stack: self.stacks[position],
            link: self.links[position],
            attributes: self.attributes.row(position),
            values: self.values.row(position),
            timestamps: self.timestamps.row(position),
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Sample<'_>> {
        (0..self.len()).map(|position| self.get(position))
    }

    pub fn push(&mut self, sample: Sample<'_>) {
        self.stacks.push(sample.stack);
        self.links.push(sample.link);
        self.attributes.push_row(sample.attributes);
        self.values.push_row(sample.values);
        self.timestamps.push_row(sample.timestamps);
    }

    /// Keeps the room.
    pub fn clear(&mut self) {
        self.stacks.clear();
        self.links.clear();
        self.attributes.clear();
        self.values.clear();
        self.timestamps.clear();
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        rows.map(|position| self.get(position)).collect()
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.stacks[..])
            + size_of_val(&self.links[..])
            + self.attributes.heap_bytes()
            + self.values.heap_bytes()
            + self.timestamps.heap_bytes()
    }
}

impl<'a> FromIterator<Sample<'a>> for Samples {
    fn from_iter<I: IntoIterator<Item = Sample<'a>>>(samples: I) -> Self {
        let mut all = Self::default();
        samples.into_iter().for_each(|sample| all.push(sample));
        all
    }
}
