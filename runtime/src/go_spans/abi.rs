use bytemuck::{Pod, Zeroable};

pub const GO_CONTEXT_KINDS: usize = 4;
/// It is set in the slot of a span to which a context leads.
pub const GO_THROUGH_CONTEXT: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct GoSpansLayout {
    /// The method tables with which the standard contexts are a `Context`. The first is that of `valueCtx`.
    pub contexts: [u64; GO_CONTEXT_KINDS],
    /// The type `Context`, which starts the method tables of all.
    pub context_type: u64,
    /// The type `IDGenerator`. A span's tracer has a provider, and that has one of these.
    pub id_generator_type: u64,
    /// The SDK's `nonRecordingSpan`.
    pub unsampled_type: u64,
    /// From the thread pointer to the running `g`.
    pub g: i32,
    /// Of the size class of spans: 2^32 divided by it and rounded up, and the bytes before each.
    pub size_inverse: u32,
    pub allocation_header: u16,
    pub current_g_in_m: u16,
    /// Offsets in a `recordingSpan`.
    pub parent: u16,
    pub kind: u16,
    pub end_time: u16,
    pub span_context: u16,
    pub tracer: u16,
    pub provider_in_tracer: u16,
    pub id_generator_in_provider: u16,
    pub unused: [u16; 3],
}

/// A word of the stack that points somewhere. Places count down from the stack's upper end.
///
/// The first of a section has the low half of that end as its slot, and the last deferred call as its target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct GoPointer {
    pub slot: u32,
    /// If it is 0, the word leads to an open span, and a `GoOpenSpan` follows.
    pub target: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct GoOpenSpan {
    /// Its trace id and span id. One that is not sampled has no trace id, and its address for the other.
    pub ids: [u64; 3],
    pub parent_id: u64,
}
