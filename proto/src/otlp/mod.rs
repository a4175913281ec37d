//! OTLP profiles, as `ExportProfilesServiceRequest`. The layouts of proto 1.8 to 1.10 are read, and 1.10 written.

mod check;
mod common;
mod decode;
mod dictionary;
mod encode;
mod layout;

pub use decode::{Decoded, decode, decode_current};
pub use encode::encode;
pub use layout::Layout;
