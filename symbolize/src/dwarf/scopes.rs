//! One unit's functions and inlined calls, by address.

use std::cmp::Reverse;
use std::ops::Range;

use gimli::{Attribute, AttributeValue, Result};

use super::lines::Place;
use super::names::{Name, Names};
use super::paged::{Allowance, PagedReader};
use super::sections::{Unit, View};
use super::steps::Steps;

const NONE: u32 = u32::MAX;
const STEPS_PER_TIME_CHECK: usize = 1000;

pub(super) struct Scope {
    pub name: Option<Name>,
    /// Where it is inlined, and into which earlier scope.
    pub call: Place,
    caller: u32,
}

#[derive(Default)]
pub(super) struct Scopes {
    all: Box<[Scope]>,
    innermost: Steps<u32>,
}

fn for_each_range<'a>(
    view: &View<'a>,
    unit: &Unit<'a>,
    attributes: &[Attribute<PagedReader<'a>>],
    mut add: impl FnMut(Range<u64>) -> Result<()>,
) -> Result<()> {
    let (mut start, mut end, mut size) = (None, None, None);
    for attribute in attributes {
        match (attribute.name(), attribute.value()) {
            (gimli::DW_AT_low_pc, value) => start = view.attr_address(unit, value)?,
            (gimli::DW_AT_high_pc, AttributeValue::Udata(bytes)) => size = Some(bytes),
            (gimli::DW_AT_high_pc, value) => end = view.attr_address(unit, value)?,
            (gimli::DW_AT_ranges, value) => {
                let mut list = view.attr_ranges(unit, value)?;
                while let Some(range) = list.as_mut().map_or(Ok(None), |list| list.next())? {
                    add(range.begin..range.end)?;
                }
                return Ok(());
            }
            _ => {}
        }
    }
    start.and_then(|start| Some(start..end.or(start.checked_add(size.unwrap_or(0)))?)).map_or(Ok(()), add)
}

fn call_site(attributes: &[Attribute<PagedReader<'_>>]) -> Place {
    let number = |name| attributes.iter().find(|it| it.name() == name).and_then(Attribute::udata_value);
    Place::new(
        number(gimli::DW_AT_call_file).unwrap_or(u64::MAX),
        number(gimli::DW_AT_call_line).unwrap_or(0),
        number(gimli::DW_AT_call_column).unwrap_or(0),
    )
}

/// Where ranges overlap, the one that began last counts.
fn flattened(mut ranges: Vec<(Range<u64>, u32)>) -> Vec<(u64, u32)> {
    ranges.sort_unstable_by_key(|(range, scope)| (range.start, Reverse(range.end), *scope));
    let (mut open, mut flat) = (Vec::<(u64, u32)>::new(), Vec::<(u64, u32)>::new());
    let mut switch = |address, scope| {
        flat.pop_if(|(last, _)| *last == address);
        flat.push((address, scope));
    };
    for (range, scope) in ranges.into_iter().chain([(u64::MAX..u64::MAX, NONE)]) {
        while let Some((end, _)) = open.pop_if(|(end, _)| *end <= range.start) {
            while open.pop_if(|(outer_end, _)| *outer_end <= end).is_some() {}
            switch(end, open.last().map_or(NONE, |(_, scope)| *scope));
        }
        open.push((range.end, scope));
        switch(range.start, scope);
    }
    flat
}

impl Scopes {
    pub fn read<'a>(
        view: &View<'a>,
        unit: &Unit<'a>,
        names: &mut Names<'a, '_>,
        first_code: u64,
        scratch: &Allowance,
    ) -> Result<Self> {
        let (mut entries, mut attributes, mut steps) = (unit.entries_raw(None)?, Vec::new(), 0);
        // The scopes around the entry in hand, each with its depth. One without code is `NONE`.
        let (mut all, mut ranges, mut around) = (Vec::new(), Vec::new(), Vec::<(isize, u32)>::new());
        while !entries.is_empty() {
            let depth = entries.next_depth();
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            steps += 1 + abbreviation.attributes().len();
            if steps > STEPS_PER_TIME_CHECK {
                steps = scratch.check_time().map(|()| 0)?;
            }
            while around.pop_if(|(outer, _)| *outer >= depth).is_some() {}
            let is_function = abbreviation.tag() == gimli::DW_TAG_subprogram;
            if !is_function && abbreviation.tag() != gimli::DW_TAG_inlined_subroutine {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let caller = around.last().filter(|_| !is_function).map_or(NONE, |(_, scope)| *scope);
            let has_code = abbreviation
                .attributes()
                .iter()
                .any(|it| matches!(it.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges));
            let (known, scope) = (ranges.len(), all.len() as u32);
            if has_code && (is_function || caller != NONE) {
                entries.read_attributes(abbreviation.attributes(), &mut attributes)?;
                for_each_range(view, unit, &attributes, |range| {
                    ranges.extend((range.start >= first_code && !range.is_empty()).then_some((range, scope)));
                    scratch.spend(4 * size_of::<(Range<u64>, u32)>())
                })?;
            } else {
                entries.skip_attributes(abbreviation.attributes())?;
            }
            if ranges.len() > known {
                all.push(Scope { name: names.of(unit, &attributes)?, call: call_site(&attributes), caller });
            }
            around.push((depth, if ranges.len() > known { scope } else { NONE }));
        }
        Ok(Self { all: all.into(), innermost: Steps::new(flattened(ranges).into_iter()) })
    }

    /// Afterwards the offset of each name is its position among those that are given.
    pub fn take_names(&mut self, read: impl Fn(Name) -> Result<String>) -> Result<Vec<Box<str>>> {
        let (mut texts, mut positions) = (Vec::new(), foldhash::HashMap::default());
        for name in self.all.iter_mut().filter_map(|scope| scope.name.as_mut()) {
            let position = *positions.entry((name.section, name.offset)).or_insert(texts.len());
            if position == texts.len() {
                texts.push(read(*name)?.into());
            }
            name.offset = position as u32;
        }
        Ok(texts)
    }

    pub fn calls(&self) -> impl Iterator<Item = Place> {
        self.all.iter().map(|scope| scope.call)
    }

    /// Innermost first.
    pub fn at(&self, address: u64) -> impl Iterator<Item = &Scope> {
        let innermost = self.innermost.at(address).and_then(|scope| self.all.get(scope as usize));
        std::iter::successors(innermost, |scope| self.all.get(scope.caller as usize))
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.all) + self.innermost.heap_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_range_counts_and_gaps_have_none() {
        let flat = flattened(vec![(10..50, 0), (10..20, 1), (15..20, 2), (30..40, 1), (60..70, 3)]);
        assert_eq!(flat[..8], [(10, 1), (15, 2), (20, 0), (30, 1), (40, 0), (50, NONE), (60, 3), (70, NONE)]);
    }
}
