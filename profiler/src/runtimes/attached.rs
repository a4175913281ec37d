//! The runtimes of one process, and when to look for more.

use std::hash::BuildHasher;
use std::ops::Range;
use std::time::Duration;

use profcol_abi::{Generation, Layout, MAX_LAYOUTS};
use profcol_executable::FileId;
use profcol_runtime::{HeapSource, Instance};
use profcol_sys::{LoadBias, ProcessAddress, Timestamp};

use super::context::ContextWatch;
use crate::regions::{Claim, Claims, Regions};

const FIRST_WAIT: Duration = Duration::from_millis(2);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Most processes are gone by the time that the wait is this long, and before they could publish anything.
const WAIT_OF_THE_SETTLED: Duration = Duration::from_millis(32);
const WAIT_FOR_CHANGES: Duration = Duration::from_millis(128);
const MAX_LOOKS_FOR_MISSES: u8 = 8;
/// A runtime that is still starting after so many quick looks is taken to be stuck.
const MAX_LOOKS_WHILE_STARTING: u16 = 5000;
const MAX_CLAIMS: usize = 4096;
const BYTES_PER_INSTANCE: usize = 1024;

pub(super) struct Entry {
    /// Its position in the list of all runtimes.
    pub runtime: usize,
    /// Where its executable is loaded, if it has one.
    pub place: Option<(FileId, LoadBias)>,
    pub instance: Box<dyn Instance>,
    pub role: Role,
}

/// What an instance is to BPF.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Unknown,
    Layout {
        fingerprint: u32,
    },
    /// An earlier instance has the same layout, or there are too many.
    Surplus,
}

#[derive(Default)]
pub(crate) struct Attached {
    /// In the order of the list of all runtimes.
    pub(super) entries: Vec<Entry>,
    pub(super) turned_off: Vec<&'static str>,
    /// For generated code, unless one of the others reads perf maps or would if it were on.
    pub(super) of_unclaimed_code: Option<Box<dyn Instance>>,
    pub(super) has_perf_map_reader: bool,
    pub(super) uses_musl: bool,
    pub(super) context: ContextWatch,
    /// Is asked of `/proc` only for a process whose birth was not seen.
    pub(super) is_plain_fork: Option<bool>,

    /// When, with how many entries, and whether the process had run generated code.
    pub(super) problems_noted: (Timestamp, (usize, bool)),

    /// Whether every mapping has been looked at since the last change.
    pub(super) is_examined: bool,
    pub(super) has_unread_files: bool,
    pub(super) has_unready_runtimes: bool,
    layouts: Vec<Layout>,
    claims: Claims,
    /// The first generation in which BPF was given all of their ranges.
    pub claims_published_in: Option<Generation>,
    next_look: Timestamp,
    wait: Duration,
    /// Since it last mapped generated code.
    looks_for_misses: u8,
    looks_while_starting: u16,
}

pub(super) fn layout_of(runtime: usize, instance: &dyn Instance) -> Option<Layout> {
    let (bytes, mut layout) = (instance.layout()?, Layout { runtime: runtime as u32, ..Layout::default() });
    bytemuck::bytes_of_mut(&mut layout.words)[..bytes.len()].copy_from_slice(bytes);
    // The top bit tells it from the sections that belong to no runtime.
    layout.fingerprint = foldhash::quality::FixedState::default().hash_one((runtime, bytes)) as u32 | 1 << 31;
    Some(layout)
}

impl Attached {
    pub fn layouts(&self) -> &[Layout] {
        &self.layouts
    }

    pub fn has_layouts_of_executables(&self) -> bool {
        self.entries.iter().any(|entry| entry.place.is_some() && matches!(entry.role, Role::Layout { .. }))
    }

    pub fn heap_sources(&self) -> impl Iterator<Item = (FileId, HeapSource)> {
        self.entries.iter().filter_map(|entry| Some((entry.place?.0, entry.instance.heap_source()?)))
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    pub fn heap_bytes(&self) -> usize {
        BYTES_PER_INSTANCE * self.entries.len() + size_of_val(&self.claims.ranges[..])
    }

    pub fn note_new_code(&mut self) {
        (self.is_examined, self.next_look, self.wait) = Default::default();
    }

    /// A walk has opened a file, which may be one that could not be read before.
    pub fn note_opened_file(&mut self) {
        if self.has_unread_files {
            self.note_new_code();
        }
    }

    /// A sample has reached code that BPF does not know, which may be that of a runtime that was not ready.
    pub fn note_miss(&mut self) {
        if (self.has_unready_runtimes || self.has_unsettled()) && self.looks_for_misses < MAX_LOOKS_FOR_MISSES
        {
            self.looks_for_misses += 1;
            // The look doubles the wait.
            (self.next_look, self.wait) = (Timestamp::default(), self.wait / 2);
        }
    }

    pub fn note_generated_code(&mut self) {
        self.looks_for_misses = 0;
    }

    /// Makes the next look search for a context, however young the process is.
    pub fn expect_context(&mut self) {
        self.wait = self.wait.max(WAIT_OF_THE_SETTLED);
    }

    pub fn is_due(&self, time: Timestamp) -> bool {
        time >= self.next_look
    }

    pub(super) fn begin_look(&mut self, now: Timestamp) {
        self.wait = (self.wait * 2).clamp(FIRST_WAIT, LONGEST_WAIT);
        self.next_look = now + self.wait;
    }

    pub(super) fn hurry_for_changes(&mut self, now: Timestamp) {
        if self.wait > WAIT_FOR_CHANGES && self.entries.iter().any(|entry| entry.instance.expects_change()) {
            (self.wait, self.next_look) = (WAIT_FOR_CHANGES, now + WAIT_FOR_CHANGES);
        }
    }

    pub(super) fn is_young(&self) -> bool {
        self.wait <= WAIT_OF_THE_SETTLED
    }

    pub(super) fn needs_context(&self) -> bool {
        self.entries.iter().any(|entry| entry.instance.needs_process_context())
    }

    fn has_unsettled(&self) -> bool {
        self.entries.iter().any(|entry| !entry.instance.is_settled())
    }

    /// Whether a loader or a publisher is likely to be in the middle of its work.
    pub(super) fn is_settling(&self) -> bool {
        self.wait < 4 * WAIT_OF_THE_SETTLED
            && (self.has_unready_runtimes
                || self.has_unsettled()
                || (self.needs_context() && !self.context.is_read()))
    }

    /// An instance can find, long after the start, that its layout no longer holds.
    pub(super) fn hurry_if_unsettled(&mut self) {
        if self.wait == LONGEST_WAIT && self.has_unsettled() {
            (self.next_look, self.wait) = Default::default();
        }
    }

    /// Asks the instances for their layouts and claims. If anything has changed, gives the addresses that are
    /// now walked in another way.
    pub(super) fn collect(&mut self, regions: &Regions) -> Option<Vec<Range<ProcessAddress>>> {
        let (mut layouts, mut claims) = (Vec::<Layout>::new(), Claims::default());
        let is_starting = self.entries.iter().any(|entry| entry.instance.is_starting());
        if is_starting && self.looks_while_starting < MAX_LOOKS_WHILE_STARTING {
            self.looks_while_starting += 1;
            (self.wait, claims.are_awaited) = (Duration::ZERO, true);
        }
        for entry in &mut self.entries {
            let Some(layout) = layout_of(entry.runtime, &*entry.instance) else {
                entry.role = Role::Unknown;
                continue;
            };
            let position = layouts.iter().position(|known| *known == layout).unwrap_or(layouts.len());
            entry.role = Role::Surplus;
            if position == MAX_LAYOUTS {
                continue;
            }
            if position == layouts.len() {
                layouts.push(layout);
                entry.role = Role::Layout { fingerprint: layout.fingerprint };
            }
            let claim = |addresses| Claim { addresses, layout: position as u8 };
            claims.ranges.extend(entry.instance.claims().into_iter().filter(|it| !it.is_empty()).map(claim));
            if entry.instance.claims_generated_code() {
                claims.of_generated_code.get_or_insert(position as u8);
            }
        }
        claims.ranges.sort_by_key(|claim| claim.addresses.start);
        claims.ranges.dedup_by(|later, earlier| later.addresses.start < earlier.addresses.end);
        claims.ranges.truncate(MAX_CLAIMS);
        if layouts == self.layouts && claims == self.claims {
            return None;
        }
        let only_in = |these: &Claims, those: &Claims| {
            let is_new = |claim: &&Claim| those.ranges.iter().all(|other| other.addresses != claim.addresses);
            these.ranges.iter().filter(is_new).map(|claim| claim.addresses.clone()).collect::<Vec<_>>()
        };
        let mut changed = [only_in(&claims, &self.claims), only_in(&self.claims, &claims)].concat();
        self.claims_published_in.take_if(|_| !changed.is_empty());
        if claims.of_generated_code.is_some() != self.claims.of_generated_code.is_some() {
            let generated = regions.all().iter().filter(|region| regions.is_generated(region.start));
            changed.extend(generated.map(|region| region.start..region.end));
        }
        (self.layouts, self.claims) = (layouts, claims);
        Some(changed)
    }
}
