use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use aya::maps::{Array, ArrayOfMaps, IterableMap, MapData};
use profcol_unwind::page::{PAGE_BYTES, Page, PageId, Pages};

use crate::sys::{MappedPages, Plain};

const SLAB_PAGES: u32 = 256;
pub(crate) const SLAB_BYTES: u64 = SLAB_PAGES as u64 * PAGE_BYTES as u64;
const MMAPABLE: u32 = 1 << 10;
/// A walk takes microseconds, but a hypervisor can pause its CPU for much longer.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) type SlabMap = ArrayOfMaps<MapData, Array<MapData, Plain<Page>>>;

/// The pages that BPF reads, in slabs that are added as they are needed.
pub struct Slabs {
    map: SlabMap,
    slabs: Vec<MappedPages>,
    free: Vec<PageId>,
    retired: VecDeque<(Instant, PageId)>,
}

impl Slabs {
    pub(crate) fn new(map: SlabMap) -> Self {
        Self { map, slabs: Vec::new(), free: Vec::new(), retired: VecDeque::new() }
    }

    pub fn capacity(&self) -> usize {
        (self.map.len() * SLAB_PAGES) as usize
    }

    /// The pages that hold something, without those that wait out their grace period.
    pub fn in_use(&self) -> usize {
        self.slabs.len() * SLAB_PAGES as usize - self.free.len() - self.retired.len()
    }

    /// Frees pages that no new walk can reach. A running one may still read them, so reuse waits.
    pub fn retire(&mut self, pages: impl IntoIterator<Item = PageId>) {
        let reusable = Instant::now() + GRACE;
        self.retired.extend(pages.into_iter().map(|page| (reusable, page)));
    }

    fn grow(&mut self) -> Option<()> {
        let index = Some(self.slabs.len() as u32).filter(|index| *index < self.map.len())?;
        let array = Array::create(SLAB_PAGES, MMAPABLE).ok()?;
        let pages = MappedPages::map(array.map().fd().as_fd(), SLAB_PAGES as usize).ok()?;
        self.map.set(index, &array, 0).ok()?;
        self.slabs.push(pages);
        self.free.extend((0..SLAB_PAGES).rev().map(|page| PageId(index * SLAB_PAGES + page)));
        Some(())
    }
}

impl Pages for Slabs {
    fn get(&self, id: PageId) -> &Page {
        &self.slabs[(id.0 / SLAB_PAGES) as usize].pages()[(id.0 % SLAB_PAGES) as usize]
    }

    fn add(&mut self, page: &Page) -> Option<PageId> {
        if self.free.is_empty() {
            let now = Instant::now();
            let ready = self.retired.partition_point(|(reusable, _)| *reusable <= now);
            self.free.extend(self.retired.drain(..ready).map(|(_, page)| page));
        }
        if self.free.is_empty() {
            self.grow()?;
        }
        let id = self.free.pop()?;
        self.slabs[(id.0 / SLAB_PAGES) as usize].pages_mut()[(id.0 % SLAB_PAGES) as usize] = *page;
        Some(id)
    }
}
