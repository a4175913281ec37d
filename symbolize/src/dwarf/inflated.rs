//! A zlib stream in a file, which is entered in its middle from copies of the decoder's state.

use std::ops::Range;

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush};
use profcol_executable::{Contents, FileOffset};

const INPUT_BYTES: u64 = 32 << 10;
pub(super) const BYTES_PER_MARK: usize = size_of::<InflateState>();

/// The decoder as it is before a page.
#[derive(Clone)]
struct Mark {
    page: usize,
    input: u64,
    state: Box<InflateState>,
}

pub(super) struct Inflated {
    input_end: u64,
    pages_per_mark: usize,
    marks: Vec<Mark>,
    /// Most reads go on from the last.
    last: Option<Mark>,
}

impl Inflated {
    pub fn new(input: Range<u64>, pages_per_mark: usize) -> Self {
        let first = Mark { page: 0, input: input.start, state: InflateState::new_boxed(DataFormat::Zlib) };
        Self { input_end: input.end, pages_per_mark, marks: vec![first], last: None }
    }

    /// All pages but the last have `page_bytes`.
    pub fn page(&mut self, file: &Contents, number: usize, page_bytes: usize) -> Option<Vec<u8>> {
        let nearest = &self.marks[(number / self.pages_per_mark).min(self.marks.len() - 1)];
        let last = self.last.take().filter(|last| (nearest.page..=number).contains(&last.page));
        let (mut at, mut page) = (last.unwrap_or_else(|| nearest.clone()), vec![0; page_bytes]);
        let mut filled = 0;
        while at.page <= number {
            if at.page == self.marks.len() * self.pages_per_mark {
                self.marks.push(at.clone());
            }
            filled = 0;
            while filled < page_bytes {
                let input = file
                    .read_at_most(FileOffset(at.input), INPUT_BYTES.min(self.input_end - at.input))
                    .ok()?;
                let done = inflate(&mut at.state, &input, &mut page[filled..], MZFlush::None);
                (at.input, filled) = (at.input + done.bytes_consumed as u64, filled + done.bytes_written);
                if done.status.is_err() || done.bytes_consumed + done.bytes_written == 0 {
                    break;
                }
            }
            (filled == page_bytes || at.page == number).then(|| at.page += 1)?;
        }
        self.last = Some(at);
        page.truncate(filled);
        Some(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_the_same_in_any_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let plain: Vec<u8> = (0..300_500).map(|_| random.u8(..4)).collect();
        let packed = miniz_oxide::deflate::compress_to_vec_zlib(&plain, 1);
        let (mut inflated, file) = (Inflated::new(0..packed.len() as u64, 7), Contents::Memory(packed));
        for number in (0..100).map(|_| random.usize(..301)).chain([300, 0, 1]) {
            assert_eq!(inflated.page(&file, number, 1000).as_deref(), plain.chunks(1000).nth(number));
        }
        assert_eq!(inflated.page(&file, 302, 1000), None);
    }
}
