//! The tracepoints that a program has declared in `.note.stapsdt`.

use object::LittleEndian as Le;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;
use profcol_abi::{Action, Argument, ArgumentKind, EVENT_WORDS, UserProbe};
use profcol_executable::{Elf, ElfAddress};

const MAX_NOTE_BYTES: u64 = 4 << 20;

/// One place at which a tracepoint fires. Inlining can make many of one name.
pub struct Usdt {
    /// `PROVIDER:NAME`.
    pub name: String,
    offset: u64,
    semaphore: u64,
    /// As the assembler has written them, each after its size and `@`.
    operands: Vec<String>,
}

impl Usdt {
    pub fn all_in(elf: &Elf) -> Vec<Self> {
        let section = elf.section(".note.stapsdt").and_then(|it| elf.read_section(it, MAX_NOTE_BYTES).ok());
        let notes = section.as_deref().and_then(|it| NoteIterator::<FileHeader64<Le>>::new(Le, 4, it).ok());
        let notes = notes.into_iter().flatten().map_while(Result::ok);
        notes
            .filter(|note| note.name() == b"stapsdt")
            .filter_map(|note| Self::parse(elf, note.desc()))
            .collect()
    }

    fn parse(elf: &Elf, note: &[u8]) -> Option<Self> {
        let (addresses, text) = note.split_first_chunk::<24>()?;
        let [pc, base, semaphore]: [u64; 3] = bytemuck::pod_read_unaligned(addresses);
        // A tool that moves a linked file's sections leaves the notes as they were.
        let moved_by = elf.section(".stapsdt.base").map_or(0, |section| section.address.0.wrapping_sub(base));
        let offset_of = |address: u64| Some(elf.locate(ElfAddress(address.wrapping_add(moved_by)))?.0.0);
        let mut texts = text.split(|byte| *byte == 0).map(String::from_utf8_lossy);
        let name = format!("{}:{}", texts.next()?, texts.next()?);
        let operands = texts.next()?.replace(", ", ",").split_whitespace().map(str::to_owned).collect();
        let semaphore = if semaphore == 0 { 0 } else { offset_of(semaphore).filter(|it| *it >> 32 == 0)? };
        Some(Self { name, offset: offset_of(pc)?, semaphore, operands })
    }

    /// Gives nothing if there is no such argument, or it is in no register and at no distance from one.
    pub fn argument(&self, position: usize) -> Option<Argument> {
        parse_operand(self.operands.get(position)?)
    }

    pub fn probe(&self, action: Action, arguments: [Argument; EVENT_WORDS]) -> UserProbe {
        UserProbe { offset: self.offset, semaphore: self.semaphore, action, arguments }
    }
}

/// From any name of a register's low bytes, such as `%r8d`, `%eax` or `%sil`.
fn x86_register(operand: &str) -> Option<Argument> {
    let name = operand.strip_prefix('%').filter(|name| !name.ends_with("ip"))?;
    let of_low_byte =
        name.strip_suffix('l').map(|rest| if rest.len() == 1 { format!("{rest}x") } else { rest.to_owned() });
    Argument::register(name.trim_end_matches(['d', 'w', 'b']))
        .or_else(|| Argument::register(name.strip_prefix(['r', 'e'])?))
        .or_else(|| Argument::register(&of_low_byte?))
}

fn parse_operand(text: &str) -> Option<Argument> {
    let (size, operand) = text.split_once('@')?;
    let size = size.parse::<i8>().ok().filter(|size| [1, 2, 4, 8].contains(&size.unsigned_abs()))?;
    let register =
        |name: &str| x86_register(name).or_else(|| Argument::register(&name.replacen('w', "x", 1)));
    let in_brackets = operand.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let indirect = match in_brackets {
        Some(inside) => Some(inside.split_once(',').unwrap_or((inside, ""))),
        None => operand
            .strip_suffix(')')
            .and_then(|it| it.split_once('('))
            .map(|(distance, base)| (base, distance)),
    };
    let argument = match indirect {
        Some((base, distance)) => Argument {
            kind: ArgumentKind::Indirect as u8,
            value: if distance.is_empty() { 0 } else { distance.parse().ok()? },
            ..register(base)?
        },
        None => operand
            .trim_start_matches('$')
            .parse()
            .ok()
            .map(Argument::constant)
            .or_else(|| register(operand))?,
    };
    Some(argument.sized(size.unsigned_abs(), size < 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn operands_as_compilers_write_them() {
        let register = |name, bytes, is_signed| Argument::register(name).unwrap().sized(bytes, is_signed);
        let indirect = |value, base| Argument { kind: ArgumentKind::Indirect as u8, value, ..base };
        for (text, argument) in [
            ("8@%rdi", register("di", 8, false)),
            ("-4@%r12d", register("r12", 4, true)),
            ("2@%dx", register("dx", 2, false)),
            ("1@%bl", register("bx", 1, false)),
            ("-1@%sil", register("si", 1, true)),
            ("-4@-20(%rbp)", indirect(-20, register("bp", 4, true))),
            ("8@(%rax)", indirect(0, register("ax", 8, false))),
            ("-4@$-5", Argument::constant(-5).sized(4, true)),
        ] {
            assert_eq!(parse_operand(text), Some(argument), "{text}");
        }
        for text in
            ["8@count(%rip)", "8@16(%rip)", "8@8(%rsp,%rax,8)", "8@%xmm0", "1@%ah", "3@%rax", "8f@%rax", ""]
        {
            assert_eq!(parse_operand(text), None, "{text}");
        }
    }
}
