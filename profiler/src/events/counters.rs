//! Hardware and software events, by the names that `perf list` gives them.

const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;

/// Each in the order of the kernel's numbers, with its other names.
const OF_HARDWARE: [&str; 10] = [
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend idle-cycles-frontend",
    "stalled-cycles-backend idle-cycles-backend",
    "ref-cycles",
];
const OF_SOFTWARE: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
const ACCESSES: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

// Primes, so that samples do not fall in step with a loop.
const PERIOD_OF_THE_FREQUENT: u64 = 10_000_019;
const PERIOD_OF_MISSES: u64 = 100_003;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counted {
    pub(super) kind: u32,
    pub(super) config: u64,
    pub unit: &'static str,
    pub usual_period: u64,
}

impl Counted {
    pub fn all() -> impl Iterator<Item = (String, Self)> {
        let plain = [(HARDWARE, &OF_HARDWARE[..]), (SOFTWARE, &OF_SOFTWARE[..])].into_iter().flat_map(
            |(kind, list)| {
                (0..).zip(list).flat_map(move |(config, names)| {
                    names.split(' ').map(move |it| (it.to_owned(), kind, config))
                })
            },
        );
        let of_caches = (0..).zip(CACHES).flat_map(|(cache, name)| {
            (0..).zip(ACCESSES).flat_map(move |(access, results)| {
                (0..).zip(results).map(move |(result, it)| {
                    (format!("{name}-{it}"), CACHE, result << 16 | access << 8 | cache)
                })
            })
        });
        plain.chain(of_caches).map(|(name, kind, config)| {
            let (unit, usual_period) = match kind {
                _ if name.ends_with("-clock") => ("nanoseconds", PERIOD_OF_THE_FREQUENT),
                SOFTWARE => ("count", 1),
                _ if name.ends_with("misses") => ("count", PERIOD_OF_MISSES),
                _ => ("count", PERIOD_OF_THE_FREQUENT),
            };
            (name, Self { kind, config, unit, usual_period })
        })
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find_map(|(known, counted)| known.eq_ignore_ascii_case(name).then_some(counted))
    }

    /// Below it, the interrupts alone would take over the machine.
    pub fn least_period(self) -> u64 {
        self.usual_period.div_ceil(100)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_the_kernels_numbers() {
        let numbers = |name| Counted::named(name).map(|it| (it.kind, it.config));
        let names = ["cache-misses", "major-faults", "cs", "LLC-store-misses", "nonsense"];
        assert_eq!(
            names.map(numbers),
            [Some((0, 3)), Some((1, 6)), Some((1, 3)), Some((3, 0x1_01_02)), None]
        );
    }
}
