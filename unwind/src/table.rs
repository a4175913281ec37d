use std::ops::Range;

use profcol_abi::{EXTENTS, End, PAGE_BYTES, PageId, Pages, Rule};
use profcol_executable::{ElfAddress, Executable};

use crate::functions::Functions;
use crate::index::Index;
use crate::leaves::Leaves;
use crate::rows::for_each_row;
use crate::source::Source;
use crate::tree::{self, Target};

/// One file's tree. Most of a program never runs, so a part gets its leaves when a walk first reaches it.
pub struct Table {
    root: Target,
    index: Index,
    /// The lowest nodes of the tree come first, in order.
    pages: Vec<PageId>,
    pending_parts: usize,
    /// The parts that found no room or could not be read, each with the pages that it needs at least.
    refused: Vec<(usize, usize)>,
}

/// Why a file has no table for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoTable {
    NoRoom { pages: usize },
    Unreadable,
}

impl Table {
    /// If it fails, the pages that it took are in `unused`.
    pub fn new(
        source: &Source<'_>,
        pages: &mut dyn Pages,
        unused: &mut Vec<PageId>,
    ) -> Result<Self, NoTable> {
        let mut functions = Functions::list(source);
        let index = Index::new(&functions);
        let pending_parts = index.parts().len();
        let mut table =
            Self { root: Target::Pending, index, pages: Vec::new(), pending_parts, refused: Vec::new() };
        table.store_tree(source, &mut functions, pages).inspect_err(|_| unused.append(&mut table.pages))?;
        Ok(table)
    }

    fn store_tree(
        &mut self,
        source: &Source<'_>,
        functions: &mut Functions<'_>,
        pages: &mut dyn Pages,
    ) -> Result<(), NoTable> {
        let at_once: Vec<_> = self.index.parts().filter(|part| !self.index.can_read_later(*part)).collect();
        let needed = tree::pages_for(self.pending_parts) + self.heap_pages() + at_once.len();
        let room = pages.room();
        let extent = |part| {
            let addresses = self.index.addresses(part);
            Target::Pending.over(addresses.start, addresses.end, addresses.start)
        };
        let store = || tree::store(self.index.parts().map(extent).collect(), pages, &mut self.pages);
        let root = (needed <= room).then(store).flatten().ok_or(NoTable::NoRoom { pages: needed })?;
        self.root = Target::Branch(root);
        for part in at_once {
            let (mut leaves, uncovered) = (Leaves::with_limit(pages.room()), functions.uncovered);
            let described = self.index.functions(part).map(|number| functions.describe(number));
            let addresses = self.index.addresses(part);
            let read = for_each_row(
                source.architecture,
                &source.executable.elf,
                addresses,
                described,
                uncovered,
                |row| leaves.push(row),
            );
            self.store(part, read.map(|()| leaves), pages);
            if !self.refused.is_empty() {
                // How much more is unknown, and a close guess would have it compiled in vain again and again.
                return Err(NoTable::NoRoom { pages: 2 * needed.max(self.pages.len() + self.wanted()) });
            }
        }
        source.is_whole().then_some(()).ok_or(NoTable::Unreadable)
    }

    pub fn root(&self) -> Target {
        self.root
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// What it takes beside its pages, in as many of them.
    pub fn heap_pages(&self) -> usize {
        self.index.heap_bytes() / PAGE_BYTES
    }

    /// The most pages that a part has asked for in vain, or 0.
    pub fn wanted(&self) -> usize {
        self.refused.iter().map(|(_, needed)| *needed).max().unwrap_or(0)
    }

    /// Lets walks ask again for the refused parts that there is room for now.
    pub fn reopen_refused(&mut self, pages: &mut dyn Pages) {
        let room = pages.room();
        for (part, _) in self.refused.extract_if(.., |(_, needed)| *needed <= room) {
            tree::link(pages, self.pages[part / EXTENTS], part % EXTENTS, Target::Pending);
            self.pending_parts += 1;
        }
    }

    /// `executable` is any file with the digest of the one that it was made from.
    pub fn rule_at(
        &mut self,
        ElfAddress(address): ElfAddress,
        executable: &Executable,
        pages: &mut dyn Pages,
    ) -> Result<Rule, End> {
        match tree::find_rule(pages, self.root, address) {
            Err(End::NotLoaded) => self.compile(self.index.part_at(address), executable, pages)?,
            found => return found,
        }
        tree::find_rule(pages, self.root, address)
    }

    /// All parts, if those that are pending take about half of the room or less.
    pub fn parts_to_complete(&self, pages: &dyn Pages) -> Range<usize> {
        if (1..=pages.room() / 2).contains(&self.pending_parts) { self.index.parts() } else { 0..0 }
    }

    /// Compiles a part that no walk has reached yet.
    pub fn complete(
        &mut self,
        part: usize,
        executable: &Executable,
        pages: &mut dyn Pages,
    ) -> Result<(), End> {
        match tree::find_rule(pages, self.root, self.index.addresses(part).start) {
            Err(End::NotLoaded) => self.compile(part, executable, pages),
            _ => Ok(()),
        }
    }

    /// If the file has been written over, the part is still pending, since another file may do.
    fn compile(&mut self, part: usize, executable: &Executable, pages: &mut dyn Pages) -> Result<(), End> {
        let failed_reads = executable.elf.contents.failed_reads();
        let mut leaves = Leaves::with_limit(pages.room());
        let read = executable
            .is_unmodified()
            .then(|| self.index.read_rows(part, executable, |row| leaves.push(row)));
        let is_unmodified = read.is_some() && executable.is_unmodified();
        let has_failed = executable.elf.contents.failed_reads() != failed_reads;
        if !is_unmodified {
            return Err(End::FileUnreadable);
        }
        // It is read again after the next upkeep, and not for each sample.
        self.refused.extend(has_failed.then_some((part, 0)));
        let read = read.flatten().filter(|()| !has_failed);
        self.store(part, read.map(|()| leaves), pages);
        Ok(())
    }

    /// A failure is linked in as well, so that BPF stops handing over walks that cannot go on.
    fn store(&mut self, part: usize, leaves: Option<Leaves>, pages: &mut dyn Pages) {
        let target = leaves.map_or(Target::Unreadable, |leaves| {
            let needed = leaves.page_count();
            (needed <= pages.room()).then(|| leaves.store(pages, &mut self.pages)).flatten().unwrap_or_else(
                || {
                    self.refused.push((part, needed));
                    Target::NoMemory
                },
            )
        });
        tree::link(pages, self.pages[part / EXTENTS], part % EXTENTS, target);
        self.pending_parts = self.pending_parts.saturating_sub(1);
    }
}
