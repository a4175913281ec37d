use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use foldhash::HashMap;
use profcol_model::keys::BUILD_ID_GNU;
use profcol_model::{
    AttributeIndex, DictionaryBuilder, Function, FunctionIndex, Line, LinkIndex, Location, LocationIndex,
    Mapping, MappingIndex, Profile, Profiles, Resource, ResourceProfiles, Sample, Samples, Scope,
    ScopeProfiles, StringIndex, Value, ValueType,
};

use super::keys;
use crate::error::{DecodeError, Result};
use crate::limits::{Budget, check_expansion};
use crate::wire::{Field, Fields, Payload};

const MAX_SAMPLE_TYPES: usize = 256;

/// Reads a profile, gzipped or not, that unpacks to at most `limit` bytes. Each sample type becomes a profile.
pub fn decode(bytes: &[u8], limit: usize) -> Result<Profiles> {
    let bytes = unpack(bytes, limit)?;
    read(&bytes).map_err(|error| {
        match bytes.iter().take(64).all(|b| b.is_ascii_graphic() || b.is_ascii_whitespace()) {
            true if !bytes.is_empty() => DecodeError::Invalid(
                "this is text, not a pprof profile; leave `debug=` out of its URL".into(),
            ),
            _ => error,
        }
    })
}

fn unpack(bytes: &[u8], limit: usize) -> Result<Cow<'_, [u8]>> {
    let mut unpacked = Cow::Borrowed(bytes);
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let mut plain = Vec::new();
        let read = MultiGzDecoder::new(bytes).take((limit as u64).saturating_add(1)).read_to_end(&mut plain);
        read.map_err(|error| {
            DecodeError::Invalid(format!("the profile's gzip is truncated or damaged: {error}"))
        })?;
        unpacked = plain.into();
    }
    if unpacked.len() > limit { Err(DecodeError::TooLarge(limit)) } else { Ok(unpacked) }
}

/// The first `N` fields of a message that has only numbers there, by field number from 1.
fn numbers<const N: usize>(mut fields: Fields<'_>) -> Result<[u64; N]> {
    let mut numbers = [0; N];
    while let Some(field) = fields.next()? {
        if let (Some(slot), Payload::Varint(value)) =
            (numbers.get_mut(field.number as usize - 1), field.payload)
        {
            *slot = value;
        }
    }
    Ok(numbers)
}

fn each<'a>(
    mut fields: Fields<'a>,
    number: u32,
    mut visit: impl FnMut(Field<'a>) -> Result<()>,
) -> Result<()> {
    while let Some(field) = fields.next()? {
        if field.number == number {
            visit(field)?;
        }
    }
    Ok(())
}

fn by_id<I: Copy>(ids: &HashMap<u64, I>, table: &'static str, id: u64) -> Result<I> {
    ids.get(&id).copied().ok_or(DecodeError::Id { table, id })
}

fn read(bytes: &[u8]) -> Result<Profiles> {
    let profile = Fields::new("pprof's Profile", bytes);
    let mut decoder = Decoder {
        builder: DictionaryBuilder::default(),
        budget: Budget::for_message(bytes),
        strings: Vec::new(),
        mappings: HashMap::from_iter([(0, MappingIndex::UNSET)]),
        functions: HashMap::from_iter([(0, FunctionIndex::UNSET)]),
        locations: HashMap::default(),
    };
    let mut types = Vec::new();
    each(profile, 6, |field| {
        decoder.strings.push(decoder.builder.string(&field.text()?));
        Ok(())
    })?;
    each(profile, 1, |field| {
        types.push(decoder.value_type(field)?);
        Ok(())
    })?;
    if !(1..=MAX_SAMPLE_TYPES).contains(&types.len()) {
        let found = types.len();
        return Err(DecodeError::Invalid(format!(
            "a pprof profile has 1 to {MAX_SAMPLE_TYPES} sample types, and this has {found}"
        )));
    }
    each(profile, 3, |field| decoder.mapping(field))?;
    each(profile, 5, |field| decoder.function(field))?;
    each(profile, 4, |field| decoder.location(field))?;
    let mut columns = vec![Samples::default(); types.len()];
    each(profile, 2, |field| decoder.sample(field, &mut columns))?;
    let scoped = decoder.scope(profile, &types, columns)?;
    let resources = vec![ResourceProfiles { resource: Resource::default(), scopes: vec![scoped] }];
    let batch = Profiles { dictionary: Arc::new(decoder.builder.finish()), resources };
    check_expansion(&batch)?;
    Ok(batch.compacted())
}

struct Decoder {
    builder: DictionaryBuilder,
    budget: Budget,
    strings: Vec<StringIndex>,
    mappings: HashMap<u64, MappingIndex>,
    functions: HashMap<u64, FunctionIndex>,
    locations: HashMap<u64, LocationIndex>,
}

impl Decoder {
    fn string(&self, index: u64) -> Result<StringIndex> {
        let missing = DecodeError::Index { table: "string", index: index as i64, len: self.strings.len() };
        self.strings.get(index as usize).copied().ok_or(missing)
    }

    /// A copy of a string. Copies are short-lived, so the budget bounds their time more than their memory.
    fn text(&mut self, index: u64) -> Result<String> {
        let text = self.builder.dictionary().string(self.string(index)?);
        self.budget.spend(text.len().saturating_sub(128))?;
        Ok(text.to_owned())
    }

    fn value_type(&self, field: Field<'_>) -> Result<ValueType> {
        let [kind, unit] = numbers(field.message("ValueType")?)?;
        Ok(ValueType { kind: self.string(kind)?, unit: self.string(unit)? })
    }

    fn mapping(&mut self, field: Field<'_>) -> Result<()> {
        let [id, start, limit, file_offset, filename, build_id, flags @ ..] =
            numbers::<10>(field.message("Mapping")?)?;
        let mut attributes = Vec::new();
        let build_id = self.text(build_id)?;
        if !build_id.is_empty() {
            attributes.push(self.builder.attribute(BUILD_ID_GNU, build_id));
        }
        for (key, flag) in keys::MAPPING_FLAGS.into_iter().zip(flags) {
            attributes.push(self.builder.attribute(key, Value::Bool(flag != 0)));
        }
        let filename = self.string(filename)?;
        let mapping = Mapping { start, limit, file_offset, filename, attributes, local_file: None };
        self.mappings.insert(id, self.builder.mapping(mapping));
        Ok(())
    }

    fn function(&mut self, field: Field<'_>) -> Result<()> {
        let [id, name, system_name, filename, start_line] = numbers(field.message("Function")?)?;
        let function = Function {
            name: self.string(name)?,
            system_name: self.string(system_name)?,
            filename: self.string(filename)?,
            start_line: start_line as i64,
        };
        self.functions.insert(id, self.builder.function(function));
        Ok(())
    }

    fn location(&mut self, field: Field<'_>) -> Result<()> {
        let fields = field.message("Location")?;
        let [id, mapping, address, _, is_folded] = numbers(fields)?;
        let mut lines = Vec::new();
        each(fields, 4, |field| {
            let [function, line, column] = numbers(field.message("Line")?)?;
            let function = by_id(&self.functions, "function", function)?;
            lines.push(Line { function, line: line as i64, column: column as i64 });
            Ok(())
        })?;
        let folded = (is_folded != 0).then(|| self.builder.attribute(keys::IS_FOLDED, Value::Bool(true)));
        let mapping = by_id(&self.mappings, "mapping", mapping)?;
        let location = Location { mapping, address, lines: &lines, attributes: folded.as_slice() };
        self.locations.insert(id, self.builder.location(location));
        Ok(())
    }

    fn sample(&mut self, field: Field<'_>, columns: &mut [Samples]) -> Result<()> {
        let (mut ids, mut values, mut labels) = (Vec::new(), Vec::new(), Vec::new());
        let mut fields = field.message("Sample")?;
        while let Some(field) = fields.next()? {
            match field.number {
                1 => field.varints(|id| ids.push(id))?,
                2 => field.varints(|value| values.push(value as i64))?,
                3 => labels.push(numbers(field.message("Label")?)?),
                _ => {}
            }
        }
        if values.len() != columns.len() {
            let (values, types) = (values.len(), columns.len());
            return Err(DecodeError::Invalid(format!(
                "a sample has {values} values for {types} sample types"
            )));
        }
        let stack: Result<Vec<_>> =
            ids.into_iter().map(|id| by_id(&self.locations, "location", id)).collect();
        let (stack, attributes) = (self.builder.stack(&stack?), self.labels(labels)?);
        self.budget.spend(columns.len() * (size_of_val(&attributes[..]) + 16))?;
        for (column, value) in columns.iter_mut().zip(values) {
            let link = LinkIndex::UNSET;
            column.push(Sample { stack, link, attributes: &attributes, values: &[value], timestamps: &[] });
        }
        Ok(())
    }

    /// pprof allows a key to repeat and OTLP does not, so its values become an array.
    fn labels(&mut self, mut labels: Vec<[u64; 4]>) -> Result<Vec<AttributeIndex>> {
        labels.sort_by_key(|[key, ..]| self.string(*key).ok());
        let mut attributes = Vec::new();
        for same in labels.chunk_by(|a, b| a[0] == b[0]) {
            let value = |&[_, text, number, _]: &[u64; 4]| match text {
                0 => Ok(Value::Int(number as i64)),
                _ => self.text(text).map(Value::Str),
            };
            let mut values: Vec<_> = same.iter().map(value).collect::<Result<_>>()?;
            let value = if values.len() == 1 { values.remove(0) } else { Value::Array(values) };
            let (key, unit) = (self.text(same[0][0])?, self.text(same[0][3])?);
            attributes.push(self.builder.attribute_with_unit(&key, value, &unit));
        }
        Ok(attributes)
    }

    fn scope(
        &mut self,
        fields: Fields<'_>,
        types: &[ValueType],
        columns: Vec<Samples>,
    ) -> Result<ScopeProfiles> {
        let [.., drop_frames, keep_frames, time, duration, _, period, _, default_type, doc_url] =
            numbers::<15>(fields)?;
        let mut common = Profile {
            time_unix_nano: time,
            duration_nano: duration,
            period: period as i64,
            ..Profile::default()
        };
        each(fields, 11, |field| self.value_type(field).map(|found| common.period_type = found))?;
        let texts =
            [(keys::DROP_FRAMES, drop_frames), (keys::KEEP_FRAMES, keep_frames), (keys::DOC_URL, doc_url)];
        for (key, index) in texts.into_iter().filter(|(_, index)| *index != 0) {
            let text = self.text(index)?;
            common.attributes.push(self.builder.attribute(key, text));
        }
        let mut comments = Vec::new();
        each(fields, 13, |field| field.varints(|index| comments.push(index)))?;
        if !comments.is_empty() {
            self.budget.spend(comments.len() * 160)?;
            let comments =
                comments.into_iter().map(|at| self.text(at).map(Value::Str)).collect::<Result<_>>()?;
            common.attributes.push(self.builder.attribute(keys::COMMENT, Value::Array(comments)));
        }

        // Viewers of OTLP show the first profile, and pprof shows the last type unless another is named.
        let default_name = self.string(default_type)?;
        let named = types.iter().position(|each| default_name.is_set() && each.kind == default_name);
        let mut columns: Vec<_> = columns.into_iter().enumerate().collect();
        columns[..=named.unwrap_or(types.len() - 1)].rotate_right(1);
        let mut scope = Scope::default();
        let order = columns.iter().map(|(position, _)| Value::Int(*position as i64));
        scope.attributes.set(keys::SAMPLE_TYPE_ORDER, Value::Array(order.collect()));
        if default_name.is_set() {
            scope.attributes.set(keys::DEFAULT_SAMPLE_TYPE, self.text(default_type)?);
        }
        let profile = |(position, samples): (usize, Samples)| Profile {
            sample_type: types[position],
            samples: Arc::new(samples),
            ..common.clone()
        };
        Ok(ScopeProfiles { scope, profiles: columns.into_iter().map(profile).collect() })
    }
}
