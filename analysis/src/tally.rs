//! Selected samples, summed by their named stacks.

use std::ops::Range;

use foldhash::HashMap;
use profcol_model::{
    Dictionary, DictionaryBuilder, Frame, LocationIndex, Profiles, StringIndex, incomplete_reason,
    is_unnamed, keys,
};

use crate::{Naming, Selection};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub value: i64,
    pub samples: i64,
}

impl Amount {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            value: self.value.saturating_add(other.value),
            samples: self.samples.saturating_add(other.samples),
        }
    }
}

/// The index into every pair of values.
#[derive(Clone, Copy)]
pub enum Side {
    Subject,
    /// What the subject is compared with.
    Base,
}

pub(crate) fn add_pair(sum: &mut [i64; 2], values: [i64; 2]) {
    *sum = [0, 1].map(|side| sum[side].saturating_add(values[side]));
}

/// Folded stacks have only the text `FILE+0xADDRESS` for such a frame.
fn file_of_unnamed<'a>(frame: &'a Frame<'_>) -> Option<&'a str> {
    let (file, address) = frame.name.rsplit_once("+0x")?;
    (frame.file.is_empty() && u64::from_str_radix(address, 16).is_ok()).then_some(file)
}

/// A line in a function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub function: u32,
    pub file: StringIndex,
    pub line: i64,
}

#[derive(Clone, Copy, Debug)]
pub struct FunctionWeight<'a> {
    pub name: &'a str,
    pub file: &'a str,
    pub kind: &'a str,
    pub own: [i64; 2],
    /// A recursive function counts once in a sample.
    pub total: [i64; 2],
}

#[derive(Default)]
pub struct Tally {
    strings: DictionaryBuilder,
    /// The name, file and kind.
    functions: Vec<[StringIndex; 3]>,
    function_ids: HashMap<[StringIndex; 2], u32>,
    pub(crate) sites: Vec<Site>,
    site_ids: HashMap<Site, u32>,
    /// Sites, from the leaf to the root.
    pub(crate) stacks: HashMap<Box<[u32]>, [i64; 2]>,
    pub amounts: [Amount; 2],
    hides_kernel: bool,
    /// Formats differ in what they say of a frame, and all have its name.
    goes_by_names: bool,
}

impl Tally {
    pub fn of(batches: &[Profiles], selection: &Selection) -> Self {
        Self::default().with(Side::Subject, batches, selection)
    }

    /// An empty one, in which a function is the same on both sides whatever format each came from.
    pub fn for_comparing(subject: &[Profiles], base: &[Profiles]) -> Self {
        let lacks_kinds = |Profiles { dictionary, .. }: &Profiles| {
            dictionary.functions.len() > 1
                && dictionary.attributes.iter().all(|it| dictionary.string(it.key) != keys::FRAME_TYPE)
        };
        Self { goes_by_names: subject.iter().chain(base).any(lacks_kinds), ..Self::default() }
    }

    /// For waits, which all end in the scheduler, so that the function that asked for one says more.
    pub fn without_kernel() -> Self {
        Self { hides_kernel: true, ..Self::default() }
    }

    pub fn with(mut self, side: Side, batches: &[Profiles], selection: &Selection) -> Self {
        let (side, mut stack) = (side as usize, Vec::new());
        for batch in &*selection.summable(batches) {
            let mut by_stack: HashMap<_, i64> = HashMap::default();
            selection.visit(batch, |row, amount| {
                self.amounts[side] = self.amounts[side].plus(amount);
                let sum = by_stack.entry((row.sample.stack, row.source.root)).or_default();
                *sum = sum.saturating_add(amount.value);
            });
            let (dictionary, mut sites) = (&*batch.dictionary, Vec::new());
            let locations = if by_stack.is_empty() { 0 } else { dictionary.location_addresses.len() };
            let mut known: Vec<Option<Range<usize>>> = vec![None; locations];
            for ((index, root), value) in by_stack.into_iter().filter(|(_, value)| *value != 0) {
                stack.clear();
                for location in dictionary.stack(index) {
                    let range = known[location.position()]
                        .get_or_insert_with(|| self.name(dictionary, *location, &mut sites));
                    stack.extend_from_slice(&sites[range.clone()]);
                }
                for name in stack.is_empty().then_some("[no frames]").into_iter().chain(root) {
                    stack.push(self.site(&Frame { name: name.into(), file: "", line: 0 }, ""));
                }
                let mut values = [0; 2];
                values[side] = value;
                match self.stacks.get_mut(&*stack) {
                    Some(sum) => add_pair(sum, values),
                    None => _ = self.stacks.insert(stack.as_slice().into(), values),
                }
            }
        }
        self
    }

    fn name(
        &mut self,
        dictionary: &Dictionary,
        location: LocationIndex,
        sites: &mut Vec<u32>,
    ) -> Range<usize> {
        let kind = dictionary.find(dictionary.location(location).attributes, keys::FRAME_TYPE);
        let (kind, start) = (kind.and_then(|kind| kind.as_str()).unwrap_or_default(), sites.len());
        if !(self.hides_kernel && kind == keys::FRAME_KERNEL) {
            let place = dictionary.location(location);
            let file = dictionary.string(dictionary.mapping(place.mapping).filename);
            sites.extend(dictionary.frames_at(location).map(|frame| {
                let unnamed_in = match place.lines {
                    [] => Some(file).filter(|file| !file.is_empty()),
                    _ => file_of_unnamed(&frame).filter(|_| self.goes_by_names),
                };
                if let Some(file) = unnamed_in {
                    // Each address would be a function of its own, so the file stands for them all.
                    let name =
                        format!("[{}]", file.rsplit('/').next().unwrap_or(file).trim_matches(['[', ']']))
                            .into();
                    return self.site(&Frame { name, file: &frame.name, line: 0 }, kind);
                }
                self.site(&frame, kind)
            }));
        }
        start..sites.len()
    }

    fn site(&mut self, frame: &Frame<'_>, kind: &str) -> u32 {
        let (name, file) = (self.strings.string(&frame.name), self.strings.string(frame.file));
        // Scripts use one name in many files, and a compiled function can span several.
        let is_script = !self.goes_by_names && ["cpython", "v8js"].contains(&kind);
        let function = *self
            .function_ids
            .entry([name, if is_script { file } else { StringIndex::UNSET }])
            .or_insert_with(|| {
                self.functions.push([name, file, self.strings.string(kind)]);
                self.functions.len() as u32 - 1
            });
        *self.site_ids.entry(Site { function, file, line: frame.line }).or_insert_with_key(|site| {
            self.sites.push(*site);
            self.sites.len() as u32 - 1
        })
    }

    pub(crate) fn string(&self, index: StringIndex) -> &str {
        self.strings.dictionary().string(index)
    }

    /// A function's position here is its id.
    pub fn functions(&self) -> Vec<FunctionWeight<'_>> {
        let unweighed = self.functions.iter().map(|texts| {
            let [name, file, kind] = texts.map(|text| self.string(text));
            FunctionWeight { name, file, kind, own: [0; 2], total: [0; 2] }
        });
        let (mut weights, mut last_seen_in): (Vec<_>, _) =
            (unweighed.collect(), vec![usize::MAX; self.functions.len()]);
        for (number, (stack, values)) in self.stacks.iter().enumerate() {
            for (depth, site) in stack.iter().enumerate() {
                let function = self.sites[*site as usize].function as usize;
                if depth == 0 {
                    add_pair(&mut weights[function].own, *values);
                }
                if std::mem::replace(&mut last_seen_in[function], number) != number {
                    add_pair(&mut weights[function].total, *values);
                }
            }
        }
        weights
    }

    /// Of the subject's frames, each weighted by its sample.
    pub fn naming(&self) -> Naming {
        let of_site = |site: &Site| {
            let name = self.string(self.functions[site.function as usize][0]);
            // Where a file stands for its frames, the address is in place of the source file.
            let is_named = !is_unnamed(name) && !is_unnamed(self.string(site.file));
            incomplete_reason(name).is_none().then_some(is_named)
        };
        let (sites, mut naming): (Vec<_>, _) = (self.sites.iter().map(of_site).collect(), Naming::default());
        for (stack, [value, _]) in &self.stacks {
            stack
                .iter()
                .filter_map(|site| sites[*site as usize])
                .for_each(|is_named| naming.add(is_named, *value));
        }
        naming
    }

    /// The callers of a function in the subject, heaviest first. Under recursion the innermost call counts.
    pub fn callers(&self, function: usize) -> Vec<(&str, i64)> {
        let mut sums: HashMap<&str, i64> = HashMap::default();
        for (stack, [value, _]) in &self.stacks {
            let functions = stack.iter().map(|site| self.sites[*site as usize].function as usize);
            if let Some(caller) =
                functions.skip_while(|each| *each != function).find(|each| *each != function)
            {
                let sum = sums.entry(self.string(self.functions[caller][0])).or_default();
                *sum = sum.saturating_add(*value);
            }
        }
        crate::breakdown::heaviest_first(sums)
    }
}

impl FunctionWeight<'_> {
    /// For the frame that stands at the root of a stack that is cut.
    pub fn reason(&self) -> Option<&str> {
        incomplete_reason(self.name)
    }
}
