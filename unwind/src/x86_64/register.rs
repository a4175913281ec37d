/// A general register, by its DWARF number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub(super) u8);

impl Register {
    pub const AX: Self = Self(0);
    pub const BX: Self = Self(3);
    pub const BP: Self = Self(6);
    pub const SP: Self = Self(7);

    /// Nothing for a part of a register, or one of another kind.
    pub(super) fn of(named: iced_x86::Register) -> Option<Self> {
        const BY_ENCODING: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
        named.is_gpr64().then(|| Self(BY_ENCODING[named.number()]))
    }

    pub(super) fn survives_calls(self) -> bool {
        matches!(self, Self::BX | Self::BP | Self::SP | Self(12..))
    }

    pub fn new(number: u16) -> Option<Self> {
        (number < 16).then_some(Self(number as u8))
    }
}
