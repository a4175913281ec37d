//! How functions differ between the two sides of a tally, and whether chance explains it.

use std::cmp::Ordering;

use crate::{FunctionWeight, Sum};

/// The chance that sampling alone takes any function of a comparison beyond noise.
const FALSE_ALARMS: f64 = 0.01;
/// Two runs of one build also differ in caches, interrupts and compiled code: by this much of a function, and of all.
const DRIFT_OF_A_FUNCTION: f64 = 0.05;
const DRIFT_OF_ALL: f64 = 0.01;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shift {
    /// The subject's value less the scaled base's.
    pub value: f64,
    /// By how much its size is more than sampling explains. It is negative if it is less.
    pub beyond_chance: f64,
    pub is_noise: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Change {
    pub own: Shift,
    pub total: Shift,
    /// What the function answers for. For one that only one side has, that is all that it calls too.
    pub cause: Shift,
    depth: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Cause,
    Own,
    Total,
}

impl Change {
    pub fn by(&self, order: Order) -> Shift {
        match order {
            Order::Cause => self.cause,
            Order::Own => self.own,
            Order::Total => self.total,
        }
    }

    /// What is beyond noise comes first, then the larger, then growth, and then a caller before its callee.
    /// A cause counts with what is certain of it, so a new function goes before the busy one that it calls.
    pub fn rank(&self, other: &Self, order: Order) -> Ordering {
        let (ours, theirs) = (self.by(order), other.by(order));
        let size =
            |it: Shift| if order == Order::Cause && !it.is_noise { it.beyond_chance } else { it.value.abs() };
        (ours.is_noise.cmp(&theirs.is_noise))
            .then(size(theirs).total_cmp(&size(ours)))
            .then(theirs.value.total_cmp(&ours.value))
            .then(self.depth.cmp(&other.depth))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Yardstick {
    /// What the base's values are multiplied by.
    scale: f64,
    /// So many standard deviations are noise.
    deviations: f64,
    /// Of the larger side.
    total: f64,
}

impl Yardstick {
    /// Among many functions some stray far by chance, so the bar rises with their number.
    pub fn new(scale: f64, total: Sum, functions: usize) -> Self {
        let deviations = (2.0 * (functions.max(1) as f64 / FALSE_ALARMS).ln()).sqrt();
        Self { scale, deviations, total: (total.values[0] as f64).max(total.values[1] as f64 * scale) }
    }

    pub fn shift(&self, Sum { values, variances }: Sum) -> Shift {
        let (ours, theirs) = (values[0] as f64, values[1] as f64 * self.scale);
        // Were nothing different, both sides would have the rate that they show together.
        let variance = (variances[0] + variances[1]) * self.scale;
        let beyond_chance = (ours - theirs).abs() - self.deviations * variance.sqrt();
        let drift = DRIFT_OF_A_FUNCTION * ours.max(theirs) + DRIFT_OF_ALL * self.total;
        Shift {
            value: ours - theirs,
            beyond_chance,
            is_noise: beyond_chance <= if variance > 0.0 { drift } else { 0.0 },
        }
    }

    pub fn change(&self, function: &FunctionWeight<'_>) -> Change {
        let (own, total) = (self.shift(function.own), self.shift(function.total));
        let cause = if function.total.values.contains(&0) && !function.is_of_the_jdk() {
            total
        } else {
            self.shift(function.with_jdk)
        };
        Change { own, total, cause, depth: function.depth }
    }
}
