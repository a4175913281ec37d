//! Profiles in memory: samples in columns, over an interned dictionary.
//!
//! Indices are trusted here. Decoders check them once, and [`DictionaryBuilder`] only hands out valid ones.

mod abort_frames;
mod builder;
mod columns;
mod dictionary;
mod edit;
mod frames;
mod generated;
mod import;
mod index;
pub mod keys;
mod levels;
mod profiles;
mod ragged;
mod samples;
mod split;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod value;

pub use builder::DictionaryBuilder;
pub use columns::Column;
pub use dictionary::{Attribute, Dictionary, Function, Line, Link, Location, Mapping, Strings};
pub use frames::{Frame, INCOMPLETE_PREFIX, incomplete_reason, is_unnamed};
pub use generated::{attributes_from_proto, link_from_proto, value_from_proto};
pub use import::{Importer, Merger};
pub use index::{
    AttributeIndex, FunctionIndex, LinkIndex, LocationIndex, MappingIndex, StackIndex, StringIndex,
};
pub use levels::{LevelSource, is_level};
pub use profiles::{
    EntityRef, Profile, Profiles, Resource, ResourceProfiles, Scope, ScopeProfiles, ValueType,
};
pub use ragged::Ragged;
pub use samples::{Sample, Samples};
pub use value::{Attributes, Value};
