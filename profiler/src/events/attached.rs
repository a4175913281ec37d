//! Keeps the probes attached that are wanted, and takes away those that would do harm.

use std::rc::Rc;
use std::time::Duration;

use profcol_abi::UserProbe;
use profcol_ebpf::{Attachment, Sampler, TriggerId};
use profcol_executable::{Contents, FileId, FileIdentity, Store};
use profcol_sys::Timestamp;
use profcol_sys::deadline::Source;

use super::{Event, Origin, functions};

/// After a probe has fired too often, or could not be attached.
const REST: Duration = Duration::from_secs(60);
/// For a new file to be written to its end.
const REST_AFTER_A_CHANGE: Duration = Duration::from_secs(1);
/// A compiler can inline one USDT many times, and a file must not take every site.
const MAX_PROBES_OF_A_FILE: usize = 32;

enum Wanted {
    /// With the file that its path led to.
    Event(Box<Event>, Option<FileIdentity>),
    /// Those that a runtime has in a file, for as long as a process uses that.
    Allocations(FileId, Rc<[UserProbe]>),
}

struct Entry {
    trigger: TriggerId,
    name: String,
    wanted: Wanted,
    attachment: Option<Attachment>,
    next_try: Timestamp,
    has_failed: bool,
}

#[derive(Default)]
pub(crate) struct Attachments {
    entries: Vec<Entry>,
    cpus: Vec<u32>,
}

impl Entry {
    fn attach(&mut self, sampler: &mut Sampler, store: &Store, cpus: &[u32]) -> Result<(), String> {
        let mut attach =
            |probes: &[_]| sampler.attach(self.trigger, probes, cpus).map_err(|error| error.to_string());
        self.attachment = Some(match &mut self.wanted {
            Wanted::Event(event, identity) => {
                let (probes, file) = event.probes()?;
                if let Some(Contents::File(handle)) = file.as_ref().map(|file| &file.elf.contents) {
                    *identity = Some(handle.identity);
                }
                attach(&probes)?
            }
            Wanted::Allocations(_, probes) if probes.len() > MAX_PROBES_OF_A_FILE => {
                return Err(format!("it has over {MAX_PROBES_OF_A_FILE} probes"));
            }
            Wanted::Allocations(id, probes) => {
                let file = store.get(*id).ok_or("its file has been closed")?;
                attach(&probes.iter().map(|probe| functions::placed(&file, *probe)).collect::<Vec<_>>())?
            }
        });
        Ok(())
    }

    /// Other code in the same file would get breakpoints in the middle of its instructions.
    fn has_changed_file(&self) -> bool {
        let Wanted::Event(event, Some(before)) = &self.wanted else { return false };
        let path = event.file().cloned().unwrap_or_default();
        let now =
            Source::Device(before.device).in_time(move || path.metadata().map(|it| FileIdentity::from(&it)));
        now.is_some_and(|now| now.ok() != Some(*before))
    }
}

impl Attachments {
    fn add(&mut self, trigger: TriggerId, name: String, wanted: Wanted) {
        let next_try = Timestamp::default();
        self.entries.push(Entry { trigger, name, wanted, attachment: None, next_try, has_failed: false });
    }

    /// At the start, when a failure is the user's to see. It comes with the event's name.
    pub fn attach_all(
        &mut self,
        events: &[(TriggerId, Event)],
        sampler: &mut Sampler,
        store: &Store,
    ) -> Result<(), (String, String)> {
        events.iter().for_each(|(trigger, event)| {
            self.add(*trigger, event.name.clone(), Wanted::Event(event.clone().into(), None))
        });
        let attach = |entry: &mut Entry| {
            entry.attach(sampler, store, &self.cpus).map_err(|cause| (entry.name.clone(), cause))
        };
        self.entries.iter_mut().try_for_each(attach)
    }

    /// Tells whether the file is new.
    pub fn want_allocations(
        &mut self,
        trigger: TriggerId,
        file: FileId,
        probes: Rc<[UserProbe]>,
        name: String,
    ) -> bool {
        let is_new = !self
            .entries
            .iter()
            .any(|it| matches!(it.wanted, Wanted::Allocations(known, _) if known == file));
        if is_new {
            self.add(trigger, format!("allocations in {name}"), Wanted::Allocations(file, probes));
        }
        is_new
    }

    /// The files whose frees go unseen for now.
    pub fn unwatched_files(&self) -> impl Iterator<Item = FileId> {
        self.entries.iter().filter(|entry| entry.attachment.is_none()).filter_map(|entry| {
            match entry.wanted {
                Wanted::Allocations(file, _) => Some(file),
                Wanted::Event(..) => None,
            }
        })
    }

    /// `have_died` is whether any CPU has been offline, which ends its counters.
    pub fn count_on(&mut self, cpus: &[u32], have_died: bool) {
        if std::mem::replace(&mut self.cpus, cpus.to_vec()) != cpus || have_died {
            let is_counter = |it: &&mut Entry| matches!(&it.wanted, Wanted::Event(event, _) if matches!(event.origin, Origin::Counter(_)));
            self.entries.iter_mut().filter(is_counter).for_each(|entry| entry.attachment = None);
        }
    }

    /// Gives the trigger, unless the site has been detached already.
    pub fn detach(&mut self, site: u16, now: Timestamp) -> Option<TriggerId> {
        let entry =
            self.entries.iter_mut().find(|it| it.attachment.as_ref().is_some_and(|it| it.has_site(site)))?;
        tracing::warn!(event = %entry.name, "a probe is detached for a minute, because it fires too often");
        (entry.attachment, entry.next_try) = (None, now + REST);
        Some(entry.trigger)
    }

    pub fn refresh(&mut self, now: Timestamp, sampler: &mut Sampler, store: &Store) {
        self.entries.retain(|entry| match entry.wanted {
            Wanted::Allocations(file, _) => store.peek(file).is_some_and(|file| file.is_unmodified()),
            Wanted::Event(..) => true,
        });
        for entry in &mut self.entries {
            if entry.attachment.is_some() && entry.has_changed_file() {
                tracing::info!(event = %entry.name, "a probe is attached anew, because its file has changed");
                (entry.attachment, entry.next_try) = (None, now + REST_AFTER_A_CHANGE);
            }
            if entry.attachment.is_none() && now >= entry.next_try {
                let failure = entry.attach(sampler, store, &self.cpus).err();
                if let Some(cause) = failure.as_ref().filter(|_| !entry.has_failed) {
                    tracing::warn!(event = %entry.name, "a probe cannot be attached, and is tried again each minute: {cause}");
                }
                entry.has_failed = failure.is_some();
                entry.next_try = if entry.has_failed { now + REST } else { now };
            }
        }
    }
}
