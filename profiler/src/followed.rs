//! Generated code that no runtime steps. BPF can only trust its frame pointers, and user space can follow its
//! instructions, which costs a copy of the stack for each sample.

use std::time::Duration;

use profcol_abi::{Cursor, End, Gap, Rule};
use profcol_ebpf::UserStack;
use profcol_runtime::Inspected;
use profcol_sys::{ProcessAddress, Timestamp};
use profcol_unwind::tree::Target;
use profcol_unwind::{aarch64, x86_64};

use crate::process::Process;

const FOLLOWING_TIME: Duration = Duration::from_secs(10);
const REMEMBERED_CALLS: usize = 16;

impl Process {
    pub fn has_unclaimed_code_at(&self, address: ProcessAddress) -> bool {
        let claims = self.runtimes.claims();
        self.regions
            .find(address)
            .is_some_and(|it| claims.target(it, claims.at(address)) == Target::FramePointers)
    }

    /// Whether it is time to see if frame pointers would do.
    pub fn wonders_about_following(&self, time: Timestamp) -> bool {
        self.follows_code_until.is_none_or(|until| until < time + FOLLOWING_TIME / 2)
    }

    pub fn follow_code(&mut self, time: Timestamp) {
        self.is_outdated_in_bpf |= self.follows_code_until.replace(time + FOLLOWING_TIME).is_none();
    }

    /// For the instruction at `pc`. `cursor` is given if it is that frame's.
    pub fn followed_rule(
        &mut self,
        memory: &Inspected<'_>,
        pc: u64,
        cursor: Option<&Cursor>,
    ) -> Option<Rule> {
        let registers = cursor.copied();
        let follow = move |memory: &dyn profcol_process::Memory| {
            let read = &|address, into: &mut [u8]| memory.read(ProcessAddress(address), into);
            match cfg!(target_arch = "aarch64") {
                true => aarch64::rule_by_following(pc, read).map(Rule::from),
                false => x86_64::rule_by_following(pc, registers, read).map(Rule::from),
            }
        };
        // The last samples of a process are read when it has ended.
        let Some(rule) = memory.own_memory().and_then(|memory| memory.inspect(follow)?) else {
            return self.followed_calls.iter().find(|(known, _)| *known == pc).map(|(_, rule)| *rule);
        };
        if cursor.is_none_or(|cursor| cursor.after_call != 0) {
            self.followed_calls.retain(|(known, _)| *known != pc);
            self.followed_calls.truncate(REMEMBERED_CALLS - 1);
            self.followed_calls.insert(0, (pc, rule));
        }
        Some(rule)
    }

    /// Notes how frame pointers have served a walk.
    pub fn judge_frame_pointers(&mut self, stack: &UserStack, end: End, time: Timestamp) {
        if self.follows_code_until.take_if(|until| *until < time).is_some() {
            self.is_outdated_in_bpf = true;
        }
        let is_lost =
            matches!(end, End::NoFramePointer | End::BadFrame | End::StackUnreadable | End::UnknownCode);
        let unsure = stack.raw_frames.iter().filter(|raw| raw.fingerprint == Gap::Unsure as u32);
        let suspects = unsure.filter_map(|raw| stack.frames.get(raw.frame as usize));
        if suspects.chain(stack.frames.last().filter(|_| is_lost)).any(|it| self.has_unclaimed_code_at(*it)) {
            self.follow_code(time);
        }
    }
}
