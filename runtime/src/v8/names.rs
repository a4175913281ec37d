//! Turns the frames that BPF has stepped into functions and lines.

use std::ops::Range;
use std::rc::Rc;

use profcol_abi::RawFrame;

use super::abi::{V8_BLOCK_BYTES, V8_GENERATED, V8Object};
use super::build::Build;
use super::code::{self, Code, Kind, NO_POSITION};
use super::function::{self, Key, Shared};
use super::heap::{Heap, Tagged};
use super::script::Script;
use crate::cache::{CodeCache, Owner};
use crate::objects::Reader;
use crate::scopes::{Scopes, find_line, pack_lines};
use crate::{Frame, Function, Walked};

const KIND: &str = "v8js";
/// Code is cached in lists, each for so many addresses.
const AREA_BYTES: u64 = 32 << 10;
const BYTES_PER_CODE: usize = 192;

enum Contents {
    /// Positions are lines.
    Optimized { outer: Key, functions: Box<[Rc<Function>]>, scopes: Scopes },
    RegExp,
    Other,
}

struct KnownCode {
    addresses: Range<u64>,
    fingerprints: Box<[u16]>,
    contents: Contents,
}

/// Sorted, without overlaps.
struct Area(Vec<Rc<KnownCode>>);

/// A frame of generated code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    pc: u64,
    fingerprint: u16,
}

impl KnownCode {
    fn holds(&self, Place { pc, fingerprint }: Place) -> bool {
        let block = || (pc / V8_BLOCK_BYTES - self.addresses.start / V8_BLOCK_BYTES) as usize;
        self.addresses.contains(&pc) && self.fingerprints.get(block()) == Some(&fingerprint)
    }

    fn heap_bytes(&self) -> usize {
        let of_contents = match &self.contents {
            Contents::Optimized { functions, scopes, .. } => size_of_val(&**functions) + scopes.heap_bytes(),
            Contents::RegExp | Contents::Other => 0,
        };
        BYTES_PER_CODE + size_of_val(&*self.fingerprints) + of_contents
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wanted {
    Function(Key),
    Code(Place),
}

enum Found {
    Function(Option<Shared>),
    Code(Option<Code>),
}

/// What a sample's raw frames have given so far.
#[derive(Default)]
struct Pass {
    unnamed: Vec<Frame>,
    wanted: Vec<Wanted>,
}

pub(super) struct Namer {
    pub build: Build,
    of_functions: Owner,
    of_areas: Owner,
    reader: Reader,
    unknown: Rc<Function>,
    /// It stands for any function without a script, whose native frame has a better name.
    builtin: Rc<Function>,
    regexp: Rc<Function>,
}

impl Namer {
    pub fn new(build: Build) -> Self {
        let [unknown, builtin, regexp] = ["[unknown JavaScript code]", "(builtin)", "(regular expression)"]
            .map(|name| Function::new(KIND, name, "".into(), 0));
        let (of_functions, of_areas, reader) = Default::default();
        Self { build, of_functions, of_areas, reader, unknown, builtin, regexp }
    }

    /// Adds the frames that it can name, and gives the others.
    pub fn name(
        &mut self,
        walked: &Walked<'_>,
        raw_frames: &[RawFrame],
        cache: &mut CodeCache,
        frames: &mut Vec<Frame>,
    ) -> Vec<Frame> {
        let (first, mut pass) = (frames.len(), Pass::default());
        raw_frames.iter().for_each(|raw| self.add_frames(raw, walked, cache, frames, &mut pass));
        if self.learn(walked, std::mem::take(&mut pass.wanted), cache) {
            frames.truncate(first);
            pass.unnamed.clear();
            raw_frames.iter().for_each(|raw| self.add_frames(raw, walked, cache, frames, &mut pass));
        }
        pass.unnamed
    }

    fn code_at(&self, place: Place, cache: &mut CodeCache) -> Option<Rc<KnownCode>> {
        let Area(codes) = &*cache.table::<Area>(&self.of_areas, place.pc / AREA_BYTES, 0)?;
        codes.get(codes.partition_point(|code| code.addresses.end <= place.pc)).filter(|code| code.holds(place)).cloned()
    }

    fn add_frames(
        &self,
        raw: &RawFrame,
        walked: &Walked<'_>,
        cache: &mut CodeCache,
        frames: &mut Vec<Frame>,
        pass: &mut Pass,
    ) {
        let (key, kind, native) = ((raw.object & !7, raw.check), raw.object as u8 & 3, raw.frame as usize);
        let Some(&pc) = walked.addresses.get(native) else { return };
        let frame = |function: &Rc<Function>, line| Frame { native, replaces: true, function: function.clone(), line };
        let is_generated = raw.object & V8_GENERATED != 0;
        if kind == V8Object::Marker as u8 && raw.check != 0 {
            match self.build.regexp_frame.is_some_and(|marker| raw.check == marker.into()) {
                true => frames.push(frame(&self.regexp, 0)),
                false => pass.unnamed.push(frame(&self.unknown, 0)),
            }
            return;
        }
        if is_generated {
            let place = Place { pc: pc.0, fingerprint: raw.position as u16 };
            match self.code_at(place, cache).as_deref() {
                Some(KnownCode { addresses, contents: Contents::Optimized { outer, functions, scopes }, .. })
                    if *outer == key || kind != V8Object::Function as u8 =>
                {
                    let scopes = scopes.at((pc.0 - addresses.start) as u32);
                    return frames.extend(scopes.map(|scope| frame(&functions[scope.function as usize], scope.position)));
                }
                Some(KnownCode { contents: Contents::RegExp, .. }) => return frames.push(frame(&self.regexp, 0)),
                Some(KnownCode { contents: Contents::Other, .. }) => {}
                _ => pass.wanted.push(Wanted::Code(place)),
            }
        }
        let known = cache.get(&self.of_functions, key.0, key.1);
        pass.wanted.extend(known.is_none().then_some(Wanted::Function(key)));
        let mut named = known.map_or(frame(&self.unknown, 0), |code| {
            // The frame counts from the tagged address of the bytecode's object.
            let offset = (raw.position + 1).checked_sub(self.build.bytecode_data.into()).filter(|_| !is_generated);
            let line = offset.and_then(|offset| find_line(&code.lines, offset));
            frame(&code.function, line.unwrap_or(code.function.start_line))
        });
        // An interrupted builtin may be running in the frame of its caller.
        if !is_generated && (native == 0 || kind == V8Object::Frameless as u8) {
            (named.native, named.replaces) = (native + 1, false);
        }
        if named.function.id == self.unknown.id {
            pass.unnamed.extend((is_generated || key.0 != 0).then_some(named));
        } else if is_generated || named.function.id != self.builtin.id {
            frames.push(named);
        }
    }

    /// Gives whether anything was read. What is gone is cached as unknown, so that it is not read again.
    fn learn(&mut self, walked: &Walked<'_>, mut wanted: Vec<Wanted>, cache: &mut CodeCache) -> bool {
        wanted.sort_unstable();
        wanted.dedup();
        let build = self.build;
        let answers = self.reader.read_each(walked, wanted, move |memory, wanted| {
            let heap = Heap { build: &build, memory };
            match *wanted {
                Wanted::Function(key) => Found::Function(function::read(heap, Tagged(key.0 + 1)).filter(|it| it.key == key)),
                Wanted::Code(place) => Found::Code(code::read(heap, place.pc)),
            }
        });
        let functions = answers.iter().flat_map(|(_, found)| match found {
            Found::Function(function) => function.as_slice(),
            Found::Code(Some(Code { kind: Kind::Optimized { functions, .. }, .. })) => functions,
            Found::Code(_) => &[],
        });
        self.learn_scripts(walked, functions.filter_map(|function| function.script).collect(), cache);
        let has_read = !answers.is_empty();
        for answer in answers {
            match answer {
                (Wanted::Code(place), Found::Code(code)) => self.keep_code(place, code, cache),
                (_, Found::Function(Some(shared))) => drop(self.keep_function(&shared, cache)),
                (Wanted::Function((address, check)), _) => {
                    cache.insert(&self.of_functions, address, check, self.unknown.clone(), Box::default());
                }
                (Wanted::Code(_), Found::Function(None)) => {}
            }
        }
        has_read
    }

    fn learn_scripts(&mut self, walked: &Walked<'_>, mut scripts: Vec<Key>, cache: &mut CodeCache) {
        scripts.sort_unstable();
        scripts.dedup();
        scripts.retain(|(address, id)| cache.table::<Script>(&self.of_functions, *address, *id).is_none());
        let build = self.build;
        let answers = self.reader.read_each(walked, scripts, move |memory, (address, id)| {
            Script::read(Heap { build: &build, memory }, Tagged(*address), *id as i32).unwrap_or_default()
        });
        for ((address, id), script) in answers {
            let bytes = script.heap_bytes();
            cache.insert_table(&self.of_functions, address, id, script, bytes);
        }
    }

    fn keep_function(&self, shared: &Shared, cache: &mut CodeCache) -> (Rc<Function>, Rc<Script>) {
        let script = shared.script.and_then(|(address, id)| cache.table::<Script>(&self.of_functions, address, id));
        let (script, (address, check)) = (script.unwrap_or_default(), shared.key);
        let name = shared.name.as_deref().unwrap_or("(anonymous)");
        let function = match cache.get(&self.of_functions, address, check) {
            Some(known) if known.function.id != self.unknown.id => known.function.clone(),
            _ if shared.script.is_none() => self.builtin.clone(),
            _ => Function::new(KIND, name, cache.file(&script.file), script.line_at(shared.start)),
        };
        let lines = shared.positions.iter().map(|[offset, position]| [*offset, script.line_at(*position)]);
        cache.insert(&self.of_functions, address, check, function.clone(), pack_lines(lines.collect()));
        (function, script)
    }

    fn keep_code(&self, place: Place, code: Option<Code>, cache: &mut CodeCache) {
        let known = code.map(|Code { addresses, fingerprints, kind }| {
            let contents = match kind {
                Kind::Optimized { functions, mut scopes } => {
                    let kept: Vec<_> = functions.iter().map(|shared| self.keep_function(shared, cache)).collect();
                    for scope in &mut scopes.scopes {
                        let (function, script) = &kept[scope.function as usize];
                        scope.position = match scope.position {
                            NO_POSITION => function.start_line,
                            offset => script.line_at(offset),
                        };
                    }
                    let outer = functions[0].key;
                    Contents::Optimized { outer, functions: kept.into_iter().map(|(it, _)| it).collect(), scopes }
                }
                Kind::RegExp => Contents::RegExp,
                Kind::Other => Contents::Other,
            };
            KnownCode { addresses, fingerprints, contents }
        });
        let known = known.filter(|known| known.holds(place)).unwrap_or_else(|| {
            let block = place.pc / V8_BLOCK_BYTES * V8_BLOCK_BYTES;
            let fingerprints = Box::new([place.fingerprint]);
            KnownCode { addresses: block..block + V8_BLOCK_BYTES, fingerprints, contents: Contents::Other }
        });
        let area = cache.table::<Area>(&self.of_areas, place.pc / AREA_BYTES, 0);
        let Range { start, end } = known.addresses;
        let is_apart = |old: &&Rc<KnownCode>| old.addresses.end <= start || end <= old.addresses.start;
        let mut codes: Vec<_> = area.iter().flat_map(|area| &area.0).filter(is_apart).cloned().collect();
        codes.insert(codes.partition_point(|old| old.addresses.end <= start), Rc::new(known));
        let bytes = codes.iter().map(|code| code.heap_bytes()).sum();
        cache.insert_table(&self.of_areas, place.pc / AREA_BYTES, 0, Area(codes), bytes);
    }
}
