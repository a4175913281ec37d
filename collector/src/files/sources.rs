//! `view --source`: finds the files that profiles name, under the paths that the user gives.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use profcol_model::Profiles;
use profcol_viewer::Sources;

use super::input::files_under;
use crate::terminal::{as_text, say};

const MAX_FILE_BYTES: usize = 8 << 20;
const MAX_BYTES: usize = 512 << 20;

/// A program has run under another directory, so the file counts whose path ends most alike. A tie gives none.
fn best<'a>(wanted: &Path, namesakes: &'a [PathBuf]) -> Option<&'a PathBuf> {
    let likeness =
        |path: &&PathBuf| path.iter().rev().zip(wanted.iter().rev()).take_while(|(a, b)| a == b).count();
    let most = namesakes.iter().map(|it| likeness(&it)).max()?;
    let mut best = namesakes.iter().filter(|it| likeness(it) == most);
    best.next().filter(|_| best.next().is_none())
}

pub fn find(roots: &[PathBuf], batches: &[Profiles]) -> Result<Sources, String> {
    let (mut by_name, mut sources) = (HashMap::<_, Vec<_>>::default(), Sources::default());
    for root in roots {
        let files = files_under(root).map_err(|error| format!("cannot read {}: {error}", root.display()))?;
        files
            .into_iter()
            .for_each(|file| by_name.entry(file.file_name().map(ToOwned::to_owned)).or_default().push(file));
    }
    let functions =
        batches.iter().filter(|_| !roots.is_empty()).flat_map(|Profiles { dictionary, .. }| {
            dictionary.functions.iter().map(|function| dictionary.string(function.filename))
        });
    // Several of a profile's files can end like one of ours, as `app.py` of a library does. The closest gets it.
    let mut claims = HashMap::<_, Vec<PathBuf>>::default();
    for wanted in functions.collect::<BTreeSet<_>>().into_iter().map(Path::new) {
        let found = by_name.get(&wanted.file_name().map(ToOwned::to_owned)).and_then(|all| best(wanted, all));
        found.into_iter().for_each(|file| claims.entry(file).or_default().push(wanted.to_owned()));
    }
    let mut bytes = 0;
    for (file, claimants) in claims {
        let Some(wanted) = best(&std::path::absolute(file).unwrap_or(file.clone()), &claimants) else {
            continue;
        };
        match profcol_config::read_at_most(file, MAX_FILE_BYTES.min(MAX_BYTES - bytes)) {
            Ok(text) => {
                bytes += text.len();
                sources.insert(wanted.to_string_lossy().into_owned(), text.into());
            }
            Err(error) => say(&as_text(&format!("Leaving out {}: {error}", file.display()))),
        }
    }
    if sources.is_empty() && !roots.is_empty() {
        say("No file under --source is one that the profiles name.");
    }
    Ok(sources)
}
