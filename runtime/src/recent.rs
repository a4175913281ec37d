//! The frames that recent raw frames have given. Most of a stack is calls that the last ones had too.

use std::rc::Rc;

use profcol_abi::RawFrame;

use crate::objects::mix;
use crate::{Frame, Function};

/// With their frames, they take about 100 KiB.
const SLOTS: usize = 1024;
/// A process that has had fewer frames is not worth that.
const FRAMES_BEFORE_USE: usize = 4 * SLOTS;
const MAX_INLINED: usize = 32;

#[derive(Clone, Default)]
struct Slot {
    key: (u64, u32, u32),
    frames: Box<[(Rc<Function>, u32)]>,
}

#[derive(Default)]
pub(crate) struct RecentCalls {
    slots: Vec<Slot>,
    frames_seen: usize,
}

fn place(raw: &RawFrame) -> (usize, (u64, u32, u32)) {
    (mix(raw.object, raw.position.into()) as usize % SLOTS, (raw.object, raw.position, raw.check))
}

impl RecentCalls {
    /// Gives false if it is not among them.
    #[inline]
    pub fn add_frames(&self, raw: &RawFrame, frames: &mut Vec<Frame>) -> bool {
        let ((slot, key), native) = (place(raw), raw.frame as usize);
        let Some(slot) = self.slots.get(slot).filter(|it| it.key == key && !it.frames.is_empty()) else {
            return false;
        };
        let frame = |(function, line): &(Rc<Function>, u32)| Frame {
            native,
            replaces: true,
            function: function.clone(),
            line: *line,
        };
        frames.extend(slot.frames.iter().map(frame));
        true
    }

    /// Interrupted places seldom repeat, and are left out.
    pub fn keep(&mut self, raw: &RawFrame, frames: &[Frame]) {
        self.frames_seen += 1;
        if raw.frame > 0 && self.frames_seen >= FRAMES_BEFORE_USE && frames.len() <= MAX_INLINED {
            let (slot, key) = place(raw);
            self.slots.resize(SLOTS, Slot::default());
            self.slots[slot] =
                Slot { key, frames: frames.iter().map(|it| (it.function.clone(), it.line)).collect() };
        }
    }
}
