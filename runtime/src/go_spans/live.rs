//! Picks a goroutine's span among those that words of its stack lead to.
//!
//! Only a word counts that Go's collector would follow: one that the compiler lists as live at its frame's call,
//! or that lies in an object on the stack to which such a word points.

use std::ops::Range;
use std::rc::Rc;

use profcol_executable::GoLiveness;

use super::abi::{GoOpenSpan, GoPointer};

/// It covers the function and the link of a deferred call, in each version.
const DEFER_BYTES: u32 = 48;
const FUNCTION_IN_DEFER: u32 = 24;
/// How many pointers may lie between a live word and a span.
const MAX_HOPS: usize = 4;

/// Places are distances below the upper end of the stack, so a caller has smaller ones.
pub(super) struct Stack<'a> {
    pointers: Vec<GoPointer>,
    spans: Vec<(u32, GoOpenSpan)>,
    /// Of each frame's stack pointer. Those of frames on other stacks are anything.
    frames: Vec<u32>,
    last_deferred: u32,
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
        Some(Self { pointers, spans, frames, last_deferred, liveness })
    }

    fn frame_holding(&self, place: u32) -> Option<usize> {
        let holds =
            |bounds: &[u32]| bounds[1] < place && place <= bounds[0] && bounds[0] - bounds[1] < 1 << 30;
        self.frames.windows(2).position(holds)
    }

    /// Whether the slot is live itself, and the places of the object on the stack that it is in. A frame also
    /// describes its arguments, which lie in its caller's.
    fn examine(&mut self, slot: u32) -> (bool, Option<Range<u32>>) {
        let Some(frame) = self.frame_holding(slot) else { return (false, None) };
        let (mut is_live, mut object) = (false, None);
        for frame in frame.saturating_sub(1)..=frame {
            let Some(liveness) = (self.liveness)(frame) else { continue };
            let arguments = self.frames[frame + 1];
            let offset = arguments.wrapping_sub(slot) as i32;
            is_live |= liveness.live.contains(&offset);
            let place = |offset: i32| arguments.wrapping_sub(offset as u32).wrapping_add(1);
            let holding = liveness.objects.iter().find(|object| object.contains(&offset));
            object = object.or(holding.map(|object| place(object.end)..place(object.start)));
        }
        (is_live, object)
    }

    /// Whether it holds the function of a deferred call whose record is on the stack.
    fn is_deferred(&self, slot: u32) -> bool {
        let earlier = |record: &u32| {
            let links = record.saturating_sub(DEFER_BYTES) + 1..record.saturating_sub(FUNCTION_IN_DEFER);
            self.pointers
                .iter()
                .filter(|it| links.contains(&it.slot))
                .max_by_key(|it| it.slot)
                .map(|it| it.target)
        };
        let records = std::iter::successors(Some(self.last_deferred), earlier);
        records
            .take(self.pointers.len() + 1)
            .any(|record| record.checked_sub(FUNCTION_IN_DEFER) == Some(slot))
    }

    fn is_live(&mut self, slot: u32) -> bool {
        let (mut slots, mut seen) = (vec![slot], Vec::new());
        for _ in 0..MAX_HOPS {
            for slot in std::mem::take(&mut slots) {
                match self.examine(slot) {
                    (true, _) => return true,
                    _ if self.is_deferred(slot) => return true,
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
        false
    }

    /// The innermost span without an open child here. A frame that holds two such spans works for neither.
    pub fn active_span(mut self) -> Option<GoOpenSpan> {
        let mut live = Vec::<(Option<usize>, GoOpenSpan)>::new();
        for (slot, span) in std::mem::take(&mut self.spans) {
            if live.iter().all(|(_, known)| *known != span) && self.is_live(slot) {
                live.push((self.frame_holding(slot), span));
            }
        }
        let mut leaves =
            live.iter().filter(|(_, span)| live.iter().all(|(_, other)| other.parent_id != span.ids[2]));
        let (frame, span) = leaves.next()?;
        leaves.all(|(other, _)| other != frame).then_some(*span)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three frames of 100 bytes. The two inner ones have a live word 24 bytes below their arguments, and an object
    /// from 64 to 40. Spans are a slot, an id and a parent's id.
    fn active(spans: &[[u32; 3]], pointers: &[[u32; 2]], deferred: u32) -> Option<u64> {
        let mut section: Vec<u64> = vec![bytemuck::cast([1000, deferred])];
        section.extend(pointers.iter().map(|pointer| bytemuck::cast::<_, u64>(*pointer)));
        section
            .extend(spans.iter().flat_map(|[slot, id, parent]| [*slot, 7, 7, *id, *parent].map(u64::from)));
        let liveness = Rc::new(GoLiveness { live: vec![-24], objects: std::iter::once(-64..-40).collect() });
        let mut of_frame = |frame| (frame < 2).then(|| liveness.clone());
        Stack::new(&section, &[700, 800, 900, 1000], &mut of_frame)?.active_span().map(|span| span.ids[2])
    }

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
        assert_eq!(active(&[[224, 3, 0], [124, 2, 0]], &[], 0), Some(3));
        assert_eq!(active(&[[248, 3, 1], [224, 2, 1]], &[[124, 264]], 0), None);
    }
}
