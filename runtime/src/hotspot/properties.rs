//! The system properties from which OpenTelemetry's SDK makes its resource.

use profcol_model::{Attributes, keys};
use profcol_process::Memory;
use profcol_sys::{LoadBias, ProcessAddress};

use super::tables::Tables;
use crate::objects::{read_array, read_value};

const MAX_OPTIONS: u64 = 4096;
const MAX_OPTION_BYTES: usize = 64 << 10;
const PREFIX: &[u8] = b"-Dotel.";
const CHUNK_BYTES: u64 = 1024;

/// What follows `PREFIX` in an option that has it.
fn property(memory: &dyn Memory, mut address: ProcessAddress) -> Option<String> {
    let mut text = Vec::new();
    while !text.contains(&0)
        && text.len() < MAX_OPTION_BYTES
        && (text.len() < PREFIX.len() || text.starts_with(PREFIX))
    {
        // An aligned read does not reach into the next page.
        let bytes = CHUNK_BYTES - address.0 % CHUNK_BYTES;
        text.extend(read_array::<u8>(memory, address, bytes, bytes)?);
        address = address + bytes;
    }
    let end = text.iter().position(|byte| *byte == 0)?;
    Some(String::from_utf8_lossy(text[..end].strip_prefix(PREFIX)?).into_owned())
}

/// The VM's own list of options has those of argument files and of `JAVA_TOOL_OPTIONS` too. The last one counts.
pub(super) fn resource(tables: &Tables, memory: &dyn Memory, bias: LoadBias) -> Option<Attributes> {
    let variable = |name| Some(bias.to_process(*tables.statics.get(name)?));
    let count: u32 = read_value(memory, variable("Arguments::_num_jvm_args")?)?;
    let options = read_array(
        memory,
        memory.pointer(variable("Arguments::_jvm_args_array")?)?,
        count.into(),
        MAX_OPTIONS,
    )?;
    let properties: Vec<_> = options.into_iter().filter_map(|option| property(memory, option)).collect();
    let last = |name| {
        properties
            .iter()
            .rev()
            .find_map(|it| it.strip_prefix(name))
            .map(str::trim)
            .filter(|it| !it.is_empty())
    };
    let mut resource =
        last("resource.attributes=").and_then(Attributes::from_environment).unwrap_or_default();
    last("service.name=").into_iter().for_each(|name| resource.set(keys::SERVICE_NAME, name));
    Some(resource)
}
