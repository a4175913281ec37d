//! Fills the code cache with V8's functions and code.

use std::ops::Range;
use std::rc::Rc;

use super::abi::V8_BLOCK_BYTES;
use super::build::Build;
use super::code::{self, Code, Kind, NO_POSITION};
use super::function::{self, Key, Shared};
use super::heap::{Heap, Tagged};
use super::script::Script;
use super::wasm::Module;
use crate::cache::{self, CodeCache, Owner};
use crate::objects::Reader;
use crate::scopes::{Scopes, pack_lines};
use crate::{Function, Walked};

const KIND: &str = "v8js";
/// Code is cached in lists, each for so many addresses.
const AREA_BYTES: u64 = 32 << 10;
const BYTES_PER_CODE: usize = 192;

pub(super) enum Contents {
    /// Positions are lines.
    Optimized {
        outer: Key,
        functions: Box<[Rc<Function>]>,
        scopes: Scopes,
    },
    Wasm {
        outer: Rc<Function>,
        functions: Box<[Rc<Function>]>,
        scopes: Scopes,
    },
    /// Bytecode offsets, packed as lines are.
    Baseline(Box<[u8]>),
    Named(Rc<Function>),
    /// Only the frame tells whose it is.
    Other,
}

pub(super) struct KnownCode {
    pub addresses: Range<u64>,
    fingerprints: Box<[u16]>,
    pub contents: Contents,
}

/// Sorted, without overlaps.
struct Area(Vec<Rc<KnownCode>>);

/// A frame of generated code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub pc: u64,
    pub fingerprint: u16,
}

impl KnownCode {
    fn holds(&self, Place { pc, fingerprint }: Place) -> bool {
        let block = || (pc / V8_BLOCK_BYTES - self.addresses.start / V8_BLOCK_BYTES) as usize;
        self.addresses.contains(&pc) && self.fingerprints.get(block()) == Some(&fingerprint)
    }

    fn heap_bytes(&self) -> usize {
        let of_contents = match &self.contents {
            Contents::Optimized { functions, scopes, .. } => size_of_val(&**functions) + scopes.heap_bytes(),
            Contents::Wasm { outer, functions, scopes } => {
                let each =
                    functions.iter().chain([outer]).map(|function| BYTES_PER_CODE + function.name.len());
                each.sum::<usize>() + scopes.heap_bytes()
            }
            Contents::Baseline(offsets) => offsets.len(),
            Contents::Named(_) | Contents::Other => 0,
        };
        BYTES_PER_CODE + size_of_val(&*self.fingerprints) + of_contents
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wanted {
    Function(Key),
    /// With the address of an instance, for WebAssembly.
    Code {
        place: Place,
        instance: Option<u64>,
    },
}

enum Found {
    Function(Option<Shared>),
    Code(Option<Code>),
}

pub(super) struct Learner {
    build: Build,
    of_functions: Owner,
    of_areas: Owner,
    reader: Reader,
    pub unknown: Rc<Function>,
    /// It stands for any function without a script, whose native frame has a better name.
    pub builtin: Rc<Function>,
    pub stub: Rc<Function>,
    regexp: Rc<Function>,
}

impl Learner {
    pub fn new(build: Build) -> Self {
        let names = ["[unknown JavaScript code]", "(builtin)", "(stub)", "(regular expression)"];
        let [unknown, builtin, stub, regexp] = names.map(|name| Function::new(KIND, name, "".into(), 0));
        let (of_functions, of_areas, reader) = Default::default();
        Self { build, of_functions, of_areas, reader, unknown, builtin, stub, regexp }
    }

    pub fn function<'a>(
        &self,
        (address, check): Key,
        cache: &'a mut CodeCache,
    ) -> Option<&'a mut cache::Code> {
        cache.get(&self.of_functions, address, check)
    }

    pub fn code_at(&self, place: Place, cache: &mut CodeCache) -> Option<Rc<KnownCode>> {
        let Area(codes) = &*cache.table::<Area>(&self.of_areas, place.pc / AREA_BYTES, 0)?;
        codes
            .get(codes.partition_point(|code| code.addresses.end <= place.pc))
            .filter(|code| code.holds(place))
            .cloned()
    }

    /// Gives whether anything was read. What is gone is cached as unknown, so that it is not read again.
    pub fn learn(&mut self, walked: &Walked<'_>, mut wanted: Vec<Wanted>, cache: &mut CodeCache) -> bool {
        wanted.sort_unstable();
        wanted.dedup();
        let build = self.build;
        let answers = self.reader.read_each(walked, wanted, move |memory, wanted| {
            let heap = Heap { build: &build, memory };
            match *wanted {
                Wanted::Function(key) => {
                    Found::Function(function::read(heap, Tagged(key.0 + 1)).filter(|it| it.key == key))
                }
                Wanted::Code { place, instance: None } => Found::Code(code::read(heap, place.pc)),
                Wanted::Code { place, instance: Some(at) } => {
                    Found::Code(code::read_wasm(heap, Tagged(at + 1), place.pc))
                }
            }
        });
        let (mut scripts, of_function) = (Vec::new(), |it: &Shared| Some((it.script?, None)));
        for (_, found) in &answers {
            match found {
                Found::Function(function) => scripts.extend(function.iter().filter_map(of_function)),
                Found::Code(Some(Code { kind: Kind::Optimized { functions, .. }, .. })) => {
                    scripts.extend(functions.iter().filter_map(of_function));
                }
                Found::Code(Some(Code { kind: Kind::Wasm { module, .. }, .. })) => {
                    scripts.push((module.script, Some(*module)))
                }
                Found::Code(_) => {}
            }
        }
        self.learn_scripts(walked, scripts, cache);
        let has_read = !answers.is_empty();
        for answer in answers {
            match answer {
                (Wanted::Code { place, instance }, Found::Code(code)) => {
                    self.keep_code(place, code, instance.is_some(), cache)
                }
                (_, Found::Function(Some(shared))) => drop(self.keep_function(&shared, cache)),
                (Wanted::Function((address, check)), _) => {
                    cache.insert(&self.of_functions, address, check, self.unknown.clone(), Box::default());
                }
                (Wanted::Code { .. }, Found::Function(None)) => {}
            }
        }
        has_read
    }

    fn learn_scripts(
        &mut self,
        walked: &Walked<'_>,
        mut scripts: Vec<(Key, Option<Module>)>,
        cache: &mut CodeCache,
    ) {
        scripts.sort_unstable();
        scripts.dedup();
        scripts
            .retain(|((address, id), _)| cache.table::<Script>(&self.of_functions, *address, *id).is_none());
        let build = self.build;
        let answers = self.reader.read_each(walked, scripts, move |memory, ((address, id), module)| {
            let heap = Heap { build: &build, memory };
            let mut script = Script::read(heap, Tagged(*address), *id as i32).unwrap_or_default();
            script.wasm_names = module.and_then(|module| module.read_names(heap)).unwrap_or_default();
            script
        });
        for (((address, id), _), script) in answers {
            let bytes = script.heap_bytes();
            cache.insert_table(&self.of_functions, address, id, script, bytes);
        }
    }

    fn keep_function(&self, shared: &Shared, cache: &mut CodeCache) -> (Rc<Function>, Rc<Script>) {
        let script =
            shared.script.and_then(|(address, id)| cache.table::<Script>(&self.of_functions, address, id));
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

    fn keep_code(&self, place: Place, code: Option<Code>, is_wasm: bool, cache: &mut CodeCache) {
        let known = code.map(|Code { addresses, fingerprints, kind }| {
            let contents = match kind {
                Kind::Optimized { functions, mut scopes } => {
                    let kept: Vec<_> =
                        functions.iter().map(|shared| self.keep_function(shared, cache)).collect();
                    for scope in &mut scopes.scopes {
                        let (function, script) = &kept[scope.function as usize];
                        scope.position = match scope.position {
                            NO_POSITION => function.start_line,
                            offset => script.line_at(offset),
                        };
                    }
                    let outer = functions[0].key;
                    Contents::Optimized {
                        outer,
                        functions: kept.into_iter().map(|(it, _)| it).collect(),
                        scopes,
                    }
                }
                Kind::Baseline(offsets) => Contents::Baseline(pack_lines(offsets)),
                Kind::RegExp => Contents::Named(self.regexp.clone()),
                Kind::Wasm { index: None, .. } => Contents::Named(self.stub.clone()),
                Kind::Wasm {
                    module: Module { script: (address, id), .. },
                    index: Some(index),
                    mut scopes,
                } => {
                    let script = cache.table::<Script>(&self.of_functions, address, id).unwrap_or_default();
                    let mut function =
                        |index| Function::new(KIND, &script.wasm_name(index), cache.file(&script.file), 0);
                    let outer = function(index);
                    let numbered = scopes.scopes.iter_mut().zip(0..);
                    let functions = numbered
                        .map(|(scope, number)| function(std::mem::replace(&mut scope.function, number)));
                    Contents::Wasm { outer, functions: functions.collect(), scopes }
                }
                Kind::Other => Contents::Other,
            };
            KnownCode { addresses, fingerprints, contents }
        });
        let known = known.filter(|known| known.holds(place)).unwrap_or_else(|| {
            let block = place.pc / V8_BLOCK_BYTES * V8_BLOCK_BYTES;
            let fingerprints = Box::new([place.fingerprint]);
            let contents = if is_wasm { Contents::Named(self.unknown.clone()) } else { Contents::Other };
            KnownCode { addresses: block..block + V8_BLOCK_BYTES, fingerprints, contents }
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
