//! A row for each function of each service, or of each of its processes.

use std::cmp::Reverse;
use std::time::Duration;

use profcol_analysis::{Breakdown, Frames, Naming, SERVICE, Selection, Tally, runtime_problems};
use profcol_model::{Profiles, keys};

use crate::terminal::{amount, as_text, function_at, padded};

const SHARES_WIDTH: usize = 18;
const MAX_LINES: usize = 64;

/// On a narrow terminal the room goes to the function.
fn group_width(width: usize) -> usize {
    (width.saturating_sub(SHARES_WIDTH) / 3).clamp(1, 23)
}

/// What a table is made from.
#[derive(Clone)]
pub struct Data {
    pub batches: Vec<Profiles>,
    pub selection: Selection,
    /// Of live samples. Those of files are given as shares of their total.
    pub elapsed: Option<Duration>,
    pub notes: Vec<String>,
}

pub struct Row {
    pub group: usize,
    function: usize,
    /// The name and home, which stay while rows change places.
    pub identity: [String; 2],
    label: String,
    pub own: i64,
    pub total: i64,
}

pub struct Group {
    /// The service's name, or the process's id.
    pub value: String,
    tally: Tally,
    batches: Vec<Profiles>,
}

pub struct Table {
    /// By self, heaviest first.
    pub rows: Vec<Row>,
    pub groups: Vec<Group>,
    pub notes: Vec<String>,
    key: &'static str,
    selection: Selection,
    elapsed: Option<Duration>,
    /// What counts as 100%.
    whole: f64,
}

impl Table {
    /// `path` has the service and then the process that have been opened.
    pub fn new(data: &Data, path: &[String], frames: Frames) -> Self {
        let (key, mut selection) =
            (if path.is_empty() { SERVICE } else { keys::PROCESS_PID }, data.selection.clone());
        let whole = data
            .elapsed
            .map_or_else(|| selection.amount(&data.batches).value as f64, |it| it.as_nanos() as f64);
        let opened = [SERVICE, keys::PROCESS_PID].into_iter().zip(path);
        selection
            .conditions
            .extend(opened.map(|(key, value)| profcol_analysis::Condition::equal(key, value)));
        let (mut rows, mut groups) = (Vec::new(), Vec::new());
        let all = Selection::all(&selection.value_type);
        for (value, batches) in selection.split(&data.batches, key) {
            let tally = Tally::of(&batches, &all, frames);
            rows.extend(tally.functions().iter().enumerate().map(|(function, weight)| Row {
                group: groups.len(),
                function,
                identity: [weight.name, weight.home].map(str::to_owned),
                label: function_at(weight, usize::MAX),
                own: weight.own.values[0],
                total: weight.total.values[0],
            }));
            groups.push(Group { value, tally, batches });
        }
        rows.sort_by(|a, b| {
            (Reverse((a.own, a.total)), a.group, &a.identity).cmp(&(
                Reverse((b.own, b.total)),
                b.group,
                &b.identity,
            ))
        });
        let problems = runtime_problems(&data.batches, &selection);
        let notes = problems.iter().chain(&data.notes).map(|it| as_text(it)).collect();
        Self { rows, groups, notes, key, selection: all, elapsed: data.elapsed, whole: whole.max(1.0) }
    }

    fn percent(&self, value: i64) -> f64 {
        100.0 * value as f64 / self.whole
    }

    pub fn summary(&self) -> String {
        let amounts = || self.groups.iter().map(|group| group.tally.amounts[0]);
        let (sum, samples) = (
            amounts().map(|it| it.value).fold(0, i64::saturating_add),
            amounts().map(|it| it.samples).fold(0, i64::saturating_add),
        );
        let naming =
            self.groups.iter().map(|group| group.tally.naming()).fold(Naming::default(), Naming::plus);
        let named =
            naming.percent().map(|named| format!("; {named:.1}% of frames named")).unwrap_or_default();
        let value_type = &self.selection.value_type;
        match self.elapsed {
            Some(elapsed) => format!(
                "{samples} samples in {:.1} s: {:.1}% CPU, where 100% is one core{named}",
                elapsed.as_secs_f64(),
                self.percent(sum)
            ),
            None => as_text(&format!("{value_type}: {}{named}", amount(sum as f64, value_type))),
        }
    }

    pub fn header(&self, width: usize) -> String {
        format!(
            "{}    SELF   TOTAL  FUNCTION",
            padded(if self.key == SERVICE { "SERVICE" } else { "PID" }, group_width(width))
        )
    }

    pub fn line(&self, row: &Row, width: usize) -> String {
        let group = Some(&*self.groups[row.group].value).filter(|it| !it.is_empty()).unwrap_or("-");
        let name =
            crate::terminal::fitted(&row.label, width.saturating_sub(group_width(width) + SHARES_WIDTH));
        format!(
            "{} {:>6.1}% {:>6.1}%  {name}",
            padded(group, group_width(width)),
            self.percent(row.own),
            self.percent(row.total)
        )
    }

    /// Its callers, callees and lines, each with its share of the function's total.
    pub fn details(&self, row: &Row) -> [Vec<String>; 3] {
        let tally = &self.groups[row.group].tally;
        let (functions, calls) = (tally.functions(), tally.calls(Some(row.function)));
        let share = |values: [i64; 2], text: &str| {
            format!("{:>6.1}%  {}", 100.0 * values[0] as f64 / row.total as f64, as_text(text))
        };
        let callers = calls
            .iter()
            .filter(|it| it.callee == row.function)
            .map(|it| share(it.values, functions[it.caller].name));
        let callees = calls
            .iter()
            .filter(|it| it.caller == row.function)
            .map(|it| share(it.values, functions[it.callee].name));
        let lines = tally.lines(Some(row.function)).into_iter().filter(|it| it.line > 0);
        let lines = lines.map(|it| {
            share(it.total, &format!("{}:{}", it.file.rsplit('/').next().unwrap_or_default(), it.line))
        });
        [
            callers.take(MAX_LINES).collect(),
            callees.take(MAX_LINES).collect(),
            lines.take(MAX_LINES).collect(),
        ]
    }

    /// A line for each name of a span, heaviest first.
    pub fn spans(&self, width: usize) -> Vec<String> {
        let named = self.groups.iter().flat_map(|group| {
            let all = Breakdown::new(&group.batches, &self.selection, keys::SPAN_NAME).0.into_iter();
            all.filter(|(name, _)| !name.is_empty())
                .map(move |(name, value)| (Reverse(value), &group.value, name))
        });
        let mut named: Vec<_> = named.collect();
        named.sort_unstable();
        let line = |(Reverse(value), group, name): (_, &String, String)| {
            format!(
                "{} {:>14.1}%  {}",
                padded(group, group_width(width)),
                self.percent(value),
                as_text(&name)
            )
        };
        let header = (!named.is_empty())
            .then(|| self.header(width).replace("SELF", "    ").replace("FUNCTION", "SPAN"));
        header.into_iter().chain(named.into_iter().take(MAX_LINES).map(line)).collect()
    }
}
