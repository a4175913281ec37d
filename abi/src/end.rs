/// Why a walk stopped. In C, 0 means that it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum End {
    Outermost = 1,
    TooDeep,
    NoRule,
    StackUnreadable,
    RegisterUnknown,
    BadFrame,
    NoFramePointer,
    FileUnreadable,
    Not64Bit,
    NotLoaded,
    UnknownCode,
    Remapped,
    BeyondCopy,
    NoTableMemory,
    InterpreterCut,
    CallerUnsure,
}

impl End {
    pub const ALL: [Self; 16] = [
        Self::Outermost,
        Self::TooDeep,
        Self::NoRule,
        Self::StackUnreadable,
        Self::RegisterUnknown,
        Self::BadFrame,
        Self::NoFramePointer,
        Self::FileUnreadable,
        Self::Not64Bit,
        Self::NotLoaded,
        Self::UnknownCode,
        Self::Remapped,
        Self::BeyondCopy,
        Self::NoTableMemory,
        Self::InterpreterCut,
        Self::CallerUnsure,
    ];

    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code).checked_sub(1)?).copied()
    }

    /// What the root frame of an incomplete stack says. A whole stack has no reason.
    pub fn reason(self) -> Option<&'static str> {
        Some(match self {
            Self::Outermost => return None,
            Self::TooDeep => "too deep",
            Self::NoRule => "no unwind rule",
            Self::StackUnreadable => "stack unreadable",
            Self::RegisterUnknown => "register unknown",
            Self::BadFrame => "bad frame",
            Self::NoFramePointer => "no frame pointer",
            Self::FileUnreadable => "executable unreadable",
            Self::Not64Bit => "32-bit code",
            Self::NotLoaded => "tables not loaded yet",
            Self::UnknownCode => "address not mapped",
            Self::Remapped => "code remapped",
            Self::BeyondCopy => "stack copy too short",
            Self::NoTableMemory => "table memory full",
            Self::InterpreterCut => "interpreter frames cut",
            Self::CallerUnsure => "a caller may be missing",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_round_trip() {
        for end in End::ALL {
            assert_eq!(End::from_code(end as u8), Some(end));
        }
        assert_eq!(End::from_code(0), None);
    }
}
