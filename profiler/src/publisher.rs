//! Gives BPF the mapping lists and the runtime layouts of processes.

use std::rc::Rc;
use std::time::Duration;

use bytemuck::Zeroable;
use foldhash::HashMap;
use profcol_abi::{
    ANY_PROGRAM, Generation, Layout, LayoutList, MAX_LAYOUTS, PageId, ProcessEntry, ProcessState, ProgramKey,
};
use profcol_ebpf::{MAX_GUESSES, Tables};
use profcol_unwind::tree;

use crate::process::{InBpf, LayoutPage, Process};
use crate::world::World;

/// For so long after its first sample, a process without runtimes may still be loading them.
const GUESSING_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Publisher {
    last_generation: Generation,
    /// By their bytes. Processes of one program nearly always share a page.
    layout_pages: HashMap<Vec<u8>, LayoutPage>,
    /// Each with the generation in which it was last confirmed.
    guesses: HashMap<ProgramKey, (LayoutPage, Generation)>,
}

impl Publisher {
    pub fn new(in_every_process: &[Layout], tables: &mut dyn Tables) -> Self {
        let mut publisher = Self::default();
        if let Some(page) = publisher.page_of(in_every_process, tables) {
            tables.set_guess(ProgramKey(ANY_PROGRAM), Some(*page));
            publisher.guesses.insert(ProgramKey(ANY_PROGRAM), (page, Generation(u64::MAX)));
        }
        publisher
    }

    /// Nothing if there are no layouts, or no room.
    fn page_of(&mut self, layouts: &[Layout], tables: &mut dyn Tables) -> Option<LayoutPage> {
        let bytes: &[u8] = bytemuck::cast_slice(layouts);
        if !layouts.is_empty() && !self.layout_pages.contains_key(bytes) {
            let mut padded = [Layout::zeroed(); MAX_LAYOUTS];
            padded[..layouts.len()].copy_from_slice(layouts);
            let PageId(page) = tables.add(&bytemuck::cast(padded))?;
            self.layout_pages
                .insert(bytes.to_vec(), Rc::new(LayoutList { page, count: layouts.len() as u32 }));
        }
        self.layout_pages.get(bytes).cloned()
    }

    fn guess(&mut self, program: ProgramKey, page: &LayoutPage, tables: &mut dyn Tables) {
        if self.guesses.len() >= MAX_GUESSES as usize
            && !self.guesses.contains_key(&program)
            && let Some((&oldest, _)) = self.guesses.iter().min_by_key(|(_, (_, confirmed))| *confirmed)
        {
            tables.set_guess(oldest, None);
            self.guesses.remove(&oldest);
        }
        let before = self.guesses.insert(program, (page.clone(), self.last_generation));
        if before.is_none_or(|(before, _)| before != *page) {
            tables.set_guess(program, Some(**page));
        }
    }

    /// Replaces all that BPF knows of the process. Without room for that, its stacks are walked in user space.
    pub fn publish(&mut self, process: &mut Process, world: &mut World<'_>) {
        let Some(incarnation) = process.incarnation.filter(|_| process.is_target != Some(false)) else {
            return;
        };
        process.is_outdated_in_bpf = false;
        self.last_generation.0 += 1;
        let (generation, runtimes) = (self.last_generation, &process.runtimes);
        let layouts = self.page_of(runtimes.layouts(), world.tables);
        if layouts.is_none() && !runtimes.layouts().is_empty() {
            return process.withdraw(world.tables);
        }
        let mut entry = process.entry(incarnation, ProcessState::HandedOver);
        entry.layouts = layouts.as_deref().copied().unwrap_or_default();
        if !runtimes.has_layouts_of_executables() {
            entry.guess_until = (process.first_sampled + GUESSING_TIME).0;
        } else if let Some((program, page)) = process.program.zip(layouts.as_ref()) {
            self.guess(program, page, world.tables);
        }

        let extents = Rc::make_mut(&mut process.regions).publish(
            generation,
            world.clock.now(),
            runtimes.claims(),
            process.follows_code_until.is_some(),
        );
        process.runtimes.claims_published_in.get_or_insert(generation);
        if extents.is_empty() {
            return process.tell_bpf(entry, InBpf::HandedOver { _layouts: layouts }, world.tables);
        }
        let mut pages = Vec::new();
        let Some(PageId(root)) = tree::store(extents, world.tables, &mut pages) else {
            world.tables.retire(&pages);
            return process.withdraw(world.tables);
        };
        let entry =
            ProcessEntry { generation: generation.0, root, state: ProcessState::Mapped as u32, ..entry };
        process.tell_bpf(entry, InBpf::Mapped { entry, pages, layouts }, world.tables);
    }

    pub fn retire_unused_layouts(&mut self, tables: &mut dyn Tables) {
        let unused = self.layout_pages.extract_if(|_, page| Rc::strong_count(page) == 1);
        unused.for_each(|(_, list)| tables.retire(&[PageId(list.page)]));
    }
}
