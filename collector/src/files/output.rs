//! A profile file, in the format that its name asks for.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use profcol_analysis::{Frames, Selection, default_type};
use profcol_model::Profiles;
use profcol_viewer::Question;
use tempfile::NamedTempFile;

use crate::terminal::{as_text, say};

/// A page also has a title, and the frames that it opens with.
type Encode = fn(&Profiles, &str, Frames) -> Vec<u8>;

const FORMATS: [(&str, Encode); 7] = [
    (".html", page),
    (".pb.gz", |profiles, _, _| profcol_proto::pprof::encode(profiles)),
    (".folded", |profiles, _, _| folded(profiles)),
    (".otlp", |profiles, _, _| profcol_proto::otlp::encode(profiles)),
    (".pprof", |profiles, _, _| profcol_proto::pprof::encode(profiles)),
    (".speedscope.json", |profiles, _, _| profcol_proto::foreign::speedscope::encode(profiles)),
    (".json", |profiles, _, _| profcol_proto::otlp::encode_json(profiles)),
];

fn page(profiles: &Profiles, title: &str, frames: Frames) -> Vec<u8> {
    let batches = std::slice::from_ref(profiles);
    let mut question = Question::about(Selection::all(&default_type(batches)));
    question.frames = frames;
    profcol_viewer::standalone_page(title, [batches, &[]], &question).into()
}

fn folded(profiles: &Profiles) -> Vec<u8> {
    let mut types: BTreeSet<_> =
        profiles.iter().map(|(_, scope, profile)| profiles.dictionary.measure_of(scope, profile)).collect();
    if let Some(written @ (kind, unit)) = profcol_proto::folded::written_type(profiles)
        && types.len() > 1
    {
        types.remove(&written);
        let others = types.iter().map(|(kind, unit)| format!("{kind}/{unit}")).collect::<Vec<_>>().join(", ");
        say(&as_text(&format!(
            "Folded stacks have one value, so only {kind}/{unit} is written, and not {others}. --type picks another."
        )));
    }
    profcol_proto::folded::encode(profiles)
}

/// The file appears whole or not at all. It can show other people's processes, so not everyone may read it.
pub struct Output {
    path: PathBuf,
    encode: Encode,
    frames: Frames,
}

impl Output {
    /// Fails now, and not after the work, if the file cannot be written.
    pub fn prepare(path: &Path) -> Result<Self, String> {
        let name = path.to_string_lossy().to_lowercase();
        let Some((_, encode)) = FORMATS.into_iter().find(|(extension, _)| name.ends_with(extension)) else {
            let extensions = FORMATS.map(|(extension, _)| extension).join(", ");
            return Err(format!(
                "cannot tell the format of {}: end its name in one of {extensions}",
                path.display()
            ));
        };
        let output = Self { path: path.to_owned(), encode, frames: Frames::default() };
        let trial = if path.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { output.draft() };
        trial.map_err(|error| output.failure(&error))?;
        Ok(output)
    }

    pub fn prepare_page(path: &Path) -> Result<Self, String> {
        if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("html")) {
            return Err(format!("a comparison is written as a page: end {} in .html", path.display()));
        }
        Self::prepare(path)
    }

    pub fn showing(self, frames: Frames) -> Self {
        Self { frames, ..self }
    }

    pub fn write(&self, profiles: &Profiles, title: &str) -> Result<(), String> {
        self.write_bytes(&(self.encode)(profiles, title, self.frames))
    }

    pub fn write_bytes(&self, bytes: &[u8]) -> Result<(), String> {
        let write = || {
            let mut draft = self.draft()?;
            draft.write_all(bytes)?;
            if rustix::process::geteuid().is_root() {
                // Whoever ran `sudo` has to be able to open it. Some file systems have no owners.
                let id = |name| std::env::var(name).ok()?.parse().ok();
                let _ = fchown(draft.as_file(), id("SUDO_UID"), id("SUDO_GID"));
            }
            draft.persist(&self.path).map(drop).map_err(|error| error.error)
        };
        write().map_err(|error| self.failure(&error))
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        let directory = self.path.parent().unwrap_or(Path::new("."));
        tempfile::Builder::new()
            .prefix(".profcol")
            .permissions(Permissions::from_mode(0o640))
            .tempfile_in(directory)
    }

    /// The kind alone, because the error's own text names the draft.
    fn failure(&self, error: &io::Error) -> String {
        match error.kind() {
            io::ErrorKind::NotFound => {
                format!("cannot write {}: its directory does not exist", self.path.display())
            }
            kind => format!("cannot write {}: {kind}", self.path.display()),
        }
    }
}
