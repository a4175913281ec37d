//! Picks a goroutine's span among those that words of its stack lead to.
//!
//! Only a word counts that Go's collector would follow: one that the compiler lists as live at its frame's call,
//! or that lies in an object on the stack to which such a word points.

use std::ops::Range;
use std::rc::Rc;

use profcol_executable::GoLiveness;

use super::abi::{GO_THROUGH_CONTEXT, GoOpenSpan, GoPointer};

/// It covers the function and the link of a deferred call, in each version.
const DEFER_BYTES: u32 = 48;
const FUNCTION_IN_DEFER: u32 = 24;
/// How many pointers may lie between a live word and a span.
const MAX_HOPS: usize = 4;
const MAX_SLOTS_PER_HOP: usize = 16;
/// Of spans, and of deferred calls. The innermost count.
const MAX_SLOTS: usize = 128;

/// How a frame holds a span, from the least telling on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Hold {
    InObject,
    InVariable,
    /// For a deferred call, or in a context. The goroutine works for it, and does not merely know of it.
    Working,
}

struct Held {
    span: GoOpenSpan,
    hold: Hold,
    /// The outermost frame that holds it, which is where work for it began.
    frame: usize,
}

/// Places are distances below the upper end of the stack, so a caller has smaller ones.
pub(super) struct Stack<'a> {
    pointers: Vec<GoPointer>,
    spans: Vec<(u32, GoOpenSpan)>,
    /// Of each frame's stack pointer. Those of frames on other stacks are anything.
    frames: Vec<u32>,
    deferred: Vec<u32>,
    liveness: &'a mut dyn FnMut(usize) -> Option<Rc<GoLiveness>>,
}

impl<'a> Stack<'a> {
    pub fn new(
        section: &[u64],
        stack_pointers: &[u32],
        liveness: &'a mut dyn FnMut(usize) -> Option<Rc<GoLiveness>>,
    ) -> Option<Self> {
        let (first, mut words) = section.split_first()?;
        let GoPointer { slot: high, target: last_deferred } = bytemuck::cast(*first);
        let (mut pointers, mut spans) = (Vec::with_capacity(words.len()), Vec::new());
        while let Some(word) = words.split_off_first() {
            match bytemuck::cast(*word) {
                GoPointer { slot, target: 0 } => {
                    let span: [u64; 4] = words.split_off(..4)?.try_into().ok()?;
                    spans.push((slot, bytemuck::cast(span)));
                }
                pointer => pointers.push(pointer),
            }
        }
        let frames = stack_pointers.iter().map(|pointer| high.wrapping_sub(*pointer)).collect();
        spans.truncate(MAX_SLOTS);
        Some(Self { deferred: Self::deferred(&pointers, last_deferred), pointers, spans, frames, liveness })
    }

    fn frame_holding(&self, place: u32) -> Option<usize> {
        let holds =
            |bounds: &[u32]| bounds[1] < place && place <= bounds[0] && bounds[0] - bounds[1] < 1 << 30;
        self.frames.windows(2).position(holds)
    }

    /// The frame for which the slot is live itself, with whether for a deferred call, and the places of the object on
    /// the stack that it is in. A frame also describes its arguments, which lie in its caller's.
    fn examine(&mut self, slot: u32) -> (Option<(usize, bool)>, Option<Range<u32>>) {
        let Some(frame) = self.frame_holding(slot) else { return (None, None) };
        let (mut user, mut object) = (self.deferred.contains(&slot).then_some((frame, true)), None);
        for frame in frame.saturating_sub(1)..=frame {
            let Some(liveness) = (self.liveness)(frame) else { continue };
            let arguments = self.frames[frame + 1];
            let offset = arguments.wrapping_sub(slot) as i32;
            user = user
                .or(liveness.live.contains(&offset).then(|| (frame, liveness.deferring.contains(&offset))));
            let place = |offset: i32| arguments.wrapping_sub(offset as u32).wrapping_add(1);
            let holding = liveness.objects.iter().find(|object| object.contains(&offset));
            object = object.or(holding.map(|object| place(object.end)..place(object.start)));
        }
        (user, object)
    }

    /// The slots with the functions of the deferred calls whose records are on the stack.
    fn deferred(pointers: &[GoPointer], last: u32) -> Vec<u32> {
        let earlier = |record: &u32| {
            let links = record.saturating_sub(DEFER_BYTES) + 1..record.saturating_sub(FUNCTION_IN_DEFER);
            pointers.iter().filter(|it| links.contains(&it.slot)).max_by_key(|it| it.slot).map(|it| it.target)
        };
        let records = std::iter::successors(Some(last), earlier).take(MAX_SLOTS);
        records.filter_map(|record| record.checked_sub(FUNCTION_IN_DEFER)).collect()
    }

    /// The frame that keeps a slot live, and how.
    fn holder(&mut self, slot: u32) -> Option<(usize, Hold)> {
        let (mut slots, mut seen) = (vec![slot], Vec::new());
        for hops in 0..MAX_HOPS {
            for slot in std::mem::take(&mut slots).into_iter().take(MAX_SLOTS_PER_HOP) {
                match self.examine(slot) {
                    (Some((frame, _)), _) if hops == 0 => return Some((frame, Hold::InVariable)),
                    (Some((frame, is_deferring)), _) => {
                        return Some((frame, if is_deferring { Hold::Working } else { Hold::InObject }));
                    }
                    (_, Some(object)) if !seen.contains(&object) => {
                        slots.extend(
                            self.pointers.iter().filter(|it| object.contains(&it.target)).map(|it| it.slot),
                        );
                        seen.push(object);
                    }
                    _ => {}
                }
            }
        }
        None
    }

    fn held_spans(&mut self) -> Vec<Held> {
        let mut all = Vec::<Held>::new();
        for (slot, span) in std::mem::take(&mut self.spans) {
            let Some((frame, hold)) = self.holder(slot & !GO_THROUGH_CONTEXT) else { continue };
            let hold = if slot & GO_THROUGH_CONTEXT != 0 { Hold::Working } else { hold };
            match all.iter_mut().find(|known| known.span == span) {
                Some(known) => (known.hold, known.frame) = (known.hold.max(hold), known.frame.max(frame)),
                None => all.push(Held { span, hold, frame }),
            }
        }
        all
    }

    /// Of the spans without an open child here, the one whose work began innermost. There is none if that is in
    /// doubt: two began in one frame, or the goroutine may only be keeping it for another.
    pub fn active_span(mut self) -> Option<GoOpenSpan> {
        let all = self.held_spans();
        let leaves =
            || all.iter().filter(|held| all.iter().all(|other| other.span.parent_id != held.span.ids[2]));
        let innermost = leaves().min_by_key(|held| held.frame)?;
        let parent = |held: &&Held| all.iter().find(|other| other.span.ids[2] == held.span.parent_id);
        let line: Vec<_> = std::iter::successors(Some(innermost), parent).take(all.len()).collect();
        let is_own = line.iter().any(|held| held.hold == Hold::Working)
            || (line.len() == all.len() && line.iter().all(|held| held.hold == Hold::InVariable));
        (is_own && leaves().filter(|held| held.frame == innermost.frame).count() == 1)
            .then_some(innermost.span)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three frames of 100 bytes. The two inner ones have live words 24 and 72 bytes below their arguments, of which
    /// the first can defer, and an object from 64 to 40. Spans are a slot, an id and a parent's id.
    fn active(spans: &[[u32; 3]], pointers: &[[u32; 2]], deferred: u32) -> Option<u64> {
        let mut section: Vec<u64> = vec![bytemuck::cast([1000, deferred])];
        section.extend(pointers.iter().map(|pointer| bytemuck::cast::<_, u64>(*pointer)));
        section
            .extend(spans.iter().flat_map(|[slot, id, parent]| [*slot, 7, 7, *id, *parent].map(u64::from)));
        let objects = std::iter::once(-64..-40).collect();
        let liveness = Rc::new(GoLiveness {
            live: vec![-24, -72],
            deferring: vec![-24],
            objects,
            interrupts_caller: false,
        });
        let mut of_frame = |frame| (frame < 2).then(|| liveness.clone());
        Stack::new(&section, &[700, 800, 900, 1000], &mut of_frame)?.active_span().map(|span| span.ids[2])
    }

    const IN_CONTEXT: u32 = GO_THROUGH_CONTEXT;

    #[test]
    fn only_what_the_collector_would_follow_counts() {
        assert_eq!(active(&[[232, 2, 1], [124, 1, 0]], &[], 0), Some(1));
        assert_eq!(active(&[[248, 2, 1], [124, 1, 0]], &[[232, 264]], 0), Some(1));
        assert_eq!(active(&[[248, 2, 1], [124, 1, 0]], &[[224, 264]], 0), Some(2));
        assert_eq!(active(&[[248, 2, 1]], &[[148, 264], [124, 164]], 0), Some(2));
        assert_eq!(active(&[[248, 2, 1]], &[[148, 264], [256, 164]], 0), None);
        assert_eq!(active(&[[148, 2, 1]], &[[264, 96], [72, 164]], 296), Some(2));
    }

    #[test]
    fn a_child_wins_wherever_it_is_and_siblings_cancel_out() {
        assert_eq!(active(&[[224, 1, 0], [124, 2, 1]], &[], 0), Some(2));
        assert_eq!(active(&[[248, 3, 1], [272, 2, 1]], &[[224, 264]], 0), None);
    }

    #[test]
    fn of_two_traces_the_one_counts_that_the_goroutine_works_for_innermost() {
        let (worker, deferred) = ([148, 1, 0], [[124, 164]]);
        assert_eq!(active(&[[224 | IN_CONTEXT, 2, 0], worker], &deferred, 0), Some(2));
        assert_eq!(
            active(&[[272 | IN_CONTEXT, 1, 0], [224 | IN_CONTEXT, 2, 0], worker], &deferred, 0),
            Some(2)
        );
        assert_eq!(active(&[[224, 2, 0], worker], &deferred, 0), None);
        assert_eq!(active(&[[248, 2, 0]], &[[272, 264]], 0), None);
    }
}
