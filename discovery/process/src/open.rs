//! Opens the file behind a mapping, and never another that has taken its name.

use std::fs::{self, File, Metadata};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use profcol_executable::{Contents, Executable, Handle};
use profcol_sys::deadline::Source;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::maps::without_deleted;
use crate::{CodeMapping, Task};

/// Opening a device or a pipe can have effects or block, so a file is first only looked at.
const LOOK: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

fn inspect(handle: OwnedFd) -> Option<(File, Metadata)> {
    let handle = File::from(handle);
    let metadata = handle.metadata().ok().filter(Metadata::is_file)?;
    Some((handle, metadata))
}

fn link_to(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

/// A time in the future is from before the clock was set back.
fn is_no_later(stamp: SystemTime, time: SystemTime) -> bool {
    stamp <= time || stamp > SystemTime::now()
}

fn unchanged_since(metadata: &Metadata, time: SystemTime) -> bool {
    let changed = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    UNIX_EPOCH.checked_add(changed).is_some_and(|changed| is_no_later(changed, time))
}

impl CodeMapping {
    /// Whether an open file is surely the one that was mapped. On btrfs and some overlays the inodes of
    /// mappings are ambiguous, and there a file shows another device.
    pub fn is_of(&self, executable: &Executable, mapped_at: SystemTime) -> bool {
        let Contents::File(file @ Handle { identity, .. }) = &executable.elf.contents else { return false };
        let mapped_at = mapped_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i128;
        (identity.device, identity.inode) == (rustix::fs::makedev(self.device.0, self.device.1), self.inode)
            && identity.changed_unix_nano <= mapped_at
            && file.is_untouched()
    }
}

impl Task {
    /// Opens the file of `mapping`, which is known to have been in place at `mapped_at`.
    pub fn open_mapped(self, mapping: &CodeMapping, mapped_at: SystemTime) -> Option<Handle> {
        let (device, mapping) = (rustix::fs::makedev(mapping.device.0, mapping.device.1), mapping.clone());
        Source::Device(device).in_time(move || Handle::new(self.find_and_open(&mapping, mapped_at)?).ok())?
    }

    pub fn root(self) -> Option<OwnedFd> {
        self.in_time(move || rustix::fs::open(self.path("root"), LOOK, Mode::empty()).ok())
    }

    pub fn working_directory(self) -> Option<std::path::PathBuf> {
        self.in_time(move || std::fs::read_link(self.path("cwd")).ok())
    }

    /// The map that the process has written under its own id into its own `/tmp`, since it `started`.
    pub fn perf_map(self, started: SystemTime) -> Option<Handle> {
        self.in_time(move || {
            let path = format!("/tmp/perf-{}.map", self.status("NStgid:")?.last()?);
            let root = rustix::fs::open(self.path("root"), LOOK, Mode::empty()).ok()?;
            let found = rustix::fs::openat2(
                root,
                path,
                LOOK | OFlags::NOFOLLOW,
                Mode::empty(),
                ResolveFlags::IN_ROOT,
            );
            let (handle, about) = inspect(found.ok()?)?;
            // Anyone can write to `/tmp`, and can link another's file into it.
            let is_own =
                about.nlink() == 1 && (about.uid() == 0 || self.status("Uid:")?.contains(&about.uid()));
            (is_own && about.modified().ok()? >= started)
                .then(|| File::open(link_to(&handle)).and_then(Handle::new).ok())?
        })
    }

    fn find_and_open(self, mapping: &CodeMapping, mapped_at: SystemTime) -> Option<File> {
        let in_range = |range: &CodeMapping| {
            self.through_link(&format!("map_files/{:x}-{:x}", range.start.0, range.end.0), mapping, mapped_at)
        };
        // The kernel may have split or joined the range since.
        let in_current_range = || {
            let current = self.read_code_mappings()?;
            in_range(current.iter().find(|now| now.overlaps(mapping.start, mapping.end))?)
        };
        let handle = in_range(mapping)
            .or_else(|| by_name(&self.path("root"), mapping, mapped_at))
            .or_else(|| self.through_link("exe", mapping, mapped_at))
            .or_else(in_current_range)
            .or_else(|| by_name("/", mapping, mapped_at))?;
        File::open(link_to(&handle)).ok()
    }

    /// The link leads to what is mapped now, which may be something newer.
    fn through_link(self, link: &str, mapping: &CodeMapping, mapped_at: SystemTime) -> Option<File> {
        let (handle, metadata) = inspect(rustix::fs::open(self.path(link), LOOK, Mode::empty()).ok()?)?;
        let unchanged = unchanged_since(&metadata, mapped_at);
        let is_same = if metadata.ino() == mapping.inode {
            // Deleting or renaming a file changes it, but not its content.
            unchanged || metadata.modified().is_ok_and(|written| is_no_later(written, mapped_at))
        } else {
            // On overlayfs, a mapping and its file can show different inodes.
            let path = fs::read_link(link_to(&handle)).ok()?;
            unchanged && without_deleted(path.as_os_str().as_bytes()) == mapping.file_path()
        };
        is_same.then_some(handle)
    }
}

fn by_name(root: &str, mapping: &CodeMapping, mapped_at: SystemTime) -> Option<File> {
    let root = rustix::fs::open(root, LOOK, Mode::empty()).ok()?;
    let handle =
        rustix::fs::openat2(root, mapping.file_path(), LOOK, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
    let (handle, metadata) = inspect(handle)?;
    (metadata.ino() == mapping.inode && unchanged_since(&metadata, mapped_at)).then_some(handle)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_of_an_ended_process_is_opened_only_if_it_is_the_same() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (inode, path) =
            (file.as_file().metadata().unwrap().ino(), file.path().as_os_str().as_bytes().to_vec());
        let mapping = CodeMapping { inode, path, ..CodeMapping::default() };
        let (ended, now) = (Task(u32::MAX), SystemTime::now());
        assert!(ended.open_mapped(&mapping, now).is_some());
        assert!(ended.open_mapped(&mapping, now - Duration::from_secs(60)).is_none());
        assert!(ended.open_mapped(&CodeMapping { inode: inode + 1, ..mapping }, now).is_none());
    }

    #[test]
    fn a_device_is_never_opened() {
        let inode = fs::metadata("/dev/null").unwrap().ino();
        let mapping = CodeMapping { inode, path: b"/dev/null".to_vec(), ..CodeMapping::default() };
        assert!(Task(u32::MAX).open_mapped(&mapping, SystemTime::now()).is_none());
    }
}
