//! Profiles as Parquet files, in folders by day and hour. `docs/history.md` has the schema.
//!
//! A `Table` holds samples as the files do. Everything here blocks.

mod from_model;
mod json;
mod layout;
mod query;
mod read;
mod store;
mod summary;
mod table;
mod to_model;
mod upkeep;
mod write;

pub use layout::{Agent, Hour};
pub use query::{History, LONGEST_WAIT, Skipped};
pub use store::{Location, Store};
pub use summary::VERSION_KEY;
pub use upkeep::{Retention, Tidied, Upkeep};
pub use write::{File, files_of};

pub const MAGIC: &[u8] = b"PAR1";

/// Reads one whole file.
pub fn decode(bytes: bytes::Bytes) -> Result<profcol_model::Profiles, String> {
    let (mut table, size) = (table::Table::default(), bytes.len() as u64);
    let fetch = |range: std::ops::Range<u64>| Ok(bytes.slice(range.start as usize..range.end as usize));
    let footer = read::Footer::read(size, &fetch)?;
    footer.read_rows(&fetch, &read::Wanted::ALL, &mut table)?;
    to_model::profiles_of(&table)
}

#[cfg(test)]
mod tests;
