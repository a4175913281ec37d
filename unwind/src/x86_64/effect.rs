//! What an instruction does to the general registers and the stack, in the few terms that unwinding needs.

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register as Named,
};

use super::Register;

/// A register plus a constant.
pub(super) type Sum = (Register, i32);

#[derive(Clone, Copy)]
pub(super) enum Effect {
    Set(Register, Sum),
    Constant(Register, u64),
    Load(Register, Sum),
    Store(Sum, Register),
    /// Each without a register has another operand.
    Push(Option<Register>),
    Pop(Option<Register>),
    Leave,
    Call,
    /// A bit for each register that gets a value which cannot be told.
    Clobber(u16),
}

impl Effect {
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        use Mnemonic::{Add, Lea, Leave, Mov, Sub};
        let register = |operand| {
            (operand < instruction.op_count() && instruction.op_kind(operand) == OpKind::Register)
                .then(|| Register::of(instruction.op_register(operand)))?
        };
        let address = Register::of(instruction.memory_base())
            .filter(|_| instruction.memory_index() == Named::None && !instruction.has_segment_prefix())
            .map(|base| (base, instruction.memory_displacement64() as i32));
        let constant = instruction.try_immediate(1).ok().and_then(|value| i32::try_from(value as i64).ok());
        match (instruction.mnemonic(), register(0), register(1), address, constant) {
            (Mov, Some(to), Some(from), ..) => Self::Set(to, (from, 0)),
            (Mov, Some(to), _, Some(address), _) => Self::Load(to, address),
            (Mov, _, Some(from), Some(address), _) => Self::Store(address, from),
            (Mov, Some(to), ..) if instruction.op1_kind() == OpKind::Immediate64 => {
                Self::Constant(to, instruction.immediate64())
            }
            (Lea, Some(to), _, Some(address), _) => Self::Set(to, address),
            (Add, Some(to), .., Some(by)) => Self::Set(to, (to, by)),
            (Sub, Some(to), .., Some(by)) => Self::Set(to, (to, by.wrapping_neg())),
            (Leave, ..) => Self::Leave,
            _ if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall)
                && instruction.is_stack_instruction() =>
            {
                Self::Call
            }
            _ if instruction.stack_pointer_increment() == -8 => Self::Push(register(0)),
            _ if instruction.stack_pointer_increment() == 8 => Self::Pop(register(0)),
            // Most of the code that has no unwind data is such, and asking about an instruction is slow.
            _ if instruction.op_count() > 1 && instruction.op0_register().is_vector_register() => {
                Self::Clobber(0)
            }
            _ => {
                let is_read = |access| {
                    matches!(
                        access,
                        OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess
                    )
                };
                let written =
                    factory.info(instruction).used_registers().iter().filter(|it| !is_read(it.access()));
                let general = written.filter_map(|used| Register::of(used.register().full_register()));
                Self::Clobber(general.fold(0, |bits, Register(number)| bits | 1 << number))
            }
        }
    }
}
