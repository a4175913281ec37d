//! How BPF finds the state of a thread in one process.

use profcol_abi::TlsPlace;
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::interpreter::{Interpreter, ThreadState};
use crate::Loaded;

#[derive(Clone, Copy, Default)]
pub(crate) struct WayToThread {
    /// The pthread key, unless `variable` leads there.
    pub key: u32,
    pub variable: TlsPlace,
    /// Whether it is known, and not presumed.
    pub is_settled: bool,
    pub is_usable: bool,
}

impl WayToThread {
    /// What cannot be read stays as it is.
    pub fn refresh(&mut self, interpreter: &Interpreter, loaded: &Loaded<'_>) {
        match interpreter.thread_state {
            ThreadState::Variable(variable) => {
                let place = variable.place(loaded);
                (self.variable, self.is_settled) = (place.unwrap_or(self.variable), place.is_some());
                self.is_usable |= self.is_settled;
            }
            ThreadState::Key(key) => {
                // Whether the key has been made stands before it.
                let before = ProcessAddress(loaded.bias.to_process(key).0.wrapping_sub(4));
                let words = loaded.process.word(before).map(bytemuck::cast::<u64, [u32; 2]>);
                let made = words.and_then(|[is_made, key]| (is_made == 1).then_some(key));
                made.into_iter().for_each(|key| interpreter.usual_key.set(key));
                self.key = made.or(self.is_usable.then_some(self.key)).unwrap_or(interpreter.usual_key.get());
                (self.is_settled, self.is_usable) = (made.is_some(), true);
            }
        }
    }
}
