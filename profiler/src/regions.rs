//! Which code lies where in one process.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use profcol_abi::{Extent, Generation};
use profcol_process::{CodeKind, CodeMapping};
use profcol_sys::{ProcessAddress, Timestamp};
use profcol_unwind::tree::Target;

use crate::code::Code;
use crate::tables::Rules;

const UNSTEADY_TIME: Duration = Duration::from_secs(2);

/// The part of a mapping that no later one has covered.
#[derive(Clone)]
pub(crate) struct Region {
    pub start: ProcessAddress,
    pub end: ProcessAddress,
    pub code: Rc<Code>,
    pub rules: Rules,
    /// The first generation in which BPF was given this region.
    pub published_in: Option<Generation>,
    /// Where code has just replaced other code, more is likely to. BPF would miss that, so until this time it
    /// hands the walks through here to user space.
    pub unsteady_until: Timestamp,
}

/// Code whose frames a runtime's stepper walks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub addresses: Range<ProcessAddress>,
    /// The position of the runtime's layout.
    pub layout: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Claims {
    /// Sorted, without overlaps.
    pub ranges: Vec<Claim>,
    /// The layout of the runtime that steps all other generated code.
    pub of_generated_code: Option<u8>,
    /// A runtime is about to claim generated code, so walks through any are handed over.
    pub are_awaited: bool,
}

impl Claims {
    #[inline]
    pub fn at(&self, address: ProcessAddress) -> Option<&Claim> {
        let claim = self.ranges.get(self.ranges.partition_point(|claim| claim.addresses.end <= address))?;
        claim.addresses.contains(&address).then_some(claim)
    }

    /// What leads to the rules of a region, within `claim` or outside all.
    pub fn target(&self, region: &Region, claim: Option<&Claim>) -> Target {
        let is_generated = region.is_anonymous() || matches!(region.rules, Rules::FramePointers);
        let layout = claim.map(|claim| claim.layout).or(self.of_generated_code.filter(|_| is_generated));
        layout.map_or_else(|| region.rules.target(), |layout| Target::Runtime { layout, is_generated })
    }
}

/// What a new mapping has covered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Covered {
    pub published_code: bool,
    pub code_that_ran: bool,
}

impl Region {
    fn part(&self, start: ProcessAddress, end: ProcessAddress) -> Option<Self> {
        let (start, end) = (self.start.max(start), self.end.min(end));
        (start < end).then(|| Self { start, end, ..self.clone() })
    }

    pub fn is_anonymous(&self) -> bool {
        self.code.mapping.kind() == CodeKind::Anonymous
    }

    fn overlaps(&self, addresses: &Range<ProcessAddress>) -> bool {
        self.start < addresses.end && addresses.start < self.end
    }

    /// `present` is sorted.
    fn is_among(&self, present: &[CodeMapping]) -> bool {
        let from = &present[present.partition_point(|mapping| mapping.end <= self.start)..];
        let overlapping = &from[..from.partition_point(|mapping| mapping.start < self.end)];
        !overlapping.is_empty() && overlapping.iter().all(|mapping| mapping.agrees_with(&self.code.mapping))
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
    pub fn position(&self, address: ProcessAddress) -> Option<usize> {
        let position = self.0.partition_point(|region| region.end <= address);
        self.0.get(position).filter(|region| region.start <= address).map(|_| position)
    }

    #[inline]
    pub fn find(&self, address: ProcessAddress) -> Option<&Region> {
        self.position(address).map(|position| &self.0[position])
    }

    pub fn is_generated(&self, address: ProcessAddress) -> bool {
        self.find(address).is_some_and(|region| matches!(region.rules, Rules::FramePointers))
    }

    pub fn jitdump(&self) -> Option<CodeMapping> {
        self.0.iter().map(|region| &region.code.mapping).find(|mapping| mapping.is_jitdump()).cloned()
    }

    pub fn shared_code(&self) -> Option<Range<ProcessAddress>> {
        let shared = self.0.iter().filter(|region| region.is_anonymous() && region.code.mapping.inode != 0);
        shared.map(|region| region.start..region.end).reduce(|first, last| first.start..last.end)
    }

    pub fn all(&self) -> &[Region] {
        &self.0
    }

    pub fn all_mut(&mut self) -> &mut [Region] {
        &mut self.0
    }

    /// Adds a new mapping.
    pub fn overlay(&mut self, code: Code, time: Timestamp) -> Covered {
        // A JIT compiler changes the protection of its memory all the time, and it is all walked alike.
        let is_anonymous = |code: &Code| code.mapping.kind() == CodeKind::Anonymous;
        let adds_anonymous = is_anonymous(&code);
        self.insert(Rc::new(code), time, |old| adds_anonymous && is_anonymous(&old.code))
    }

    /// Adds the parts of a mapping where nothing is known yet.
    pub fn underlay(&mut self, code: Rc<Code>) {
        self.insert(code, Timestamp::default(), |_| true);
    }

    /// Takes out the regions that the sorted mappings of the `present` do not confirm.
    pub fn remove_absent(&mut self, present: &[CodeMapping]) -> Vec<Region> {
        self.0.extract_if(.., |region| !region.is_among(present)).collect()
    }

    /// The walks that BPF has made through these addresses so far are not to be trusted.
    pub fn unpublish(&mut self, addresses: &Range<ProcessAddress>) {
        self.0
            .iter_mut()
            .filter(|region| region.overlaps(addresses))
            .for_each(|region| region.published_in = None);
    }

    fn insert(&mut self, code: Rc<Code>, time: Timestamp, stays: impl Fn(&Region) -> bool) -> Covered {
        let (start, end) = (code.mapping.start, code.mapping.end);
        let mut new = Region {
            start,
            end,
            code,
            rules: Rules::Pending,
            published_in: None,
            unsteady_until: Timestamp::default(),
        };
        let first = self.0.partition_point(|region| region.end <= start);
        let touched = first..self.0.partition_point(|region| region.start < end).max(first);
        let (mut parts, mut filled_to, mut covered) = (Vec::new(), start, Covered::default());
        for old in &self.0[touched.clone()] {
            if stays(old) {
                parts.extend(new.part(filled_to, old.start));
                parts.push(old.clone());
                filled_to = old.end;
            } else {
                covered.published_code |= old.published_in.is_some();
                if !matches!(old.rules, Rules::Pending) || time < old.unsteady_until {
                    covered.code_that_ran = true;
                    new.unsteady_until = time + UNSTEADY_TIME;
                }
                parts.extend(old.part(old.start, start).into_iter().chain(old.part(end, old.end)));
            }
        }
        parts.extend(new.part(filled_to, end));
        parts.sort_by_key(|region| region.start);
        self.0.splice(touched, parts);
        covered
    }

    /// What BPF is given. A region that has not been needed yet is left out, and so misses.
    pub fn publish(
        &mut self,
        generation: Generation,
        now: Timestamp,
        claims: &Claims,
        follows_code: bool,
    ) -> Vec<Extent> {
        let mut extents = Vec::new();
        let is_known = |region: &&mut Region| {
            region.rules.target() != Target::Pending
                && region.unsteady_until <= now
                && !(claims.are_awaited && region.is_anonymous())
        };
        for region in self.0.iter_mut().filter(is_known) {
            region.published_in.get_or_insert(generation);
            if follows_code && claims.target(region, None) == Target::FramePointers {
                continue;
            }
            let mut reached = region.start;
            let mut add_until = |end: ProcessAddress, target: Option<Target>| {
                let end = end.min(region.end);
                if reached < end {
                    extents.extend(target.map(|it| it.over(reached.0, end.0, region.code.bias().0)));
                    reached = end;
                }
            };
            for claim in claims.ranges.iter().filter(|claim| region.overlaps(&claim.addresses)) {
                add_until(claim.addresses.start, Some(claims.target(region, None)));
                add_until(
                    claim.addresses.end,
                    (!region.is_anonymous()).then(|| claims.target(region, Some(claim))),
                );
            }
            add_until(region.end, Some(claims.target(region, None)));
        }
        // A runtime maps its range bit by bit, and no walk should have to be handed over for that.
        for Claim { addresses, layout } in &claims.ranges {
            let (target, mut reached) =
                (Target::Runtime { layout: *layout, is_generated: true }, addresses.start);
            let files = self.0.iter().filter(|region| region.overlaps(addresses) && !region.is_anonymous());
            for (start, end) in
                files.map(|file| (file.start, file.end)).chain([(addresses.end, addresses.end)])
            {
                extents.extend((reached < start).then(|| target.over(reached.0, start.0, 0)));
                reached = end;
            }
        }
        extents.sort_by_key(|extent| extent.start);
        extents
    }

    /// The parts of the regions that runtimes step, in order.
    pub fn claimed(&self, claims: &Claims) -> Vec<Extent> {
        let mut extents = Vec::<Extent>::new();
        for region in &self.0 {
            let within = claims.ranges.iter().filter(|claim| region.overlaps(&claim.addresses));
            let bounds = within.flat_map(|claim| [claim.addresses.start, claim.addresses.end]);
            let mut start = region.start;
            for end in bounds.chain([region.end]).map(|end| end.clamp(region.start, region.end)) {
                let target = claims.target(region, claims.at(start));
                let is_stepped = start < end && matches!(target, Target::Runtime { .. });
                extents.extend(is_stepped.then(|| target.over(start.0, end.0, 0)));
                start = end;
            }
        }
        extents
    }
}

#[cfg(test)]
mod tests {
    use profcol_abi::ExtentKind;

    use super::*;

    fn code(start: u64, end: u64, inode: u64) -> Rc<Code> {
        let mapping = CodeMapping {
            start: ProcessAddress(start),
            end: ProcessAddress(end),
            inode,
            ..Default::default()
        };
        Rc::new(Code::new(mapping, None, std::time::UNIX_EPOCH))
    }

    #[test]
    fn regions_agree_with_a_map_of_every_address() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut regions, mut owners) = (Regions::default(), [None; 40]);
            for inode in 1..10 {
                let start = random.u64(0..30);
                let (end, on_top) = (start + random.u64(1..10), random.bool());
                regions.insert(code(start, end, inode), Timestamp(0), |_| !on_top);
                for owner in &mut owners[start as usize..end as usize] {
                    *owner = if on_top { Some(inode) } else { owner.or(Some(inode)) };
                }
                let owner_of =
                    |address| regions.find(ProcessAddress(address)).map(|it| it.code.mapping.inode);
                assert_eq!((0..40).map(owner_of).collect::<Vec<_>>(), owners);
            }
        }
    }

    #[test]
    fn a_claim_cuts_the_regions_that_it_lies_in_and_covers_their_gaps() {
        let mut regions = Regions::default();
        [code(10, 40, 1), code(50, 60, 2)].into_iter().for_each(|code| regions.underlay(code));
        regions.all_mut().iter_mut().for_each(|region| region.rules = Rules::FramePointers);
        let claim = |start, end| Claim { addresses: ProcessAddress(start)..ProcessAddress(end), layout: 3 };
        let extents = regions.publish(
            Generation(1),
            Timestamp(0),
            &Claims { ranges: vec![claim(15, 20), claim(30, 55)], ..Claims::default() },
            false,
        );
        let shape =
            |it: &Extent| (it.start, it.end, it.kind == ExtentKind::Runtime as u32 && it.target as u8 == 3);
        assert_eq!(
            extents.iter().map(shape).collect::<Vec<_>>(),
            [
                (10, 15, false),
                (15, 20, true),
                (20, 30, false),
                (30, 40, true),
                (40, 50, true),
                (50, 55, true),
                (55, 60, false)
            ]
        );
    }
}
