//! A selection, summed by the values of one attribute.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::HashMap;
use profcol_model::Profiles;
use profcol_model::keys::THREAD_NAME;

use crate::{SERVICE, Selection, THREAD, TRACE_ID};

/// Heaviest first. The samples that lack the attribute are under the empty value.
pub struct Breakdown(pub Vec<(String, i64)>);

impl Breakdown {
    pub fn new(batches: &[Profiles], selection: &Selection, key: &str) -> Self {
        let mut sums: HashMap<String, i64> = HashMap::default();
        for batch in &*selection.summable(batches) {
            selection.visit(batch, |row, amount| {
                let value = row.attribute(key).unwrap_or_default();
                match sums.get_mut(&*value) {
                    Some(sum) => *sum = sum.saturating_add(amount.value),
                    None => _ = sums.insert(value.into_owned(), amount.value),
                }
            });
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_unstable_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
        Self(sums)
    }
}

/// What samples can be filtered by.
pub fn attribute_keys(batches: &[Profiles]) -> BTreeSet<&str> {
    let mut keys = BTreeSet::from([SERVICE]);
    for batch in batches {
        let (dictionary, mut is_used) = (&batch.dictionary, vec![false; batch.dictionary.attributes.len()]);
        for (resource, _, profile) in batch.iter() {
            keys.extend(resource.attributes.iter().map(|(key, _)| key));
            profile.samples.attributes.items().iter().for_each(|index| is_used[index.position()] = true);
        }
        let used = dictionary.attributes.iter().zip(is_used).skip(1).filter(|(_, is_used)| *is_used);
        keys.extend(used.map(|(attribute, _)| dictionary.string(attribute.key)));
        keys.extend((dictionary.links.len() > 1).then_some(TRACE_ID));
    }
    keys.extend(keys.contains(THREAD_NAME).then_some(THREAD));
    keys
}
