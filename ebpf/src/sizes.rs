//! How the kernel's share of the memory is divided among the maps.

use profcol_abi::{EVENT_WALKS_PER_CPU, MAX_SITES, SiteState, Walk};

use crate::tables::SLAB_BYTES;
use crate::trigger::{Measure, Source, Trigger};
use crate::{Error, sideband};

pub(crate) const MAX_PROCESSES: u32 = 8192;
pub const MAX_GUESSES: u32 = 256;
const MAX_OPEN_PAIRS: u32 = 16_384;
const MIB: u64 = 1 << 20;
/// A preallocated hash entry, with the kernel's own fields and its bucket.
const BYTES_PER_PROCESS: u64 = 120;
const BYTES_PER_PAIR: u64 = 88;
const MIN_TABLE_BYTES: u64 = 2 * MIB;
/// For the ring and the tables, where the CPUs alone take most of a default budget.
const USEFUL_REST_BYTES: u64 = 12 * MIB;

#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit {
    /// For the ring, the per-CPU buffers, the process entries and the tables together.
    pub bytes: u64,
    /// Nobody chose `bytes`, so on a machine with very many CPUs it grows to what they need.
    pub may_grow: bool,
    /// Sized from the triggers if not given.
    pub ring_bytes: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct MapSizes {
    pub ring_bytes: u64,
    pub slabs: u32,
    /// CPUs with lower numbers can be sampled.
    pub cpu_slots: u32,
    pub walks: u32,
    pub open_pairs: u32,
    pub open_calls: u32,
    pub thread_buffers: u32,
}

fn ring_bytes_for(trigger: &Trigger, cpus: u32) -> u64 {
    match trigger.source {
        // Room for two seconds of samples that are 100 frames deep.
        Source::Clock { period } => {
            ((2048.0 * f64::from(cpus) / period.as_secs_f64()) as u64).next_power_of_two()
        }
        Source::ContextSwitch { .. } => 4 * MIB,
        Source::Events { .. } => 8 * MIB,
    }
}

pub(crate) fn divide(
    limit: MemoryLimit,
    triggers: &[Trigger],
    online: &[u32],
    possible: u32,
) -> Result<MapSizes, Error> {
    let (cpus, in_use) = (online.len() as u32, online.last().map_or(1, |last| last + 1));
    let has_events = triggers.iter().any(|trigger| trigger.measure().is_some());
    let (walks_per_cpu, of_sites) =
        if has_events { (1 + EVENT_WALKS_PER_CPU, size_of::<[SiteState; MAX_SITES]>()) } else { (1, 0) };
    let bytes_per_cpu = (walks_per_cpu * size_of::<Walk>() + of_sites) as u64;
    // Virtual machines announce hundreds of CPUs that never come, so those get at most a quarter.
    let cpu_slots = possible.min((limit.bytes / 4 / bytes_per_cpu) as u32).max(in_use);
    let pairs_for = |needs: fn(&Trigger) -> bool| if triggers.iter().any(needs) { MAX_OPEN_PAIRS } else { 1 };
    let (open_pairs, open_calls) =
        (pairs_for(Trigger::is_of_waits), pairs_for(|it| it.measure() == Some(Measure::Duration)));
    let thread_buffers = pairs_for(|it| it.measure() == Some(Measure::Allocation)).div_ceil(4);
    let fixed = bytes_per_cpu * u64::from(cpu_slots)
        + sideband::buffer_bytes(cpus) as u64 * u64::from(cpus)
        + BYTES_PER_PROCESS * u64::from(MAX_PROCESSES)
        + BYTES_PER_PAIR * u64::from(open_pairs + open_calls + thread_buffers);
    let least = if limit.may_grow { fixed + USEFUL_REST_BYTES } else { 0 };
    let rest = limit.bytes.max(least).saturating_sub(fixed);
    let wanted = triggers.iter().map(|trigger| ring_bytes_for(trigger, cpus)).max().unwrap_or(0);
    let largest = 1 << (rest / 3).max(MIB).ilog2();
    let for_stack_copies = if cpus <= 2 { MIB / 2 } else { MIB };
    let ring_bytes = limit.ring_bytes.unwrap_or(wanted).clamp(for_stack_copies, largest);
    match rest.checked_sub(ring_bytes).filter(|tables| *tables >= MIN_TABLE_BYTES) {
        Some(tables) => {
            let (slabs, walks) = ((tables / SLAB_BYTES) as u32, cpu_slots * walks_per_cpu as u32);
            Ok(MapSizes { ring_bytes, slabs, cpu_slots, walks, open_pairs, open_calls, thread_buffers })
        }
        None => {
            let needed_mib = ((fixed + MIN_TABLE_BYTES) * 3 / 2).div_ceil(MIB);
            Err(Error::BudgetTooSmall { budget_mib: limit.bytes / MIB, cpus, needed_mib })
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn sizes(mib: u64, may_grow: bool, cpus: u32, possible: u32) -> Result<MapSizes, Error> {
        let source = Source::Clock { period: Duration::from_secs(1) / 19 };
        let trigger = Trigger::new(source, "", [""; 2]);
        let limit = MemoryLimit { bytes: mib * MIB, may_grow, ring_bytes: None };
        divide(limit, &[trigger], &Vec::from_iter(0..cpus), possible)
    }

    #[test]
    fn a_default_budget_starts_on_any_machine() {
        for (mib, cpus, possible) in [(48, 288, 288), (32, 224, 224), (32, 4, 1024), (16, 1024, 1024)] {
            let sizes = sizes(mib, true, cpus, possible).unwrap();
            assert!(sizes.cpu_slots >= cpus && u64::from(sizes.slabs) * SLAB_BYTES >= 8 * MIB, "{sizes:?}");
        }
        let with_absent_cpus = sizes(32, false, 4, 1024).unwrap();
        assert_eq!((with_absent_cpus.ring_bytes, with_absent_cpus.slabs), (MIB, 43));
    }

    #[test]
    fn the_budget_that_the_error_suggests_is_enough() {
        for cpus in [64, 192, 1024] {
            let Err(Error::BudgetTooSmall { needed_mib, .. }) = sizes(4, false, cpus, cpus) else { panic!() };
            assert!(sizes(needed_mib, false, cpus, cpus).is_ok());
        }
    }
}
