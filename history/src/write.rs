//! A table in, Parquet out.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::data_type::{ByteArray, ByteArrayType, DataType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::{ColumnPath, Type};
use profcol_model::Profiles;

use crate::layout::{Agent, Hour, now_micros};
use crate::table::{Sample, Table, Text, Texts};
use crate::{from_model, json, summary};

pub(crate) const FORMAT_VERSION: u32 = 1;
/// The keys of the footer.
pub(crate) const FORMAT_KEY: &str = "profcol.version";
pub(crate) const SUMMARY_KEY: &str = "profcol.summary";
pub(crate) const REPLACES_KEY: &str = "profcol.replaces";

pub(crate) static SCHEMA: LazyLock<Arc<Type>> = LazyLock::new(|| {
    let text = "message profcol {
        required binary service (STRING);
        required int64 from_time (TIMESTAMP(MICROS, true));
        required int64 to_time (TIMESTAMP(MICROS, true));
        required group stack (LIST) { repeated group list { required binary element (STRING); } }
        required group samples (LIST) { repeated group list { required group element {
            required int64 time (TIMESTAMP(MICROS, true));
            required int64 value;
            required binary type (STRING);
            required binary unit (STRING);
            required binary resource (STRING);
            required binary attributes (STRING);
            required binary trace_id (STRING);
            required binary span_id (STRING);
            required binary profile (STRING);
        } } }
    }";
    Arc::new(parse_message_type(text).expect("the schema is well formed"))
});

const MINUTE_MICROS: i64 = 60_000_000;
/// In frames and samples. Small services share a row group, since each has dictionaries of its own.
const LEAST_GROUP_VALUES: usize = 1 << 18;
const MOST_GROUP_VALUES: usize = 1 << 22;
const MAX_ROW_SAMPLES: usize = 1 << 16;
const MAX_DICTIONARY_BYTES: usize = 64 << 20;
const MAX_HOURS_PER_REQUEST: usize = 256;
const QUICK_LEVEL: i32 = 3;
/// For merged files, which are kept.
const THOROUGH_LEVEL: i32 = 12;

pub struct File {
    pub hour: Hour,
    pub name: String,
    pub bytes: Bytes,
}

/// One for each hour that has samples. With the same `id`, a second attempt gives the same names.
pub fn files_of(profiles: &Profiles, agent: &Agent, id: u64) -> std::result::Result<Vec<File>, String> {
    let mut table = from_model::table_of(profiles, now_micros() as u64 * 1000)?;
    let mut samples = std::mem::take(&mut table.samples);
    samples.sort_unstable_by_key(|sample| sample.time);
    let by_hour: Vec<_> = samples.chunk_by_mut(|a, b| Hour::of(a.time) == Hour::of(b.time)).collect();
    if by_hour.len() > MAX_HOURS_PER_REQUEST {
        return Err(format!("its samples are of over {MAX_HOURS_PER_REQUEST} different hours"));
    }
    by_hour.into_iter().map(|samples| file_of(&table, samples, agent, id, &[])).collect()
}

/// The samples are of one hour, and there is at least one. `replaces` has the files that they are merged from.
pub(crate) fn file_of(
    table: &Table,
    samples: &mut [Sample],
    agent: &Agent,
    id: u64,
    replaces: &[String],
) -> std::result::Result<File, String> {
    let first = samples.iter().map(|sample| sample.time).min().unwrap_or_default();
    let bytes = encode(table, samples, replaces).map_err(|error| error.to_string())?;
    Ok(File {
        hour: Hour::of(first),
        name: agent.file_name(first, id, !replaces.is_empty()),
        bytes: bytes.into(),
    })
}

fn properties(table: &Table, samples: &[Sample], replaces: &[String]) -> Result<WriterProperties> {
    let footer = [
        (FORMAT_KEY, FORMAT_VERSION.to_string()),
        (SUMMARY_KEY, json::to_text(&summary::summarize(table, samples))),
        (REPLACES_KEY, replaces.join(" ")),
    ];
    let time = ColumnPath::from(["samples", "list", "element", "time"].map(str::to_owned).to_vec());
    let level = ZstdLevel::try_new(if replaces.is_empty() { QUICK_LEVEL } else { THOROUGH_LEVEL })?;
    let builder = WriterProperties::builder()
        .set_compression(Compression::ZSTD(level))
        .set_dictionary_page_size_limit(MAX_DICTIONARY_BYTES)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_column_dictionary_enabled(time.clone(), false)
        .set_column_encoding(time.clone(), Encoding::DELTA_BINARY_PACKED)
        .set_key_value_metadata(Some(footer.map(|(key, value)| KeyValue::new(key.to_owned(), value)).into()));
    let with_statistics = ["service", "from_time", "to_time"].map(ColumnPath::from).into_iter().chain([time]);
    Ok(with_statistics
        .fold(builder, |it, column| it.set_column_statistics_enabled(column, EnabledStatistics::Chunk))
        .build())
}

fn encode(table: &Table, samples: &mut [Sample], replaces: &[String]) -> Result<Vec<u8>> {
    // Stacks with the same callers become neighbours, which compresses them.
    let from_root = |it: &Sample| table.stack(it.stack).iter().rev();
    samples.sort_unstable_by(|a, b| {
        let by_service = || {
            if a.service == b.service { 0.cmp(&0) } else { table.text(a.service).cmp(table.text(b.service)) }
        };
        let by_stack = || if a.stack == b.stack { 0.cmp(&0) } else { from_root(a).cmp(from_root(b)) };
        by_service().then_with(by_stack).then((a.texts.kind, a.time).cmp(&(b.texts.kind, b.time)))
    });
    let mut file =
        SerializedFileWriter::new(Vec::new(), SCHEMA.clone(), properties(table, samples, replaces)?.into())?;
    let texts: Vec<ByteArray> = table.texts().map(ByteArray::from).collect();
    let rows = samples
        .chunk_by(|a, b| (a.service, a.stack) == (b.service, b.stack))
        .flat_map(|row| row.chunks(MAX_ROW_SAMPLES));
    let (mut rows, mut group, mut values) = (rows.peekable(), Vec::new(), 0);
    while let Some(row) = rows.next() {
        group.push(row);
        values += row.len() + table.stack(row[0].stack).len();
        let most = |next: &&[Sample]| {
            if next[0].service == row[0].service { MOST_GROUP_VALUES } else { LEAST_GROUP_VALUES }
        };
        if rows.peek().is_none_or(|next| values >= most(next)) {
            RowGroup { writer: file.next_row_group()?, rows: &group }.write_all(table, &texts)?;
            (group, values) = (Vec::new(), 0);
        }
    }
    file.into_inner()
}

struct RowGroup<'a> {
    writer: SerializedRowGroupWriter<'a, Vec<u8>>,
    rows: &'a [&'a [Sample]],
}

impl RowGroup<'_> {
    fn write_all(mut self, table: &Table, texts: &[ByteArray]) -> Result<()> {
        let text = |text: Text| texts[text as usize].clone();
        let minutes =
            |row: &[Sample]| row.iter().map(|it| it.time - it.time % MINUTE_MICROS).collect::<Vec<_>>();
        self.write::<ByteArrayType>(|row, into| into.push(text(row[0].service)))?;
        self.write::<Int64Type>(|row, into| into.extend(minutes(row).into_iter().min()))?;
        self.write::<Int64Type>(|row, into| {
            into.extend(minutes(row).into_iter().max().map(|it| it + MINUTE_MICROS))
        })?;
        self.write::<ByteArrayType>(|row, into| {
            into.extend(table.stack(row[0].stack).iter().copied().map(text))
        })?;
        self.write::<Int64Type>(|row, into| into.extend(row.iter().map(|it| it.time)))?;
        self.write::<Int64Type>(|row, into| into.extend(row.iter().map(|it| it.value)))?;
        (0..Texts::COUNT).try_for_each(|column| {
            self.write::<ByteArrayType>(|row, into| {
                into.extend(row.iter().map(|it| text(it.texts.in_order()[column])))
            })
        })?;
        self.writer.close().map(drop)
    }

    /// Writes the next column. `values_of` adds a row's values to it.
    fn write<T: DataType>(&mut self, values_of: impl Fn(&[Sample], &mut Vec<T::T>)) -> Result<()> {
        let mut column =
            self.writer.next_column()?.ok_or(ParquetError::General("the schema has fewer columns".into()))?;
        let writer = column.typed::<T>();
        let is_list = writer.get_descriptor().max_rep_level() > 0;
        for rows in self.rows.chunks(256) {
            let (mut values, mut definitions, mut repetitions) = (Vec::new(), Vec::new(), Vec::new());
            for row in rows {
                let before = values.len();
                values_of(row, &mut values);
                // An empty list has levels and no value.
                let count = values.len() - before;
                definitions.extend(std::iter::repeat_n(i16::from(count > 0), count.max(1)));
                repetitions.extend((0..count.max(1)).map(|position| i16::from(position > 0)));
            }
            writer.write_batch(&values, is_list.then_some(&definitions), is_list.then_some(&repetitions))?;
        }
        column.close()
    }
}
