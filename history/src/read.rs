//! Parquet in, a table out. A file may be torn, or be anyone's.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook, take_hook};
use std::sync::{Arc, Once};

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::statistics::Statistics;
use profcol_model::keys;

use crate::MAGIC;
use crate::summary::Series;
use crate::table::{Sample, Table, Text, Texts};
use crate::write::{FORMAT_KEY, FORMAT_VERSION, REPLACES_KEY, SCHEMA, SUMMARY_KEY};

const MAX_FOOTER_BYTES: u64 = 16 << 20;
/// Of a row group, and of what one file adds to a table.
const MAX_BYTES: usize = 1 << 30;
/// Of one column in one row group. It is four times what is written.
const MAX_VALUES: u64 = 1 << 24;
const ROWS_PER_READ: usize = 256;

// Positions in the schema.
const SERVICE: usize = 0;
const STACK: usize = 3;
const TIME: usize = 4;
const VALUE: usize = 5;
const FIRST_TEXT: usize = 6;

type Failure = Box<dyn std::error::Error>;
pub(crate) type Fetch<'a> = &'a dyn Fn(Range<u64>) -> Result<Bytes, String>;

pub(crate) struct Wanted<'a> {
    pub micros: Range<i64>,
    /// A wait has the time of its end, so those up to this can reach back into the range.
    pub waits_end: i64,
    pub service: Option<&'a str>,
}

impl Wanted<'_> {
    pub const ALL: Self = Self { micros: 0..i64::MAX, waits_end: i64::MAX, service: None };

    fn may_be_in(&self, group: &RowGroupMetaData, has_waits: bool) -> bool {
        let end = if has_waits { self.waits_end } else { self.micros.end };
        let names =
            group.column(SERVICE).statistics().and_then(|it| it.min_bytes_opt().zip(it.max_bytes_opt()));
        let has_service = self
            .service
            .zip(names)
            .is_none_or(|(wanted, (first, last))| (first..=last).contains(&wanted.as_bytes()));
        has_service && times_in(group).is_none_or(|times| times.start < end && self.micros.start < times.end)
    }
}

fn times_in(group: &RowGroupMetaData) -> Option<Range<i64>> {
    let Statistics::Int64(times) = group.column(TIME).statistics()? else { return None };
    Some(*times.min_opt()?..times.max_opt()?.saturating_add(1))
}

/// The library panics on some damage. That is an error of the file, and is not printed as a crash.
fn guarded<T>(work: impl FnOnce() -> Result<T, Failure>) -> Result<T, String> {
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = take_hook();
        set_hook(Box::new(move |panic| {
            if !IS_GUARDED.get() {
                usual(panic);
            }
        }));
    });
    let was_guarded = IS_GUARDED.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(was_guarded);
    outcome.unwrap_or_else(|_| Err("it is damaged".into())).map_err(|error| error.to_string())
}

pub(crate) struct Footer {
    size: u64,
    metadata: ParquetMetaData,
}

impl Footer {
    pub fn read(size: u64, fetch: Fetch<'_>) -> Result<Self, String> {
        let end = size.checked_sub(8).ok_or("it is too short for Parquet")?;
        let tail = fetch(end..size)?;
        let length = tail
            .strip_suffix(MAGIC)
            .and_then(|it| it.try_into().ok())
            .map(|it| u64::from(u32::from_le_bytes(it)));
        let length = length.ok_or("it does not end as Parquet does, so it is torn or something else")?;
        let start =
            end.checked_sub(length).filter(|_| length <= MAX_FOOTER_BYTES).ok_or("its footer is damaged")?;
        let bytes = fetch(start..end)?;
        let footer =
            Self { size, metadata: guarded(|| Ok(ParquetMetaDataReader::decode_metadata(&bytes)?))? };
        match footer.value(FORMAT_KEY).parse::<u32>() {
            Ok(FORMAT_VERSION)
                if footer.metadata.file_metadata().schema().get_fields() == SCHEMA.get_fields() =>
            {
                Ok(footer)
            }
            Ok(FORMAT_VERSION) => Err("its columns are not those of profcol".to_owned()),
            Ok(version) => Err(format!(
                "it has version {version} of the format, and this profcol reads {FORMAT_VERSION}"
            )),
            Err(_) => Err("it is Parquet, but not from profcol".to_owned()),
        }
    }

    fn value(&self, key: &str) -> &str {
        let mut entries = self.metadata.file_metadata().key_value_metadata().into_iter().flatten();
        entries.find(|entry| entry.key == key).and_then(|entry| entry.value.as_deref()).unwrap_or_default()
    }

    /// The names of the files in its folder that it was merged from.
    pub fn replaces(&self) -> impl Iterator<Item = &str> {
        self.value(REPLACES_KEY).split_whitespace()
    }

    pub fn summary(&self) -> Vec<Series> {
        serde_json::from_str(self.value(SUMMARY_KEY)).unwrap_or_default()
    }

    pub fn micros(&self) -> Option<Range<i64>> {
        self.metadata
            .row_groups()
            .iter()
            .filter_map(times_in)
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    }

    /// After an error the table has none of the file's samples.
    pub fn read_rows(&self, fetch: Fetch<'_>, wanted: &Wanted<'_>, table: &mut Table) -> Result<(), String> {
        let (count, limit) = (table.samples.len(), table.heap_bytes() + MAX_BYTES);
        let has_waits = self.value(SUMMARY_KEY).contains(keys::OFF_CPU);
        let read = guarded(|| {
            let mut groups =
                self.metadata.row_groups().iter().filter(|group| wanted.may_be_in(group, has_waits));
            groups.try_for_each(|group| {
                read_group(group, self.fetch_group(group, fetch)?, wanted, limit, table)
            })?;
            Ok(table.check_from(count)?)
        });
        read.inspect_err(|_| table.samples.truncate(count))
    }

    fn fetch_group(&self, group: &RowGroupMetaData, fetch: Fetch<'_>) -> Result<Arc<Part>, Failure> {
        let ranges = group.columns().iter().map(|column| {
            let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset());
            Some(
                u64::try_from(start).ok()?
                    ..u64::try_from(start.checked_add(column.compressed_size().max(0))?).ok()?,
            )
        });
        let whole =
            ranges.reduce(|a, b| a.zip(b).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end))).flatten();
        let whole = whole
            .filter(|it| it.end <= self.size && it.end - it.start <= MAX_BYTES as u64)
            .ok_or("a row group lies outside it")?;
        Ok(Arc::new(Part { start: whole.start, bytes: fetch(whole)? }))
    }
}

/// Some bytes of a file, under their offsets in it.
struct Part {
    start: u64,
    bytes: Bytes,
}

impl Length for Part {
    fn len(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl ChunkReader for Part {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.bytes.get_bytes(
            start.checked_sub(self.start).ok_or(ParquetError::EOF("a page lies outside".into()))?,
            length,
        )
    }
}

/// A few bytes of a page can declare billions of values.
struct BoundedPages {
    pages: SerializedPageReader<Part>,
    values: u64,
    bytes: usize,
}

impl Iterator for BoundedPages {
    type Item = parquet::errors::Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for BoundedPages {
    fn get_next_page(&mut self) -> parquet::errors::Result<Option<Page>> {
        let page = self.pages.get_next_page()?;
        self.values += page.as_ref().map_or(0, |page| page.num_values().into());
        self.bytes += page.as_ref().map_or(0, |page| page.buffer().len());
        let is_bounded = self.values <= MAX_VALUES && self.bytes <= MAX_BYTES;
        is_bounded
            .then_some(page)
            .ok_or(ParquetError::General("a column is larger than any that profcol writes".into()))
    }

    fn peek_next_page(&mut self) -> parquet::errors::Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> parquet::errors::Result<()> {
        self.pages.skip_next_page()
    }
}

/// With the values of the rows that were read last.
struct Column<T: DataType> {
    reader: ColumnReaderImpl<T>,
    values: Vec<T::T>,
    /// Where each row's values start, and where the last one's end.
    starts: Vec<usize>,
}

impl<T: DataType> Column<T> {
    fn open(group: &RowGroupMetaData, position: usize, part: &Arc<Part>) -> Result<Self, Failure> {
        let about = group.column(position);
        let pages = SerializedPageReader::new(part.clone(), about, group.num_rows().try_into()?, None)?;
        let reader = ColumnReaderImpl::new(
            about.column_descr_ptr(),
            Box::new(BoundedPages { pages, values: 0, bytes: 0 }),
        );
        Ok(Self { reader, values: Vec::new(), starts: Vec::new() })
    }

    fn read(&mut self) -> Result<&[usize], Failure> {
        let (mut definitions, mut repetitions, mut count) = (Vec::new(), Vec::new(), 0);
        self.values.clear();
        self.starts.clear();
        self.reader.read_records(
            ROWS_PER_READ,
            Some(&mut definitions),
            Some(&mut repetitions),
            &mut self.values,
        )?;
        for (definition, repetition) in definitions.into_iter().zip(repetitions) {
            self.starts.extend((repetition == 0).then_some(count));
            count += usize::from(definition > 0);
        }
        self.starts.push(count);
        Ok(&self.starts)
    }
}

/// The values of a dictionary are slices of one page, so their addresses tell them apart without a look at the
/// bytes. Each is held, so that no other can get its address.
#[derive(Default)]
struct KnownTexts(HashMap<(usize, usize), (Text, ByteArray)>);

impl KnownTexts {
    fn add(&mut self, value: &ByteArray, table: &mut Table) -> Text {
        let add = || (table.add_text(&String::from_utf8_lossy(value.data())), value.clone());
        self.0.entry((value.data().as_ptr().addr(), value.len())).or_insert_with(add).0
    }
}

fn read_group(
    group: &RowGroupMetaData,
    part: Arc<Part>,
    wanted: &Wanted<'_>,
    limit: usize,
    table: &mut Table,
) -> Result<(), Failure> {
    let of_text = |position| Column::<ByteArrayType>::open(group, position, &part);
    let (mut services, mut stacks) = (of_text(SERVICE)?, of_text(STACK)?);
    let mut texts = (FIRST_TEXT..FIRST_TEXT + Texts::COUNT).map(of_text).collect::<Result<Vec<_>, _>>()?;
    let (mut times, mut values) =
        (Column::<Int64Type>::open(group, TIME, &part)?, Column::<Int64Type>::open(group, VALUE, &part)?);
    let (mut known, mut frames, mut rows) = (KnownTexts::default(), Vec::new(), 0);
    loop {
        services.read()?;
        let (count, starts) = (services.values.len(), times.read()?.to_vec());
        let mut fits =
            stacks.read()?.len() == count + 1 && starts.len() == count + 1 && values.read()? == starts;
        for column in &mut texts {
            fits &= column.read()? == starts;
        }
        if !fits || (count == 0 && rows != group.num_rows()) {
            return Err("its columns have different lengths".into());
        } else if count == 0 {
            return Ok(());
        }
        rows += count as i64;
        for (row, service) in services.values.iter().enumerate() {
            let end_for = |at: usize| match texts[0].values[at].data() == keys::OFF_CPU.as_bytes() {
                true => wanted.waits_end.min(wanted.micros.end.saturating_add(values.values[at] / 1000 + 1)),
                false => wanted.micros.end,
            };
            let mut in_range = (starts[row]..starts[row + 1])
                .filter(|at| (wanted.micros.start..end_for(*at)).contains(&times.values[*at]))
                .peekable();
            if wanted.service.is_some_and(|wanted| wanted.as_bytes() != service.data())
                || in_range.peek().is_none()
            {
                continue;
            }
            frames.clear();
            frames.extend(
                stacks.values[stacks.starts[row]..stacks.starts[row + 1]]
                    .iter()
                    .map(|it| known.add(it, table)),
            );
            let (service, stack) = (known.add(service, table), table.add_stack(&frames));
            for at in in_range {
                let texts = Texts::from_order(std::array::from_fn(|column| {
                    known.add(&texts[column].values[at], table)
                }));
                table.samples.push(Sample {
                    service,
                    stack,
                    time: times.values[at],
                    value: values.values[at],
                    texts,
                });
            }
        }
        if table.heap_bytes() > limit {
            return Err(format!("it unpacks to over {} MiB", MAX_BYTES >> 20).into());
        }
    }
}
