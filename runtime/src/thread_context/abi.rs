use bytemuck::{Pod, Zeroable};
use profcol_abi::TlsPlace;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadContextLayout {
    pub variable: TlsPlace,
    /// Whether the record is that of Elastic's earlier protocol.
    pub is_elastic: u32,
}
