//! Reads the file and the lines of a Lua function. It has no name but the one in its source.

use std::path::Path;
use std::time::UNIX_EPOCH;

use profcol_executable::{Contents, FileOffset, Handle};
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::abi::{LUA_BYTECODE_COUNT, LUA_CHUNK_NAME, LUA_FIRST_LINE, LUA_HASH, LUA_PROTOTYPE_BYTES};
use crate::Inspected;
use crate::interpreted::{Code, Key, Language, line_table};
use crate::objects::{Object, mix, read_array};

const LINES_IN_PROTOTYPE: u16 = 80;
const MAX_INSTRUCTIONS: u64 = 1 << 20;
const MAX_SOURCE_BYTES: u64 = 4 << 20;
const MAX_NAME_BYTES: usize = 256;
const ANONYMOUS: &str = "(anonymous)";
/// In place of a file, for code that was loaded from a string.
const STRING: &str = "[string]";

#[derive(Clone, Copy)]
pub(super) struct Lua;

/// The name that a line gives to its only function. A name from the caller's code would be wrong after a tail call.
fn defined_in(source: &[u8], line: u32) -> Option<String> {
    let text =
        str::from_utf8(source.split(|byte| *byte == b'\n').nth(line.checked_sub(1)? as usize)?).ok()?;
    let is_of_name = |it: char| it.is_alphanumeric() || "_.:".contains(it);
    let is_keyword = |(at, word): &(usize, &str)| {
        !text[..*at].ends_with(is_of_name) && !text[at + word.len()..].starts_with(is_of_name)
    };
    let [(at, keyword)] = text.match_indices("function").filter(is_keyword).collect::<Vec<_>>()[..] else {
        return None;
    };
    let name = match text[at + keyword.len()..].split_once('(')?.0.trim() {
        "" => text[..at].trim_end().strip_suffix('=')?.trim_end().rsplit(|it| !is_of_name(it)).next()?,
        declared => declared,
    };
    ((1..MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_of_name)).then(|| name.to_owned())
}

impl Language for Lua {
    const KIND: &'static str = "luajit";
    const UNKNOWN: &'static str = "[unknown Lua code]";

    fn read(&self, memory: &dyn Memory, key: Key) -> Option<Code> {
        let prototype = Object::read(memory, ProcessAddress(key.object), LUA_PROTOTYPE_BYTES as u16)?;
        let (count, extent): (u32, u64) =
            (prototype.field(LUA_BYTECODE_COUNT as u16)?, prototype.field(LUA_FIRST_LINE as u16)?);
        let chunk = prototype.pointer(LUA_CHUNK_NAME as u16)? + LUA_HASH as u64;
        let hash_and_length = memory.word(chunk)?;
        (mix(mix(hash_and_length, extent), count.into()) as u32 == key.check).then_some(())?;
        let chunk: Vec<u8> =
            read_array(memory, chunk + 8, (hash_and_length >> 32).min(MAX_SOURCE_BYTES), u64::MAX)?;

        let (first_line, width) = (
            extent as u32,
            [(1 << 8, 1), (1 << 16, 2)].into_iter().find(|it| extent >> 32 < it.0).map_or(4, |it| it.1),
        );
        let bytes = u64::from(count.saturating_sub(1)) * width as u64;
        let steps: Vec<u8> =
            read_array(memory, prototype.pointer(LINES_IN_PROTOTYPE)?, bytes, 4 * MAX_INSTRUCTIONS)
                .unwrap_or_default();
        let line = |step: &[u8]| {
            first_line.wrapping_add(step.iter().rev().fold(0, |sum, byte| sum << 8 | u32::from(*byte)))
        };
        // The first instruction has no line, and a position is that of the next.
        let lines = line_table((2..).zip(steps.chunks(width)).map(|(position, step)| [position, line(step)]));
        let (name, file) = match chunk.split_first() {
            Some((b'@' | b'=', file)) => {
                (None, String::from_utf8_lossy(&file[..file.len().min(4096)]).into_owned())
            }
            _ => (defined_in(&chunk, first_line), STRING.to_owned()),
        };
        let name = name.unwrap_or(if first_line == 0 { "(main)" } else { ANONYMOUS }.to_owned());
        Some(Code { name, file, first_line, lines })
    }

    fn complete(&self, code: &mut Code, process: &Inspected<'_>) {
        let from_source = || {
            let (procfs, task) = (process.procfs, process.task());
            let path = procfs.working_directory(task).unwrap_or_default().join(Path::new(&code.file));
            let file = Handle::below(&procfs.root(task)?, &path)?;
            // A deployment can have replaced the file that the function was loaded from.
            let started = process.clock.wall_time(process.started).duration_since(UNIX_EPOCH).ok()?;
            let file = (file.identity.changed_unix_nano <= started.as_nanos() as i128)
                .then_some(Contents::File(file))?;
            defined_in(&file.read_at_most(FileOffset(0), MAX_SOURCE_BYTES).ok()?, code.first_line)
        };
        if let Some(name) = (code.name == ANONYMOUS && code.file != STRING).then(from_source).flatten() {
            code.name = name;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_has_the_name_of_its_definition() {
        for (line, name) in [
            ("local function call_function (a)\r", Some("call_function")),
            ("function M.sub:method()", Some("M.sub:method")),
            ("  handlers.get = function(request)", Some("handlers.get")),
            ("local sorted = sort(list, function(a, b)", None),
            ("a = function() end; b = function() end", None),
            ("root:x:0:0", None),
        ] {
            assert_eq!(defined_in(format!("\n{line}\n").as_bytes(), 2).as_deref(), name, "{line}");
        }
    }
}
