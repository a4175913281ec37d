//! OTLP profiles, as `ExportProfilesServiceRequest` in the layout of proto 1.10.

mod encode;

pub use encode::encode;
