//! Reads the functions that frames refer to, and remembers them.

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use profcol_abi::{ChainEntry, RawFrame};
use profcol_process::Memory;
use profcol_sys::Timestamp;

use crate::cache::{self, CodeCache, Owner};
use crate::objects::{Reader, mix};
use crate::{Findings, Frame, Function, Inspected, Resolved, Walked};

/// What could not be read may be there again, as PHP's functions are in the next request.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
const MAX_FAILURES: usize = 256;

#[derive(Default)]
pub(crate) struct Code {
    /// A frame without one is not shown.
    pub name: String,
    pub file: String,
    pub first_line: u32,
    pub lines: Box<[u8]>,
}

/// An entry without its position.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Key {
    pub object: u64,
    pub owner: u64,
    pub check: u32,
}

impl Key {
    fn of(ChainEntry { object, owner, check, .. }: ChainEntry) -> Self {
        Self { object, owner, check }
    }
}

pub(crate) trait Language: Clone + Send + 'static {
    /// The value of `profile.frame.type`.
    const KIND: &'static str;
    const UNKNOWN: &'static str;
    /// Whether [`Self::read`] never looks again to see that something is unchanged.
    const READS_ONCE: bool = false;

    /// Gives nothing unless the objects are still those of which BPF took the check.
    fn read(&self, memory: &dyn Memory, key: Key) -> Option<Code>;

    /// What the function is remembered by, beside its check.
    fn address(key: Key) -> u64 {
        mix(key.owner, key.object)
    }

    /// Adds what is not in the process's memory.
    fn complete(&self, _: &mut Code, _: &Inspected<'_>) {}

    /// By default the lines are a [`line_table`]. Without one, the position is the line.
    fn line(&self, code: &cache::Code, position: u32) -> u32 {
        if code.lines.is_empty() { position } else { line_in(code, position) }
    }
}

/// By the code's [`line_table`].
pub(crate) fn line_in(code: &cache::Code, position: u32) -> u32 {
    let (rows, split) = (code.lines.as_chunks::<8>().0, bytemuck::cast::<_, [u32; 2]>);
    let last = rows.partition_point(|row| split(*row)[0] <= position).checked_sub(1);
    last.map_or(code.function.start_line, |last| split(rows[last])[1])
}

/// From positions in rising order, each with the line that begins there.
pub(crate) fn line_table(rows: impl IntoIterator<Item = [u32; 2]>) -> Box<[u8]> {
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.dedup_by_key(|[_, line]| *line);
    rows.extend(rows.is_empty().then_some([0, 0]));
    bytemuck::cast_slice(&rows).into()
}

pub(crate) struct Namer<L> {
    pub language: L,
    owner: Owner,
    unknown: Rc<Function>,
    reader: Reader,
    /// When each may be tried again.
    failures: HashMap<Key, Timestamp>,
}

impl<L: Language> Namer<L> {
    pub fn new(language: L) -> Self {
        let unknown = Function::new(L::KIND, L::UNKNOWN, "".into(), 0);
        Self {
            language,
            owner: Owner::default(),
            unknown,
            reader: Reader::new(L::READS_ONCE),
            failures: HashMap::default(),
        }
    }

    fn learn(&mut self, walked: &Walked<'_>, mut missing: Vec<Key>, cache: &mut CodeCache) {
        missing.retain(|key| self.failures.get(key).is_none_or(|retry| *retry <= walked.time));
        missing.sort_unstable();
        missing.dedup();
        let language = self.language.clone();
        for (key, code) in
            self.reader.read_inherited(walked, missing, move |memory, key| language.read(memory, *key))
        {
            if let Some(mut code) = code {
                self.language.complete(&mut code, walked.process);
                let Code { name, file, first_line, lines } = code;
                let function = Function::new(L::KIND, &name, cache.file(&file), first_line);
                cache.insert(&self.owner, L::address(key), key.check, function, lines);
                continue;
            }
            if self.failures.len() >= MAX_FAILURES {
                self.failures.clear();
            }
            self.failures.insert(key, walked.time + RETRY_INTERVAL);
        }
    }

    fn frame(&self, entry: ChainEntry, native: usize, cache: &mut CodeCache) -> Option<Frame> {
        let key = Key::of(entry);
        let code = cache.get(&self.owner, L::address(key), key.check)?;
        let line = code.line_at(entry.position, |code| self.language.line(code, entry.position));
        Some(Frame { native, replaces: false, function: code.function.clone(), line })
    }

    /// For what a stepper has noted.
    pub fn add_raw(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        cache: &mut CodeCache,
        into: &mut Resolved,
    ) {
        let place = |&RawFrame { object, position, check, frame, .. }| {
            (ChainEntry { object, owner: 0, position, check }, frame as usize)
        };
        self.add(walked, &findings.raw_frames.iter().map(place).collect::<Vec<_>>(), cache, into);
    }

    /// Each entry comes with the native frame that runs it.
    pub fn add(
        &mut self,
        walked: &Walked<'_>,
        placed: &[(ChainEntry, usize)],
        cache: &mut CodeCache,
        into: &mut Resolved,
    ) {
        let (first, mut missing) = (into.frames.len(), Vec::new());
        into.frames.extend(placed.iter().map(|&(entry, native)| {
            self.frame(entry, native, cache).unwrap_or_else(|| {
                missing.push(Key::of(entry));
                Frame { native, replaces: false, function: self.unknown.clone(), line: 0 }
            })
        }));
        if !missing.is_empty() {
            self.learn(walked, missing, cache);
            for (frame, &(entry, native)) in into.frames[first..].iter_mut().zip(placed) {
                match self.frame(entry, native, cache) {
                    Some(known) => *frame = known,
                    None => into.unnamed += 1,
                }
            }
        }
        into.frames.extract_if(first.., |frame| frame.function.name.is_empty()).for_each(drop);
    }
}
