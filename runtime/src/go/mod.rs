//! The pprof labels of the running goroutine.

mod abi;
mod goroutine;
mod labels;

use std::rc::Rc;

use profcol_executable::Executable;

use self::abi::{GoContainer, GoLayout};
pub(crate) use self::goroutine::WayToGoroutine;
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

#[derive(Clone)]
struct Go {
    layout: GoLayout,
    way: WayToGoroutine,
    wanted_labels: Rc<[String]>,
}

fn recognize(executable: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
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
    Some(Rc::new(Go { layout, way, wanted_labels: options.labels.clone().into() }))
}

impl Runtime for Go {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let g = self.way.offset_of_g(loaded).ok_or(NotReady)?;
        Ok(Box::new(Self { layout: GoLayout { g, ..self.layout }, ..(*self).clone() }))
    }
}

impl Instance for Go {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.layout))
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
