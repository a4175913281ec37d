//! What an arm64 instruction does, in the few terms that unwinding and reading a runtime's code need.

/// Registers have their DWARF numbers.
pub const FP: u8 = 29;
pub const LR: u8 = 30;
pub const SP: u8 = 31;
/// The zero register, a vector register, or a part of a general one.
pub const NONE: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// Also a move between registers.
    Add {
        to: u8,
        from: u8,
        amount: i64,
    },
    AddRegister {
        to: u8,
        from: u8,
        other: u8,
        subtracts: bool,
    },
    Constant {
        to: u8,
        value: u64,
    },
    /// Replaces 16 bits.
    Insert {
        to: u8,
        shift: u32,
        value: u64,
    },
    ThreadPointer {
        to: u8,
    },
    Transfer(Transfer),
    Compare(u64),
    /// A shift to the right, or the taking of some bits from this one on.
    Extract {
        to: u8,
        bit: u8,
    },
    Jump(u64),
    /// It is conditional.
    Branch(u64),
    /// Without a target it goes through a register.
    Call(Option<u64>),
    IndirectJump(u8),
    Return(u8),
    SystemCall,
    Trap,
    /// A `nop`, a landing pad, or the signing or checking of the link register.
    Hint,
    /// Anything else, with the register that it writes.
    Other(u8),
}

/// A load or a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub is_load: bool,
    /// Each takes a word if `is_whole`.
    pub registers: [u8; 2],
    pub is_whole: bool,
    pub base: u8,
    pub offset: i64,
    /// It is added to the base in place of the offset, perhaps scaled.
    pub index: Option<u8>,
    /// What is added to the base for good.
    pub step: i64,
}

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn is(self, mask: u32, bits: u32) -> bool {
        self.0 & mask == bits
    }

    fn bits(self, from: u32, count: u32) -> u32 {
        self.0 >> from & ((1 << count) - 1)
    }

    fn has(self, bit: u32) -> bool {
        self.bits(bit, 1) == 1
    }

    fn signed(self, from: u32, count: u32) -> i64 {
        i64::from((self.0 << (32 - from - count)) as i32 >> (32 - count))
    }

    fn register_or_sp(self, from: u32) -> u8 {
        self.bits(from, 5) as u8
    }

    fn register(self, from: u32) -> u8 {
        Some(self.register_or_sp(from)).filter(|number| *number != SP).unwrap_or(NONE)
    }

    fn transfer(self, is_load: bool, bytes: i64, offset: i64, indexing: u32) -> Transfer {
        const AFTERWARDS: u32 = 1;
        let is_general = !self.has(26);
        Transfer {
            is_load,
            registers: [if is_general { self.register(0) } else { NONE }, NONE],
            is_whole: bytes == 8,
            base: self.register_or_sp(5),
            offset: if indexing == AFTERWARDS { 0 } else { offset },
            index: None,
            step: if indexing & 1 == 1 { offset } else { 0 },
        }
    }

    fn pair(self) -> Transfer {
        let bytes = 4 << if self.has(26) { self.bits(30, 2) } else { self.bits(31, 1) };
        let mut transfer = self.transfer(self.has(22), bytes, bytes * self.signed(15, 7), self.bits(23, 2));
        transfer.registers[1] = if self.has(26) { NONE } else { self.register(10) };
        transfer
    }

    fn single(self) -> Instruction {
        let (is_vector, operation) = (self.has(26), self.bits(22, 2));
        let bytes = if is_vector && operation > 1 { 16 } else { 1 << self.bits(30, 2) };
        let is_load = if is_vector { self.has(22) } else { operation != 0 };
        Instruction::Transfer(match (self.has(24), self.has(21), self.bits(10, 2)) {
            _ if !is_vector && bytes == 8 && operation == 2 => return Instruction::Other(NONE),
            (true, ..) => self.transfer(is_load, bytes, bytes * i64::from(self.bits(10, 12)), 0),
            (_, false, indexing) => self.transfer(is_load, bytes, self.signed(12, 9), indexing),
            (.., 2) => Transfer { index: Some(self.register(16)), ..self.transfer(is_load, bytes, 0, 0) },
            _ => return Instruction::Other(self.register(0)),
        })
    }

    fn with_immediate(self, address: u64) -> Instruction {
        use Instruction::{Add, Compare, Constant, Extract, Insert, Other};
        let to = self.register(0);
        match self.bits(23, 3) {
            0 | 1 => {
                let distance = self.signed(5, 19) << 2 | i64::from(self.bits(29, 2));
                let shift = if self.has(31) { 12 } else { 0 };
                Constant { to, value: (address >> shift).wrapping_add_signed(distance) << shift }
            }
            2 => {
                let amount = i64::from(self.bits(10, 12)) << (12 * self.bits(22, 1));
                let to = if self.has(29) { to } else { self.register_or_sp(0) };
                match (to, self.has(31)) {
                    (NONE, _) => Compare(amount as u64),
                    (_, false) => Other(to),
                    _ => Add {
                        to,
                        from: self.register_or_sp(5),
                        amount: if self.has(30) { -amount } else { amount },
                    },
                }
            }
            4 if self.bits(29, 2) != 3 => Other(self.register_or_sp(0)),
            5 => match (self.bits(29, 2), 16 * self.bits(21, 2), u64::from(self.bits(5, 16))) {
                (2, shift, value) => Constant { to, value: value << shift },
                (3, shift, value) => Insert { to, shift, value },
                _ => Other(to),
            },
            6 if self.bits(29, 2) == 2 => Extract { to, bit: self.bits(16, 6) as u8 },
            _ => Other(to),
        }
    }

    fn with_registers(self) -> Instruction {
        let (other, subtracts) = (self.register(16), self.has(30));
        let add = |to, from| Instruction::AddRegister { to, from, other, subtracts };
        match self {
            _ if self.is(0xffe0_ffe0, 0xaa00_03e0) => {
                Instruction::Add { to: self.register(0), from: other, amount: 0 }
            }
            _ if self.is(0xbfe0_fc00, 0x8b00_0000) => add(self.register(0), self.register(5)),
            _ if self.is(0xbfe0_fc00, 0x8b20_6000) => add(self.register_or_sp(0), self.register_or_sp(5)),
            _ if self.is(0x3fe0_0000, 0x0b20_0000) => Instruction::Other(self.register_or_sp(0)),
            // A conditional comparison has flags in that field.
            _ if self.is(0x1fe0_0000, 0x1a40_0000) => Instruction::Other(NONE),
            _ => Instruction::Other(self.register(0)),
        }
    }
}

impl Instruction {
    pub fn decode(word: u32, address: u64) -> Self {
        let word = Word(word);
        let target = |from, count| address.wrapping_add_signed(4 * word.signed(from, count));
        match word {
            _ if word.is(0x1c00_0000, 0x1000_0000) => word.with_immediate(address),
            _ if word.is(0x0e00_0000, 0x0a00_0000) => word.with_registers(),
            _ if word.is(0x3a00_0000, 0x2800_0000) => Self::Transfer(word.pair()),
            _ if word.is(0x3a00_0000, 0x3800_0000) => word.single(),
            _ if word.is(0xfc00_0000, 0x1400_0000) => Self::Jump(target(0, 26)),
            _ if word.is(0xfc00_0000, 0x9400_0000) => Self::Call(Some(target(0, 26))),
            _ if word.is(0xff00_0000, 0x5400_0000) || word.is(0x7e00_0000, 0x3400_0000) => {
                Self::Branch(target(5, 19))
            }
            _ if word.is(0x7e00_0000, 0x3600_0000) => Self::Branch(target(5, 14)),
            _ if word.is(0xfe00_0000, 0xd600_0000) => {
                match (word.bits(21, 2), word.register_or_sp(5).min(LR)) {
                    (1, _) => Self::Call(None),
                    (2, register) | (_, register @ LR) => Self::Return(register),
                    (_, register) => Self::IndirectJump(register),
                }
            }
            _ if word.is(0xffe0_001f, 0xd400_0001) => Self::SystemCall,
            _ if word.is(0xff00_0000, 0xd400_0000) || word.0 >> 16 == 0 => Self::Trap,
            _ if word.is(0xffff_f01f, 0xd503_201f) => Self::Hint,
            _ if word.is(0xffff_ffe0, 0xd53b_d040) => Self::ThreadPointer { to: word.register(0) },
            // A read of a system register, a load of a literal, and one that is exclusive or ordered.
            _ if word.is(0xfff0_0000, 0xd530_0000)
                || word.is(0xbf00_0000, 0x1800_0000)
                || word.is(0x3f40_0000, 0x0840_0000) =>
            {
                Self::Other(word.register(0))
            }
            // A transfer of vectors that moves its base, and the adding of the length of vectors.
            _ if word.is(0xbe80_0000, 0x0c80_0000) => Self::Other(word.register_or_sp(5)),
            _ if word.is(0xffa0_f800, 0x0420_5000) => Self::Other(word.register_or_sp(0)),
            _ => Self::Other(NONE),
        }
    }

    /// Each with its address.
    pub fn all_in(code: &[u8], start: u64) -> impl Iterator<Item = (u64, Self)> {
        code.as_chunks().0.iter().enumerate().map(move |(position, word)| {
            let address = start.wrapping_add(4 * position as u64);
            (address, Self::decode(u32::from_le_bytes(*word), address))
        })
    }

    /// The register that gets a new value, unless it is a transfer or a call.
    pub fn written(self) -> u8 {
        match self {
            Self::Add { to, .. }
            | Self::AddRegister { to, .. }
            | Self::Constant { to, .. }
            | Self::Insert { to, .. }
            | Self::ThreadPointer { to }
            | Self::Extract { to, .. }
            | Self::Other(to) => to,
            _ => NONE,
        }
    }
}
