//! Reads profiles from a file, a directory, a history or standard input.

use std::io::Read;
use std::path::{Path, PathBuf};

use profcol_analysis::{EVERY_TYPE, extent};
use profcol_history::{History, Location, Skipped};
use profcol_model::{Profiles, keys};
use walkdir::WalkDir;

use crate::Failure;
use crate::filters::Filters;
use crate::terminal::{as_text, say};

const STANDARD_INPUT: &str = "-";
const MAX_FILE_BYTES: usize = 1 << 30;
/// Of one input.
const MAX_UNPACKED_BYTES: usize = 4 << 30;
const MAX_ENTRIES: usize = 1 << 20;

/// In order of their names, without the hidden ones.
pub(super) fn files_under(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    let is_wanted = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut files = Vec::new();
    for (number, entry) in
        WalkDir::new(directory).sort_by_file_name().into_iter().filter_entry(is_wanted).enumerate()
    {
        if number == MAX_ENTRIES {
            return Err(format!("it holds more than {MAX_ENTRIES} files").into());
        }
        files.extend(Some(entry?.into_path()).filter(|path| path.is_file()));
    }
    Ok(files)
}

fn read_file(path: &Path, limit: usize) -> Result<Vec<Profiles>, Failure> {
    let mut bytes = Vec::new();
    if path != STANDARD_INPUT {
        bytes = profcol_config::read_at_most(path, MAX_FILE_BYTES)?;
    } else if std::io::stdin().take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_FILE_BYTES {
        return Err(format!("it is over {} MiB", MAX_FILE_BYTES >> 20).into());
    }
    if bytes.starts_with(profcol_history::MAGIC) {
        return Ok(vec![profcol_history::decode(bytes.into())?]);
    }
    Ok(profcol_proto::file::decode(&bytes, limit)?)
}

/// With `is_labelled`, each profile gets the path of its file as an attribute.
fn read_one(path: &Path, is_labelled: bool) -> Result<Vec<Profiles>, Failure> {
    let is_directory = path != STANDARD_INPUT && path.is_dir();
    let files = if is_directory { files_under(path)? } else { vec![path.to_owned()] };
    let (mut batches, mut bytes) = (Vec::new(), 0);
    for file in files {
        let mut own = match read_file(&file, MAX_UNPACKED_BYTES) {
            Err(error) if is_directory => {
                say(&as_text(&format!("Leaving out {}: {error}", file.display())));
                continue;
            }
            result => result?,
        };
        bytes += own.iter().map(Profiles::heap_bytes).sum::<usize>();
        if bytes > MAX_UNPACKED_BYTES {
            return Err(format!(
                "its profiles take over {} MiB; give some of its files",
                MAX_UNPACKED_BYTES >> 20
            )
            .into());
        }
        let owners = own.iter_mut().flat_map(|batch| &mut batch.resources).filter(|_| is_labelled);
        owners.for_each(|owner| owner.resource.attributes.set(keys::FILE, &*file.to_string_lossy()));
        batches.extend(own);
    }
    if batches.is_empty() { Err("it holds no profile".into()) } else { Ok(batches) }
}

pub struct Input {
    pub batches: Vec<Profiles>,
    /// Their times no longer count from the ends of a history, since only a part of that has been read.
    pub filters: Filters,
    /// Whether the filters have left something unread.
    pub is_partial: bool,
}

fn unreadable(path: &Path, error: impl std::fmt::Display) -> String {
    let name = if path == STANDARD_INPUT { "standard input".to_owned() } else { path.display().to_string() };
    format!("cannot read {name}: {error}")
}

pub fn read(paths: &[PathBuf], is_labelled: bool, filters: &Filters) -> Result<Input, String> {
    let (mut batches, mut histories, mut filters) = (Vec::new(), Vec::new(), filters.clone());
    for path in paths {
        if Location::is_at(path) {
            histories
                .push((path, History::open(&Location::of(path)).map_err(|error| unreadable(path, error))?));
        } else {
            batches.extend(read_one(path, is_labelled).map_err(|error| unreadable(path, error))?);
        }
    }
    if !histories.is_empty() {
        let mut all = Vec::from_iter(extent(&batches));
        for (path, history) in histories.iter().filter(|_| filters.is_relative()) {
            all.extend(history.extent().map_err(|error| unreadable(path, error))?);
        }
        filters = filters.fixed_in(
            &all.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default(),
        );
    }
    for (path, history) in &histories {
        let read = history.read(&filters.selection(EVERY_TYPE, &(0..0)), u64::MAX, MAX_UNPACKED_BYTES);
        let (found, skipped) = read.map_err(|error| unreadable(path, error))?;
        skipped
            .iter()
            .for_each(|Skipped(file, cause)| say(&as_text(&format!("Leaving out {file}: {cause}"))));
        if found.is_empty() && filters.is_empty() {
            return Err(unreadable(path, "it holds no profile"));
        }
        batches.extend(found);
    }
    profcol_proto::folded::match_units(&mut batches);
    Ok(Input { is_partial: !histories.is_empty() && !filters.is_empty(), batches, filters })
}

/// A page is sent to other people, so it shows no directories.
pub(super) fn title(paths: &[PathBuf]) -> String {
    let name = |path: &PathBuf| match path.file_name().unwrap_or(path.as_os_str()).to_string_lossy() {
        name if name == STANDARD_INPUT => "standard input".to_owned(),
        name => name.into_owned(),
    };
    paths.iter().map(name).collect::<Vec<_>>().join(", ")
}
