//! Finds the loaded classes that lie on the way to a span, and their fields.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use crate::hotspot::{Numbers, Tables, read_symbol};
use crate::objects::{Object, read_array, read_value};

/// Large applications have a fifth of this.
const MAX_CLASSES_PER_LOOK: usize = 1 << 18;
const MAX_KNOWN_CLASSES: usize = 256;
const MAX_FIELD_BYTES: u64 = 16 << 10;
const MAX_MARKS: usize = 64;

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
    /// The addresses of some that have been read and of their names, newest first. Any can have been unloaded since,
    /// so they lie ever further apart.
    marks: Vec<[ProcessAddress; 2]>,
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

    fn symbol(self, address: ProcessAddress) -> Option<String> {
        let offsets = [self.tables.optional("Symbol::_length")?, self.tables.optional("Symbol::_body")?];
        Some(read_symbol(self.memory, address, offsets)?.1)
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
        Self { watched: vec![Watched { parent: object, marks: Vec::new() }], found: Vec::new() }
    }

    /// Gives the number of classes that have been loaded since the last look.
    pub fn look(&mut self, metadata: Metadata<'_>) -> Option<usize> {
        let (name_at, next_at) =
            (metadata.tables.optional("Klass::_name")?, metadata.tables.optional("Klass::_next_sibling")?);
        let read = |address: ProcessAddress| {
            let class = Object::read(
                metadata.memory,
                Some(address).filter(|it| it.0 != 0)?,
                name_at.max(next_at).saturating_add(8),
            )?;
            Some(([address, class.pointer(name_at)?], class.pointer(next_at)?))
        };
        let (mut count, mut position) = (0, 0);
        while let Some(Watched { parent, marks: mut earlier }) = self.watched.get(position).cloned() {
            let first = read(metadata.pointer(parent, "Klass::_subklass")?);
            let list =
                std::iter::successors(first, |(_, next)| read(*next)).take(MAX_CLASSES_PER_LOOK - count);
            let (mut marks, oldest_new) = (Vec::new(), self.found.len());
            for (number, (mark @ [address, name], _)) in (1u32..).zip(list) {
                if let Some(known) = earlier.iter().position(|it| *it == mark) {
                    marks.extend(earlier.drain(known..));
                    break;
                }
                self.note(Class { name: metadata.symbol(name).unwrap_or_default(), address }, oldest_new);
                marks.extend(number.is_power_of_two().then_some(mark));
                count += 1;
            }
            if marks.len() > MAX_MARKS {
                marks.drain(MAX_MARKS / 2..marks.len() - MAX_MARKS / 2);
            }
            self.watched[position].marks = marks;
            position += 1;
        }
        Some(count)
    }

    fn note(&mut self, class: Class, position: usize) {
        let Class { name, address } = &class;
        let (is_parent, is_wanted) = match name.rfind("opentelemetry/").map(|start| &name[start..]) {
            Some(unshaded) => (PARENTS.contains(&unshaded), OF_THE_SDK.contains(&unshaded)),
            None => (PARENTS.contains(&&**name), OF_THE_JDK.contains(&&**name)),
        };
        if is_parent
            && self.watched.len() < MAX_KNOWN_CLASSES
            && self.watched.iter().all(|it| it.parent != *address)
        {
            self.watched.push(Watched { parent: *address, marks: Vec::new() });
        }
        if is_wanted
            && self.found.len() < MAX_KNOWN_CLASSES
            && self.found.iter().all(|it| it.address != *address)
        {
            self.found.insert(position, class);
        }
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
