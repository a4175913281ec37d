//! What BPF knows of processes and their code.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use aya::maps::{Array, ArrayOfMaps, HashMap, MapData};
use bytemuck::Zeroable;
use profcol_abi::{LayoutList, PAGE_BYTES, Page, PageId, Pages, ProcessEntry, ProgramKey, SLAB_PAGES};

use crate::sys::Plain;

pub(crate) const SLAB_BYTES: u64 = SLAB_PAGES as u64 * PAGE_BYTES as u64;
const COPIES: usize = 61;
/// A walk takes microseconds, but a hypervisor can pause its CPU for much longer.
const GRACE: Duration = Duration::from_secs(1);

type Slab = Array<MapData, Plain<Page>>;

/// Comes before each write that can lead BPF to a page, so that no CPU sees it before the page. A system call is no
/// such barrier on arm64. BPF needs none, since it works out the page's address from what it has read.
fn release_earlier_pages() {
    fence(Ordering::Release);
}

pub trait Tables: Pages {
    fn capacity(&self) -> usize;

    /// The pages that hold something, without those that wait out their grace period.
    fn in_use(&self) -> usize;

    /// The pages that unwind tables must leave free.
    fn reserved(&mut self) -> &mut usize;

    /// Frees pages that no new walk can reach. A running one may still read them, so reuse waits.
    fn retire(&mut self, pages: &[PageId]);

    /// False if there is no room.
    fn set_process(&mut self, pid: u32, entry: ProcessEntry) -> bool;

    fn remove_process(&mut self, pid: u32);

    /// Sets or removes the layouts for new processes of a program.
    fn set_guess(&mut self, program: ProgramKey, layouts: Option<LayoutList>);
}

/// Its pages are in slabs that are added as they are needed.
pub struct KernelTables {
    map: ArrayOfMaps<MapData, Slab>,
    processes: HashMap<MapData, u32, Plain<ProcessEntry>>,
    guesses: HashMap<MapData, u64, Plain<LayoutList>>,
    slabs: Vec<Slab>,
    /// For walks in user space. Each page has one place, by its number.
    copies: [Option<(Option<PageId>, Box<Page>)>; COPIES],
    reserved: usize,
    free: Vec<PageId>,
    retired: VecDeque<(Instant, PageId)>,
}

impl Tables for KernelTables {
    fn capacity(&self) -> usize {
        (self.map.len() * SLAB_PAGES) as usize
    }

    fn in_use(&self) -> usize {
        self.slabs.len() * SLAB_PAGES as usize - self.free.len() - self.retired.len()
    }

    fn reserved(&mut self) -> &mut usize {
        &mut self.reserved
    }

    fn retire(&mut self, pages: &[PageId]) {
        let reusable = Instant::now() + GRACE;
        self.retired.extend(pages.iter().map(|page| (reusable, *page)));
    }

    fn set_process(&mut self, pid: u32, entry: ProcessEntry) -> bool {
        release_earlier_pages();
        self.processes.insert(pid, Plain(entry), 0).is_ok()
    }

    fn remove_process(&mut self, pid: u32) {
        // It fails only if there is no such entry.
        let _ = self.processes.remove(&pid);
    }

    fn set_guess(&mut self, ProgramKey(key): ProgramKey, layouts: Option<LayoutList>) {
        release_earlier_pages();
        // An old guess must not outlive its page, so it goes if the new one cannot be stored.
        if layouts.is_none_or(|layouts| self.guesses.insert(key, Plain(layouts), 0).is_err()) {
            let _ = self.guesses.remove(&key);
        }
    }
}

impl KernelTables {
    pub(crate) fn new(
        map: ArrayOfMaps<MapData, Slab>,
        processes: HashMap<MapData, u32, Plain<ProcessEntry>>,
        guesses: HashMap<MapData, u64, Plain<LayoutList>>,
    ) -> Self {
        Self {
            map,
            processes,
            guesses,
            slabs: Vec::new(),
            copies: [const { None }; COPIES],
            reserved: 0,
            free: Vec::new(),
            retired: VecDeque::new(),
        }
    }

    fn grow(&mut self) -> Option<()> {
        let index = Some(self.slabs.len() as u32).filter(|index| *index < self.map.len())?;
        let slab = Array::create(SLAB_PAGES, 0).ok()?;
        self.map.set(index, &slab, 0).ok()?;
        self.slabs.push(slab);
        self.free.extend((0..SLAB_PAGES).rev().map(|page| PageId(index * SLAB_PAGES + page)));
        Some(())
    }

    fn write(&mut self, id: PageId, page: &Page) -> Option<()> {
        self.slabs[(id.0 / SLAB_PAGES) as usize].set(id.0 % SLAB_PAGES, Plain(*page), 0).ok()?;
        if let Some((_, copy)) =
            self.copies[id.0 as usize % COPIES].as_mut().filter(|(of, _)| *of == Some(id))
        {
            **copy = *page;
        }
        Some(())
    }
}

impl Pages for KernelTables {
    /// A page that cannot be read is zeros, which end a walk.
    fn get(&mut self, id: PageId) -> &Page {
        let (slab, copy) =
            (&self.slabs[(id.0 / SLAB_PAGES) as usize], &mut self.copies[id.0 as usize % COPIES]);
        copy.take_if(|(of, _)| *of != Some(id));
        let read = || match slab.get(&(id.0 % SLAB_PAGES), 0) {
            Ok(Plain(page)) => (Some(id), Box::new(page)),
            Err(_) => (None, Box::new(Page::zeroed())),
        };
        &copy.get_or_insert_with(read).1
    }

    /// If that fails, the extent that was to be filled in stays pending.
    fn replace(&mut self, id: PageId, page: &Page) {
        release_earlier_pages();
        self.write(id, page);
    }

    fn room(&self) -> usize {
        self.capacity().saturating_sub(self.in_use() + self.reserved)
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
        self.write(*self.free.last()?, page)?;
        self.free.pop()
    }
}
