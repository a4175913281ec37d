//! How `memory_limit_mib` is shared out.

const MIB: u64 = 1 << 20;
const USUAL_LIMIT: u64 = 192 * MIB;
const USUAL_KERNEL_BYTES: u64 = 48 * MIB;
/// What the profiler needs beside kernel memory.
pub const MIN_HEAP_MIB: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The BPF maps, with the tables in them.
    pub kernel: u64,
    /// Nobody chose `kernel`, so on a machine with very many CPUs it grows to what they need.
    pub kernel_may_grow: bool,
    /// The unwind sections of one file. Compiling them takes twice as much again, for a moment.
    pub unwind_source: u64,
    /// What is remembered of processes and of their runtimes' code.
    pub processes: usize,
    /// The allocations that have not been freed. It is taken from `processes` if memory is profiled.
    pub live_allocations: usize,
    /// The report that is being collected.
    pub report: usize,
    /// The reports that the pipeline has not taken yet.
    pub under_way: u32,
}

impl Budget {
    /// `available` is what the whole collector may use.
    pub fn new(limit_mib: Option<u32>, kernel_mib: Option<u32>, available: u64) -> Self {
        let [limit, kernel] = [limit_mib, kernel_mib].map(|mib| mib.map(|mib| u64::from(mib) * MIB));
        let whole = limit.unwrap_or(USUAL_LIMIT.min(available / 2));
        let usual_kernel = (whole / 2).min(USUAL_KERNEL_BYTES.max(whole / 4));
        let kernel = kernel.unwrap_or(usual_kernel);
        let heap = whole - if limit.is_some() { kernel } else { usual_kernel };
        Self {
            kernel,
            kernel_may_grow: limit_mib.or(kernel_mib).is_none(),
            unwind_source: heap * 3 / 16,
            processes: (heap / 4) as usize,
            live_allocations: 0,
            report: (heap / 16) as usize,
            under_way: (heap / 8).min(1 << 30) as u32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(budget: Budget) -> u64 {
        budget.kernel
            + 3 * budget.unwind_source
            + (budget.processes + budget.report) as u64
            + u64::from(budget.under_way)
    }

    #[test]
    fn the_parts_add_up_to_the_limit_or_to_half_of_the_cgroups() {
        assert_eq!(total(Budget::new(None, None, 64 * MIB)), 32 * MIB);
        assert_eq!(total(Budget::new(Some(100), Some(20), 64 * MIB)), 100 * MIB);
        let usual = Budget::new(None, None, u64::MAX);
        assert_eq!((total(usual), usual.kernel), (192 * MIB, 48 * MIB));
    }
}
