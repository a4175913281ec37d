//! CPython, whose chain of frames BPF follows after the native walk.

#[expect(dead_code, reason = "C makes the variants")]
mod abi;
mod code;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod interpreter;
mod layout;
mod lines;
mod reader;
mod thread;

use std::rc::Rc;

use profcol_executable::Executable;

pub(crate) use self::interpreter::{Interpreter, examine};
pub(crate) use self::thread::WayToThread;
use crate::interpreted::Unknown;
use crate::{Definition, Instance, Loaded, NotReady, Options, Runtime};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

fn recognize(executable: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    Some(match examine(executable)? {
        Ok(interpreter) => Rc::new(interpreter.with_evaluator(&executable.elf)),
        Err(reason) => Unknown::because("CPython", &reason),
    })
}

/// The offsets at which an interpreter is read, for the test that compares them with its headers.
pub fn python_offsets(executable: &Executable) -> Option<String> {
    let interpreter = examine(executable)?.ok()?;
    Some(format!("{:?}, {:?}", interpreter.layout, crate::python_spans::objects_of(&interpreter)))
}

impl Runtime for Interpreter {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        Ok(Box::new(reader::Python::new(self, loaded)))
    }
}
