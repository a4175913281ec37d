//! Turns the frames that BPF has stepped into functions and lines.

use std::borrow::Cow;
use std::rc::Rc;

use foldhash::HashMap;
use profcol_abi::RawFrame;

use super::abi::{V8_GENERATED, V8Noted, V8Object};
use super::build::Build;
use super::learn::{Contents, KnownCode, Learner, Place, Wanted};
use crate::cache::CodeCache;
use crate::scopes::find_line;
use crate::{Findings, Frame, Function, Walked};

/// What a sample's raw frames have given so far.
#[derive(Default)]
struct Pass {
    unnamed: Vec<Frame>,
    wanted: Vec<Wanted>,
    /// Its code has just been read, so that no other can have taken its place.
    is_second: bool,
}

/// For the frames that were stepped late, takes the functions that BPF noted at the time.
fn with_noted_functions<'a>(walked: &Walked<'_>, findings: Findings<'a>) -> Cow<'a, [RawFrame]> {
    let noted: &[V8Noted] =
        findings.section.and_then(|(_, words)| bytemuck::try_cast_slice(words).ok()).unwrap_or_default();
    if noted.is_empty() {
        return findings.raw_frames.into();
    }
    let by_frame: HashMap<_, _> = noted.iter().map(|noted| (noted.stack_pointer, noted)).collect();
    let corrected = |raw: &RawFrame| {
        let noted = walked.stack_pointers.get(raw.frame as usize + 1).and_then(|sp| by_frame.get(sp));
        noted.map_or(*raw, |noted| RawFrame {
            object: noted.shared | raw.object & V8_GENERATED,
            check: noted.check,
            ..*raw
        })
    };
    findings.raw_frames.iter().map(corrected).collect()
}

pub(super) struct Namer {
    pub build: Build,
    learner: Learner,
}

impl Namer {
    pub fn new(build: Build) -> Self {
        Self { build, learner: Learner::new(build) }
    }

    /// Adds the frames that it can name, and gives the others.
    pub fn name(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        cache: &mut CodeCache,
        frames: &mut Vec<Frame>,
    ) -> Vec<Frame> {
        let raw_frames = &with_noted_functions(walked, findings);
        let (first, mut pass) = (frames.len(), Pass::default());
        raw_frames.iter().for_each(|raw| self.add_frames(raw, walked, cache, frames, &mut pass));
        if self.learner.learn(walked, std::mem::take(&mut pass.wanted), cache) {
            frames.truncate(first);
            pass = Pass { is_second: true, ..Pass::default() };
            raw_frames.iter().for_each(|raw| self.add_frames(raw, walked, cache, frames, &mut pass));
        }
        pass.unnamed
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
        let frame = |function: &Rc<Function>, line| Frame {
            native,
            replaces: true,
            function: function.clone(),
            line,
        };
        let (is_generated, Learner { unknown, builtin, stub, .. }) =
            (raw.object & V8_GENERATED != 0, &self.learner);
        let is = |expected: V8Object| kind == expected as u8;
        // The frame counts from the tagged address of the bytecode's object.
        let mut offset = raw
            .position
            .wrapping_add(1)
            .checked_sub(self.build.bytecode_data.into())
            .filter(|_| !is_generated);
        if is_generated {
            let place = Place { pc: pc.0, fingerprint: raw.position as u16 };
            match self.learner.code_at(place, cache).as_deref() {
                Some(KnownCode {
                    addresses,
                    contents: Contents::Optimized { outer, functions, scopes },
                    ..
                }) if *outer == key || (pass.is_second && !is(V8Object::Function)) => {
                    let scopes = scopes.at((pc.0 - addresses.start) as u32);
                    return frames.extend(
                        scopes.map(|scope| frame(&functions[scope.function as usize], scope.position)),
                    );
                }
                Some(KnownCode {
                    addresses, contents: Contents::Wasm { outer, functions, scopes }, ..
                }) => {
                    let mut scopes =
                        scopes.at((pc.0 - addresses.start) as u32).filter(|_| native > 0).peekable();
                    frames.extend(scopes.peek().is_none().then(|| frame(outer, 0)));
                    return frames.extend(scopes.map(|scope| frame(&functions[scope.function as usize], 0)));
                }
                Some(KnownCode { contents: Contents::Named(function), .. }) if function.id != unknown.id => {
                    return frames.push(frame(function, 0));
                }
                Some(KnownCode { contents: Contents::Named(_), .. }) if is(V8Object::Wasm) => {}
                _ if is(V8Object::Wasm) => pass.wanted.push(Wanted::Code { place, instance: Some(key.0) }),
                Some(KnownCode { addresses, contents: Contents::Baseline(offsets), .. }) => {
                    offset = find_line(offsets, (pc.0 - addresses.start) as u32);
                }
                Some(KnownCode { contents: Contents::Other | Contents::Named(_), .. }) => {}
                _ => pass.wanted.push(Wanted::Code { place, instance: None }),
            }
        }
        // What WebAssembly calls outside its module is a wrapper.
        if is(V8Object::Stub) || (is(V8Object::Wasm) && raw.check == 1) {
            return frames.push(frame(stub, 0));
        }
        let has_function = !is(V8Object::Wasm) && key.0 != 0;
        let known = self.learner.function(key, cache).filter(|_| has_function);
        pass.wanted.extend((has_function && known.is_none()).then_some(Wanted::Function(key)));
        let mut named = known.map_or(frame(unknown, 0), |code| {
            let line = offset.and_then(|offset| find_line(&code.lines, offset));
            frame(&code.function, line.unwrap_or(code.function.start_line))
        });
        // An interrupted builtin may be running in the frame of its caller.
        if !is_generated && (native == 0 || is(V8Object::Likely)) {
            (named.native, named.replaces) = (native + 1, false);
        }
        if named.function.id == unknown.id {
            pass.unnamed.push(named);
        } else if is_generated || named.function.id != builtin.id {
            frames.push(named);
        }
    }
}
