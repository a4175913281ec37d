use bytemuck::{Pod, Zeroable};
use profcol_abi::TlsPlace;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct NodeSpansLayout {
    pub isolate: TlsPlace,
    /// Where the isolate keeps the `AsyncContextFrame` that is active.
    pub frame_in_isolate: u32,
    /// The instance type of JavaScript's `Map`.
    pub map_type: u16,
    pub first_descriptor: u16,
}
