//! A gimli reader that fetches a section page by page. Of a large program's DWARF, a profile needs little.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::io::Read;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use gimli::{Error, LittleEndian, Reader, ReaderOffsetId, Result};
use object::elf::{CompressionHeader64, ELFCOMPRESS_ZLIB};
use profcol_executable::{Executable, FileOffset, Section};

use super::inflated::{BYTES_PER_MARK, Inflated};

const FILE_PAGE_BITS: u32 = 13;
const PACKED_PAGE_BITS: u32 = 16;
/// A larger compressed section stays in its file, if it can be entered in its middle.
const MAX_REPACKED_BYTES: u64 = 1 << 20;
/// Marks then take a twelfth of what they lead to, and reaching a page about a millisecond.
const MIN_PAGES_PER_MARK: usize = 8;
const COMPRESSION_HEADER_BYTES: u64 = 24;
/// It bounds the time that a section of zeros can take.
const MAX_COMPRESSION_RATIO: u64 = 32;
const MAX_STRING_BYTES: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Memory that may still be taken.
pub(super) struct Allowance {
    left: Cell<usize>,
    was_short: Cell<bool>,
    made_at: Instant,
}

impl Allowance {
    pub fn new(bytes: usize) -> Self {
        Self { left: Cell::new(bytes), was_short: Cell::new(false), made_at: Instant::now() }
    }

    pub fn left(&self) -> usize {
        self.left.get()
    }

    pub fn spend(&self, bytes: usize) -> Result<()> {
        let left =
            self.left.get().checked_sub(bytes).ok_or(Error::Io).inspect_err(|_| self.was_short.set(true))?;
        self.left.set(left);
        Ok(())
    }

    /// For one piece of work, which a small file can make last for ever.
    pub fn check_time(&self) -> Result<()> {
        self.spend(if self.made_at.elapsed() < TIMEOUT { 0 } else { usize::MAX })
    }

    pub fn give_back(&self, bytes: usize) {
        self.left.update(|left| left + bytes);
    }

    /// Whether something has been refused since the last call.
    pub fn was_short(&self) -> bool {
        self.was_short.take()
    }
}

enum Origin {
    /// Names must not keep a file open after its processes have ended.
    File(Weak<Executable>, u64),
    /// A compressed section cannot be entered in its middle, so each page is compressed anew on its own.
    Packed(Vec<Box<[u8]>>),
    /// That would take too much memory, so a page costs unpacking those since the last mark.
    Inflated(Weak<Executable>, RefCell<Inflated>),
}

pub(super) struct Pages {
    origin: Origin,
    len: usize,
    bits: u32,
    pages: Box<[OnceCell<Box<[u8]>>]>,
    loaded: RefCell<Vec<usize>>,
    scratch: Rc<Allowance>,
}

/// Gives nothing for a small section, and for zstd, whose state cannot be copied.
fn inflated(executable: &Arc<Executable>, section: &Section, kept: &Allowance) -> Option<(Origin, usize)> {
    let header = executable.elf.contents.read_at_most(section.offset, COMPRESSION_HEADER_BYTES).ok()?;
    let (header, _) = object::pod::from_bytes::<CompressionHeader64<object::LittleEndian>>(&header).ok()?;
    let (kind, len) = (header.ch_type.get(object::LittleEndian), header.ch_size.get(object::LittleEndian));
    let input = section.offset.0 + COMPRESSION_HEADER_BYTES..section.offset.0.checked_add(section.size)?;
    let is_sound =
        !input.is_empty() && len / MAX_COMPRESSION_RATIO <= section.size.min(executable.elf.contents.size());
    let is_large = section.size > MAX_REPACKED_BYTES.min(kept.left() as u64 / 4);
    (kind == ELFCOMPRESS_ZLIB && is_sound && is_large).then_some(())?;
    let (pages, most_marks) = (len as usize >> PACKED_PAGE_BITS, (kept.left() / 8 / BYTES_PER_MARK).max(1));
    let pages_per_mark = (pages / most_marks + 1).max(MIN_PAGES_PER_MARK);
    kept.spend((pages / pages_per_mark + 2) * BYTES_PER_MARK).ok()?;
    let stream = Inflated::new(input, pages_per_mark);
    Some((Origin::Inflated(Arc::downgrade(executable), stream.into()), len as usize))
}

fn repacked(executable: &Executable, section: &Section, kept: &Allowance) -> Result<(Origin, usize)> {
    let (mut plain, _) = executable.elf.stream_section(section).map_err(|_| Error::Io)?;
    let mut compressor = zstd::bulk::Compressor::new(1).map_err(|_| Error::Io)?;
    let (mut packed, mut page, mut len) = (Vec::new(), Vec::new(), 0);
    while plain.by_ref().take(1 << PACKED_PAGE_BITS).read_to_end(&mut page).map_err(|_| Error::Io)? > 0 {
        let bytes = compressor.compress(&page).map_err(|_| Error::Io)?;
        kept.spend(bytes.len().max(page.len() / MAX_COMPRESSION_RATIO as usize))?;
        packed.push(bytes.as_slice().into());
        len += page.len();
        page.clear();
    }
    Ok((Origin::Packed(packed), len))
}

impl Pages {
    /// A section that is missing is empty. What stays is paid from `kept`, and loaded pages from `scratch`.
    pub fn new(
        executable: &Arc<Executable>,
        section: Option<&Section>,
        kept: &Allowance,
        scratch: &Rc<Allowance>,
    ) -> Result<Self> {
        let ((origin, len), bits) = match section {
            Some(section) if section.compressed => (
                inflated(executable, section, kept)
                    .map_or_else(|| repacked(executable, section, kept), Ok)?,
                PACKED_PAGE_BITS,
            ),
            _ => {
                let (offset, size) =
                    section.map_or((0, 0), |it| (it.offset.0, it.size.min(executable.elf.contents.size())));
                ((Origin::File(Arc::downgrade(executable), offset), size as usize), FILE_PAGE_BITS)
            }
        };
        let count = len.div_ceil(1 << bits);
        kept.spend(count * size_of::<Box<[u8]>>())?;
        Ok(Self {
            origin,
            len,
            bits,
            pages: vec![OnceCell::new(); count].into(),
            loaded: RefCell::default(),
            scratch: scratch.clone(),
        })
    }

    pub fn reader(&self) -> PagedReader<'_> {
        PagedReader { section: self, run: &[], start: 0, end: self.len }
    }

    pub fn unload(&mut self) {
        for number in self.loaded.get_mut().drain(..) {
            self.scratch.give_back(self.pages[number].take().map_or(0, |page| page.len()));
        }
    }

    /// The bytes from `position` to the end of its page.
    fn run_at(&self, position: usize) -> Result<&[u8]> {
        let number = position >> self.bits;
        let page = self.pages[number].get().map_or_else(|| self.fetch(number), |page| Ok(&**page))?;
        Ok(&page[position - (number << self.bits)..])
    }

    #[cold]
    fn fetch(&self, number: usize) -> Result<&[u8]> {
        let start = number << self.bits;
        let len = (self.len - start).min(1 << self.bits);
        let bytes = match &self.origin {
            Origin::File(executable, offset) => executable.upgrade().and_then(|file| {
                file.elf
                    .contents
                    .read_at_most(FileOffset(offset.saturating_add(start as u64)), len as u64)
                    .ok()
            }),
            Origin::Packed(pages) => zstd::bulk::decompress(&pages[number], len).ok(),
            Origin::Inflated(executable, stream) => executable
                .upgrade()
                .and_then(|file| stream.borrow_mut().page(&file.elf.contents, number, 1 << self.bits)),
        };
        let bytes = bytes.filter(|bytes| bytes.len() == len).ok_or(Error::Io)?;
        self.scratch.spend(len)?;
        self.loaded.borrow_mut().push(number);
        Ok(self.pages[number].get_or_init(|| bytes.into()))
    }
}

#[derive(Clone, Copy)]
pub(super) struct PagedReader<'a> {
    section: &'a Pages,
    /// Some bytes from `start` on, which serve nearly every read. They never reach past `end`.
    run: &'a [u8],
    start: usize,
    end: usize,
}

impl PagedReader<'_> {
    pub fn is_packed(&self) -> bool {
        !matches!(self.section.origin, Origin::File(..))
    }

    pub fn position(&self) -> usize {
        self.start
    }

    #[inline]
    fn require(&self, len: usize) -> Result<()> {
        if len <= self.len() { Ok(()) } else { Err(Error::UnexpectedEof(self.offset_id())) }
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        self.start += len;
        self.run = self.run.get(len..).unwrap_or_default();
    }

    fn fill(&mut self) -> Result<()> {
        self.require(1)?;
        let run = self.section.run_at(self.start)?;
        self.run = &run[..run.len().min(self.len())];
        Ok(())
    }

    #[cold]
    fn read_across_pages(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            self.fill()?;
            let len = self.run.len().min(buffer.len());
            buffer[..len].copy_from_slice(&self.run[..len]);
            buffer = &mut buffer[len..];
            self.advance(len);
        }
        Ok(())
    }
}

impl fmt::Debug for PagedReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.start..self.end).fmt(f)
    }
}

impl Reader for PagedReader<'_> {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    #[inline]
    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.advance(self.len());
    }

    #[inline]
    fn truncate(&mut self, len: usize) -> Result<()> {
        self.require(len)?;
        (self.end, self.run) = (self.start + len, &self.run[..len.min(self.run.len())]);
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start.wrapping_sub(base.start)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start as u64)
    }

    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let mut rest = *self;
        while rest.start - self.start < MAX_STRING_BYTES {
            if let Some(found) = memchr::memchr(byte, rest.run) {
                return Ok(rest.start + found - self.start);
            }
            rest.advance(rest.run.len());
            rest.fill()?;
        }
        Err(Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, len: usize) -> Result<()> {
        self.require(len).map(|()| self.advance(len))
    }

    #[inline]
    fn split(&mut self, len: usize) -> Result<Self> {
        let mut first = *self;
        first.truncate(len)?;
        self.advance(len);
        Ok(first)
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len().min(MAX_STRING_BYTES)];
        { *self }.read_slice(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into_owned()).map(Cow::Owned).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        self.to_string().or_else(|_| Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into()))
    }

    #[inline(always)]
    fn read_uleb128(&mut self) -> Result<u64> {
        let Some(&small @ ..0x80) = self.run.first() else { return gimli::leb128::read::unsigned(self) };
        self.advance(1);
        Ok(small.into())
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        let Some(bytes) = self.run.get(..buffer.len()) else { return self.read_across_pages(buffer) };
        buffer.copy_from_slice(bytes);
        self.advance(buffer.len());
        Ok(())
    }
}
