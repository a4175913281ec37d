//! Which code lies where in one process.

use std::rc::Rc;

use profcol_process::CodeKind;
use profcol_unwind::page::{Span, Target};

use crate::code::Code;
use crate::tables::Rules;

/// The part of a mapping that no later one has covered.
#[derive(Clone)]
pub(crate) struct Region {
    pub start: u64,
    pub end: u64,
    pub code: Rc<Code>,
    pub rules: Rules,
    /// The first generation in which BPF was given this region.
    pub published_in: Option<u64>,
    /// Where code has just replaced other code, more is likely to. BPF would miss that, so until this time it
    /// hands the walks through here to user space.
    pub unsteady_until: u64,
}

const UNSTEADY_NANOS: u64 = 2_000_000_000;

impl Region {
    fn part(&self, start: u64, end: u64) -> Option<Self> {
        let (start, end) = (self.start.max(start), self.end.min(end));
        (start < end).then(|| Self { start, end, ..self.clone() })
    }
}

/// Sorted, without overlaps. The kernel does not report `munmap`, so a region stays until another covers it.
#[derive(Clone, Default)]
pub(crate) struct Regions(Vec<Region>);

impl Regions {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn position(&self, address: u64) -> Option<usize> {
        let position = self.0.partition_point(|region| region.end <= address);
        self.0.get(position).filter(|region| region.start <= address).map(|_| position)
    }

    #[inline]
    pub fn find(&self, address: u64) -> Option<&Region> {
        self.position(address).map(|position| &self.0[position])
    }

    pub fn is_generated(&self, address: u64) -> bool {
        self.find(address).is_some_and(|region| matches!(region.rules, Rules::FramePointers))
    }

    pub fn all(&self) -> &[Region] {
        &self.0
    }

    pub fn all_mut(&mut self) -> &mut [Region] {
        &mut self.0
    }

    /// Adds a new mapping, and tells whether it covers something that BPF has been given.
    pub fn overlay(&mut self, code: Code, time: u64) -> bool {
        // A JIT compiler changes the protection of its memory all the time, and it is all walked alike.
        let is_anonymous = |code: &Code| code.mapping.kind() == CodeKind::Anonymous;
        let adds_anonymous = is_anonymous(&code);
        self.insert(code, time, |old| adds_anonymous && is_anonymous(&old.code))
    }

    /// Adds the parts of a mapping where nothing is known yet.
    pub fn underlay(&mut self, code: Code) {
        self.insert(code, 0, |_| true);
    }

    fn insert(&mut self, code: Code, time: u64, stays: impl Fn(&Region) -> bool) -> bool {
        let (start, end) = (code.mapping.start, code.mapping.end);
        let mut new = Region {
            start,
            end,
            code: Rc::new(code),
            rules: Rules::Pending,
            published_in: None,
            unsteady_until: 0,
        };
        let first = self.0.partition_point(|region| region.end <= start);
        let touched = first..self.0.partition_point(|region| region.start < end).max(first);
        let (mut parts, mut filled_to, mut covers_published) = (Vec::new(), start, false);
        for old in &self.0[touched.clone()] {
            if stays(old) {
                parts.extend(new.part(filled_to, old.start));
                parts.push(old.clone());
                filled_to = old.end;
            } else {
                covers_published |= old.published_in.is_some();
                if !matches!(old.rules, Rules::Pending) || time < old.unsteady_until {
                    new.unsteady_until = time + UNSTEADY_NANOS;
                }
                parts.extend(old.part(0, start).into_iter().chain(old.part(end, u64::MAX)));
            }
        }
        parts.extend(new.part(filled_to, end));
        parts.sort_by_key(|region| region.start);
        self.0.splice(touched, parts);
        covers_published
    }

    /// What BPF is given. A region that has not been needed yet is left out, and so misses.
    pub fn publish(&mut self, generation: u64, now: u64) -> Vec<Span> {
        let known = self
            .0
            .iter_mut()
            .filter(|region| region.rules.target() != Target::Pending && region.unsteady_until <= now);
        let span = |region: &mut Region| {
            region.published_in.get_or_insert(generation);
            Span::new(region.start, region.end, region.code.bias(), region.rules.target())
        };
        known.map(span).collect()
    }
}

#[cfg(test)]
mod tests {
    use profcol_process::CodeMapping;

    use super::*;

    #[test]
    fn regions_agree_with_a_map_of_every_address() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut regions, mut owners) = (Regions::default(), [None; 40]);
            for inode in 1..10 {
                let start = random.u64(0..30);
                let (end, on_top) = (start + random.u64(1..10), random.bool());
                let code =
                    Code::new(CodeMapping { start, end, inode, ..Default::default() }, std::time::UNIX_EPOCH);
                regions.insert(code, 0, |_| !on_top);
                for owner in &mut owners[start as usize..end as usize] {
                    *owner = if on_top { Some(inode) } else { owner.or(Some(inode)) };
                }
                let found: Vec<_> =
                    (0..40).map(|address| regions.find(address).map(|r| r.code.mapping.inode)).collect();
                assert_eq!(found, owners);
            }
        }
    }
}
