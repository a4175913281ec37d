//! What `profcol explain` learns of a process without waiting for its samples.

use std::sync::Arc;

use profcol_executable::Executable;
use profcol_model::Attributes;

#[derive(Default)]
pub struct Facts {
    pub is_target: bool,
    pub attributes: Attributes,
    /// A sentence about each way in which it publishes spans, or fails to.
    pub spans: Vec<&'static str>,
    /// One about each runtime.
    pub runtimes: Vec<String>,
    /// Empty if the mappings cannot be read.
    pub mappings: Vec<MappingFacts>,
}

pub struct MappingFacts {
    /// As in a profile. It is empty for generated code.
    pub name: String,
    pub executable: Option<Arc<Executable>>,
    pub unwound_by: String,
}
