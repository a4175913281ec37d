//! The library that samples `malloc`, from `sdk/malloc/`.

use std::ffi::OsString;
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sampler.so"));

/// A process that changes its user has to be able to load it still.
pub fn temporary_in(directory: &Path) -> Result<NamedTempFile, String> {
    let write = || {
        let mut file =
            tempfile::Builder::new().prefix("libprofcol-malloc-").suffix(".so").tempfile_in(directory)?;
        file.write_all(LIBRARY)?;
        file.as_file().set_permissions(Permissions::from_mode(0o755)).map(|()| file)
    };
    write().map_err(|error: std::io::Error| {
        format!("cannot write the sampler of malloc to {}: {}", directory.display(), error.kind())
    })
}

/// For a command that `record` runs.
pub fn temporary() -> Result<NamedTempFile, String> {
    let directory = std::env::temp_dir();
    let forbids_code = rustix::fs::statvfs(&directory)
        .is_ok_and(|it| it.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC));
    if forbids_code || directory.to_string_lossy().contains([' ', ':']) {
        return Err(format!(
            "no library can be preloaded from {}; set TMPDIR to another directory",
            directory.display()
        ));
    }
    temporary_in(&directory)
}

/// It comes first, so that it is called before an allocator that is preloaded too. AddressSanitizer would refuse that.
pub fn variables(library: &Path) -> Vec<(&'static str, OsString)> {
    let with_inherited = |(name, mut list): (&'static str, OsString)| {
        list.extend(std::env::var_os(name).into_iter().flat_map(|others| [":".into(), others]));
        (name, list)
    };
    [("LD_PRELOAD", library.into()), ("ASAN_OPTIONS", "verify_asan_link_order=0".into())]
        .map(with_inherited)
        .into()
}

/// A running process may have the old file mapped, so that is replaced and not written over.
pub fn write(path: &Path) -> Result<(), String> {
    let written = temporary_in(path.parent().unwrap_or(Path::new(".")))?.persist(path);
    written.map(drop).map_err(|error| format!("cannot write {}: {}", path.display(), error.error.kind()))
}
