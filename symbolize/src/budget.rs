//! How the memory for names is shared out.

use std::cell::Cell;

/// The files that are not in hand take three eighths, the one in hand as much, and its loaded pages the rest.
pub(crate) struct Budget {
    bytes: usize,
    /// How often debug information went unread for lack of memory.
    pub refusals: Cell<u64>,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, refusals: Cell::new(0) }
    }

    pub fn all_files_bytes(&self) -> usize {
        self.bytes / 8 * 3
    }

    /// For one file's tables, and as much for its loaded pages.
    pub fn dwarf_bytes(&self) -> usize {
        self.bytes / 4
    }

    /// For one file's symbols, and as much for its remembered addresses.
    pub fn index_bytes(&self) -> usize {
        self.bytes / 16
    }
}
