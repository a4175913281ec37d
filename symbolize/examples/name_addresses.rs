//! Names the hexadecimal addresses on stdin, for the comparison with other symbolizers.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use profcol_executable::{ElfAddress, Handle, Store};
use profcol_symbolize::{DebugFiles, Symbolizer};

/// The processor's default.
const MEMORY_BYTES: usize = 128 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: name_addresses FILE <ADDRESSES")?;
    let executable = Store::default().add_file(Handle::new(File::open(path)?)?)?;
    let mut symbolizer =
        Symbolizer::new(MEMORY_BYTES, DebugFiles { directories: Vec::new(), downloads: None });
    let mut resolve = symbolizer.in_file(&executable).map_err(|miss| miss.reason())?;
    let mut output = BufWriter::new(io::stdout().lock());
    for line in io::stdin().lines() {
        let address = u64::from_str_radix(line?.trim_start_matches("0x"), 16)?;
        for frame in resolve(ElfAddress(address)).iter().flat_map(|frames| frames.iter()) {
            writeln!(
                output,
                "{} at {}:{}:{}",
                frame.function.name, frame.function.file, frame.line, frame.column
            )?;
        }
    }
    Ok(output.flush()?)
}
