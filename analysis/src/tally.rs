//! Selected samples, summed by their named stacks.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use profcol_model::{
    Dictionary, DictionaryBuilder, Frame, LocationIndex, Profiles, StringIndex, incomplete_reason,
    is_unnamed, keys,
};

use crate::calls::OncePerStack;
use crate::frames::{Folder, always_ends_alike, kind_of};
use crate::naming::file_standing_for;
use crate::{Frames, Naming, Selection};

/// The kinds in which a name means one function in the whole program.
const COMPILED: [&str; 6] = ["", keys::FRAME_NATIVE, keys::FRAME_GO, keys::FRAME_KERNEL, JVM, "dotnet"];
const JVM: &str = "jvm";
/// So many functions of one name, in scripts of one name, are compared with one that has moved.
const MAX_NAMESAKES: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    pub value: i64,
    pub samples: i64,
    /// Of the value, from sampling alone. It is 0 where the number of samples is not known.
    pub variance: f64,
}

impl Amount {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            value: self.value.saturating_add(other.value),
            samples: self.samples.saturating_add(other.samples),
            variance: self.variance + other.variance,
        }
    }
}

/// The subject's, and that of the base with which it is compared.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub values: [i64; 2],
    pub variances: [f64; 2],
}

impl Sum {
    pub(crate) fn add(&mut self, other: &Self) {
        for side in [0, 1] {
            self.values[side] = self.values[side].saturating_add(other.values[side]);
            self.variances[side] += other.variances[side];
        }
    }
}

/// A line in a function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub function: u32,
    pub file: StringIndex,
    pub line: i64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct FunctionWeight<'a> {
    pub name: &'a str,
    /// With the name it tells the function from all others. Only a script's function has one.
    pub home: &'a str,
    pub kind: &'a str,
    /// Its heaviest line.
    pub file: &'a str,
    pub line: i64,
    pub own: Sum,
    /// A recursive function counts once in a sample.
    pub total: Sum,
    /// Its own time, and that of the JDK's methods below it. Each run inlines those differently, and so moves time
    /// among them.
    pub(crate) with_jdk: Sum,
    /// The fewest frames above it.
    pub(crate) depth: usize,
}

#[derive(Default)]
pub struct Tally {
    strings: DictionaryBuilder,
    /// The name, home and kind.
    functions: Vec<[StringIndex; 3]>,
    function_ids: HashMap<[StringIndex; 2], u32>,
    pub(crate) sites: Vec<Site>,
    site_ids: HashMap<Site, u32>,
    /// Sites, from the leaf to the root.
    pub(crate) stacks: HashMap<Box<[u32]>, Sum>,
    /// The subject's and the base's.
    pub amounts: [Amount; 2],
    frames: Frames,
    /// Whether [`Frames::All`] would show more.
    pub has_folded: bool,
    /// Folded stacks say nothing else of a frame.
    goes_by_names: bool,
    /// The subject's scripts, and their functions by name and the last part of the path.
    scripts: HashSet<StringIndex>,
    namesakes: HashMap<[StringIndex; 2], Vec<u32>>,
    /// The subject's functions by name and source. One side's format may not say which frames are a script's.
    by_source: HashMap<[StringIndex; 2], u32>,
}

/// If no frame names its binary: how many functions name their source, and how many do not.
fn without_binaries(batches: &[Profiles]) -> Option<[usize; 2]> {
    let functions = || batches.iter().flat_map(|batch| batch.dictionary.functions.iter().skip(1));
    let count = |is_set| functions().filter(|function| function.filename.is_set() == is_set).count();
    batches.iter().all(|batch| batch.dictionary.mappings.len() == 1).then(|| [true, false].map(count))
}

impl Tally {
    pub fn of(batches: &[Profiles], selection: &Selection, frames: Frames) -> Self {
        Self { frames, ..Self::default() }.with(0, batches, selection)
    }

    /// Of the subject and the base. A function is the same on both, whatever format each came from.
    pub fn comparing(sides: [(&[Profiles], &Selection); 2], frames: Frames) -> Self {
        let counts = sides.map(|(batches, _)| without_binaries(batches));
        let goes_by_names = counts.iter().any(|it| matches!(it, Some([0, (1..)])));
        // Such a side's native frames cannot be told apart, so the other has to keep its own too.
        let frames =
            if counts.iter().any(|it| matches!(it, Some([_, (1..)]))) { Frames::All } else { frames };
        let mut tally = Self { frames, goes_by_names, ..Self::default() }.with(0, sides[0].0, sides[0].1);
        for (id, [name, home, _]) in (0..).zip(tally.functions.clone()).filter(|(_, it)| it[1].is_set()) {
            tally.scripts.insert(home);
            let last_part = tally.last_part(home);
            tally.namesakes.entry([name, last_part]).or_default().push(id);
        }
        let sourced = tally.sites.iter().filter(|site| site.file.is_set());
        tally.by_source =
            sourced.map(|it| ([tally.functions[it.function as usize][0], it.file], it.function)).collect();
        tally.with(1, sides[1].0, sides[1].1)
    }

    fn with(mut self, side: usize, batches: &[Profiles], selection: &Selection) -> Self {
        let mut stack = Vec::new();
        for batch in &*selection.summable(batches) {
            let mut by_stack: HashMap<_, Amount> = HashMap::default();
            selection.visit(batch, |row, amount| {
                self.amounts[side] = self.amounts[side].plus(amount);
                let sum = by_stack
                    .entry((
                        row.sample.stack,
                        row.source.root,
                        always_ends_alike(row.source.column.value_type.0),
                    ))
                    .or_default();
                *sum = sum.plus(amount);
            });
            let (dictionary, mut sites, mut folder) = (&*batch.dictionary, Vec::new(), Folder::default());
            let locations = if by_stack.is_empty() { 0 } else { dictionary.location_addresses.len() };
            let mut known: Vec<Option<Range<usize>>> = vec![None; locations];
            for ((index, root, ends_alike), amount) in by_stack.into_iter().filter(|(_, it)| it.value != 0) {
                let all = dictionary.stack(index);
                let shown =
                    if self.frames == Frames::All { all } else { folder.fold(dictionary, all, ends_alike) };
                self.has_folded |= shown.len() < all.len();
                stack.clear();
                for location in shown {
                    let range = known[location.position()]
                        .get_or_insert_with(|| self.name(dictionary, *location, &mut sites));
                    stack.extend_from_slice(&sites[range.clone()]);
                }
                for name in stack.is_empty().then_some("[no frames]").into_iter().chain(root) {
                    stack.push(self.site(&Frame { name: name.into(), file: "", line: 0 }, ""));
                }
                let mut sum = Sum::default();
                (sum.values[side], sum.variances[side]) = (amount.value, amount.variance);
                match self.stacks.get_mut(&*stack) {
                    Some(known) => known.add(&sum),
                    None => _ = self.stacks.insert(stack.as_slice().into(), sum),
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
        let (kind, start) = (kind_of(dictionary, location), sites.len());
        sites.extend(dictionary.frames_at(location).map(|frame| match file_standing_for(&frame) {
            Some(name) => {
                self.site(&Frame { name: name.into(), file: &frame.name, line: 0 }, keys::FRAME_NATIVE)
            }
            None => self.site(&frame, kind),
        }));
        start..sites.len()
    }

    fn last_part(&mut self, path: StringIndex) -> StringIndex {
        let part = self.string(path).rsplit('/').next().unwrap_or_default().to_owned();
        self.strings.string(&part)
    }

    /// Each release can have a directory of its own. Gives the subject's function whose path ends most alike.
    fn moved(&mut self, name: StringIndex, home: StringIndex) -> Option<u32> {
        (home.is_set() && !self.scripts.is_empty() && !self.scripts.contains(&home)).then_some(())?;
        let key = [name, self.last_part(home)];
        let likeness = |id: &u32| {
            let other = self.string(self.functions[*id as usize][1]);
            other.rsplit('/').zip(self.string(home).rsplit('/')).take_while(|(a, b)| a == b).count()
        };
        self.namesakes.get(&key)?.iter().take(MAX_NAMESAKES).copied().max_by_key(likeness)
    }

    fn site(&mut self, frame: &Frame<'_>, kind: &str) -> u32 {
        let (name, file) = (self.strings.string(&frame.name), self.strings.string(frame.file));
        // Scripts use one name in many files, and a compiled function can span several.
        let home = if self.goes_by_names || COMPILED.contains(&kind) { StringIndex::UNSET } else { file };
        let known = self.by_source.get(&[name, file]).or(self.function_ids.get(&[name, home]));
        let function = known.copied().unwrap_or_else(|| {
            let id = self.moved(name, home).unwrap_or_else(|| {
                self.functions.push([name, home, self.strings.string(kind)]);
                self.functions.len() as u32 - 1
            });
            *self.function_ids.entry([name, home]).or_insert(id)
        });
        let home = self.functions[function as usize][1];
        let site = Site { function, file: if home.is_set() { home } else { file }, line: frame.line };
        *self.site_ids.entry(site).or_insert_with(|| {
            self.sites.push(site);
            self.sites.len() as u32 - 1
        })
    }

    pub(crate) fn string(&self, index: StringIndex) -> &str {
        self.strings.dictionary().string(index)
    }

    pub fn sum(&self) -> Sum {
        Sum { values: self.amounts.map(|it| it.value), variances: self.amounts.map(|it| it.variance) }
    }

    /// A function's position here is its id.
    pub fn functions(&self) -> Vec<FunctionWeight<'_>> {
        let unweighed = self.functions.iter().map(|texts| {
            let [name, home, kind] = texts.map(|text| self.string(text));
            FunctionWeight { name, home, kind, depth: usize::MAX, ..FunctionWeight::default() }
        });
        let mut weights: Vec<_> = unweighed.collect();
        let (mut totals, mut by_site) =
            (vec![OncePerStack::default(); weights.len()], vec![0u64; self.sites.len()]);
        for (number, (stack, sum)) in (1..).zip(&self.stacks) {
            let functions = || stack.iter().map(|site| self.sites[*site as usize].function as usize);
            let owner =
                functions().find(|it| !weights[*it].is_of_the_jdk()).filter(|it| weights[*it].kind == JVM);
            owner.or(functions().next()).into_iter().for_each(|owner| weights[owner].with_jdk.add(sum));
            for (depth, site) in stack.iter().rev().enumerate() {
                let function = self.sites[*site as usize].function as usize;
                if depth + 1 == stack.len() {
                    weights[function].own.add(sum);
                }
                totals[function].add(number, sum);
                weights[function].depth = weights[function].depth.min(depth);
                let of_site = &mut by_site[*site as usize];
                *of_site = of_site.saturating_add(sum.values[0].unsigned_abs());
            }
        }
        let mut heaviest = vec![None; weights.len()];
        for (site, weight) in self.sites.iter().zip(by_site) {
            let function = site.function as usize;
            if Some((weight, site.line)) > heaviest[function] {
                heaviest[function] = Some((weight, site.line));
                (weights[function].file, weights[function].line) = (self.string(site.file), site.line);
            }
        }
        weights.iter_mut().zip(totals).for_each(|(weight, total)| weight.total = total.sum);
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
        for (stack, sum) in &self.stacks {
            stack
                .iter()
                .filter_map(|site| sites[*site as usize])
                .for_each(|is_named| naming.add(is_named, sum.values[0]));
        }
        naming
    }
}

impl FunctionWeight<'_> {
    pub(crate) fn is_of_the_jdk(&self) -> bool {
        ["java.", "jdk.", "sun."].iter().any(|package| self.name.starts_with(package))
    }

    /// For the frame that stands at the root of a stack that is cut.
    pub fn reason(&self) -> Option<&str> {
        incomplete_reason(self.name)
    }
}
