//! Works out the reads that lead from a thread to the ids of its span.

use foldhash::HashMap;
use profcol_sys::{LoadBias, ProcessAddress};

use super::abi::{JAVA_SPAN_CLASSES, JavaField, JavaHeap, JavaSpansLayout, JavaStatic};
use super::classes::{CONTEXT, Classes, KEY, Metadata, PROPAGATED_SPAN, SDK_SPAN, SPAN_CONTEXT, STORAGE};
use crate::objects::{Object, read_c_string, read_value};

const MAX_FLAGS: u64 = 4096;
const FLAGS: [&str; 5] = [
    "UseCompressedOops",
    "UseCompressedClassPointers",
    "UseCompactObjectHeaders",
    "UseZGC",
    "UseShenandoahGC",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoPath {
    /// The SDK has not been loaded, or not all of it.
    NoSdk,
    /// ZGC mends a reference only when a thread loads it, and its tables are not described.
    Barriers,
    Unknown,
}

/// How one VM writes classes and references.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    heap: JavaHeap,
    class_base: u64,
    class_shift: u32,
    mirror_is_handle: bool,
}

pub(super) struct Statics<'a> {
    pub metadata: Metadata<'a>,
    pub bias: LoadBias,
}

impl Statics<'_> {
    /// The first of `names` that is listed.
    fn read<T: bytemuck::Pod>(&self, names: &[&str]) -> Option<T> {
        let address = names.iter().find_map(|name| self.metadata.tables.statics.get(*name))?;
        read_value(self.metadata.memory, self.bias.to_process(*address))
    }

    pub fn class_of_objects(&self) -> Option<ProcessAddress> {
        let name = self.metadata.tables.statics.keys().find(|name| name.contains("::Object_klass"))?;
        self.read::<ProcessAddress>(&[name]).filter(|address| address.0 != 0)
    }

    /// Those of `FLAGS`. One that this build lacks is off.
    fn flags(&self) -> Option<[bool; FLAGS.len()]> {
        let Metadata { tables, memory } = self.metadata;
        let kind = if tables.optional("JVMFlag").is_some() { "JVMFlag" } else { "Flag" };
        let (first, count): (ProcessAddress, u64) =
            (self.read(&[&format!("{kind}::flags")])?, self.read(&[&format!("{kind}::numFlags")])?);
        let [bytes, name, value] =
            ["", "::_name", "::_addr"].map(|field| tables.optional(&format!("{kind}{field}")));
        let mut found = HashMap::default();
        for index in 0..count.min(MAX_FLAGS) {
            let flag = Object::read(memory, first + index * u64::from(bytes?), bytes?)?;
            if let Some(name) =
                read_c_string(memory, flag.pointer(name?)?).filter(|it| FLAGS.contains(&&**it))
            {
                found.insert(name, read_value::<u8>(memory, flag.pointer(value?)?)? != 0);
            }
        }
        Some(FLAGS.map(|name| found.get(name) == Some(&true)))
    }

    pub fn encoding(&self, classes: &Classes) -> Result<Encoding, NoPath> {
        let [narrow_references, narrow_classes, is_compact, uses_zgc, uses_shenandoah] =
            self.flags().ok_or(NoPath::Unknown)?;
        if uses_zgc {
            return Err(NoPath::Barriers);
        }
        let Metadata { tables, memory } = self.metadata;
        let read = || {
            let version = tables.version(memory, self.bias).ok()?;
            // A layout helper has the size of an array's header in its third byte.
            let header = |name| {
                read_value::<u8>(
                    memory,
                    classes.named(name)? + (u64::from(tables.optional("Klass::_layout_helper")?) + 2),
                )
            };
            let any = |names: &[&str]| tables.any(names).ok();
            let collecting = any(&["CollectedHeap::_is_stw_gc_active", "CollectedHeap::_is_gc_active"])?;
            let (class_bit, array_length) = if is_compact {
                (42, 8)
            } else if narrow_classes {
                (64, 12)
            } else {
                (64, 16)
            };
            let heap = JavaHeap {
                base: self.read(&[
                    "CompressedOops::_base",
                    "CompressedOops::_narrow_oop._base",
                    "Universe::_narrow_oop._base",
                ])?,
                is_collecting: (self.read::<ProcessAddress>(&["Universe::_collectedHeap"])?
                    + collecting.into())
                .0,
                reference_bytes: if narrow_references { 4 } else { 8 },
                shift: self.read(&[
                    "CompressedOops::_shift",
                    "CompressedOops::_narrow_oop._shift",
                    "Universe::_narrow_oop._shift",
                ])?,
                class_bit,
                moves_concurrently: uses_shenandoah.into(),
                array_length,
                first_reference: header("[Ljava/lang/Object;")?,
                first_unit: header("[B")?,
                thread_is_handle: (version >= 16).into(),
                thread_object: any(&["JavaThread::_vthread", "JavaThread::_threadObj"])?.into(),
                stack_base: any(&["JavaThread::_stack_base", "Thread::_stack_base"])?.into(),
            };
            let of_classes = |part: &str| {
                let owners = [
                    "CompressedKlassPointers::",
                    "CompressedKlassPointers::_narrow_klass.",
                    "Universe::_narrow_klass.",
                ];
                owners.iter().find_map(|owner| self.read::<u64>(&[&format!("{owner}{part}")]))
            };
            let (class_base, class_shift) = if narrow_classes || is_compact {
                (of_classes("_base")?, of_classes("_shift")? as u32 % 64)
            } else {
                (0, 0)
            };
            Some(Encoding { heap, class_base, class_shift, mirror_is_handle: version >= 10 })
        };
        read().ok_or(NoPath::Unknown)
    }
}

impl Encoding {
    fn in_header(&self, class: ProcessAddress) -> u32 {
        (class.0.wrapping_sub(self.class_base) >> self.class_shift) as u32
    }

    pub fn path(&self, classes: &Classes, metadata: Metadata<'_>) -> Result<JavaSpansLayout, NoPath> {
        let prefix = classes.prefix_of_api().ok_or(NoPath::NoSdk)?;
        let named = |name: &str| {
            classes.named(name).or_else(|| classes.named(&format!("{prefix}{name}"))).ok_or(NoPath::NoSdk)
        };
        let field_of = |class, name| {
            Ok(JavaField {
                klass: self.in_header(class),
                offset: metadata.field_offset(class, name).ok_or(NoPath::Unknown)?,
            })
        };
        let field = |class, name| field_of(named(class)?, name);
        let static_field = |class, name| {
            let mirror = || match self.mirror_is_handle {
                true => metadata.pointer(named(class).ok()?, "Klass::_java_mirror"),
                false => Some(named(class).ok()? + metadata.tables.optional("Klass::_java_mirror")?.into()),
            };
            Ok(JavaStatic {
                offset: field(class, name)?.offset.into(),
                mirror: mirror().ok_or(NoPath::Unknown)?.0,
            })
        };
        let (mut span_contexts, mut end_times): ([JavaField; _], [u16; _]) = Default::default();
        let of_sdk =
            classes.found.iter().rev().filter(|class| class.name.ends_with(SDK_SPAN)).filter_map(|class| {
                let end_time = metadata.field_offset(class.address, "endEpochNanos")?.try_into().ok()?;
                Some((field_of(class.address, "context").ok()?, end_time))
            });
        let known = field(PROPAGATED_SPAN, "spanContext").map(|field| (field, 0)).into_iter().chain(of_sdk);
        for (position, found) in known.take(JAVA_SPAN_CLASSES).enumerate() {
            (span_contexts[position], end_times[position]) = found;
        }
        let value = field("java/lang/ThreadLocal$ThreadLocalMap$Entry", "value")?;
        Ok(JavaSpansLayout {
            heap: self.heap,
            storage: static_field(STORAGE, "THREAD_LOCAL_STORAGE")?,
            key: static_field(KEY, "KEY")?,
            locals: JavaField { klass: 0, ..field("java/lang/Thread", "threadLocals")? },
            table: field("java/lang/ThreadLocal$ThreadLocalMap", "table")?,
            hash: field("java/lang/ThreadLocal", "threadLocalHashCode")?,
            referent: JavaField { klass: value.klass, ..field("java/lang/ref/Reference", "referent")? },
            value,
            entries: field(CONTEXT, "entries")?,
            span_contexts,
            end_times,
            is_remote: field(SPAN_CONTEXT, "remote")?,
            trace_id: field(SPAN_CONTEXT, "traceId")?,
            span_id: field(SPAN_CONTEXT, "spanId")?,
            text: field("java/lang/String", "value")?,
            byte_array: self.in_header(named("[B")?),
            char_array: self.in_header(named("[C")?),
        })
    }
}
