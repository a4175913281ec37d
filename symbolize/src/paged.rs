//! A gimli reader that fetches a section page by page. Of a large program's DWARF, a profile needs little.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::fmt;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use gimli::{Error, LittleEndian, Reader, ReaderOffsetId, Result};
use profcol_executable::{Executable, FileOffset, Section};

const PAGE: usize = 4096;
/// What addr2line builds from a page takes about twice the page.
const BYTES_PER_PAGE: usize = 3 * PAGE;
/// addr2line recurses into nested entries, as deeply as a file tells it to.
const MAX_STACK_BYTES: usize = 1 << 20;
const MAX_STRING_BYTES: usize = 64 << 10;

pub(crate) struct Budget {
    /// For symbols and remembered names.
    pub cache_bytes: usize,
    /// For DWARF.
    left: Cell<usize>,
    refusals: Cell<u64>,
    /// Where the thread's stack was when this was made.
    stack_top: usize,
}

fn stack_position() -> usize {
    let marker = 0u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self {
            cache_bytes: bytes / 3,
            left: Cell::new(bytes / 3 * 2),
            refusals: Cell::new(0),
            stack_top: stack_position(),
        }
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.get()
    }
}

type Page = OnceCell<Box<[u8; PAGE]>>;

struct Pages {
    /// Names must not keep a file open after its processes have ended.
    executable: Weak<Executable>,
    offset: u64,
    pages: Box<[Page]>,
    budget: Rc<Budget>,
    spent: Cell<usize>,
}

impl Pages {
    fn spend(&self, bytes: usize) -> Result<()> {
        let Some(left) = self.budget.left.get().checked_sub(bytes) else {
            self.budget.refusals.update(|refusals| refusals + 1);
            return Err(Error::Io);
        };
        self.budget.left.set(left);
        self.spent.update(|spent| spent + bytes);
        Ok(())
    }

    #[inline]
    fn page(&self, number: usize) -> Result<&[u8; PAGE]> {
        if self.budget.stack_top.saturating_sub(stack_position()) > MAX_STACK_BYTES {
            return Err(Error::Io);
        }
        match self.pages[number].get() {
            Some(page) => Ok(page),
            None => self.fetch(number),
        }
    }

    #[cold]
    fn fetch(&self, number: usize) -> Result<&[u8; PAGE]> {
        self.spend(BYTES_PER_PAGE)?;
        let offset = FileOffset(self.offset.saturating_add((number * PAGE) as u64));
        let executable = self.executable.upgrade().ok_or(Error::Io)?;
        let bytes = executable.elf.contents.read_at_most(offset, PAGE as u64).map_err(|_| Error::Io)?;
        Ok(self.pages[number].get_or_init(|| padded(&bytes)))
    }
}

fn padded(bytes: &[u8]) -> Box<[u8; PAGE]> {
    let mut page = Box::new([0; PAGE]);
    page[..bytes.len()].copy_from_slice(bytes);
    page
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.budget.left.update(|left| left + self.spent.get());
    }
}

#[derive(Clone)]
pub(crate) struct PagedReader {
    section: Rc<Pages>,
    start: usize,
    end: usize,
}

impl PagedReader {
    /// A section that is missing is empty. One that is compressed has to be read whole.
    pub fn new(executable: &Arc<Executable>, section: Option<&Section>, budget: &Rc<Budget>) -> Result<Self> {
        let mut pages = Pages {
            executable: Arc::downgrade(executable),
            offset: section.map_or(0, |section| section.offset.0),
            pages: Box::default(),
            budget: budget.clone(),
            spent: Cell::new(0),
        };
        let mut len = section.map_or(0, |section| section.size.min(executable.elf.contents.size())) as usize;
        if let Some(section) = section.filter(|section| section.compressed) {
            let bytes = executable.elf.read_section(section, budget.left.get() as u64 / 2);
            let too_large = matches!(bytes, Err(profcol_executable::Error::TooLarge { .. }));
            pages.spend(if too_large { usize::MAX } else { 0 })?;
            let bytes = bytes.map_err(|_| Error::Io)?;
            pages.spend(2 * bytes.len())?;
            pages.pages = bytes.chunks(PAGE).map(|chunk| padded(chunk).into()).collect();
            len = bytes.len();
        } else {
            pages.spend(len.div_ceil(PAGE) * size_of::<Page>())?;
            pages.pages = vec![Page::new(); len.div_ceil(PAGE)].into();
        }
        Ok(Self { section: Rc::new(pages), start: 0, end: len })
    }

    #[inline]
    fn require(&self, len: usize) -> Result<()> {
        if len <= self.len() { Ok(()) } else { Err(Error::UnexpectedEof(self.offset_id())) }
    }

    /// The bytes from `position` to the end of its page, or of the reader.
    #[inline]
    fn run_at(&self, position: usize) -> Result<&[u8]> {
        let rest = &self.section.page(position / PAGE)?[position % PAGE..];
        Ok(&rest[..rest.len().min(self.end - position)])
    }
}

impl fmt::Debug for PagedReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.start..self.end).fmt(f)
    }
}

impl Reader for PagedReader {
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
        self.start = self.end;
    }

    fn truncate(&mut self, len: usize) -> Result<()> {
        self.require(len).map(|()| self.end = self.start + len)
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
        let mut position = self.start;
        while position < self.end.min(self.start + MAX_STRING_BYTES) {
            let run = self.run_at(position)?;
            if let Some(found) = run.iter().position(|each| *each == byte) {
                return Ok(position + found - self.start);
            }
            position += run.len();
        }
        Err(Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, len: usize) -> Result<()> {
        self.require(len).map(|()| self.start += len)
    }

    #[inline]
    fn split(&mut self, len: usize) -> Result<Self> {
        self.skip(len)?;
        Ok(Self { section: self.section.clone(), start: self.start - len, end: self.start })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len().min(MAX_STRING_BYTES)];
        self.clone().read_slice(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into_owned()).map(Cow::Owned).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into())
    }

    #[inline]
    fn read_slice(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        self.require(buffer.len())?;
        while !buffer.is_empty() {
            let run = self.run_at(self.start)?;
            let len = run.len().min(buffer.len());
            buffer[..len].copy_from_slice(&run[..len]);
            buffer = &mut buffer[len..];
            self.start += len;
        }
        Ok(())
    }

    #[inline]
    fn read_u8(&mut self) -> Result<u8> {
        self.require(1)?;
        let byte = self.section.page(self.start / PAGE)?[self.start % PAGE];
        self.start += 1;
        Ok(byte)
    }
}
