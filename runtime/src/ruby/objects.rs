//! Ruby's strings, arrays, names and classes.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::names::Ruby;
use crate::objects::{read_array, read_text, read_value};

const TYPE_MASK: u64 = 0x1f;
const CLASS: u64 = 2;
const MODULE: u64 = 3;
const STRING: u64 = 5;
const ARRAY: u64 = 7;
const FROZEN: u64 = 1 << 11;
/// A string has its bytes elsewhere if it is set, and an array if it is not.
const EMBEDDING: u64 = 1 << 13;
const NAMES_PER_LIST: u64 = 512;
const MAX_CLASS_VARIABLES: u64 = 4096;

#[derive(Clone, Copy)]
pub(super) struct Heap<'a> {
    pub ruby: &'a Ruby,
    pub memory: &'a dyn Memory,
}

impl Heap<'_> {
    fn flags_of(self, object: ProcessAddress, types: &[u64]) -> Option<u64> {
        self.memory
            .word(Some(object).filter(|it| it.0 % 8 == 0)?)
            .filter(|flags| types.contains(&(flags & TYPE_MASK)))
    }

    pub fn string(self, object: ProcessAddress) -> Option<String> {
        let (flags, memory) = (self.flags_of(object, &[STRING])?, self.memory);
        match (flags & EMBEDDING != 0, self.ruby.version) {
            (true, _) => read_text(memory, memory.pointer(object + 24)?, memory.word(object + 16)?),
            (false, [3, 1]) => read_text(memory, object + 16, flags >> 14 & 31),
            (false, _) => read_text(memory, object + 24, memory.word(object + 16)?),
        }
    }

    pub fn item(self, array: ProcessAddress, index: u64) -> Option<ProcessAddress> {
        let is_embedded = self.flags_of(array, &[ARRAY])? & EMBEDDING != 0;
        let items = if is_embedded { array + 16 } else { self.memory.pointer(array + 32)? };
        self.memory.pointer(items + index.checked_mul(8)?)
    }

    /// The text of an `ID`. That of an operator is its character, which tells the list from other variables.
    pub fn name(self, id: u64) -> Option<String> {
        let in_list = |variable: ProcessAddress, serial: u64| {
            let part = self.item(self.memory.pointer(variable)?, serial / NAMES_PER_LIST)?;
            self.string(self.item(part, serial % NAMES_PER_LIST * 2)?)
        };
        let list =
            self.ruby.name_lists.iter().find(|it| in_list(**it, b'+'.into()).as_deref() == Some("+"))?;
        in_list(*list, if id > self.ruby.last_operator { id >> 4 } else { id })
    }

    /// Before 3.3 a class keeps its name, or the object whose singleton it is, as its first variable.
    fn hidden_variable(self, class: ProcessAddress, name: &str) -> Option<ProcessAddress> {
        let memory = self.memory;
        if self.ruby.version == [3, 2] {
            return memory.pointer(memory.pointer(class + 32)?);
        }
        let table = memory.pointer(memory.pointer(class + 24)? + 8)?;
        let [_, count, entries]: [u64; 3] = read_value(memory, table + 32)?;
        let entries: Vec<[u64; 3]> = read_array(memory, ProcessAddress(entries), count, MAX_CLASS_VARIABLES)?;
        let [.., value] =
            entries.into_iter().take(8).find(|[_, key, _]| self.name(*key).as_deref() == Some(name))?;
        Some(ProcessAddress(value))
    }

    fn path_of(self, class: ProcessAddress) -> Option<String> {
        self.flags_of(class, &[CLASS, MODULE])?;
        let path = match self.ruby.version {
            [3, 1 | 2] => self.hidden_variable(class, "__classpath__")?,
            _ => self.memory.pointer(class + 152)?,
        };
        self.flags_of(path, &[STRING]).filter(|flags| flags & FROZEN != 0)?;
        // That of a class without a constant has its address.
        let is_constant = |text: &String| {
            text.starts_with(char::is_uppercase)
                && text.chars().all(|it| it.is_alphanumeric() || "_:".contains(it))
        };
        self.string(path).filter(is_constant)
    }

    /// What stands before the name of one of its methods: `Class#` or `Class.`.
    pub fn qualifier(self, class: ProcessAddress) -> Option<String> {
        let (flags, version) = (self.flags_of(class, &[CLASS, MODULE])?, self.ruby.version);
        if flags & TYPE_MASK == MODULE || flags & if version < [3, 4] { 1 << 12 } else { 1 << 13 } == 0 {
            return Some(self.path_of(class)? + "#");
        }
        let attached = match version {
            [3, 1 | 2] => self.hidden_variable(class, "__attached__")?,
            [3, _] => self.memory.pointer(class + 128)?,
            _ => self.memory.pointer(class + 136)?,
        };
        Some(self.path_of(attached)? + ".")
    }
}
