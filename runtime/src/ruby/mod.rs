//! Ruby, whose control frames BPF follows after the native walk.

mod aarch64;
mod abi;
mod build;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod names;
mod objects;

use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use profcol_abi::ChainEnd;
use profcol_executable::{ElfAddress, Executable};
use profcol_process::Memory;
use profcol_sys::LoadBias;

use self::abi::RubyLayout;
use self::build::Build;
use self::names::Ruby;
use crate::interpreted::{Language, Namer, Unknown, frames_in, replace_generated};
use crate::machine_code::{text_of, value_of};
use crate::{
    Caches, Definition, Findings, Frame, Function, Instance, Loaded, NotReady, Options, Resolved, Runtime,
    Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };
const VERSIONS: RangeInclusive<[u8; 2]> = [3, 1]..=[4, 0];

struct Library {
    version: [u8; 2],
    build: Build,
    text: Range<u64>,
}

fn recognize(Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    elf.exported("rb_iseq_eval_main")?;
    let version = value_of::<[u32; 2]>(elf, "ruby_api_version").unwrap_or_default().map(|it| it as u8);
    if !VERSIONS.contains(&version) || ([3, 5]..[4, 0]).contains(&version) {
        return Some(Unknown::because(
            "Ruby",
            &format!("profcol reads 3.1 to 4.0, and this is {}.{}", version[0], version[1]),
        ));
    }
    Some(match Build::of(elf).zip(text_of(elf)) {
        Some((build, text)) => Rc::new(Library { version, build, text }),
        None => Unknown::because("Ruby", "the code of this build is not understood"),
    })
}

/// For the test that compares them with a version's headers.
pub(crate) fn offsets() -> String {
    use abi::*;
    format!(
        "{:?}",
        [RUBY_BODY, RUBY_BYTECODE, RUBY_PATH, RUBY_LABEL, RUBY_FIRST_LINE, RUBY_CALLED_ID, RUBY_OWNER]
    )
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let (version, bias) = (self.version, loaded.bias);
        let [text_start, text_end] =
            [self.text.start, self.text.end].map(|it| bias.to_process(ElfAddress(it)).0);
        let layout = RubyLayout {
            text_start,
            text_end,
            context: self.build.context.place(loaded).ok_or(NotReady)?,
            frame_bytes: if version < [3, 3] { 64 } else { 56 },
            ..RubyLayout::default()
        };
        let name_lists = self.build.name_lists.iter().map(|it| bias.to_process(*it)).collect();
        let mut process = Process {
            namer: Namer::new(Ruby { version, name_lists, last_operator: self.build.last_operator }),
            compiled: Function::new(Ruby::KIND, "(compiled code)", "".into(), 0),
            collector: Function::new(Ruby::KIND, "(garbage collection)", "<cfunc>".into(), 0),
            library: self,
            bias,
            layout,
        };
        process.refresh(loaded);
        Ok(Box::new(process))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

struct Process {
    library: Rc<Library>,
    bias: LoadBias,
    layout: RubyLayout,
    namer: Namer<Ruby>,
    compiled: Rc<Function>,
    collector: Rc<Function>,
}

impl Process {
    /// The collector runs the VM's code and the C library's. A thread that has given up the lock runs on in other code.
    fn is_collecting(&self, walked: &Walked<'_>, findings: Findings<'_>) -> bool {
        let file = |at: usize| Some((walked.file_at)(*walked.addresses.get(at)?)?.0.id);
        let is_in_vm = |at: usize| self.library.text.contains(&self.bias.to_file(walked.addresses[at]).0);
        let of_libc = || file(walked.addresses.len().checked_sub(2)?);
        findings.section.is_some_and(|(end, _)| end == ChainEnd::Collecting as u16)
            && (0..walked.addresses.len())
                .find(|at| is_in_vm(*at) || file(*at) != of_libc())
                .is_some_and(is_in_vm)
    }
}

impl Instance for Process {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.layout))
    }

    fn claims_generated_code(&self) -> bool {
        true
    }

    fn is_settled(&self) -> bool {
        self.library.build.collector.is_none() || self.layout.collector_flags != 0
    }

    fn refresh(&mut self, Loaded { process, bias, .. }: &Loaded<'_>) {
        let Some(flag) = self.library.build.collector.filter(|_| !self.is_settled()) else { return };
        let vm = process.pointer(bias.to_process(flag.vm_variable));
        if let Some(space) = vm.and_then(|vm| process.pointer(vm + flag.space_in_vm)).filter(|it| it.0 != 0) {
            (self.layout.collector_flags, self.layout.collecting_mask) =
                ((space + flag.flags_in_space).0, flag.mask);
        }
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        let (evaluators, first) =
            (frames_in(walked, &self.library.build.evaluator, self.bias), into.frames.len());
        self.namer.add_chain(walked, findings, &evaluators, &mut caches.code, into);
        if self.is_collecting(walked, findings) {
            let native = into.frames.get(first).map_or(0, |innermost| innermost.native);
            into.frames
                .insert(first, Frame { native, replaces: false, function: self.collector.clone(), line: 0 });
        }
        replace_generated(walked, &self.compiled, into);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        let [major, minor] = self.library.version;
        Status::of_frames(format!("Ruby {major}.{minor}, whose frames are read in BPF"))
    }
}
