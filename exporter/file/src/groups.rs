//! `group_by`: a file for each value of a resource attribute.

use std::collections::BTreeMap;
use std::path::PathBuf;

use profcol_model::Attributes;
use profcol_pipeline::{Data, Invalid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GroupBy {
    pub enabled: bool,
    resource_attribute: String,
    pub max_open_files: u32,
}

impl Default for GroupBy {
    fn default() -> Self {
        Self {
            enabled: false,
            resource_attribute: "fileexporter.path_segment".to_owned(),
            max_open_files: 100,
        }
    }
}

/// A peer chooses `value`, so no part of it may lead upwards, also together with the text around the `*`.
fn fill(pattern: &str, value: &str) -> Option<PathBuf> {
    let parts: Vec<_> = value.split('/').filter(|part| part.contains(|character| character != '.')).collect();
    let is_usable = !parts.is_empty() && value.len() <= 200 && !value.contains('\0');
    is_usable.then(|| pattern.replacen('*', &parts.join("/"), 1).into())
}

impl GroupBy {
    pub fn check(&self, path: &str) -> Result<(), Invalid> {
        let has_place = path.matches('*').count() == 1 && !path.starts_with('*');
        Invalid::unless(
            !self.enabled || has_place,
            "path",
            "with `group_by` it needs one `*`, not at its start",
        )
    }

    /// Also gives the number of items that belong to no group.
    pub fn divide(&self, data: Data, pattern: &str) -> (BTreeMap<PathBuf, Data>, usize) {
        if !self.enabled {
            return ([(pattern.into(), data)].into(), 0);
        }
        let path_of =
            |resource: &Attributes| fill(pattern, resource.get(&self.resource_attribute)?.as_str()?);
        let mut groups = data.grouped_by_resource(path_of);
        let left_out = groups.remove(&None).map_or(0, |data| data.item_count());
        (groups.into_iter().filter_map(|(path, data)| Some((path?, data))).collect(), left_out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_leave_the_directory() {
        assert_eq!(fill("out/*.json", "/../../etc/./x"), Some("out/etc/x.json".into()));
        for value in ["", ".", "..", "/", "a\0"] {
            assert_eq!(fill("out/.*/x", value), None);
        }
    }
}
