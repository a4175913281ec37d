//! The collector's YAML grammar, with errors that name file, line and key.
//!
//! Settings are plain serde structs. Unknown keys are always refused, `std::time::Duration` reads Go's
//! syntax, and a key without a value keeps its default.

mod decode;
mod duration;
mod error;
mod expand;
mod id;
mod node;
mod pattern;
mod placed;
mod print;
mod source;
mod types;
mod yaml;

use std::cell::RefCell;

use serde::de::DeserializeOwned;

pub use duration::{format_duration, parse_duration};
pub use error::{Error, suggestion};
pub use id::ComponentId;
use node::{Kind, Node};
pub use pattern::Pattern;
pub use print::printable;
pub use source::read_at_most;
pub use types::{Ignored, Joined, Mode, Optional, Secret, Skipped, TextOrMap, Unsupported};

/// The largest document, and the longest text that `${}` may give.
const MAX_BYTES: usize = 16 << 20;

/// As much of a value as could be read, and whether that is all of it.
pub type Salvaged<T> = (Option<T>, Result<(), Error>);

fn is_within(key: &str, section: &str) -> bool {
    section.is_empty()
        || key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// All sources merged and expanded, before any component has read its part.
pub struct Config {
    root: Node,
    /// References that failed. They are errors only in a part that is read, as another may be another collector's.
    unexpanded: Vec<Error>,
    warnings: RefCell<Vec<Error>>,
    errors: RefCell<Vec<Error>>,
}

impl Config {
    /// Takes the values of `--config` and of `--set`.
    pub fn load(uris: &[String], overrides: &[String]) -> Result<Self, Error> {
        Self::load_with(uris, overrides, &|name| std::env::var_os(name).map(|v| v.to_string_lossy().into()))
    }

    fn load_with(uris: &[String], overrides: &[String], env: source::Environment<'_>) -> Result<Self, Error> {
        let documents = uris.iter().map(|uri| source::read_document(uri, env));
        let mut documents = documents.chain(overrides.iter().map(|text| source::read_override(text)));
        let mut root = documents.next().ok_or_else(|| Error::new("give a configuration with --config"))??;
        for document in documents {
            root.merge(document?);
        }
        let expand::Findings { warnings, failures } = expand::expand(&mut root, env)?;
        Ok(Self { root, unexpanded: failures, warnings: warnings.into(), errors: RefCell::default() })
    }

    /// Reads the value at `path`. One that is missing reads like an empty map.
    pub fn decode<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Error> {
        let (value, verdict) = self.salvage(path);
        verdict.map(|()| value.expect("a failure has an error"))
    }

    /// Like [`Self::decode`], and gives what is left without the wrong keys, so that it can be checked further.
    pub fn salvage<T: DeserializeOwned>(&self, path: &[&str]) -> Salvaged<T> {
        let key = path.join(".");
        if let Err(error) = self.expanded(|failed| is_within(failed, &key) || is_within(&key, failed)) {
            return (None, Err(error));
        }
        let (node, exact) = self.root.nearest(path);
        let absent = Node::new(Kind::Null, &node.origin);
        let decode::Decoded { value, warnings, errors } =
            decode::decode(if exact { node } else { &absent }, key);
        let errors: Vec<_> =
            errors.into_iter().map(|error| error.explained_by(&self.warnings.borrow())).collect();
        self.warnings.borrow_mut().extend(warnings);
        // A list without its wrong items would give the others wrong numbers in messages.
        let has_item =
            |error: &Error| error.key().is_some_and(|key| key.split('.').any(|it| it.parse::<u32>().is_ok()));
        (value.filter(|_| !errors.iter().any(has_item)), Error::joined(errors).map_or(Ok(()), Err))
    }

    fn expanded(&self, matters: impl Fn(&str) -> bool) -> Result<(), Error> {
        let failed = self.unexpanded.iter().filter(|error| matters(error.key().unwrap_or_default()));
        Error::joined(failed.cloned().collect()).map_or(Ok(()), Err)
    }

    /// The keys of the map at `path`, in the order they were written.
    pub fn keys(&self, path: &[&str]) -> Result<Vec<&str>, Error> {
        self.expanded(|failed| is_within(&path.join("."), failed))?;
        match self.root.nearest(path) {
            (Node { kind: Kind::Map(entries), .. }, true) => {
                Ok(entries.iter().map(|(key, _)| &**key).collect())
            }
            (Node { kind: Kind::Null, .. }, _) | (_, false) => Ok(Vec::new()),
            (other, true) => Err(self.error_at(path, format!("expected a map, found {}", other.describe()))),
        }
    }

    /// An error at the line of `path`, or of the nearest key above it that is written down.
    pub fn error_at(&self, path: &[&str], message: impl Into<String>) -> Error {
        let error = Error::new(message).at(&self.root.nearest(path).0.origin, &path.join("."));
        error.explained_by(&self.warnings.borrow())
    }

    pub fn warn(&self, warning: Error) {
        self.warnings.borrow_mut().extend(warning.separated().into_iter().map(|it| it.explained_by(&[])));
    }

    /// Notes an error, so that checking can go on and [`Self::verdict`] shows them all.
    pub fn refuse(&self, error: Error) {
        let mut errors = self.errors.borrow_mut();
        for error in error.separated() {
            if !errors.contains(&error) {
                errors.push(error);
            }
        }
    }

    pub fn verdict(&self) -> Result<(), Error> {
        Error::joined(self.errors.borrow().clone()).map_or(Ok(()), Err)
    }

    /// For checking a file away from where it runs: an error that an unset variable causes becomes a warning.
    pub fn excuse_unset_variables(&self) {
        let mut errors = self.errors.borrow_mut();
        self.warnings.borrow_mut().extend(errors.extract_if(.., |error| error.is_from_unset_variable()));
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take().iter().map(Error::to_string).collect()
    }
}

#[cfg(test)]
mod tests;
