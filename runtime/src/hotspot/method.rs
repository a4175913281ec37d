//! Reads the name and the lines of a method.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::vm::{SourceFile, Vm};
use crate::objects::{Object, mix, read_array, read_value};

const HAS_LINES: u8 = 1;
/// A longer name is cut.
const MAX_NAME_BYTES: u16 = 1024;
/// Most names and tables are shorter, and take one read.
const USUAL_BYTES: u16 = 128;
const MAX_LINE_TABLE_BYTES: u64 = 256 << 10;

pub(super) struct Method {
    /// As `hotspot_add_method` works it out: with the name of the class, and without.
    pub checks: [u32; 2],
    pub name: String,
    pub file: String,
    /// Bytecode indices with their lines.
    pub lines: Vec<[u32; 2]>,
}

/// The VM writes each half of a surrogate pair, and zero, as UTF-8 would not.
fn decode_name(bytes: &[u8]) -> String {
    if bytes.is_ascii() {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    let unit = |bytes: &[u8]| {
        let first = bytes[0] & if bytes.len() == 1 { 0x7f } else { 0x1f };
        bytes[1..].iter().fold(u16::from(first), |unit, byte| unit << 6 | u16::from(byte & 0x3f))
    };
    String::from_utf16_lossy(&bytes.chunk_by(|_, next| next & 0xc0 == 0x80).map(unit).collect::<Vec<_>>())
}

/// Gives a `Symbol` and its text, by the offsets of its length and its body.
pub(crate) fn read_symbol(
    memory: &dyn Memory,
    address: ProcessAddress,
    [length, body]: [u16; 2],
) -> Option<(Object, String)> {
    let read = |bytes| Object::read(memory, address, bytes);
    let mut symbol = read(USUAL_BYTES).or_else(|| read(body))?;
    let end = body.checked_add(symbol.field::<u16>(length)?.min(MAX_NAME_BYTES))?;
    if usize::from(end) > symbol.0.len() {
        symbol = read(end)?;
    }
    let text = decode_name(&symbol.0[body.into()..end.into()]);
    Some((symbol, text))
}

/// Gives the text and its hash.
fn symbol(vm: &Vm, memory: &dyn Memory, address: ProcessAddress) -> Option<(String, u16)> {
    let (symbol, text) = read_symbol(memory, address, [vm.symbol_length, vm.symbol_body])?;
    Some((text, symbol.field(vm.layout.offsets.symbol_hash)?))
}

/// Hidden classes have an address in their names, and lambdas a serial number. Both differ in each run.
fn stable_class_name(internal: &str) -> String {
    let name = internal.split_once("+0x").map_or(internal, |(name, _)| name);
    let name = match name.rsplit_once("$$Lambda$") {
        Some((owner, serial)) if serial.bytes().all(|digit| digit.is_ascii_digit()) => {
            &name[..owner.len() + "$$Lambda".len()]
        }
        _ => name,
    };
    name.replace('/', ".")
}

pub(super) fn read_class_name(vm: &Vm, memory: &dyn Memory, class: ProcessAddress) -> Option<String> {
    let (name, _) = symbol(vm, memory, memory.pointer(class + vm.layout.offsets.klass_name.into())?)?;
    Some(stable_class_name(&name))
}

/// Gives nothing if the table goes on past `bytes`.
fn decode_lines(vm: &Vm, bytes: &[u8]) -> Option<Vec<[u32; 2]>> {
    let (mut numbers, mut lines, mut index, mut line) = (vm.numbers(bytes), Vec::new(), 0u32, 0u32);
    loop {
        let (index_step, line_step) = match numbers.byte()? {
            0 => return Some(lines),
            0xff => (numbers.signed()?, numbers.signed()?),
            both => ((both >> 3).into(), (both & 7).into()),
        };
        (index, line) = (index.wrapping_add_signed(index_step), line.wrapping_add_signed(line_step));
        lines.push([index, line]);
    }
}

fn read_lines(vm: &Vm, memory: &dyn Memory, table: ProcessAddress, code_size: u16) -> Option<Vec<[u32; 2]>> {
    let to_end_of_page = 4096 - table.0 % 4096;
    // An entry takes at most 7 bytes, and has an instruction of its own.
    let lengths = [to_end_of_page.min(USUAL_BYTES.into()), to_end_of_page, 7 * u64::from(code_size) + 1];
    let mut tables =
        lengths.into_iter().filter_map(|len| read_array(memory, table, len, MAX_LINE_TABLE_BYTES));
    tables.find_map(|bytes| decode_lines(vm, &bytes))
}

pub(super) fn read(vm: &Vm, memory: &dyn Memory, method: ProcessAddress) -> Option<Method> {
    let offsets = &vm.layout.offsets;
    let constant_at = memory.pointer(method + offsets.method_const.into())?;
    let constant = Object::read(memory, constant_at, offsets.const_method_bytes)?;
    let pool_at = constant.pointer(offsets.const_method_pool)?;
    let pool = Object::read(memory, pool_at, vm.pool_bytes)?;
    let in_pool = |index: u16| {
        let entry = memory.word(pool_at + (u64::from(vm.pool_bytes) + 8 * u64::from(index)))?;
        Some(symbol(vm, memory, ProcessAddress(entry & !1))?.0)
    };
    let klass = pool.pointer(offsets.pool_holder)?;
    let class_name_at = memory.pointer(klass + offsets.klass_name.into())?;
    let (class_name, class_hash) = symbol(vm, memory, class_name_at)?;
    let file: u16 = match vm.source_file {
        SourceFile::InPool(offset) => pool.field(offset)?,
        SourceFile::InKlass(offset) => read_value(memory, klass + offset.into())?,
    };
    let name: u16 = constant.field(offsets.const_method_name)?;
    let code_size: u16 = constant.field(offsets.const_method_code_size)?;
    let table = constant_at + (u64::from(offsets.const_method_bytes) + u64::from(code_size));
    let has_lines = constant.field::<u8>(vm.const_method_flags)? & HAS_LINES != 0;
    let version = pool.field(offsets.pool_length)?;
    let check = |class| {
        mix(mix(mix(class, version), constant_at.0), u64::from(code_size) << 16 | u64::from(name)) as u32
    };
    Some(Method {
        checks: [mix(mix(0, class_name_at.0), class_hash.into()), 0].map(check),
        name: format!("{}.{}", stable_class_name(&class_name), in_pool(name)?),
        file: (file != 0).then(|| in_pool(file)).flatten().unwrap_or_default(),
        lines: has_lines.then(|| read_lines(vm, memory, table, code_size)).flatten().unwrap_or_default(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_classes_have_the_same_name_in_every_run_and_version() {
        for internal in
            ["a/B$$Lambda$17", "a/B$$Lambda$3+0x00007f1c2c000a08", "a/B$$Lambda+0x000000000e040210"]
        {
            assert_eq!(stable_class_name(internal), "a.B$$Lambda");
        }
        assert_eq!(stable_class_name("a/B$1"), "a.B$1");
    }

    #[test]
    fn names_beyond_ascii_are_decoded() {
        assert_eq!(decode_name(b"gr\xc3\xb6\xe2\x82\xac\xed\xa0\x81\xed\xb0\x80"), "grö€\u{10400}");
    }
}
