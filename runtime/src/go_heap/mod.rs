//! The heap profile that Go's runtime keeps for itself.

mod buckets;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;
use iced_x86::{Mnemonic, OpKind};
use profcol_abi::ListLayout;
use profcol_executable::{ElfAddress, Executable, GoTable};
use profcol_model::keys;
use profcol_process::AddressSpace;
use profcol_sys::{LoadBias, ProcessAddress};

use self::buckets::{Bucket, Reading, Shape};
use crate::machine_code::aarch64::Listing;
use crate::machine_code::instructions_in;
use crate::{
    AllocationSite, Caches, Definition, Findings, Frame, Function, HeapReader, HeapSource, Instance, Loaded,
    NotReady, Options, Resolved, Runtime, Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

const MAX_NAMED_CALLS: usize = 16_384;
/// No release keeps fewer frames of a stack.
const SHORTEST_CUT_STACK: usize = 32;
const IS_OFF: &str = "Go samples no allocations in it, since its linker saw no use of them or MemProfileRate is 0. \
                      Build it with `import _ \"net/http/pprof\"`, which serves nothing by itself";

#[derive(Clone)]
struct Program {
    /// The first bucket's address is kept here, and `MemProfileRate` there.
    variables: Option<(Shape, ElfAddress, ElfAddress)>,
    bias: LoadBias,
    /// By the address in the file. All processes of the program share them.
    names: Rc<RefCell<HashMap<u64, Frame>>>,
}

/// The variables that a function loads, in order. A stripped program has no symbols for them.
fn variables_in(executable: &Executable, table: &GoTable<'_>, name: &str) -> Option<Vec<ElfAddress>> {
    let is_it = |it: &_| table.name_starts_with(it, name) && table.name(it).as_deref() == Some(name);
    let (elf, code) = (&executable.elf, table.functions().find(is_it)?.addresses);
    if elf.is_aarch64() {
        return Some(Listing::read(elf, code)?.addresses());
    }
    let loads = instructions_in(elf, code)?.into_iter().filter(|it| {
        it.mnemonic() == Mnemonic::Mov && it.op1_kind() == OpKind::Memory && it.is_ip_rel_memory_operand()
    });
    Some(loads.map(|it| ElfAddress(it.ip_rel_memory_address())).collect())
}

fn recognize(executable: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    let program = executable.go.as_ref().filter(|_| options.profiles_memory)?;
    let table = GoTable::new(program, &executable.elf);
    // Before them, code that is linked for any address loads the offset of the goroutine's variable.
    let is_data = |address: &ElfAddress| {
        let holds = |it: &&profcol_executable::Section| address.0.wrapping_sub(it.address.0) < it.size;
        !executable.elf.sections.iter().filter(holds).any(|section| section.name.starts_with(".got"))
    };
    let variables = || {
        let flush = variables_in(executable, &table, "runtime.mProf_FlushLocked")?;
        let rate = variables_in(executable, &table, "runtime.allocmcache")?.into_iter().rfind(is_data)?;
        Some((Shape::of(program.minor_version?)?, flush.into_iter().find(is_data)?, rate))
    };
    Some(Rc::new(Program { variables: variables(), bias: LoadBias(0), names: Rc::default() }))
}

impl Runtime for Program {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        Ok(Box::new(Self { bias: loaded.bias, ..(*self).clone() }))
    }
}

impl Instance for Program {
    fn heap_source(&self) -> Option<HeapSource> {
        let (shape, head, rate) = self.variables?;
        let list = shape.list(self.bias.to_process(head), self.bias.to_process(rate));
        let (program, buckets) = (self.clone(), HashMap::default());
        Some(HeapSource::Reader(Box::new(Heap { program, shape, list, rate: 0, buckets })))
    }

    fn resolve(&mut self, _: &Walked<'_>, _: Findings<'_>, _: &mut Caches, _: &mut Resolved) {}

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        match self.variables {
            Some(_) => Status::default(),
            None => Status::problem("this release of Go is not known, so its heap is not read".to_owned()),
        }
    }
}

impl Program {
    /// A bucket lists an inlined caller by an address of its own, so each address is one frame.
    fn frame_at(&self, table: &GoTable<'_>, return_address: u64) -> Frame {
        let address = self.bias.to_file(ProcessAddress(return_address.wrapping_sub(1)));
        let mut names = self.names.borrow_mut();
        if names.len() >= MAX_NAMED_CALLS {
            names.clear();
        }
        let name = || {
            let found =
                table.frames(address).and_then(|frames| frames.into_iter().next()).unwrap_or_default();
            let name = if found.name.is_empty() { "[unknown Go code]" } else { &found.name };
            let function = Function::new(keys::FRAME_GO, name, found.file.as_str().into(), found.start_line);
            Frame { native: 0, replaces: false, function, line: found.line }
        };
        names.entry(address.0).or_insert_with(name).clone()
    }
}

struct Heap {
    program: Program,
    shape: Shape,
    list: ListLayout,
    rate: u64,
    /// By address, with the number of allocations that have been reported.
    buckets: HashMap<u64, (Bucket, u64)>,
}

impl Heap {
    fn add(&mut self, address: u64, bucket: Bucket) {
        if self.buckets.len() < buckets::MAX_BUCKETS || self.buckets.contains_key(&address) {
            self.buckets.entry(address).or_default().0 = bucket;
        }
    }
}

impl HeapReader for Heap {
    fn list(&self) -> ListLayout {
        self.list
    }

    fn read(&mut self, memory: &AddressSpace) -> Result<(), &'static str> {
        let (shape, list) = (self.shape, self.list);
        let Some(Reading { rate, buckets: found, is_whole }) =
            memory.inspect(move |memory| shape.read_list(memory, list)).flatten()
        else {
            return Ok(());
        };
        self.rate = rate;
        found.into_iter().for_each(|(address, bucket)| self.add(address, bucket));
        match (rate, is_whole) {
            (0, _) => Err(IS_OFF),
            (_, false) => {
                Err("only the newest of its heap's stacks are read, since there are over 16 MiB of them")
            }
            (_, true) => Ok(()),
        }
    }

    fn add_node(&mut self, address: ProcessAddress, bytes: &[u8]) -> Result<(), &'static str> {
        if address.0 == self.list.lone_word {
            self.rate = bytes.try_into().map_or(self.rate, u64::from_ne_bytes);
            return if self.rate == 0 { Err(IS_OFF) } else { Ok(()) };
        }
        self.shape.parse(bytes).into_iter().for_each(|bucket| self.add(address.0, bucket));
        Ok(())
    }

    fn take_sites(&mut self, executable: &Executable, with_garbage: bool) -> Vec<AllocationSite> {
        let Some(program) = executable.go.as_ref().filter(|_| self.rate > 0) else { return Vec::new() };
        let table = GoTable::new(program, &executable.elf);
        // As Go itself does before its first collection.
        let with_garbage =
            with_garbage || !self.buckets.values().any(|(bucket, _)| bucket.has_been_collected);
        let mut sites = Vec::new();
        for (bucket, reported) in self.buckets.values_mut() {
            let new = bucket.allocations.saturating_sub(*reported);
            let live = if with_garbage { bucket.not_freed } else { bucket.live_at_last_collection };
            *reported += new;
            if (new > 0 || live > 0) && !bucket.stack.is_empty() {
                let mut frames: Vec<_> =
                    bucket.stack.iter().map(|it| self.program.frame_at(&table, *it)).collect();
                let is_whole = frames.len() < SHORTEST_CUT_STACK
                    || &*frames[frames.len() - 1].function.name == "runtime.goexit";
                let is_runtime =
                    |name: &str| name.starts_with("runtime.") || name.starts_with("internal/runtime/");
                frames.drain(..frames.iter().position(|it| !is_runtime(&it.function.name)).unwrap_or(0));
                let size = bucket.size as f64;
                let chance = if self.rate == 1 { 1.0 } else { -(-size / self.rate as f64).exp_m1() };
                let [allocated, in_use] =
                    [new, live].map(|count| [count as f64 * size / chance, count as f64 / chance]);
                sites.push(AllocationSite { frames, is_whole, allocated, in_use });
            }
            // The next reading brings it again. The others' are kept in case the process is killed before that.
            if bucket.not_freed == 0 && bucket.live_at_last_collection == 0 {
                bucket.stack = Box::default();
            }
        }
        sites
    }
}
