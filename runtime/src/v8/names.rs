//! Turns the frames that BPF has stepped into functions and lines.

use std::rc::Rc;

use profcol_abi::RawFrame;

use super::abi::{V8_GENERATED, V8Object};
use super::build::Build;
use super::learn::{Contents, KnownCode, Learner, Place, Wanted};
use crate::cache::CodeCache;
use crate::scopes::find_line;
use crate::{Frame, Function, Walked};

/// What a sample's raw frames have given so far.
#[derive(Default)]
struct Pass {
    unnamed: Vec<Frame>,
    wanted: Vec<Wanted>,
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
        raw_frames: &[RawFrame],
        cache: &mut CodeCache,
        frames: &mut Vec<Frame>,
    ) -> Vec<Frame> {
        let (first, mut pass) = (frames.len(), Pass::default());
        raw_frames.iter().for_each(|raw| self.add_frames(raw, walked, cache, frames, &mut pass));
        if self.learner.learn(walked, std::mem::take(&mut pass.wanted), cache) {
            frames.truncate(first);
            pass.unnamed.clear();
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
        let frame = |function: &Rc<Function>, line| Frame { native, replaces: true, function: function.clone(), line };
        let (is_generated, Learner { unknown, builtin, stub, .. }) = (raw.object & V8_GENERATED != 0, &self.learner);
        let is = |expected: V8Object| kind == expected as u8;
        if is_generated {
            let place = Place { pc: pc.0, fingerprint: raw.position as u16 };
            match self.learner.code_at(place, cache).as_deref() {
                Some(KnownCode { addresses, contents: Contents::Optimized { outer, functions, scopes }, .. })
                    if *outer == key || !is(V8Object::Function) =>
                {
                    let scopes = scopes.at((pc.0 - addresses.start) as u32);
                    return frames.extend(scopes.map(|scope| frame(&functions[scope.function as usize], scope.position)));
                }
                Some(KnownCode { contents: Contents::Named(function), .. }) if function.id != unknown.id => {
                    return frames.push(frame(function, 0));
                }
                Some(KnownCode { contents: Contents::Named(_), .. }) if is(V8Object::Wasm) => {}
                _ if is(V8Object::Wasm) => pass.wanted.push(Wanted::Code { place, instance: Some(key.0) }),
                Some(KnownCode { contents: Contents::Other | Contents::Named(_), .. }) => {}
                _ => pass.wanted.push(Wanted::Code { place, instance: None }),
            }
        }
        if is(V8Object::Stub) {
            return frames.push(frame(stub, 0));
        }
        let has_function = !is(V8Object::Wasm) && key.0 != 0;
        let known = self.learner.function(key, cache).filter(|_| has_function);
        pass.wanted.extend((has_function && known.is_none()).then_some(Wanted::Function(key)));
        let mut named = known.map_or(frame(unknown, 0), |code| {
            // The frame counts from the tagged address of the bytecode's object.
            let offset = raw.position.wrapping_add(1).checked_sub(self.build.bytecode_data.into());
            let line = offset.filter(|_| !is_generated).and_then(|offset| find_line(&code.lines, offset));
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
