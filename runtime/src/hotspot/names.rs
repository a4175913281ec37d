//! Turns the frames that BPF has stepped into methods and lines.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use profcol_abi::RawFrame;
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::abi::HotspotObject;
use super::allocations;
use super::compiled::{self, Compiled};
use super::method::{self, Method};
use super::stubs::{self, Stubs};
use super::vm::Vm;
use crate::cache::{CodeCache, Owner};
use crate::objects::Reader;
use crate::recent::RecentCalls;
use crate::scopes::{Scopes, find_line, pack_lines};
use crate::{Frame, Function, Resolved, Walked};

const KIND: &str = "jvm";
const BYTES_PER_STUB: usize = 160;
/// An `nmethod` is read first, and then its methods.
const ROUNDS: usize = 2;

/// An address with its check.
type Key = (u64, u32);

struct Nmethod {
    scopes: Scopes,
    /// Each with its check, once it has been read.
    methods: Box<[(u64, Cell<Option<u32>>)]>,
}

struct Blob(Vec<(Range<u32>, Rc<Function>)>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wanted {
    Nmethod(Key),
    Blob(Key),
    Method(Key),
    /// Its address is good for as long as the `nmethod` that lists it is there.
    Listed {
        method: u64,
        nmethod: Key,
        position: usize,
    },
}

enum Found {
    Nmethod(Compiled),
    Blob(Stubs),
    Method(Method),
}

fn read(vm: &Vm, memory: &dyn Memory, wanted: Wanted) -> Option<Found> {
    let method_at = |address| method::read(vm, memory, ProcessAddress(address));
    match wanted {
        Wanted::Nmethod((at, id)) => compiled::read(vm, memory, ProcessAddress(at), id).map(Found::Nmethod),
        Wanted::Blob((at, check)) => stubs::read(vm, memory, ProcessAddress(at), check).map(Found::Blob),
        Wanted::Method((at, check)) => {
            method_at(at).filter(|it| it.checks.contains(&check)).map(Found::Method)
        }
        Wanted::Listed { method, nmethod: (at, id), .. } => method_at(method)
            .filter(|_| compiled::is_in_place(vm, memory, ProcessAddress(at), id))
            .map(Found::Method),
    }
}

pub(super) struct Namer {
    pub vm: Vm,
    owner: Owner,
    reader: Reader,
    recent: RecentCalls,
    unknown: Rc<Function>,
    interpreter: Rc<Function>,
    unmounted: Rc<Function>,
}

impl Namer {
    pub fn new(vm: Vm) -> Self {
        let [unknown, interpreter, unmounted] = ["[unknown Java code]", "Interpreter", "[unmounted frames]"]
            .map(|name| Function::new(KIND, name, "".into(), 0));
        Self {
            vm,
            owner: Owner::default(),
            reader: Reader::default(),
            recent: RecentCalls::default(),
            unknown,
            interpreter,
            unmounted,
        }
    }

    /// Stands for the allocation of an object. A class can be unloaded, so its name is read again each second.
    pub fn class_frame(
        &mut self,
        walked: &Walked<'_>,
        class: ProcessAddress,
        cache: &mut CodeCache,
    ) -> Frame {
        let (second, vm) = (walked.time.0 / 1_000_000_000, self.vm);
        let known = cache.table::<(u64, Rc<Function>)>(&self.owner, class.0, 0);
        let function = match &known {
            Some(known) if known.0 == second => known.1.clone(),
            _ => {
                let read = move |memory: &dyn Memory, class: &_| method::read_class_name(&vm, memory, *class);
                let name = self.reader.read_each(walked, vec![class], read).pop().and_then(|(_, name)| name);
                let named =
                    name.map(|name| Function::new(KIND, &allocations::class_name(&name), "".into(), 0));
                let function = named.or(known.map(|known| known.1.clone())).unwrap_or(self.unknown.clone());
                cache.insert_table(&self.owner, class.0, 0, (second, function.clone()), function.name.len());
                function
            }
        };
        Frame { native: 0, replaces: false, function, line: 0 }
    }

    pub fn name(
        &mut self,
        walked: &Walked<'_>,
        raw_frames: &[RawFrame],
        cache: &mut CodeCache,
        into: &mut Resolved,
    ) {
        let first = into.frames.len();
        into.frames.reserve(2 * raw_frames.len());
        for round in 0..=ROUNDS {
            let mut wanted = Vec::new();
            into.frames.truncate(first);
            for raw in raw_frames {
                if !self.recent.add_frames(raw, &mut into.frames) {
                    let (start, missing) = (into.frames.len(), wanted.len());
                    self.add_frames(raw, cache, &mut into.frames, &mut wanted);
                    if wanted.len() == missing {
                        self.recent.keep(raw, &into.frames[start..]);
                    }
                }
            }
            if round == ROUNDS || !self.learn(walked, wanted, cache) {
                break;
            }
        }
        into.unnamed +=
            into.frames[first..].iter().filter(|frame| frame.function.id == self.unknown.id).count();
    }

    fn method(&self, (method, check): Key, index: u32, cache: &mut CodeCache) -> Option<(Rc<Function>, u32)> {
        let code = cache.get(&self.owner, method, check)?;
        Some((code.function.clone(), find_line(&code.lines, index).unwrap_or(0)))
    }

    fn add_frames(
        &self,
        raw: &RawFrame,
        cache: &mut CodeCache,
        frames: &mut Vec<Frame>,
        wanted: &mut Vec<Wanted>,
    ) {
        let (key @ (address, check), kind) = ((raw.object & !7, raw.check), raw.object as u8 & 7);
        let mut add = |named: Result<(Rc<Function>, u32), Wanted>| {
            let (function, line) = named.unwrap_or_else(|missing| {
                wanted.push(missing);
                (self.unknown.clone(), 0)
            });
            frames.push(Frame { native: raw.frame as usize, replaces: true, function, line });
        };
        if kind == HotspotObject::Unmounted as u8 {
            add(Ok((self.unmounted.clone(), 0)));
        } else if kind == HotspotObject::Interpreted as u8 && address == 0 {
            add(Ok((self.interpreter.clone(), 0)));
        } else if kind == HotspotObject::Interpreted as u8 {
            add(self.method(key, raw.position, cache).ok_or(Wanted::Method(key)));
        } else if kind == HotspotObject::Stub as u8 {
            let stub = cache.table::<Blob>(&self.owner, address, check).map(|blob| {
                let stub = blob.0.iter().find(|(offsets, _)| offsets.contains(&raw.position));
                (stub.map_or(&self.unknown, |(_, function)| function).clone(), 0)
            });
            add(stub.ok_or(Wanted::Blob(key)));
        } else if let Some(nmethod) = cache.table::<Nmethod>(&self.owner, address, check) {
            let mut add_listed = |position: usize, index| {
                add(nmethod.methods.get(position).map_or(Ok((self.unknown.clone(), 0)), |(method, check)| {
                    let named = check.get().and_then(|check| self.method((*method, check), index, cache));
                    named.ok_or(Wanted::Listed { method: *method, nmethod: key, position })
                }))
            };
            let mut scopes =
                nmethod.scopes.at(raw.position).filter(|_| kind != HotspotObject::Entered as u8).peekable();
            if scopes.peek().is_none() {
                add_listed(0, 0);
            }
            scopes.for_each(|scope| add_listed(scope.function as usize, scope.position));
        } else {
            add(Err(Wanted::Nmethod(key)));
        }
    }

    /// Gives whether anything was read. What is gone is cached as unknown, so that it is not read again.
    fn learn(&mut self, walked: &Walked<'_>, mut wanted: Vec<Wanted>, cache: &mut CodeCache) -> bool {
        wanted.sort_unstable();
        wanted.dedup();
        let vm = self.vm;
        let answers = self.reader.read_each(walked, wanted, move |memory, wanted| read(&vm, memory, *wanted));
        let has_read = !answers.is_empty();
        for (wanted, found) in answers {
            match (wanted, found) {
                (Wanted::Nmethod((address, id)), found) => {
                    let Compiled { scopes, methods } = match found {
                        Some(Found::Nmethod(compiled)) => compiled,
                        _ => Compiled { scopes: Scopes::default(), methods: Vec::new() },
                    };
                    let methods: Box<[_]> =
                        methods.iter().map(|method| (method.0, Cell::new(None))).collect();
                    let bytes = scopes.heap_bytes() + size_of_val(&*methods);
                    cache.insert_table(&self.owner, address, id, Nmethod { scopes, methods }, bytes);
                }
                (Wanted::Blob((address, check)), found) => {
                    let stubs = if let Some(Found::Blob(stubs)) = found { stubs } else { Stubs::new() };
                    let named =
                        |(offsets, name): (_, String)| (offsets, Function::new(KIND, &name, "".into(), 0));
                    let bytes = BYTES_PER_STUB * stubs.len();
                    cache.insert_table(
                        &self.owner,
                        address,
                        check,
                        Blob(stubs.into_iter().map(named).collect()),
                        bytes,
                    );
                }
                (Wanted::Method((address, check)), found) => self.keep_method(address, check, found, cache),
                (Wanted::Listed { method, nmethod: (address, id), position }, found) => {
                    let check = if let Some(Found::Method(found)) = &found { found.checks[0] } else { 0 };
                    self.keep_method(method, check, found, cache);
                    if let Some(nmethod) = cache.table::<Nmethod>(&self.owner, address, id) {
                        nmethod.methods[position].1.set(Some(check));
                    }
                }
            }
        }
        has_read
    }

    fn keep_method(&self, address: u64, check: u32, found: Option<Found>, cache: &mut CodeCache) {
        let Some(Found::Method(Method { name, file, lines, .. })) = found else {
            return cache.insert(&self.owner, address, check, self.unknown.clone(), Box::default());
        };
        if cache.get(&self.owner, address, check).is_none() {
            let first_line = lines.iter().map(|[_, line]| *line).min().unwrap_or(0);
            let function = Function::new(KIND, &name, cache.file(&file), first_line);
            cache.insert(&self.owner, address, check, function, pack_lines(lines));
        }
    }
}
