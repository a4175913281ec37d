//! Where each version of CPython keeps what is read of it.

use super::abi::{PythonOffsets as Offsets, PythonStyle};

const COOKIE: &[u8] = b"xdebugpy";
pub(super) const PUBLISHED_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub minor: u8,
    pub is_free_threaded: bool,
    pub offsets: Offsets,
    /// Of the pthread key of the thread state, in `_PyRuntime`. From 3.15 a thread-local variable has it.
    pub key: Option<u64>,
    /// Of the list of interpreters, in `_PyRuntime`.
    pub interpreters: u16,
    /// Of the length of a string or bytes object.
    pub length: u8,
    pub bytes_data: u8,
    pub string_state: u8,
    /// Of the bits for the character size, compactness and ASCII, in the state.
    pub state_shift: u8,
    pub ascii_data: u8,
    pub other_data: u8,
}

impl Layout {
    /// For the versions that publish nothing.
    pub fn built_in(minor: u8) -> Option<Self> {
        let as_call = |instruction| Offsets {
            style: PythonStyle::CallPerFrame as u8,
            thread_id: 176,
            current_frame: 24,
            frame_bytes: 112,
            previous: 24,
            code: 32,
            instruction,
            code_first_line: 40,
            code_version: 32,
            code_filename: 104,
            code_name: 112,
            code_lines: 120,
            first_thread: 8,
            ..Offsets::default()
        };
        let inlined = Offsets {
            current_frame: 56,
            through_c_frame: 1,
            frame_bytes: 72,
            instruction: 56,
            code_filename: 112,
            code_name: 128,
            code_lines: 136,
            ..Offsets::default()
        };
        #[rustfmt::skip]
        let (key, offsets) = match minor {
            9 => (588, as_call(104)),
            10 => (588, as_call(96)),
            11 => (596, Offsets {
                style: PythonStyle::CFrames as u8, thread_id: 152, previous: 48, code: 32, owner: 68,
                code_first_line: 72, code_version: 16, code_start: 184, first_thread: 16, ..inlined
            }),
            12 => (1548, Offsets {
                style: PythonStyle::Shims as u8, thread_id: 136, previous: 8, code: 0, owner: 70,
                code_first_line: 68, code_version: 92, code_start: 192, first_thread: 72, ..inlined
            }),
            _ => return None,
        };
        let (ascii_data, other_data) = if minor < 12 { (48, 72) } else { (40, 56) };
        Some(Self {
            minor,
            is_free_threaded: false,
            offsets,
            key: Some(key),
            interpreters: if minor < 11 { 32 } else { 40 },
            length: 16,
            bytes_data: 32,
            string_state: 32,
            state_shift: 2,
            ascii_data,
            other_data,
        })
    }

    /// The version in the `_Py_DebugOffsets` that `runtime` starts with.
    pub fn published_minor(runtime: &[u8]) -> Option<u8> {
        runtime.strip_prefix(COOKIE)?.get(2).copied()
    }

    /// The structure itself changes with each version.
    pub fn published(runtime: &[u8]) -> Option<Self> {
        let minor = Self::published_minor(runtime)?;
        let (thread, thread_id, frame, code, bytes, key) = match minor {
            13 => (184, 192, 232, 280, 528, Some(2164)),
            14 => (208, 216, 256, 320, 608, Some(2340)),
            15 => (208, 240, 320, 384, 704, None),
            _ => return None,
        };
        let wide = |position: usize| {
            u16::try_from(u64::from_le_bytes(*runtime.get(position..)?.first_chunk()?)).ok()
        };
        let at = |position| u8::try_from(wide(position)?).ok();
        let is_free_threaded = at(16)? == 1;
        let has_copies = is_free_threaded && minor >= 14;
        let offsets = Offsets {
            style: PythonStyle::Shims as u8,
            thread_id: at(thread_id)?,
            current_frame: at(thread)?,
            through_c_frame: 0,
            frame_bytes: at(frame + 32)?.checked_add(1)?,
            previous: at(frame)?,
            code: at(frame + 8)?,
            instruction: at(frame + 16)?,
            owner: at(frame + 32)?,
            copy_index: if has_copies { at(frame + 48)? } else { 0 },
            code_first_line: at(code + 32)?,
            code_version: at(code + 32)?.checked_add(24)?,
            code_filename: at(code)?,
            code_name: at(code + 16)?,
            code_lines: at(code + 24)?,
            code_start: at(code + 64)?,
            code_copies: if has_copies { at(code + 72)? } else { 0 },
            unused: 0,
            next_interpreter: wide(64)?,
            first_thread: wide(72)?,
        };
        Some(Self {
            minor,
            is_free_threaded,
            offsets,
            key,
            interpreters: wide(40)?,
            length: at(bytes - 8)?,
            bytes_data: at(bytes)?,
            string_state: at(bytes + 16)?,
            state_shift: if has_copies { 8 } else { 2 },
            ascii_data: at(bytes + 32)?,
            other_data: at(bytes + 32)?.checked_add(16)?,
        })
    }
}
