//! pprof's `profile.proto`.

mod decode;
mod encode;

pub use decode::decode;
pub use encode::{encode, encode_by_type};

/// The attributes in which OTLP keeps what only pprof has.
pub(crate) mod keys {
    pub use profcol_model::keys::{DEFAULT_SAMPLE_TYPE, SAMPLE_TYPE_ORDER};

    pub const DROP_FRAMES: &str = "pprof.profile.drop_frames";
    pub const KEEP_FRAMES: &str = "pprof.profile.keep_frames";
    pub const DOC_URL: &str = "pprof.profile.doc_url";
    pub const COMMENT: &str = "pprof.profile.comment";
    pub const IS_FOLDED: &str = "pprof.location.is_folded";
    /// In the order of their fields, from 7.
    pub const MAPPING_FLAGS: [&str; 4] = [
        "pprof.mapping.has_functions",
        "pprof.mapping.has_filenames",
        "pprof.mapping.has_line_numbers",
        "pprof.mapping.has_inline_frames",
    ];
}
