//! Mapping lists and unwind tables are trees of pages. A branch holds extents, and a leaf holds rules.

use bytemuck::{Pod, Zeroable};

/// Of a page of these trees, whatever the system's page size is.
pub const PAGE_BYTES: usize = 4096;
pub const SLAB_PAGES: u32 = 128;
pub const EXTENTS: usize = 128;
pub const LEAF_ROWS: usize = 1024;
pub const LEAF_RULES: usize = 64;
/// Two levels for a process's mappings, three for a file's parts, and one for a part's leaves.
pub const MAX_LEVELS: usize = 6;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Page {
    words: [u64; 512],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageId(pub u32);

pub trait Pages {
    fn get(&mut self, id: PageId) -> &Page;

    /// A reader may see any mix of the old bytes and the new.
    fn replace(&mut self, id: PageId, page: &Page);

    /// How many more may be added.
    fn room(&self) -> usize;

    /// Copies the page in, unless there is no room.
    fn add(&mut self, page: &Page) -> Option<PageId>;
}

/// For tables that no kernel reads.
impl Pages for Vec<Page> {
    fn get(&mut self, id: PageId) -> &Page {
        &self[id.0 as usize]
    }

    fn replace(&mut self, id: PageId, page: &Page) {
        self[id.0 as usize] = *page;
    }

    fn room(&self) -> usize {
        (64 << 20) / PAGE_BYTES - self.len()
    }

    fn add(&mut self, page: &Page) -> Option<PageId> {
        self.push(*page);
        Some(PageId(self.len() as u32 - 1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ExtentKind {
    Pending,
    Branch,
    Leaf,
    FramePointers,
    Unreadable,
    NoMemory,
    Runtime,
}

/// A range of addresses, and what it leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
    /// Subtracted from the address on the way down.
    pub bias: u64,
    /// A page, or the first two bytes of the detail of a runtime's rule.
    pub target: u32,
    pub kind: u32,
}

/// The kinds of rule that every architecture has. Its own kinds follow these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RuleKind {
    /// The code has call frame information that cannot be read or expressed.
    Unsupported,
    Outermost,
    FramePointer,
    /// A runtime steps the frame. The first byte of the detail is the position of its layout, and the
    /// second is 1 for code outside any file.
    Runtime,
    /// The kernel saved the interrupted registers on the stack.
    Signal,
    /// No call has left this return address: it was put there when a fiber's stack was made. No table has it.
    Planted = 128,
}

/// How to get from a frame to its caller's. Only the architecture knows what the detail means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Rule {
    pub kind: u8,
    pub detail: [u8; 15],
}

impl From<RuleKind> for Rule {
    fn from(kind: RuleKind) -> Self {
        Self { kind: kind as u8, ..Self::default() }
    }
}

/// Rows within 64 KiB of code, with their own rules, so that a lookup ends in this page.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Leaf {
    /// Unused rows have the highest key and repeat the last rule.
    pub keys: [u16; LEAF_ROWS],
    pub rule_of_row: [u8; LEAF_ROWS],
    pub rules: [Rule; LEAF_RULES],
}

const _: () = assert!(size_of::<Page>() == PAGE_BYTES && size_of::<Leaf>() == PAGE_BYTES);
const _: () = assert!(size_of::<[Extent; EXTENTS]>() == PAGE_BYTES);
