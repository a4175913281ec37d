//! Finds the loaded classes that lie on the way to a span, and their fields.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use crate::hotspot::{Numbers, Tables};
use crate::objects::{Object, read_array, read_value};

/// Large applications have a tenth of this.
const MAX_CLASSES_PER_LOOK: usize = 1 << 19;
const MAX_KNOWN_CLASSES: usize = 256;
const MAX_FIELD_BYTES: u64 = 16 << 10;
/// The wanted names are shorter.
const SYMBOL_BYTES: u16 = 160;
/// Some of them may have been unloaded by the next look.
const REMEMBERED_HEADS: usize = 16;

pub(super) const STORAGE: &str = "opentelemetry/context/ThreadLocalContextStorage";
pub(super) const CONTEXT: &str = "opentelemetry/context/ArrayBasedContext";
pub(super) const KEY: &str = "opentelemetry/api/trace/SpanContextKey";
pub(super) const PROPAGATED_SPAN: &str = "opentelemetry/api/trace/PropagatedSpan";
pub(super) const SDK_SPAN: &str = "opentelemetry/sdk/trace/SdkSpan";
pub(super) const SPAN_CONTEXT: &str = "opentelemetry/api/internal/AutoValue_ImmutableSpanContext";
/// They can have any prefix, as shading gives them one.
const OF_THE_SDK: [&str; 6] = [STORAGE, CONTEXT, KEY, PROPAGATED_SPAN, SDK_SPAN, SPAN_CONTEXT];
const OF_THE_JDK: [&str; 9] = [
    "java/lang/Thread",
    "java/lang/ThreadLocal",
    "java/lang/ThreadLocal$ThreadLocalMap",
    "java/lang/ThreadLocal$ThreadLocalMap$Entry",
    "java/lang/ref/Reference",
    "java/lang/String",
    "[B",
    "[C",
    "[Ljava/lang/Object;",
];
/// The classes of which a wanted one is a subclass, other than `Object`.
const PARENTS: [&str; 4] = [
    "java/lang/Enum",
    "java/lang/ref/Reference",
    "java/lang/ref/WeakReference",
    "opentelemetry/api/internal/ImmutableSpanContext",
];

#[derive(Clone)]
pub(super) struct Class {
    pub name: String,
    pub address: ProcessAddress,
}

/// The VM puts a new class first among its parent's subclasses. So a look reads only what is new.
#[derive(Clone)]
struct Watched {
    parent: ProcessAddress,
    heads: Vec<ProcessAddress>,
}

/// Oldest first.
#[derive(Clone, Default)]
pub(super) struct Classes {
    watched: Vec<Watched>,
    pub found: Vec<Class>,
}

#[derive(Clone, Copy)]
pub(super) struct Metadata<'a> {
    pub tables: &'a Tables,
    pub memory: &'a dyn Memory,
}

impl Metadata<'_> {
    pub fn pointer(self, object: ProcessAddress, field: &str) -> Option<ProcessAddress> {
        self.memory.pointer(object + self.tables.optional(field)?.into())
    }

    /// Gives nothing for a long one.
    fn symbol(self, address: ProcessAddress) -> Option<String> {
        let (length, body) =
            (self.tables.optional("Symbol::_length")?, self.tables.optional("Symbol::_body")?);
        let to_end_of_page = (4096 - address.0 % 4096) as u16;
        let read = |bytes| Object::read(self.memory, address, bytes);
        let symbol = read(SYMBOL_BYTES).or_else(|| read(to_end_of_page))?;
        let text = symbol.0.get(body.into()..)?.get(..symbol.field::<u16>(length)?.into())?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    /// Each field's index of its name, and its offset.
    fn fields(self, class: ProcessAddress) -> Option<Vec<(u32, u32)>> {
        let Some(stream) = self.pointer(class, "InstanceKlass::_fieldinfo_stream") else {
            let array = self.pointer(class, "InstanceKlass::_fields")?;
            let count: u16 = read_value(
                self.memory,
                class + self.tables.optional("InstanceKlass::_java_fields_count")?.into(),
            )?;
            let fields: Vec<[u16; 6]> =
                read_array(self.memory, array + 4, count.into(), MAX_FIELD_BYTES / 12)?;
            let offset = |low, high| (u32::from(high) << 16 | u32::from(low)) >> 2;
            return Some(
                fields
                    .into_iter()
                    .map(|[_, name, _, _, low, high]| (name.into(), offset(low, high)))
                    .collect(),
            );
        };
        let length: u32 = read_value(self.memory, stream)?;
        let bytes = read_array(self.memory, stream + 4, length.into(), MAX_FIELD_BYTES)?;
        let mut numbers = Numbers::without_zeros(&bytes);
        let (count, _injected) = (numbers.unsigned()?, numbers.unsigned()?);
        let field = |_| {
            let [name, _signature, offset, _access, flags] = std::array::from_fn(|_| numbers.unsigned());
            // Each of these flags stands for one more number: a first value, a generic signature, a group.
            (0..(flags? & 0b10101).count_ones()).try_for_each(|_| numbers.unsigned().map(drop))?;
            name.zip(offset)
        };
        (0..count).map(field).collect()
    }

    pub fn field_offset(self, class: ProcessAddress, name: &str) -> Option<u32> {
        let constants =
            self.pointer(class, "InstanceKlass::_constants")? + self.tables.optional("ConstantPool")?.into();
        let name_at = |index: u32| {
            self.symbol(ProcessAddress(self.memory.word(constants + 8 * u64::from(index))? & !1))
        };
        let is_it = |(index, _): &(u32, u32)| name_at(*index).is_some_and(|it| it == name);
        self.fields(class)?.into_iter().find(is_it).map(|(_, offset)| offset)
    }
}

impl Classes {
    pub fn under(object: ProcessAddress) -> Self {
        Self { watched: vec![Watched { parent: object, heads: Vec::new() }], found: Vec::new() }
    }

    /// Gives whether any class has been loaded since the last look.
    pub fn look(&mut self, metadata: Metadata<'_>) -> Option<bool> {
        let (name_at, next_at) =
            (metadata.tables.optional("Klass::_name")?, metadata.tables.optional("Klass::_next_sibling")?);
        let (mut left, mut position) = (MAX_CLASSES_PER_LOOK, 0);
        while let Some(Watched { parent, heads }) = self.watched.get(position).cloned() {
            let (mut address, mut new_heads, before) =
                (metadata.pointer(parent, "Klass::_subklass")?, Vec::new(), self.found.len());
            while address.0 != 0 && !heads.contains(&address) && left > 0 {
                let Some(class) =
                    Object::read(metadata.memory, address, name_at.max(next_at).saturating_add(8))
                else {
                    break;
                };
                let name = metadata.symbol(class.pointer(name_at)?).unwrap_or_default();
                let is_among = |names: &[&str]| {
                    names.iter().any(|it| name == *it || (it.starts_with('o') && name.ends_with(it)))
                };
                if is_among(&PARENTS)
                    && self.watched.len() < MAX_KNOWN_CLASSES
                    && self.watched.iter().all(|it| it.parent != address)
                {
                    self.watched.push(Watched { parent: address, heads: Vec::new() });
                }
                if (is_among(&OF_THE_SDK) || is_among(&OF_THE_JDK))
                    && self.found.len() < MAX_KNOWN_CLASSES
                    && self.found.iter().all(|it| it.address != address)
                {
                    self.found.insert(before, Class { name, address });
                }
                new_heads.extend((new_heads.len() < REMEMBERED_HEADS).then_some(address));
                (address, left) = (class.pointer(next_at)?, left - 1);
            }
            self.watched[position].heads =
                new_heads.into_iter().chain(heads).take(REMEMBERED_HEADS).collect();
            position += 1;
        }
        Some(left < MAX_CLASSES_PER_LOOK)
    }

    /// The one that was loaded last.
    pub fn named(&self, name: &str) -> Option<ProcessAddress> {
        self.found.iter().rev().find(|class| class.name == name).map(|class| class.address)
    }

    /// Of the API that holds the context. Beside the agent's, an application's own only passes calls on to it.
    pub fn prefix_of_api(&self) -> Option<&str> {
        let prefixes = self.found.iter().filter_map(|class| class.name.strip_suffix(STORAGE));
        prefixes.max_by_key(|prefix| prefix.contains("javaagent"))
    }
}
