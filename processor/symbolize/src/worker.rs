//! The thread that reads symbols, away from the async workers.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use profcol_executable::{ElfAddress, FileId, KERNEL_IMAGE_NAME, Store};
use profcol_model::{Dictionary, DictionaryBuilder, Function, Line, MappingIndex, Ragged, Value, keys};
use profcol_pipeline::{Context, Meter};
use profcol_symbolize::{DebugFiles, Frame, Frames, Miss, Symbolizer};
use tokio::sync::oneshot;

use crate::Config;
use crate::debuginfod::Debuginfod;

pub(crate) struct Job {
    pub dictionary: Arc<Dictionary>,
    pub reply: oneshot::Sender<Dictionary>,
}

pub(crate) struct Worker {
    store: Arc<Store>,
    config: Config,
    memory_bytes: usize,
    debuginfod: Option<Debuginfod>,
    /// The types of frame that are named, if not all.
    only: Option<Vec<&'static str>>,
    is_first: Cell<bool>,
    named: Meter,
    missed: [Meter; Miss::ALL.len()],
    over_budget: Meter,
    evicted: Meter,
}

impl Worker {
    pub fn new(
        context: &Context<'_>,
        config: &Config,
        debuginfod: Option<Debuginfod>,
        only: Option<Vec<&'static str>>,
    ) -> Self {
        Self {
            store: context.shared(""),
            config: config.clone(),
            memory_bytes: config.memory_bytes(),
            debuginfod,
            only,
            is_first: Cell::new(true),
            named: context.counter("profcol_symbolize_locations_named", &[]),
            missed: Miss::ALL.map(|miss| {
                context.counter("profcol_symbolize_locations_missed", &[("reason", miss.reason())])
            }),
            evicted: context.counter("profcol_symbolize_files_evicted", &[]),
            over_budget: context.counter("profcol_symbolize_dwarf_reads_over_budget", &[]),
        }
    }

    pub fn run(self, inbox: &Receiver<Job>) {
        let downloads = self.debuginfod.clone().map(|it| Box::new(it) as _);
        let files = DebugFiles { directories: self.config.debug_directories.clone(), downloads };
        let (mut symbolizer, mut arrivals) = (Symbolizer::new(self.memory_bytes, files), 0);
        loop {
            match inbox.recv_timeout(Duration::from_secs(60)) {
                Ok(job) if !job.reply.is_closed() => {
                    if std::mem::replace(
                        &mut arrivals,
                        self.debuginfod.as_ref().map_or(0, Debuginfod::arrivals),
                    ) != arrivals
                    {
                        symbolizer.retry_missing();
                    }
                    let refusals = symbolizer.budget_refusals();
                    let _ = job.reply.send(self.name(&job.dictionary, &mut symbolizer));
                    if refusals == 0 && symbolizer.budget_refusals() > 0 {
                        tracing::warn!(
                            "some debug information does not fit; raise the `memory_limit_mib` of `symbolize` for its lines"
                        );
                    }
                    self.over_budget.add((symbolizer.budget_refusals() - refusals) as usize);
                }
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            symbolizer.tidy(&self.store);
            self.evicted.set(symbolizer.evictions());
        }
    }

    fn name(&self, old: &Dictionary, symbolizer: &mut Symbolizer) -> Dictionary {
        let is_wanted = |kind: &Value| {
            self.only.as_ref().is_none_or(|types| types.iter().any(|it| kind.as_str() == Some(it)))
        };
        let mut unnamed: Vec<(MappingIndex, u64, usize)> = (old.locations().enumerate())
            // Only a profiler that states a frame's type gives addresses as the file has them.
            .filter(|(_, location)| {
                location.lines.is_empty()
                    && old.find(location.attributes, keys::FRAME_TYPE).is_some_and(is_wanted)
            })
            .map(|(position, location)| (location.mapping, location.address, position))
            .collect();
        unnamed.sort_unstable();

        // Any profiled program soon shows a kernel frame, so this cost belongs to the start.
        if old.mappings.iter().any(|mapping| mapping.local_file.is_some()) && self.is_first.replace(false) {
            symbolizer.load_kernel();
        }
        let mut builder = DictionaryBuilder::from(old.clone());
        let mut name_bytes = 0;
        let mut found: Vec<(usize, Line)> = Vec::new();
        for of_mapping in unnamed.chunk_by(|a, b| a.0 == b.0) {
            let mapping = old.mapping(of_mapping[0].0);
            let file = mapping.local_file.map(FileId);
            let count = |result: Result<(), Miss>| {
                result.map_or_else(|miss| &self.missed[miss as usize], |()| &self.named).add(1)
            };
            if file == Some(FileId::KERNEL) {
                for &(_, offset, position) in of_mapping {
                    count(symbolizer.kernel_name(old.string(mapping.filename), offset).map(|name| {
                        let name = builder.string(name);
                        let function =
                            builder.function(Function { name, system_name: name, ..Function::default() });
                        found.push((position, Line { function, ..Line::default() }));
                    }));
                }
                continue;
            }
            let mut add_all = |mut resolve: Result<
                &mut dyn FnMut(ElfAddress) -> Result<Frames, Miss>,
                Miss,
            >| {
                for &(_, address, position) in of_mapping {
                    let frames = resolve.as_mut().map_err(|miss| *miss).and_then(|resolve| {
                        if name_bytes < self.memory_bytes / 2 {
                            resolve(ElfAddress(address))
                        } else {
                            Err(Miss::NoMemory)
                        }
                    });
                    count(frames.map(|frames| {
                        found.extend(
                            frames.iter().map(|frame| (position, line(frame, &mut builder, &mut name_bytes))),
                        )
                    }));
                }
            };
            let build_id = old.find(&mapping.attributes, keys::BUILD_ID_GNU).and_then(|id| id.as_str());
            let is_kernel = old.string(mapping.filename) == KERNEL_IMAGE_NAME;
            match (file.and_then(|file| self.store.get(file)), build_id) {
                (Some(file), _) => {
                    add_all(symbolizer.in_file(&file).as_mut().map(|it| it as _).map_err(|miss| *miss))
                }
                (None, Some(id)) => add_all(
                    symbolizer.in_build(id, is_kernel).as_mut().map(|it| it as _).map_err(|miss| *miss),
                ),
                (None, None) if file.is_some() => add_all(Err(Miss::FileGone)),
                (None, None) => {}
            }
        }

        found.sort_by_key(|(position, _)| *position);
        let (mut found, mut location_lines) = (found.into_iter().peekable(), Ragged::default());
        for (position, location) in old.locations().enumerate() {
            while let Some((_, line)) = found.next_if(|(at, _)| *at == position) {
                location_lines.push_item(line);
            }
            location_lines.push_row(location.lines);
        }
        Dictionary { location_lines, ..builder.finish() }
    }
}

fn line(frame: &Frame, builder: &mut DictionaryBuilder, name_bytes: &mut usize) -> Line {
    let mut string = |text: &str| {
        let known = builder.dictionary().strings.len();
        let index = builder.string(text);
        *name_bytes += if index.position() < known { 0 } else { text.len() };
        index
    };
    let function = Function {
        name: string(&frame.function.name),
        system_name: string(&frame.function.system_name),
        filename: string(&frame.function.file),
        start_line: frame.function.start_line.into(),
    };
    Line { function: builder.function(function), line: frame.line.into(), column: frame.column.into() }
}
