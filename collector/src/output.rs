//! A profile file, in the format that its name asks for.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use profcol_model::Profiles;
use tempfile::NamedTempFile;

type Encode = fn(&Profiles) -> Vec<u8>;

const FORMATS: [(&str, Encode); 3] = [
    (".pb.gz", profcol_proto::pprof::encode),
    (".folded", profcol_proto::folded::encode),
    (".otlp", profcol_proto::otlp::encode),
];

/// The file appears whole or not at all.
pub struct Output {
    path: PathBuf,
    encode: Encode,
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
        let output = Self { path: path.to_owned(), encode };
        let trial = if path.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { output.draft() };
        trial.map_err(|error| output.failure(&error))?;
        Ok(output)
    }

    pub fn write(&self, profiles: &Profiles) -> Result<(), String> {
        let write = || {
            let mut draft = self.draft()?;
            draft.write_all(&(self.encode)(profiles))?;
            draft.persist(&self.path).map(drop).map_err(|error| error.error)
        };
        write().map_err(|error| self.failure(&error))
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        let directory = self.path.parent().unwrap_or(Path::new("."));
        tempfile::Builder::new()
            .prefix(".profcol")
            .permissions(Permissions::from_mode(0o666))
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
