//! Reads the name and the file of a function.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::abi::{PHP_HASH, PHP_INTERNAL, PHP_NAME, PHP_SCOPE, PhpOffsets};
use crate::interpreted::{Code, Key, Language};
use crate::objects::{MAX_NAME_BYTES, mix, read_array, read_value};

const LENGTH: u64 = 16;
const TEXT: u64 = 24;

#[derive(Clone, Copy)]
pub(super) struct Php(pub PhpOffsets);

/// PHP's own hash of a string. A freed one can keep its hash and lose its text.
fn times_33(bytes: &[u8]) -> [u64; 2] {
    let hash = |widen: fn(u8) -> u64| {
        bytes.iter().fold(5381u64, |hash, it| hash.wrapping_mul(33).wrapping_add(widen(*it)))
    };
    [hash(u64::from), hash(|byte| byte as i8 as u64)].map(|it| it | 1 << 63)
}

/// With its hash, which is 0 until something has needed it. A null pointer gives no text.
fn string(memory: &dyn Memory, address: ProcessAddress) -> Option<(String, u64)> {
    if address.0 == 0 {
        return Some(Default::default());
    }
    let hash = memory.word(address + PHP_HASH as u64)?;
    let bytes: Vec<u8> = read_array(memory, address + TEXT, memory.word(address + LENGTH)?, MAX_NAME_BYTES)?;
    // The name of an anonymous class goes on after a zero.
    let text = String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?).into_owned();
    (hash == 0 || times_33(&bytes).contains(&hash)).then_some((text, hash))
}

impl Language for Php {
    const KIND: &'static str = "php";
    const UNKNOWN: &'static str = "[unknown PHP code]";

    fn read(&self, memory: &dyn Memory, key: Key) -> Option<Code> {
        if key.owner != 0 {
            let [(name, of_name), (file, of_file)] =
                [string(memory, ProcessAddress(key.object))?, string(memory, ProcessAddress(key.owner))?];
            let name = if name.is_empty() { "{main}".to_owned() } else { name };
            return (mix(of_name, of_file) as u32 == key.check).then(|| Code {
                name,
                file,
                ..Code::default()
            });
        }
        let function = ProcessAddress(key.object);
        let (name, of_name) = string(memory, memory.pointer(function + PHP_NAME as u64)?)?;
        let (class, of_class) = match memory.pointer(function + PHP_SCOPE as u64)? {
            ProcessAddress(0) => Default::default(),
            scope => string(memory, memory.pointer(scope + PHP_NAME as u64)?)?,
        };
        let name = if class.is_empty() { name } else { format!("{class}::{name}") };
        let (mut code, mut hash) =
            (Code { name, file: "<internal>".to_owned(), ..Code::default() }, mix(of_name, of_class));
        if read_value::<u8>(memory, function)? != PHP_INTERNAL {
            let (filename, of_file) = (function + self.0.filename.into(), &mut 0);
            (code.file, *of_file) = string(memory, memory.pointer(filename)?)?;
            code.first_line = read_value(memory, filename + 8)?;
            hash = mix(mix(hash, *of_file), code.first_line.into());
        }
        (hash as u32 == key.check).then_some(code)
    }
}
