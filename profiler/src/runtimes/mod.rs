//! The third stage: finds the runtimes of a process, and has them add names, frames and the span.

mod attached;
mod catalog;
mod context;
mod problems;

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashSet;
use profcol_abi::{End, Gap, Layout};
use profcol_ebpf::{Sections, UserStack};
use profcol_executable::Store;
use profcol_model::keys;
use profcol_runtime::{
    Caches, Findings, Frame, Function, Inspected, Instance, Loaded, Options, RUNTIMES, Resolved, Status,
    Walked,
};
use profcol_sys::{ProcessAddress, Timestamp};

pub(crate) use self::attached::Attached;
use self::attached::{Entry, Role, layout_of};
use self::catalog::{Catalog, Unread};
use crate::code::Opener;
use crate::process::{Birth, Process, Subject};
use crate::world::World;
use crate::{Counter, Settings};

const SETTLING_TIME: Duration = Duration::from_millis(250);

pub(crate) struct Runtimes {
    settings: Rc<Settings>,
    catalog: Catalog,
    caches: Caches,
    unwalked: Rc<Function>,
    /// It has no name, and so is left out of reports.
    hidden: Rc<Function>,
    logged_problems: HashSet<String>,
    /// A process is about to have a runtime or a context, so the ring should be read often until then.
    pub settling_until: Timestamp,
}

pub(crate) fn inspect<'a, 'w: 'a>(
    process: &Process,
    subject: &'a Subject,
    world: &World<'w>,
) -> Inspected<'a> {
    Inspected {
        procfs: world.procfs,
        clock: world.clock,
        tasks: subject.tasks(),
        started: process.incarnation.map_or_else(
            || world.procfs.start_time(subject.tasks()[0]).unwrap_or_default(),
            |incarnation| incarnation.start_time,
        ),
        fork: process.fork(),
        is_plain_fork: process.runtimes.is_plain_fork.unwrap_or(process.fork().is_some()),
        context: process.runtimes.context.state(),
        opened: Default::default(),
    }
}

fn in_every_process(options: &Options) -> impl Iterator<Item = (usize, Box<dyn Instance>)> {
    RUNTIMES
        .iter()
        .enumerate()
        .filter_map(|(id, (_, definition))| Some((id, (definition.in_every_process)(options)?)))
}

/// musl's loader has many names, and glibc's has two.
fn is_glibc_loader(path: &[u8]) -> bool {
    [&b"/ld-linux"[..], b"/ld-2."].iter().any(|name| path.windows(name.len()).any(|part| part == *name))
}

impl Runtimes {
    pub fn new(settings: Rc<Settings>, open_files: usize) -> Self {
        let caches = Caches::new(settings.budget.processes, open_files);
        let unwalked = Function::new(keys::FRAME_NATIVE, "[frames without unwind data]", "".into(), 0);
        Self {
            settings,
            catalog: Catalog::default(),
            caches,
            unwalked,
            hidden: Function::new(keys::FRAME_NATIVE, "", "".into(), 0),
            logged_problems: HashSet::default(),
            settling_until: Timestamp::default(),
        }
    }

    pub fn layouts_in_every_process(&self) -> Vec<Layout> {
        in_every_process(&self.settings.runtimes)
            .filter_map(|(id, instance)| layout_of(id, &*instance))
            .collect()
    }

    pub fn heap_bytes(&self) -> usize {
        self.caches.heap_bytes()
    }

    pub fn tidy(&mut self, store: &Store, thorough: bool) {
        self.catalog.tidy(store, thorough);
        self.caches.tidy(thorough);
    }

    /// Brings a process's runtimes and context up to date, and tells whether BPF has to be told.
    pub fn look(
        &mut self,
        process: &mut Process,
        subject: &Subject,
        opener: &mut Opener,
        world: &mut World<'_>,
    ) -> bool {
        if !process.maps.is_whole() {
            process.read_maps(subject, world);
        }
        process.runtimes.begin_look(world.clock.now());
        let (inspected, attached) = (inspect(process, subject, world), &process.runtimes);
        if !attached.is_examined
            || attached.has_unready_runtimes
            || (attached.has_unread_files && attached.is_young())
        {
            self.attach(process, &inspected, opener, world);
        }
        let attached = &mut process.runtimes;
        for entry in
            attached.entries.iter_mut().filter(|it| !it.instance.is_settled() || it.instance.is_watching())
        {
            let bias = entry.place.map(|(_, bias)| bias).unwrap_or_default();
            let shared_code = &|| process.regions.shared_code();
            entry.instance.refresh(&Loaded {
                process: &inspected,
                bias,
                uses_musl: attached.uses_musl,
                shared_code,
            });
        }
        attached.hurry_for_changes(world.clock.now());
        if let Some(resource) = attached.entries.iter_mut().find_map(|entry| entry.instance.take_resource()) {
            process
                .identify(subject, &self.settings.exported_variables, world)
                .from_runtime
                .replace(resource);
        }
        self.follow_context(process, subject, &inspected, world);
        if process.runtimes.is_settling() {
            self.settling_until = subject.time + SETTLING_TIME;
        }
        let Some(changed) = process.runtimes.collect(&process.regions) else { return false };
        changed.iter().for_each(|addresses| Rc::make_mut(&mut process.regions).unpublish(addresses));
        process.is_outdated_in_bpf = true;
        true
    }

    /// Gives each runtime in the process's executables an instance. Those that it has are kept.
    fn attach(
        &mut self,
        process: &mut Process,
        inspected: &Inspected<'_>,
        opener: &mut Opener,
        world: &World<'_>,
    ) {
        let (options, attached, regions) =
            (&self.settings.runtimes, &mut process.runtimes, process.regions.all());
        attached.uses_musl = !regions.iter().any(|region| is_glibc_loader(&region.code.mapping.path));
        (attached.is_examined, attached.has_unread_files, attached.has_unready_runtimes) =
            (true, false, false);
        let mut earlier = std::mem::take(&mut attached.entries);
        let everywhere = in_every_process(options);
        let entry = |runtime, place, instance| Entry { runtime, place, instance, role: Role::Unknown };
        attached.entries.extend(everywhere.map(|(runtime, instance)| entry(runtime, None, instance)));
        for code in regions.iter().map(|region| &region.code) {
            let found = self.catalog.runtimes_in(code, inspected.tasks, options, opener, world);
            attached.has_unread_files |= matches!(found, Err(Unread));
            for (id, runtime) in found.ok().flatten().as_deref().unwrap_or_default() {
                let (name, place) =
                    (RUNTIMES[*id].0, code.image().map(|image| (image.executable.id, code.bias())));
                attached.has_perf_map_reader |= runtime.reads_perf_maps();
                let is_it = |other: &Entry| other.runtime == *id && other.place == place;
                let shared_code = &|| process.regions.shared_code();
                let loaded = Loaded {
                    process: inspected,
                    bias: code.bias(),
                    uses_musl: attached.uses_musl,
                    shared_code,
                };
                if options.disabled.iter().any(|off| off == name) {
                    attached.turned_off.extend((!attached.turned_off.contains(&name)).then_some(name));
                } else if let Some(position) = earlier.iter().position(is_it) {
                    // It may have been unloaded, and loaded again at the same address.
                    earlier[position].instance.refresh(&loaded);
                    attached.entries.push(earlier.swap_remove(position));
                } else if !attached.entries.iter().any(is_it) {
                    match runtime.clone().attach(&loaded) {
                        Ok(instance) => attached.entries.push(entry(*id, place, instance)),
                        Err(_) => attached.has_unready_runtimes = true,
                    }
                }
            }
        }
        attached.entries.sort_by_key(|entry| entry.runtime);
        attached.of_unclaimed_code.take_if(|_| attached.has_perf_map_reader);
    }

    fn follow_context(
        &self,
        process: &mut Process,
        subject: &Subject,
        inspected: &Inspected<'_>,
        world: &mut World<'_>,
    ) {
        let attached = &mut process.runtimes;
        let is_needed = attached.needs_context();
        if matches!(process.birth, Birth::Unseen)
            && attached.entries.iter().any(|it| it.instance.minds_forks())
        {
            attached.is_plain_fork.get_or_insert_with(|| world.procfs.is_plain_fork(subject.tasks()[0]));
        }
        if !attached.context.is_found() && (is_needed || !attached.is_young()) {
            attached.context.search(inspected);
        }
        match attached.context.poll(inspected).filter(|_| !process.is_replaced(subject, world)) {
            Some(Ok(resource)) => {
                let identity = process.identify(subject, &self.settings.exported_variables, world);
                identity.from_context.replace(Some(resource));
            }
            Some(Err(fault)) => world.sink.count(Counter::ContextFault(fault), 1),
            None => {}
        }
    }

    /// Adds what the runtimes make of a sample. They can find that the native stack has to be cut.
    pub fn resolve(
        &mut self,
        process: &mut Process,
        subject: &Subject,
        (sections, allocated): (Sections<'_>, Option<ProcessAddress>),
        (stack, end): (&mut UserStack, &mut End),
        world: &World<'_>,
    ) -> Resolved {
        let mut resolved = Resolved::default();
        if (process.runtimes.entries.is_empty()
            && !process.runs_generated_code
            && stack.raw_frames.is_empty())
            || process.incarnation.is_none()
        {
            return resolved;
        }
        let (inspected, regions, claims) =
            (inspect(process, subject, world), &process.regions, process.runtimes.claims().clone());
        let gaps = |gap: Gap| stack.raw_frames.iter().filter(move |raw| raw.fingerprint == gap as u32);
        let is_unclaimed = |address| regions.is_generated(address) && claims.at(address).is_none();
        let walked = Walked {
            process: &inspected,
            time: subject.time,
            addresses: &stack.frames,
            stack_pointers: &stack.stack_pointers,
            is_whole: *end == End::Outermost,
            allocated,
            gap: gaps(Gap::Unwalked).next().map(|raw| raw.frame as usize + 1),
            is_generated: process.runs_generated_code.then_some(&is_unclaimed),
            file_at: &|address| {
                let code = &regions.find(address)?.code;
                Some((&*code.image()?.executable, code.bias().to_file(address)))
            },
            jitdump: &|| regions.jitdump(),
        };
        for (role, instance) in instances(&mut process.runtimes, process.runs_generated_code) {
            let mut raw_frames = Vec::new();
            let section = match role {
                Role::Surplus => continue,
                Role::Unknown => None,
                Role::Layout { fingerprint } => {
                    raw_frames.extend(stack.raw_frames.iter().filter(|raw| raw.fingerprint == fingerprint));
                    sections.of(fingerprint)
                }
            };
            instance.resolve(
                &walked,
                Findings { section, raw_frames: &raw_frames },
                &mut self.caches,
                &mut resolved,
            );
        }
        self.caches.make_room();
        let is_unsure = gaps(Gap::Unsure).next().is_some();
        resolved.frames.extend(gaps(Gap::Unwalked).map(|raw| Frame {
            native: raw.frame as usize + 1,
            replaces: false,
            function: self.unwalked.clone(),
            line: 0,
        }));
        if !resolved.hidden.is_empty() {
            let Resolved { frames, hidden, .. } = &mut resolved;
            hidden.sort_unstable();
            frames.retain(|frame| !frame.replaces || hidden.binary_search(&frame.native).is_err());
            let hide = |&native| Frame { native, replaces: true, function: self.hidden.clone(), line: 0 };
            frames.extend(hidden.iter().map(hide));
        }
        resolved.frames.sort_by_key(|frame| (frame.native, frame.replaces));
        if let Some(count) = resolved.unreliable_from {
            stack.truncate(count);
            resolved.frames.retain(|frame| frame.native < count);
            *end = End::NoFramePointer;
        } else if resolved.is_cut && *end == End::Outermost {
            *end = End::InterpreterCut;
        } else if is_unsure && *end == End::Outermost {
            *end = End::CallerUnsure;
        }
        if resolved.is_cut {
            process.runtimes.hurry_if_unsettled();
        }
        if process.runs_generated_code || !claims.ranges.is_empty() {
            let mut named = resolved.frames.iter().filter(|it| it.replaces).map(|it| it.native).peekable();
            for (native, address) in stack.frames.iter().enumerate() {
                let is_named = std::iter::from_fn(|| named.next_if_eq(&native)).count() > 0;
                resolved.unnamed += usize::from(
                    !is_named && regions.find(*address).is_some_and(|region| region.is_anonymous()),
                );
            }
        }
        resolved
    }

    fn statuses(
        &mut self,
        process: &mut Process,
        has_generated_code: bool,
        subject: &Subject,
        world: &World<'_>,
    ) -> Vec<Status> {
        let (inspected, regions) = (inspect(process, subject, world), &process.regions);
        let walked = Walked {
            process: &inspected,
            time: subject.time,
            addresses: &[],
            stack_pointers: &[],
            is_whole: true,
            allocated: None,
            gap: None,
            is_generated: has_generated_code.then_some(&|_| false),
            file_at: &|_| None,
            jitdump: &|| regions.jitdump(),
        };
        let instances = instances(&mut process.runtimes, has_generated_code);
        instances.map(|(_, instance)| instance.status(&walked, &mut self.caches)).collect()
    }

    /// Sentences for `profcol explain`: about frames, and about spans.
    pub fn describe(
        &mut self,
        process: &mut Process,
        subject: &Subject,
        world: &World<'_>,
    ) -> (Vec<String>, Vec<&'static str>) {
        let has_generated_code = process.regions.all().iter().any(|region| region.is_anonymous());
        let (mut of_frames, mut of_spans) = (Vec::new(), Vec::new());
        for status in self.statuses(process, has_generated_code, subject, world) {
            of_frames.extend(status.of_frames.filter(|sentence| !of_frames.contains(sentence)));
            of_spans.extend(status.of_spans.filter(|sentence| !of_spans.contains(sentence)));
        }
        of_frames.extend(
            process
                .runtimes
                .turned_off
                .iter()
                .map(|name| format!("{name} is turned off in the configuration")),
        );
        if of_spans.is_empty() {
            of_spans.push("none are read; docs/spans.md says what each language needs");
        }
        of_spans.extend(process.runtimes.context.is_found().then_some("it has a process context"));
        (of_frames, of_spans)
    }
}

fn instances(
    attached: &mut Attached,
    has_generated_code: bool,
) -> impl Iterator<Item = (Role, &mut Box<dyn Instance>)> {
    if has_generated_code && !attached.has_perf_map_reader {
        attached.of_unclaimed_code.get_or_insert_with(profcol_runtime::jit::unclaimed_code);
    }
    let of_unclaimed_code = attached.of_unclaimed_code.iter_mut().map(|instance| (Role::Unknown, instance));
    attached.entries.iter_mut().map(|entry| (entry.role, &mut entry.instance)).chain(of_unclaimed_code)
}
