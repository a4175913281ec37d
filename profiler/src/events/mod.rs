//! Events other than the clock and the scheduler: what the user has asked for, and where that is attached.

mod attached;
mod counters;
mod functions;
mod tracepoints;

use std::path::PathBuf;
use std::str::FromStr;

use profcol_abi::{Action, Argument, EVENT_WORDS};
use profcol_ebpf::{Measure, Place, Probe, Source, Trigger};
use profcol_executable::Executable;

pub(crate) use self::attached::Attachments;
pub use self::counters::Counted;
use self::tracepoints::Tracepoint;

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Counter(Counted),
    /// `CATEGORY:NAME`.
    Tracepoint(String),
    Kernel {
        symbol: String,
        is_return: bool,
    },
    User {
        file: PathBuf,
        symbol: String,
        is_return: bool,
    },
    /// `PROVIDER:NAME` in a file.
    Usdt {
        file: PathBuf,
        name: String,
    },
    Sent,
    Received,
}

/// What one hit is worth.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Weight {
    #[default]
    Count,
    Duration,
    /// `argN`, `retval` or a tracepoint's field, with its bytes and whether it is signed if they are given.
    Operand(String, Option<(u8, bool)>),
}

impl FromStr for Weight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = |kind: &str| {
            let bits = kind
                .strip_prefix(['i', 'u'])?
                .parse::<u8>()
                .ok()
                .filter(|it| [8, 16, 32, 64].contains(it))?;
            Some((bits / 8, kind.starts_with('i')))
        };
        Ok(match (text, text.split_once(':')) {
            ("count", _) => Self::Count,
            ("duration", _) => Self::Duration,
            (_, None) => Self::Operand(text.to_owned(), None),
            (_, Some((name, kind))) => Self::Operand(
                name.to_owned(),
                Some(size(kind).ok_or(format!("`{kind}` is no type such as i32 or u64"))?),
            ),
        })
    }
}

impl Weight {
    /// The arguments of a sample. `find` gives an operand by its name.
    fn arguments(
        &self,
        find: impl Fn(&str) -> Result<Argument, String>,
    ) -> Result<[Argument; EVENT_WORDS], String> {
        Ok(only(match self {
            Self::Count => Argument::constant(1),
            Self::Duration => return Err("only a kprobe or a uprobe has a duration".to_owned()),
            Self::Operand(name, None) => find(name)?,
            Self::Operand(name, Some((bytes, is_signed))) => find(name)?.sized(*bytes, *is_signed),
        }))
    }
}

fn only(weight: Argument) -> [Argument; EVENT_WORDS] {
    [weight, Argument::default(), Argument::default(), Argument::default()]
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub name: String,
    pub origin: Origin,
    pub weight: Weight,
    pub period: u64,
    pub samples_per_second: u32,
    pub sample_type: [String; 2],
}

impl Event {
    pub(crate) fn trigger(&self) -> Trigger {
        let measure = if self.weight == Weight::Duration { Measure::Duration } else { Measure::Weight };
        // The kernel applies a counter's period.
        let period = if matches!(self.origin, Origin::Counter(_)) { 1 } else { self.period };
        let source = Source::Events { measure, period, samples_per_second: self.samples_per_second };
        Trigger::new(source, &self.name, self.sample_type.each_ref().map(String::as_str))
    }

    fn file(&self) -> Option<&PathBuf> {
        match &self.origin {
            Origin::User { file, .. } | Origin::Usdt { file, .. } => Some(file),
            Origin::Counter(_)
            | Origin::Tracepoint(_)
            | Origin::Kernel { .. }
            | Origin::Sent
            | Origin::Received => None,
        }
    }

    /// The file that they are in comes with them, and has to stay open until they are attached.
    fn probes(&self) -> Result<(Vec<Probe>, Option<Executable>), String> {
        let file = self.file().map(|path| functions::open(path)).transpose()?;
        let probes = match (&self.origin, &file) {
            (Origin::Counter(_), _) if self.weight != Weight::Count => {
                Err("a counter's weight is its period".to_owned())
            }
            (Origin::Counter(Counted { kind, config, .. }), _) => {
                let place = Place::Counter { kind: *kind, config: *config, period: self.period };
                Ok(vec![Probe {
                    place,
                    action: Action::Sample,
                    arguments: only(Argument::constant(self.period as i64)),
                }])
            }
            (Origin::Tracepoint(name), _) => {
                let found = Tracepoint::find(name)?;
                Ok(vec![found.probe(Action::Sample, self.weight.arguments(|field| found.field(field))?)])
            }
            (Origin::Kernel { symbol, is_return }, _) => {
                let place = |is_return| Place::Kernel { symbol: symbol.clone(), is_return };
                functions::probes(place, *is_return, &self.weight, false)
            }
            (Origin::User { symbol, is_return, .. }, Some(file)) => {
                functions::in_file(file, symbol, *is_return, &self.weight)
            }
            (Origin::Usdt { name, .. }, Some(file)) => functions::usdts(file, name, &self.weight),
            (Origin::User { .. } | Origin::Usdt { .. }, None) => unreachable!("its file has been opened"),
            (Origin::Sent, _) => {
                transfers("sock:sock_send_length", &["inet_sendmsg", "inet6_sendmsg", "inet_sendpage"])
            }
            (Origin::Received, _) => transfers("sock:sock_recv_length", &["inet_recvmsg", "inet6_recvmsg"]),
        };
        Ok((probes?, file))
    }
}

/// Before Linux 6.3 there is no `tracepoint`, and the `functions` return the same number.
fn transfers(tracepoint: &str, functions: &[&str]) -> Result<Vec<Probe>, String> {
    if tracepoints::exists(tracepoint)? {
        let found = Tracepoint::find(tracepoint)?;
        let arguments =
            [found.field("ret")?, found.field("family")?, found.field("flags")?, Argument::default()];
        return Ok(vec![found.probe(Action::Transfer, arguments)]);
    }
    let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
    let probe = |symbol: &&str| Probe {
        place: Place::Kernel { symbol: (*symbol).to_owned(), is_return: true },
        action: Action::Sample,
        arguments: only(Argument::return_value().sized(4, true)),
    };
    Ok(functions.iter().filter(|symbol| has_ipv6 || !symbol.starts_with("inet6")).map(probe).collect())
}
