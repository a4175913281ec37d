//! What follows the frames of a sample. A note is a word with its kind and length, and then whole words.

/// `enum note_kind` of the BPF programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note<'a> {
    /// A trace id and a span id.
    Ids(&'a [u8; 24]),
    UnreadableSpan,
    InvalidSpan,
    Label {
        key: &'a [u8],
        value: &'a [u8],
    },
    StackPointers(&'a [u32]),
    Python {
        end: u16,
        entries: &'a [[u64; 2]],
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Notes<'a>(pub &'a [u64]);

impl<'a> Iterator for Notes<'a> {
    type Item = Note<'a>;

    fn next(&mut self) -> Option<Note<'a>> {
        let (head, rest) = self.0.split_first()?;
        let (kind, detail, length) = (*head as u16, usize::from((head >> 16) as u16), (head >> 32) as usize);
        let words;
        (words, self.0) = rest.split_at_checked(length.div_ceil(8))?;
        let bytes = &bytemuck::cast_slice::<u64, u8>(words)[..length];
        Some(match kind {
            1 => Note::Ids(bytes.try_into().ok()?),
            2 => Note::UnreadableSpan,
            3 => Note::InvalidSpan,
            4 => bytes.split_at_checked(detail).map(|(key, value)| Note::Label { key, value })?,
            5 => Note::StackPointers(bytemuck::try_cast_slice(bytes).ok()?),
            6 => Note::Python { end: detail as u16, entries: words.as_chunks().0 },
            _ => return None,
        })
    }
}
