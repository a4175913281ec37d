use bytemuck::{Pod, Zeroable};

pub const JAVA_SPAN_CLASSES: usize = 4;

/// A field, with the class as which an object's header must name it. 0 stands for any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct JavaField {
    pub klass: u32,
    pub offset: u32,
}

/// A static field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct JavaStatic {
    /// Of the pointer to the object that stands for the class. It does not move.
    pub mirror: u64,
    pub offset: u64,
}

/// How one VM writes objects and references.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct JavaHeap {
    pub base: u64,
    /// Of the byte that is set while the world is stopped for the collector.
    pub is_collecting: u64,
    pub reference_bytes: u8,
    pub shift: u8,
    /// The class is in the 32 bits that start at this bit of the header.
    pub class_bit: u8,
    /// Whether the collector moves objects while threads run.
    pub moves_concurrently: u8,
    pub array_length: u8,
    pub first_reference: u8,
    pub first_unit: u8,
    pub thread_is_handle: u8,
    /// Offsets in a `JavaThread`.
    pub thread_object: u32,
    pub stack_base: u32,
}

/// The path from a thread to the ids of its span, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct JavaSpansLayout {
    pub heap: JavaHeap,
    pub storage: JavaStatic,
    pub key: JavaStatic,
    pub locals: JavaField,
    pub table: JavaField,
    pub hash: JavaField,
    pub referent: JavaField,
    pub value: JavaField,
    pub entries: JavaField,
    pub span_contexts: [JavaField; JAVA_SPAN_CLASSES],
    /// Of a span's end, in each of those classes that has one.
    pub end_times: [u16; JAVA_SPAN_CLASSES],
    pub is_remote: JavaField,
    pub trace_id: JavaField,
    pub span_id: JavaField,
    pub text: JavaField,
    pub byte_array: u32,
    pub char_array: u32,
}
