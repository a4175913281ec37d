//! A row for each function of each process.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use profcol_analysis::{CPU, Naming, Selection, Tally, runtime_problems};
use profcol_model::{Profiles, keys};

use crate::terminal::{as_text, fitted, padded};

pub const HEADER: &str = "    PID  PROCESS            SELF   TOTAL  FUNCTION";
const PROCESS_WIDTH: usize = 15;
const BEFORE_FUNCTION: usize = 42;

#[derive(Clone)]
pub struct Row {
    pub pid: i64,
    pub name: String,
    pub own: i64,
    pub total: i64,
    process: usize,
    function: usize,
}

#[derive(Default)]
pub struct Table {
    /// By self, heaviest first.
    pub rows: Vec<Row>,
    /// One for each runtime that cannot be read.
    pub problems: Vec<String>,
    naming: Naming,
    processes: Vec<(String, Tally)>,
    elapsed: Duration,
}

impl Table {
    pub fn new(batches: &[Profiles], elapsed: Duration) -> Self {
        let mut by_process: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for batch in batches {
            for owner in &batch.resources {
                let [pid, name] =
                    [keys::PROCESS_PID, keys::EXECUTABLE_NAME].map(|key| owner.resource.attributes.get(key));
                let process = (
                    pid.and_then(|pid| pid.as_int()).unwrap_or(0),
                    name.map_or("[kernel]".to_owned(), ToString::to_string),
                );
                by_process
                    .entry(process)
                    .or_default()
                    .push(Profiles { dictionary: batch.dictionary.clone(), resources: vec![owner.clone()] });
            }
        }
        let problems = runtime_problems(batches, &Selection::all(CPU))
            .iter()
            .map(|it| as_text(it).to_string())
            .collect();
        let mut table = Self { elapsed, problems, ..Self::default() };
        for (process, ((pid, name), batches)) in by_process.into_iter().enumerate() {
            let tally = Tally::of(&batches, &Selection::all(CPU));
            table.rows.extend(tally.functions().iter().enumerate().map(|(function, weight)| Row {
                pid,
                name: weight.name.to_owned(),
                own: weight.own[0],
                total: weight.total[0],
                process,
                function,
            }));
            table.naming = table.naming.plus(tally.naming());
            table.processes.push((name, tally));
        }
        table.rows.sort_by(|a, b| {
            (Reverse((a.own, a.total)), a.pid, &a.name).cmp(&(Reverse((b.own, b.total)), b.pid, &b.name))
        });
        table
    }

    /// Of one core, as `top` has it.
    fn percent(&self, nanoseconds: i64) -> f64 {
        100.0 * nanoseconds as f64 / self.elapsed.as_nanos().max(1) as f64
    }

    pub fn summary(&self) -> String {
        let amounts = || self.processes.iter().map(|(_, tally)| tally.amounts[0]);
        let (busy, samples): (i64, i64) =
            (amounts().map(|it| it.value).sum(), amounts().map(|it| it.samples).sum());
        let named =
            self.naming.percent().map(|named| format!("; {named:.1}% of frames named")).unwrap_or_default();
        format!(
            "{samples} samples in {:.1} s: {:.1}% CPU, where 100% is one core{named}",
            self.elapsed.as_secs_f64(),
            self.percent(busy)
        )
    }

    pub fn line(&self, row: &Row, width: usize) -> String {
        let (process, name) = (
            padded(&self.processes[row.process].0, PROCESS_WIDTH),
            fitted(&row.name, width.saturating_sub(BEFORE_FUNCTION)),
        );
        format!(
            "{:>7}  {process} {:>6.1}% {:>6.1}%  {name}",
            row.pid,
            self.percent(row.own),
            self.percent(row.total)
        )
    }

    /// Each with its share of the function's total.
    pub fn callers(&self, row: &Row) -> Vec<String> {
        let callers = self.processes[row.process].1.callers(row.function);
        callers
            .iter()
            .map(|(name, value)| format!("{:>6.1}%  {name}", 100.0 * *value as f64 / row.total as f64))
            .collect()
    }
}
