//! A test runner that can skip at run time. Under CI a skip is a failure.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Case, Kernel, Machine, guest};

/// A test that takes longer says so.
const SLOW: std::time::Duration = std::time::Duration::from_secs(30);

pub(crate) struct Skip {
    pub reason: String,
    pub is_allowed_in_ci: bool,
}

/// Ends the test as one that cannot run here.
pub fn skip(reason: impl Into<String>) -> ! {
    resume_unwind(Box::new(Skip { reason: reason.into(), is_allowed_in_ci: false }))
}

#[derive(Default)]
pub struct Suite(Vec<Trial>);

/// Adds functions to a [`Suite`] under their own names, with one of its methods.
#[macro_export]
macro_rules! tests {
    ($suite:ident.$method:ident: $($test:ident),+ $(,)?) => {
        $($suite.$method(concat!(module_path!(), "::", stringify!($test)), $test);)+
    };
}

impl Suite {
    /// On this kernel, or in a guest if this one refuses BPF.
    pub fn here(&mut self, name: &str, test: impl Fn(&Case) + Send + 'static) {
        self.add(name.to_owned(), None, test);
    }

    /// On this kernel, and with `--all` on each of Debian's, which are emulated and so are slow.
    pub fn everywhere(&mut self, name: &str, test: impl Fn(&Case) + Clone + Send + 'static) {
        self.here(name, test.clone());
        for kernel in Kernel::ALL {
            self.on(kernel, name, test.clone());
            self.only_with_all(true);
        }
    }

    /// Like [`Suite::everywhere`], and the oldest kernel does not wait for `--all`.
    pub fn oldest_too(&mut self, name: &str, test: impl Fn(&Case) + Clone + Send + 'static) {
        self.everywhere(name, test);
        let oldest = self.0.len() - Kernel::ALL.len();
        let trial = self.0.remove(oldest);
        self.0.push(trial.with_ignored_flag(false));
    }

    /// Leaves the test that was added last to `scripts/test --all`, if the condition holds.
    pub fn only_with_all(&mut self, condition: bool) {
        let trial = self.0.pop().map(|trial| trial.with_ignored_flag(condition));
        self.0.extend(trial);
    }

    /// For what changes the whole machine.
    pub fn in_guest(&mut self, name: &str, test: impl Fn(&Case) + Send + 'static) {
        self.on(Kernel::USUAL, name, test);
    }

    /// For what is slow, or needs a program that is not packaged. `scripts/test --all` runs it.
    pub fn on_request(&mut self, name: &str, test: impl Fn(&Case) + Send + 'static) {
        self.here(name, test);
        self.only_with_all(true);
    }

    /// In each arm64 guest, with `--all`.
    pub fn on_every_arm64(&mut self, name: &str, test: impl Fn(&Case) + Clone + Send + 'static) {
        for kernel in Kernel::ARM64 {
            self.on(kernel, name, test.clone());
            self.only_with_all(true);
        }
    }

    /// In one of them.
    pub fn on_arm64(&mut self, name: &str, test: impl Fn(&Case) + Send + 'static) {
        self.on(Kernel::USUAL_ARM64, name, test);
        self.only_with_all(true);
    }

    pub fn on(&mut self, kernel: Kernel, name: &str, test: impl Fn(&Case) + Send + 'static) {
        self.add(format!("{name}::guest_{}", kernel.name()), Some(Machine::Guest(kernel)), test);
    }

    fn add(&mut self, name: String, machine: Option<Machine>, test: impl Fn(&Case) + Send + 'static) {
        let shown = name.trim_start_matches("suite::").to_owned();
        let timed = move || {
            let start = std::time::Instant::now();
            test(&Case::new(machine));
            if start.elapsed() > SLOW {
                eprintln!("{shown} took {} s", start.elapsed().as_secs());
            }
        };
        let run = move || match catch_unwind(AssertUnwindSafe(timed)) {
            Ok(()) => Ok(Completion::Completed),
            Err(panic) => match panic.downcast::<Skip>() {
                Ok(skip) if skip.is_allowed_in_ci || std::env::var_os("CI").is_none() => {
                    Ok(Completion::ignored_with(skip.reason))
                }
                Ok(skip) => Err(format!("skipped, which CI does not allow: {}", skip.reason).into()),
                Err(other) => resume_unwind(other),
            },
        };
        self.0.push(Trial::ignorable_test(name.trim_start_matches("suite::"), run));
    }

    pub fn run(self) -> ExitCode {
        // A guest runs one test at a time, so its tests are spread among the others.
        let (in_guests, mut trials): (Vec<_>, Vec<_>) = self
            .0
            .into_iter()
            .partition(|trial| trial.name().contains("::guest_") && !trial.has_ignored_flag());
        let gap = trials.len() / (in_guests.len() + 1);
        in_guests
            .into_iter()
            .enumerate()
            .for_each(|(number, trial)| trials.insert(number * (gap + 1), trial));
        let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
        guest::stop_all();
        conclusion.exit_code()
    }
}
