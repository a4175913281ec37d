//! The pprof labels of the running goroutine, and the way to it from the scheduler's stack.

mod abi;
mod goroutine;
mod labels;

use std::ops::Range;
use std::rc::Rc;

use profcol_executable::{ElfAddress, Executable, GoProgram, GoTable};
use profcol_sys::{LoadBias, ProcessAddress};

use self::abi::{GoContainer, GoLayout};
pub(crate) use self::goroutine::WayToGoroutine;
use crate::interpreted::Unknown;
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

#[derive(Clone)]
struct Go {
    layout: GoLayout,
    way: WayToGoroutine,
    wanted_labels: Rc<[String]>,
    /// The functions that `step.h` is for.
    switches: Rc<[Range<u64>]>,
    bias: LoadBias,
}

fn switches_in(Executable { elf, go, .. }: &Executable) -> Option<Rc<[Range<u64>]>> {
    let program = go.as_ref()?;
    let (table, is_old) = (GoTable::new(program, elf), program.minor_version? < 21);
    let names = [
        ("runtime.morestack", true),
        ("runtime.systemstack", is_old),
        ("runtime.asmcgocall", elf.is_aarch64()),
    ];
    let names: Vec<_> = names.into_iter().filter_map(|(name, is_switch)| is_switch.then_some(name)).collect();
    let found = table
        .functions()
        .filter(|it| it.is_assembly && table.name(it).is_some_and(|name| names.contains(&&*name)));
    Some(found.take(names.len()).map(|function| function.addresses).collect())
}

fn recognize(executable: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    if GoProgram::is_too_old(&executable.elf) {
        return Some(Unknown::because("Go", "the tables of releases before 1.18 are not read"));
    }
    let (labels_in_g, container) = match executable.go.as_ref()?.minor_version? {
        18..=20 => (360, GoContainer::Map),
        21 | 22 => (344, GoContainer::Map),
        23 => (352, GoContainer::Map),
        25 => (344, GoContainer::Slice),
        24 | 26 | 27 => (352, GoContainer::Slice),
        _ => return None,
    };
    let (way, label_lengths) = (WayToGoroutine::of(executable)?, labels::key_lengths(&options.labels));
    let layout = GoLayout {
        label_lengths,
        g: 0,
        labels_in_g,
        current_g_in_m: way.current_g_in_m,
        container: container as u8,
    };
    let (wanted_labels, switches) = (options.labels.clone().into(), switches_in(executable)?);
    Some(Rc::new(Go { layout, way, wanted_labels, switches, bias: LoadBias(0) }))
}

impl Runtime for Go {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let g = self.way.offset_of_g(loaded).ok_or(NotReady)?;
        Ok(Box::new(Self { layout: GoLayout { g, ..self.layout }, bias: loaded.bias, ..(*self).clone() }))
    }
}

impl Instance for Go {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.layout))
    }

    fn claims(&self) -> Vec<Range<ProcessAddress>> {
        let place = |address| self.bias.to_process(ElfAddress(address));
        self.switches.iter().map(|function| place(function.start)..place(function.end)).collect()
    }

    fn resolve(&mut self, _: &Walked<'_>, findings: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        let Some((_, words @ [_, ..])) = findings.section else { return };
        labels::span_in(words).into_iter().for_each(|span| into.offer_span(span));
        for name in &*self.wanted_labels {
            let value = labels::all_in(words).find(|(key, _)| *key == name.as_bytes());
            into.labels.extend(value.map(|(_, value)| (name.clone(), String::from_utf8_lossy(value).into())));
        }
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_spans("they are read from its pprof labels, if it sets any")
    }
}
