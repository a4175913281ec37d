use bytemuck::{Pod, Zeroable};
use profcol_abi::TlsPlace;

/// The offsets that differ between builds. Those of an object's fields count from the end of its header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PythonObjects {
    pub cached_keys: u16,
    pub minor: u8,
    pub header_bytes: u8,
    pub context: u8,
    pub text: u8,
    pub tuple_items: u8,
    /// How far before an instance the pointer to its dictionary is, from 3.11.
    pub managed_dict: u8,
}

/// The first four fields lead to the thread state, as in `PythonLayout`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PythonSpansLayout {
    pub key: u32,
    pub variable: TlsPlace,
    pub thread_id: u16,
    pub may_use_musl: u16,
    pub objects: PythonObjects,
}
