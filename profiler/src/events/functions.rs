//! The probes for a function of the kernel or of a file, and for a file's USDTs.

use std::fs::File;
use std::path::Path;

use object::elf::{SHT_DYNSYM, SHT_SYMTAB, STT_FUNC, STT_GNU_IFUNC};
use profcol_abi::{Action, Argument, UserProbe};
use profcol_ebpf::{Place, Probe};
use profcol_executable::{ElfAddress, Executable, GoTable, Handle};
use profcol_runtime::Usdt;

use super::Weight;

pub(super) fn open(path: &Path) -> Result<Executable, String> {
    // Opening a pipe would block.
    let open = || {
        if path.metadata()?.is_file() {
            File::open(path)
        } else {
            Err(std::io::Error::other("it is no file"))
        }
    };
    let read =
        open().and_then(Handle::new).map_err(Into::into).and_then(|handle| Executable::read(handle.into()));
    let executable = read.map_err(|error| format!("{}: {error}", path.display()))?;
    match executable.elf.is_native() {
        true => Ok(executable),
        false => Err(format!("{} is for another kind of processor", path.display())),
    }
}

fn position_of(operand: &str) -> Option<usize> {
    operand.strip_prefix("arg")?.parse().ok()
}

/// `place` gives the function's entry, or its return.
pub(super) fn probes(
    place: impl Fn(bool) -> Place,
    is_return: bool,
    weight: &Weight,
    is_go: bool,
) -> Result<Vec<Probe>, String> {
    if *weight == Weight::Duration {
        let arguments =
            [Argument::constant(1), Argument::stack_pointer(), Argument::default(), Argument::default()];
        // The return is attached first, so that no call is left open.
        let both = [(true, Action::Return), (false, Action::Call)];
        return Ok(both
            .map(|(is_return, action)| Probe { place: place(is_return), action, arguments })
            .into());
    }
    let arguments = weight.arguments(|name| match (name, is_return) {
        ("retval", true) => Ok(Argument::return_value()),
        ("retval", false) => Err("only a kretprobe or a uretprobe has a `retval`".to_owned()),
        (_, true) => Err(format!("a return has no `{name}`, but only a `retval`")),
        (_, false) => position_of(name)
            .and_then(|position| Argument::parameter(position, is_go))
            .ok_or(format!("`{name}` is no argument in a register, such as `arg0`")),
    })?;
    Ok(vec![Probe { place: place(is_return), action: Action::Sample, arguments }])
}

/// A Go function starts again after its stack has grown, so it is probed where it has made its frame.
fn go_entries(Executable { elf, go, .. }: &Executable, symbol: &str) -> Option<Vec<u64>> {
    let table = GoTable::new(go.as_ref()?, elf);
    let named = table
        .functions()
        .filter(|it| table.name_starts_with(it, symbol) && table.name(it).as_deref() == Some(symbol));
    let entry = |function| {
        let with_frame = table.frame_sizes(&function).find(|(_, bytes)| *bytes > 0);
        with_frame.map_or(function.addresses.start, |(addresses, _)| addresses.start)
    };
    // The wrapper for calls from assembly has the same name, comes later, and calls the function.
    Some(named.take(1).map(entry).collect()).filter(|entries: &Vec<_>| !entries.is_empty())
}

fn entries(file: &Executable, symbol: &str) -> Result<Vec<u64>, String> {
    let mut found = Vec::new();
    for kind in [SHT_DYNSYM, SHT_SYMTAB] {
        for (_, it) in file.elf.symbols_starting_with(kind, symbol).filter(|(rest, _)| rest.is_empty()) {
            match it.kind {
                STT_FUNC => found.push(it.value),
                STT_GNU_IFUNC => {
                    return Err(format!("`{symbol}` only chooses among implementations; name one of those"));
                }
                _ => {}
            }
        }
    }
    found.sort_unstable();
    found.dedup();
    if found.is_empty() {
        Err(format!("the file has no function `{symbol}`; write it as `nm` prints it"))
    } else {
        Ok(found)
    }
}

pub(super) fn in_file(
    file: &Executable,
    symbol: &str,
    is_return: bool,
    weight: &Weight,
) -> Result<Vec<Probe>, String> {
    if file.go.is_some() && (is_return || *weight == Weight::Duration) {
        return Err("a return probe would crash a Go program, whose runtime moves its stacks".to_owned());
    }
    let (of_go, path) = (go_entries(file, symbol), file.elf.contents.path().unwrap_or_default());
    let (is_go, mut all) = (of_go.is_some(), Vec::new());
    for entry in of_go.map_or_else(|| entries(file, symbol), Ok)? {
        let offset =
            file.elf.locate(ElfAddress(entry)).ok_or(format!("the file has no code for `{symbol}`"))?.0.0;
        let place = |is_return| Place::User { path: path.clone(), offset, semaphore: 0, is_return };
        all.extend(probes(place, is_return, weight, is_go)?);
    }
    Ok(all)
}

pub(super) fn placed(
    file: &Executable,
    UserProbe { offset, semaphore, action, arguments }: UserProbe,
) -> Probe {
    let path = file.elf.contents.path().unwrap_or_default();
    Probe { place: Place::User { path, offset, semaphore, is_return: false }, action, arguments }
}

pub(super) fn usdts(file: &Executable, name: &str, weight: &Weight) -> Result<Vec<Probe>, String> {
    let probe = |usdt: Usdt| {
        let arguments = weight.arguments(|operand| {
            let found = position_of(operand).and_then(|position| usdt.argument(position));
            found.ok_or(format!("it has no `{operand}` that can be read"))
        })?;
        Ok(placed(file, usdt.probe(Action::Sample, arguments)))
    };
    let all = Usdt::all_in(&file.elf)
        .into_iter()
        .filter(|it| it.name == name)
        .map(probe)
        .collect::<Result<Vec<_>, String>>()?;
    if all.is_empty() {
        Err(format!("the file has no USDT `{name}`; `readelf -n` shows them"))
    } else {
        Ok(all)
    }
}
