//! Generated code, named from the perf map or the jitdump that its runtime writes.

mod compiler;
mod index;
mod listing;
pub mod records;
mod text;

use std::cell::RefCell;
use std::rc::Rc;

pub(crate) use compiler::Compiler;
use foldhash::HashSet;
use profcol_executable::{ElfAddress, Executable};
use profcol_sys::ProcessAddress;

use self::listing::{Listing, Origin};
use crate::{Caches, Findings, Frame, Instance, Loaded, NotReady, Resolved, Runtime, Status, Walked};

struct Recognized(&'static Compiler);

/// For a runtime of which nothing else is read.
pub(crate) fn recognize(compiler: &'static Compiler, executable: &Executable) -> Option<Rc<dyn Runtime>> {
    executable.elf.exported(compiler.exported_symbol)?;
    Some(Rc::new(Recognized(compiler)))
}

pub(crate) fn dump_stream(compiler: &Compiler, executable: &Executable) -> Option<ElfAddress> {
    compiler
        .dump_stream_symbols
        .iter()
        .find_map(|name| Some(ElfAddress(executable.elf.exported(name)?.value)))
}

impl Runtime for Recognized {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        Ok(Box::new(Names::new(self.0, loaded)))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

/// For generated code in a process that has no known compiler.
pub fn unclaimed_code() -> Box<dyn Instance> {
    Box::new(Names {
        compiler: &Compiler::OTHER,
        keeps_frame_pointers: true,
        dump_stream: None,
        listings: None,
    })
}

struct Listings {
    map: Listing,
    dump: Listing,
    inherited: Option<Rc<RefCell<Listing>>>,
}

pub(crate) struct Names {
    compiler: &'static Compiler,
    keeps_frame_pointers: bool,
    dump_stream: Option<ProcessAddress>,
    /// They are made when the first generated frame is seen.
    listings: Option<Box<Listings>>,
}

impl Listings {
    fn each<T>(&mut self, mut act: impl FnMut(&mut Listing) -> T) -> [Option<T>; 3] {
        let (of_map, of_dump) = (act(&mut self.map), act(&mut self.dump));
        [Some(of_map), Some(of_dump), self.inherited.as_ref().map(|listing| act(&mut listing.borrow_mut()))]
    }

    /// A jitdump has lines too, but runtimes write it through a buffer, so it can lag behind the map.
    fn ask_best<T>(
        &mut self,
        address: ProcessAddress,
        ask: impl FnOnce(&mut Listing) -> Option<T>,
    ) -> Option<T> {
        match (self.map.start_of(address), self.dump.start_of(address)) {
            (None, None) => ask(&mut self.inherited.as_ref()?.borrow_mut()),
            (in_map, Some(start)) if in_map.is_none_or(|other| other == start) => ask(&mut self.dump),
            _ => ask(&mut self.map),
        }
    }
}

impl Names {
    pub fn new(compiler: &'static Compiler, Loaded { process, .. }: &Loaded<'_>) -> Self {
        let Compiler { variables, frame_pointer_flags, .. } = compiler;
        let has_flag = || {
            let in_variables =
                process.procfs.environment(process.task(), variables).into_iter().map(|(_, value)| value);
            let mut texts = process.procfs.arguments(process.task()).into_iter().chain(in_variables);
            texts.any(|text| text.split_whitespace().any(|word| frame_pointer_flags.contains(&word)))
        };
        let keeps_frame_pointers = frame_pointer_flags.is_empty() || has_flag();
        Self { compiler, keeps_frame_pointers, dump_stream: None, listings: None }
    }

    pub fn with_dump_stream(self, stream: Option<ElfAddress>, loaded: &Loaded<'_>) -> Self {
        Self { dump_stream: stream.map(|address| loaded.bias.to_process(address)), ..self }
    }

    fn frame(&mut self, walked: &Walked<'_>, native: usize, caches: &mut Caches) -> Option<Frame> {
        let (compiler, address) = (self.compiler, *walked.addresses.get(native)?);
        let (function, line) = self
            .listings(walked, caches)
            .ask_best(address, |listing| listing.name(address, compiler, walked, &mut caches.code))?;
        Some(Frame { native, replaces: true, function, line })
    }

    fn close_if_over_quota(&mut self) {
        if let Some(listings) = &mut self.listings {
            listings.each(Listing::close_if_over_quota);
        }
    }

    /// Names one native frame.
    pub fn name(&mut self, walked: &Walked<'_>, native: usize, caches: &mut Caches) -> Option<Frame> {
        let frame = self.frame(walked, native, caches);
        self.close_if_over_quota();
        frame
    }

    /// `reason` says why the runtime is not read in a better way.
    pub fn status_because(&mut self, reason: &str, walked: &Walked<'_>, caches: &mut Caches) -> Status {
        let counts =
            self.listings(walked, caches).each(|listing| listing.len()).map(Option::unwrap_or_default);
        let named = ["perf map", "jitdump", "parent's perf map"].into_iter().zip(counts);
        let named = named
            .filter(|(_, count)| *count > 0)
            .map(|(name, count)| format!("its {name} names {count} functions"));
        let has_names = counts.iter().any(|count| *count > 0);
        let mut parts = vec![self.compiler.title.to_owned()];
        parts.extend((!reason.is_empty()).then(|| reason.to_owned()));
        parts.extend(named);
        parts.extend((!has_names).then(|| format!("its code has no names: {}", self.compiler.without_names)));
        if !self.keeps_frame_pointers {
            parts.push(format!("its stacks are cut: {}", self.compiler.without_frame_pointers));
        }
        Status { is_problem: !has_names || !self.keeps_frame_pointers, ..Status::of_frames(parts.join("; ")) }
    }

    fn listings(&mut self, walked: &Walked<'_>, caches: &mut Caches) -> &mut Listings {
        let listings = self.listings.get_or_insert_with(|| {
            let origins = [Origin::OwnMap, Origin::Jitdump { stream: self.dump_stream }];
            let [map, dump] = origins.map(|origin| Listing::new(origin, caches));
            Box::new(Listings { map, dump, inherited: Listing::inherited(walked, caches) })
        });
        listings.each(|listing| listing.catch_up(walked));
        listings
    }
}

impl Instance for Names {
    fn resolve(&mut self, walked: &Walked<'_>, _: Findings<'_>, caches: &mut Caches, into: &mut Resolved) {
        if walked.is_generated.is_none() {
            return;
        }
        // A second compiler in the process reads the same files.
        let named: HashSet<_> =
            into.frames.iter().filter(|it| it.replaces).map(|frame| frame.native).collect();
        for native in walked.generated() {
            if named.contains(&native) {
                continue;
            }
            into.frames.extend(self.frame(walked, native, caches));
            if !self.keeps_frame_pointers {
                into.unreliable_from = Some(native + 1);
                break;
            }
        }
        self.close_if_over_quota();
    }

    fn status(&mut self, walked: &Walked<'_>, caches: &mut Caches) -> Status {
        self.status_because("", walked, caches)
    }
}
