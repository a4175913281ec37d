#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the message is truncated: it ends inside a field")]
    Truncated,
    #[error("this is not protobuf: it has a malformed tag or number")]
    Malformed,
    #[error("field {field} of {message} has the wrong wire type")]
    WireType { message: &'static str, field: u32 },
    #[error("{table} index {index} is out of range: the table has {len} entries")]
    Index { table: &'static str, index: i64, len: usize },
    #[error("no {table} has the id {id}")]
    Id { table: &'static str, id: u64 },
    #[error("{what} has {found} bytes, and must have {expected}")]
    Length { what: &'static str, found: usize, expected: usize },
    #[error(
        "the profiles have a layout from before OTLP 1.8; upgrade the sender to collector v0.136 or later"
    )]
    OldLayout,
    #[error("values are nested more than {0} deep")]
    Nesting(usize),
    #[error("the message is too large: decoded, it would take more than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("{0}")]
    Invalid(String),
}

pub(crate) type Result<T> = std::result::Result<T, DecodeError>;
