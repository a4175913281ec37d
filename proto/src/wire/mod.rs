//! The protobuf wire format. Going straight between it and the model's columns saves a tree of structs.

mod reader;
mod writer;

pub(crate) use reader::{Field, Fields, Payload};
pub(crate) use writer::Writer;

pub(crate) const VARINT: u8 = 0;
pub(crate) const FIXED64: u8 = 1;
pub(crate) const DELIMITED: u8 = 2;
pub(crate) const FIXED32: u8 = 5;
