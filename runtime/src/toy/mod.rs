//! The smallest stepper, for tests and as an example. `vm.c` is its VM, whose code keeps no frame pointers.

#[expect(dead_code, reason = "C uses the constant")]
mod abi;

use std::ops::Range;
use std::rc::Rc;

use profcol_abi::RawFrame;
use profcol_executable::{ElfAddress, Executable};
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use self::abi::ToyHeader;
use crate::cache::{CodeCache, Owner};
use crate::{
    Caches, Definition, Findings, Frame, Function, Instance, Loaded, NotReady, Options, Resolved, Runtime,
    Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

struct Toy {
    /// Of the two words that bound the heap of code.
    bounds: ElfAddress,
}

fn recognize(executable: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    Some(Rc::new(Toy { bounds: ElfAddress(executable.elf.exported("toy_code_heap")?.value) }))
}

impl Runtime for Toy {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let bound = |offset| {
            loaded.process.pointer(loaded.bias.to_process(self.bounds) + offset).filter(|it| it.0 != 0)
        };
        let (start, end) = bound(0).zip(bound(8)).ok_or(NotReady)?;
        Ok(Box::new(Vm { heap: start..end, owner: Owner::default() }))
    }
}

struct Vm {
    heap: Range<ProcessAddress>,
    owner: Owner,
}

impl Vm {
    fn function(&self, raw: &RawFrame, memory: &dyn Memory, cache: &mut CodeCache) -> Option<Rc<Function>> {
        if cache.get(&self.owner, raw.object, raw.check).is_none() {
            let mut header = ToyHeader::default();
            memory.read(ProcessAddress(raw.object), bytemuck::bytes_of_mut(&mut header))?;
            let name = header.name.split(|byte| *byte == 0).next().filter(|_| header.serial == raw.check)?;
            let function = Function::new("toy", &String::from_utf8_lossy(name), cache.file(""), 0);
            cache.insert(&self.owner, raw.object, raw.check, function, Box::default());
        }
        Some(cache.get(&self.owner, raw.object, raw.check)?.function.clone())
    }
}

impl Instance for Vm {
    fn layout(&self) -> Option<&[u8]> {
        Some(&[])
    }

    fn claims(&self) -> Vec<Range<ProcessAddress>> {
        vec![self.heap.clone()]
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        for raw in findings.raw_frames {
            let function = self.function(raw, walked.process, &mut caches.code);
            into.frames.extend(function.map(|function| Frame {
                native: raw.frame as usize,
                replaces: true,
                function,
                line: 0,
            }));
        }
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_frames("The toy VM".to_owned())
    }
}
