//! The name under which an exporter writes, and by which it knows its own files.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use profcol_history::Agent;

/// For a bucket.
pub(crate) fn of_host(exporter: &str) -> Result<Agent, String> {
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    Agent::new(&format!("{host}-{:08x}", crc32fast::hash(exporter.as_bytes())))
}

/// Profiles name what other users run, so they are not for everyone to read.
pub(crate) fn create(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o750).create(directory)
}

/// A pod has another host name after each rollout, so a directory keeps the names of its agents itself, as hidden
/// files. An exporter takes over one of its own id that nobody has locked, or else makes one.
pub(crate) fn of_directory(directory: &Path, exporter: &str) -> io::Result<(Agent, File)> {
    let start = format!("{:08x}-", crc32fast::hash(exporter.as_bytes()));
    let names = directory
        .read_dir()?
        .flatten()
        .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(".agent-")?.to_owned()));
    let mut known: Vec<_> = names.filter(|name| name.starts_with(&start)).collect();
    known.sort();
    for name in known.into_iter().chain([format!("{start}{:08x}", fastrand::u32(..))]) {
        let (Ok(agent), file) = (Agent::new(&name), File::create(directory.join(format!(".agent-{name}")))?)
        else {
            continue;
        };
        if file.try_lock().is_ok() {
            return Ok((agent, file));
        }
    }
    Err(io::Error::other("its file system has no locks; set `agent`"))
}
