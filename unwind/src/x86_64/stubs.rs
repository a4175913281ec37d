//! Code that C libraries leave without call frame information, recognised by its bytes.

pub(crate) const ENTRY_STUB_BYTES: u64 = 128;
const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];

/// The length of the code at a program's entry point, if it is a known way to start a process.
pub(crate) fn entry_stub_len(code: &[u8]) -> Option<u64> {
    let position = |pattern: &[u8]| code.windows(pattern.len()).position(|window| window == pattern);
    let len = match code.strip_prefix(ENDBR64).unwrap_or(code) {
        // `xor ebp, ebp` marks the outermost frame, and one call follows.
        [0x31, 0xed, ..] | [0x48, 0x31, 0xed, ..] => {
            let ends = [position(&[0xe8]).map(|at| at + 5), position(&[0xff, 0x15]).map(|at| at + 6)];
            ends.into_iter().flatten().min()?
        }
        // glibc's loader starts with `mov rdi, rsp` and leaves by `jmp r12`.
        [0x48, 0x89, 0xe7, ..] => position(&[0x41, 0xff, 0xe4])? + 3,
        _ => return None,
    };
    Some(len as u64)
}

pub(crate) fn starts_with_syscall(code: &[u8]) -> bool {
    code.starts_with(&[0x0f, 0x05])
}
