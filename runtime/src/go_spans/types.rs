//! The offsets of the SDK's types, from the descriptions that even a stripped program has of them.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::abi::GoSpansLayout;
use crate::objects::{read_array, read_value};

const KIND: u64 = 23;
const ELEMENT: u64 = 48;
/// Of the slice of a struct's fields, or of an interface's methods.
const MEMBERS: u64 = 56;
const INTERFACE: u8 = 20;
const POINTER: u8 = 22;
const STRUCT: u8 = 25;
const MAX_FIELDS: u64 = 64;
const METHODS_OF_CONTEXT: u64 = 4;
/// The allocator's sizes that a span could have. Each fills single pages.
const SIZE_CLASSES: [u64; 14] = [288, 320, 352, 384, 416, 448, 480, 512, 576, 640, 704, 768, 896, 1024];
/// From Go 1.22, a larger object follows a pointer to its type.
const LARGEST_WITHOUT_HEADER: u64 = 512;
/// What `chain.h` can copy of a span.
const MAX_COPIED_BYTES: u16 = 480;

struct Field {
    name: Vec<u8>,
    of_type: ProcessAddress,
    offset: u16,
}

struct Struct(Vec<Field>);

impl Struct {
    fn field(&self, name: &str) -> Option<&Field> {
        self.0.iter().find(|field| field.name == name.as_bytes())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Types<'a> {
    pub memory: &'a dyn Memory,
    pub minor_version: u32,
}

impl Types<'_> {
    fn is(self, of_type: ProcessAddress, kind: u8) -> Option<()> {
        (read_value::<u8>(self.memory, of_type + KIND)? & 31 == kind).then_some(())
    }

    fn struct_at(self, of_type: ProcessAddress) -> Option<Struct> {
        self.is(of_type, STRUCT)?;
        let [first, count]: [u64; 2] = read_value(self.memory, of_type + MEMBERS)?;
        let field = |[name, of_type, offset]: [u64; 3]| {
            let length: u8 = read_value(self.memory, ProcessAddress(name) + 1)?;
            Some(Field {
                name: read_array(self.memory, ProcessAddress(name) + 2, length.into(), u64::MAX)?,
                of_type: ProcessAddress(of_type),
                // Go 1.18 has a flag in the lowest bit.
                offset: (offset >> u8::from(self.minor_version <= 18)).try_into().ok()?,
            })
        };
        let fields = read_array(self.memory, ProcessAddress(first), count, MAX_FIELDS)?;
        fields.into_iter().map(field).collect::<Option<_>>().map(Struct)
    }

    fn struct_behind(self, pointer: ProcessAddress) -> Option<Struct> {
        self.is(pointer, POINTER)?;
        self.struct_at(self.memory.pointer(pointer + ELEMENT)?)
    }

    /// Gives nothing unless the address is that of the type `recordingSpan`.
    pub fn layout_of_span(self, of_type: ProcessAddress) -> Option<GoSpansLayout> {
        let span = self.struct_at(of_type)?;
        let (own, tracer) = (span.field("spanContext")?, span.field("tracer")?);
        let ids = self.struct_at(own.of_type)?;
        (ids.field("traceID")?.offset == 0 && ids.field("spanID")?.offset == 16).then_some(())?;
        let of_tracer = self.struct_behind(tracer.of_type)?;
        let provider = of_tracer.field("provider")?;
        let of_provider = self.struct_behind(provider.of_type)?;
        let generator = of_provider.field("idGenerator")?;
        self.is(generator.of_type, INTERFACE)?;
        let bytes = self.memory.word(of_type)?;
        let header = if bytes > LARGEST_WITHOUT_HEADER && self.minor_version >= 22 { 8 } else { 0 };
        let class = SIZE_CLASSES.into_iter().find(|class| *class - header >= bytes)?;
        let (parent, end_time) = (span.field("parent")?.offset, span.field("endTime")?.offset);
        let kind = span.field("spanKind")?.offset;
        (span.field("Span")?.offset == 0
            && parent.max(end_time).max(kind) < own.offset
            && own.offset <= MAX_COPIED_BYTES)
            .then_some(GoSpansLayout {
                id_generator_type: generator.of_type.0,
                size_inverse: (1u64 << 32).div_ceil(class) as u32,
                allocation_header: header as u16,
                parent,
                kind,
                end_time,
                span_context: own.offset,
                tracer: tracer.offset,
                provider_in_tracer: provider.offset,
                id_generator_in_provider: generator.offset,
                ..GoSpansLayout::default()
            })
    }

    pub fn is_unsampled_span(self, of_type: ProcessAddress) -> bool {
        self.struct_at(of_type)
            .is_some_and(|span| span.field("tracer").is_some() && span.field("sc").is_some())
    }

    /// The position in [`GoSpansLayout::contexts`], if the address is that of such a method table.
    pub fn kind_of_context(self, methods: ProcessAddress) -> Option<usize> {
        let [interface, of_type]: [ProcessAddress; 2] = read_value(self.memory, methods)?;
        self.is(interface, INTERFACE)?;
        (self.memory.word(interface + MEMBERS + 8)? == METHODS_OF_CONTEXT).then_some(())?;
        let context = self.struct_behind(of_type).or_else(|| self.struct_at(of_type))?;
        let has = |names: [&str; 2]| {
            context.0.first().is_some_and(|it| it.name == names[0].as_bytes())
                && context.field(names[1]).is_some()
        };
        [["Context", "val"], ["Context", "children"], ["cancelCtx", "deadline"], ["c", "c"]]
            .into_iter()
            .position(has)
    }
}
