//! The active span of OpenTelemetry's SDK for Node.js, from the `AsyncLocalStorage` that it uses.

mod abi;

use std::rc::Rc;

use iced_x86::{Mnemonic, OpKind, Register};
use object::elf::STT_TLS;
use profcol_executable::aarch64::SP;
use profcol_executable::{Elf, ElfAddress, Executable, Symbol};
use profcol_process::Memory;

use self::abi::NodeSpansLayout;
use crate::machine_code::aarch64::Listing;
use crate::machine_code::{instructions, variable_of};
use crate::tls::Variable;
use crate::v8::{exported_number, known_version};
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
    spans,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };
const GET_ISOLATE: &str = "_ZN2v87Isolate10GetCurrentEv";
const GET_FRAME: &str = "_ZN2v87Isolate36GetContinuationPreservedEmbedderDataEv";
/// That of Node 24, whose `AsyncLocalStorage` uses frames unasked.
const FIRST_VERSION_WITH_FRAMES: (u32, u32) = (13, 6);
const GETTER_BYTES: u64 = 64;

struct Library {
    /// The address and the first word of a function. V8 maps a part of its file twice, and that copy lacks it.
    landmark: (ElfAddress, u64),
    way: Option<(Variable, NodeSpansLayout)>,
    uses_frames: bool,
}

fn isolate_variable(elf: &Elf, getter: Symbol) -> Option<Variable> {
    if let Some(symbol) = elf.exported("_ZN2v88internal18g_current_isolate_E").filter(|it| it.kind == STT_TLS)
    {
        return Variable::of(&symbol, elf);
    }
    let jump = match elf.is_aarch64() {
        true => Listing::read(elf, getter.value..getter.value.checked_add(8)?)?.tail_call(),
        false => instructions(elf, &getter)?
            .first()
            .filter(|it| it.mnemonic() == Mnemonic::Jmp)
            .map(|it| it.near_branch_target()),
    };
    variable_of(elf, &jump.map_or(getter, |value| Symbol { value, size: GETTER_BYTES, ..getter }))
}

fn frame_in_isolate(elf: &Elf) -> Option<u32> {
    if elf.is_aarch64() {
        // The getter stores it in a new handle.
        let getter = Listing::of_exported(elf, GET_FRAME)?;
        let store = getter.transfers().find(|it| !it.is_load && it.offset == 0 && it.base != SP)?;
        return getter
            .fields_of_argument()
            .find(|(load, _)| load.registers[0] == store.registers[0])?
            .1
            .try_into()
            .ok();
    }
    // It is the getter's first load from the isolate.
    let load = instructions(elf, &elf.exported(GET_FRAME)?)?.into_iter().find(|it| {
        it.mnemonic() == Mnemonic::Mov && it.op1_kind() == OpKind::Memory && it.memory_base() == Register::RDI
    })?;
    Some(load.memory_displacement32())
}

fn way_in(elf: &Elf, get_isolate: Symbol) -> Option<(Variable, NodeSpansLayout)> {
    (exported_number(elf, "v8dbg_TaggedSize")? == 8 && exported_number(elf, "v8dbg_prop_index_shift")? == 19)
        .then_some(())?;
    let layout = NodeSpansLayout {
        frame_in_isolate: frame_in_isolate(elf)?,
        map_type: exported_number(elf, "v8dbg_type_JSMap__JS_MAP_TYPE")? as u16,
        first_descriptor: exported_number(elf, "v8dbg_class_DescriptorArray__header_size__uintptr_t")? as u16,
        ..NodeSpansLayout::default()
    };
    Some((isolate_variable(elf, get_isolate)?, layout))
}

fn recognize(Executable { elf, .. }: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    let getter = elf.exported(GET_ISOLATE).filter(|_| options.reads_sdk_of("v8"))?;
    let first_word = elf.contents.read(elf.locate(ElfAddress(getter.value))?.0, 8, 8).ok()?;
    let landmark = (ElfAddress(getter.value), u64::from_le_bytes(first_word.try_into().ok()?));
    let version = known_version(elf).ok();
    let way = version.and_then(|_| way_in(elf, getter));
    Some(Rc::new(Library { landmark, way, uses_frames: version >= Some(FIRST_VERSION_WITH_FRAMES) }))
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let is_copy =
            || loaded.process.word(loaded.bias.to_process(self.landmark.0)) != Some(self.landmark.1);
        let layout = match self.way.map(|(variable, layout)| (variable.place(loaded), layout)) {
            Some((_, _)) if loaded.process.own_memory().is_some() && is_copy() => {
                return Ok(Box::new(Reader { layout: None, sentence: None }));
            }
            Some((place, layout)) => Some(NodeSpansLayout { isolate: place.ok_or(NotReady)?, ..layout }),
            None => None,
        };
        let sentence = match layout {
            Some(_) if self.uses_frames => {
                "they are read from its AsyncLocalStorage, if it uses OpenTelemetry"
            }
            Some(_) => "start it with --experimental-async-context-frame, or with the publisher in sdk/node",
            None => "this version of Node.js needs the publisher in sdk/node",
        };
        Ok(Box::new(Reader { layout, sentence: Some(sentence) }))
    }
}

struct Reader {
    layout: Option<NodeSpansLayout>,
    sentence: Option<&'static str>,
}

impl Instance for Reader {
    fn layout(&self) -> Option<&[u8]> {
        self.layout.as_ref().map(bytemuck::bytes_of)
    }

    fn resolve(&mut self, _: &Walked<'_>, findings: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        spans::offer(findings, into);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        self.sentence.map(Status::of_spans).unwrap_or_default()
    }
}
