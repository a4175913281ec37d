//! The stages under orders of events that a real kernel gives only by chance.

mod fakes;
mod script;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use profcol_abi::{End, ProcessState, ProgramKey};
use profcol_ebpf::{Change, Record, Tables, TriggerId};
use profcol_model::{Attributes, keys};
use profcol_sys::{Clock, ProcessAddress};

use self::fakes::PROGRAM_SIZES;
use self::script::*;
use crate::Selector;
use crate::report::{Amounts, ResolvedSample};

const SECOND: Duration = Duration::from_secs(1);

fn running(name: &str) -> Script {
    let mut script = Script::new(None);
    script.exec(7, name);
    script.warm_up(7);
    script
}

#[test]
fn lost_events_cost_a_bystander_nothing() {
    let mut script = running("plain");
    let entry = script.host.tables.processes[&7];
    for _ in 0..3 {
        script.lose_events(5 * SECOND);
        assert_eq!(script.sample(7), End::Outermost);
    }
    assert_eq!(script.host.tables.processes[&7], entry);
}

#[test]
fn a_bystander_that_has_ended_is_trusted_while_its_code_has_the_same_size() {
    let mut script = running("plain");
    script.lose_events(5 * SECOND);
    script.host.procfs.0.clear();
    assert_eq!(script.sample(7), End::Outermost);
    script.code_pages += 1;
    assert_eq!([script.sample(7), script.sample(7)], [End::Remapped; 2]);
}

#[test]
fn code_that_was_replaced_among_lost_events_is_never_reported_whole() {
    let mut script = running("plain");
    script.lose_events(SECOND);
    script.host.procfs.0.insert(7, process_of("other"));
    assert_eq!([script.sample(7), script.sample(7)], [End::Remapped; 2]);
    script.host.clock.advance(SECOND);
    assert_eq!(script.sample(7), End::Outermost);
}

#[test]
fn a_frame_gets_no_file_while_it_is_unknown_which_was_there() {
    let mut script = running("plain");
    script.report();
    let files = |script: &mut Script| {
        script.sample(7);
        script.report().dictionary.mappings.len() - 1
    };
    script.lose_events(SECOND);
    script.host.procfs.0.insert(7, process_of("other"));
    assert_eq!(files(&mut script), 0);
    script.host.clock.advance(SECOND);
    assert_eq!(files(&mut script), 1);
}

#[test]
fn a_process_that_starts_among_lost_events_is_read_from_procfs() {
    let mut script = running("plain");
    script.event(8, Change::Forked { parent: 7 });
    script.lose_events(SECOND);
    script.host.procfs.0.insert(8, process_of("toy"));
    script.warm_up(8);
    assert_eq!(script.layouts_of(8), 1);
    let name = script.report().resources[1].resource.attributes.get(keys::EXECUTABLE_NAME).cloned();
    assert_eq!(name, Some("toy".into()));
}

#[test]
fn a_sample_through_code_that_was_replaced_before_it_is_incomplete() {
    let mut script = running("plain");
    script.map(7, text_of("other"));
    assert_eq!(script.sample(7), End::Remapped);
    assert_eq!(script.host.tables.processes[&7].state, ProcessState::HandedOver as u32);
}

#[test]
fn a_file_that_could_not_be_opened_is_examined_for_the_next_process() {
    let mut script = Script::new(None);
    script.exec(7, "toy");
    script.host.procfs.0.clear();
    script.sample(7);
    assert_eq!(script.layouts_of(7), 0);
    script.exec(8, "toy");
    script.warm_up(8);
    assert_eq!(script.layouts_of(8), 1);
}

#[test]
fn a_runtime_that_was_not_ready_is_asked_again() {
    let mut script = Script::new(None);
    script.exec(7, "toy");
    let memory = std::mem::take(&mut script.host.procfs.0.get_mut(&7).unwrap().memory);
    script.warm_up(7);
    assert_eq!(script.layouts_of(7), 0);
    script.host.procfs.0.get_mut(&7).unwrap().memory = memory;
    script.host.clock.advance(SECOND);
    script.sample(7);
    assert_eq!(script.layouts_of(7), 1);
    assert!(script.stages.tracker.get(7).runtimes.claims().at(ProcessAddress(HEAP.start)).is_some());
}

#[test]
fn the_next_process_of_a_program_starts_with_the_layouts_of_the_last() {
    let mut script = running("toy");
    let layouts = script.host.tables.processes[&7].layouts;
    script.host.procfs.0.clear();
    (0..2).for_each(|_| script.upkeep(5 * SECOND));
    assert!(script.host.tables.processes.is_empty() && !script.host.tables.retired.contains(&layouts.page));
    assert_eq!(script.host.tables.guesses[&ProgramKey::of_sizes(PROGRAM_SIZES)], layouts);
}

#[test]
fn a_fork_that_has_ended_has_the_code_and_the_runtime_of_a_parent_that_was_never_sampled() {
    let mut script = Script::new(None);
    script.host.procfs.0.insert(7, process_of("toy"));
    script.event(8, Change::Forked { parent: 7 });
    // The file is open through another process, or by its name.
    script.exec(9, "toy");
    script.warm_up(9);
    script.warm_up(8);
    assert_eq!(script.layouts_of(8), 1);
}

#[test]
fn a_fork_inherits_nothing_from_the_next_program_of_its_parent() {
    let mut script = Script::new(None);
    script.event(8, Change::Forked { parent: 7 });
    script.exec(7, "toy");
    script.sample(8);
    assert_eq!(script.stages.tracker.get(8).regions.len(), 0);
}

#[test]
fn procfs_is_not_believed_once_the_process_runs_another_program() {
    let mut script = Script::new(None);
    script.host.procfs.0.insert(7, process_of("toy"));
    let time = script.host.clock.now() + SECOND;
    script.host.events.0.push_back(profcol_ebpf::Event { time, pid: 7, change: Change::Exec { name: None } });
    script.sample(7);
    assert_eq!(script.stages.tracker.get(7).regions.len(), 0);
    assert_eq!(script.report().resources[0].resource.attributes.get(keys::EXECUTABLE_NAME), None);
}

#[test]
fn an_exec_without_its_event_is_noticed_in_the_next_sample() {
    let mut script = running("toy");
    script.exec_id += 1;
    script.host.procfs.0.insert(7, process_of("plain"));
    script.warm_up(7);
    assert_eq!(script.layouts_of(7), 0);
}

#[test]
fn an_ended_process_and_its_cold_tables_leave_no_page() {
    let mut script = running("plain");
    script.event(7, Change::Exited);
    script.host.procfs.0.clear();
    (0..2).for_each(|_| script.upkeep(300 * SECOND));
    assert_eq!((script.stages.tracker.len(), script.host.tables.in_use()), (0, 0));
}

#[test]
fn bpf_drops_the_samples_of_a_process_until_the_selector_admits_it() {
    struct Switch(Cell<bool>);
    impl Selector for Switch {
        fn admits(&self, _: &Attributes, _: &str) -> bool {
            self.0.get()
        }

        fn changes(&self) -> u64 {
            0
        }

        fn uses_service_name(&self) -> bool {
            false
        }
    }
    let switch = Rc::new(Switch(Cell::new(false)));
    let mut script = Script::new(Some(switch.clone()));
    script.exec(7, "plain");
    script.sample(7);
    assert!(script.host.sink.counts.borrow().is_empty());
    assert_eq!(script.host.tables.processes[&7].state, ProcessState::Excluded as u32);
    switch.0.set(true);
    script.stages.tracker.select_anew(&mut script.host.tables);
    script.warm_up(7);
}

#[test]
fn a_pair_counts_each_part_of_its_length_once() {
    let (mut script, trigger) = (running("plain"), TriggerId(1));
    script.report();
    script.sample_by(trigger, 7);
    let since = script.host.clock.now();
    let values = |script: &mut Script| {
        script.report().resources[0].scopes[0].profiles[0].samples.values.items().to_vec()
    };
    script.host.clock.advance(3 * SECOND);
    // Half of all pairs are seen.
    assert_eq!(values(&mut script), [6_000_000_000]);
    let time = script.host.clock.advance(SECOND);
    script.stages.handle(Record::PairEnd { trigger, tid: 7, since, time }, &mut script.host.world());
    assert_eq!(values(&mut script), [2_000_000_000]);
}

#[test]
fn a_mapping_from_the_gap_is_confirmed_like_any_other() {
    let mut script = running("plain");
    script.lose_events(SECOND);
    assert_eq!(script.sample(7), End::Outermost);
    // The event that brings the first file back is lost.
    script.map(7, text_of("other"));
    script.host.clock.advance(2 * SECOND);
    script.sample(7);
    assert_eq!(script.stages.tracker.get(7).regions.all()[0].code.mapping, text_of("plain"));
}

#[test]
fn a_fork_in_the_gap_may_have_run_another_program_although_its_parent_is_confirmed() {
    let mut script = running("plain");
    script.lose_events(SECOND);
    script.sample(7);
    script.event(8, Change::Forked { parent: 7 });
    script.host.procfs.0.insert(8, process_of("toy"));
    script.warm_up(8);
    assert_eq!(script.layouts_of(8), 1);
}

#[test]
fn forks_after_the_gap_inherit_as_before() {
    let mut script = running("toy");
    script.lose_events(SECOND);
    script.host.clock.advance(2 * SECOND);
    script.event(8, Change::Forked { parent: 7 });
    script.warm_up(8);
    assert_eq!(script.layouts_of(8), 1);
}

#[test]
fn a_site_that_has_allocated_nothing_leaves_no_stack() {
    let mut script = running("plain");
    let function = profcol_runtime::Function::new("go", "idle", "".into(), 0);
    let frames = vec![profcol_runtime::Frame { native: 0, replaces: false, function, line: 0 }];
    let identity = script.stages.tracker.get(7).identity.clone().unwrap();
    let sample = ResolvedSample::of_frames(TriggerId(0), identity, frames, End::Outermost);
    let nothing = Amounts { span: None, allocated: [0.0; 2], in_use: [0.0; 2] };
    script.stages.reports.add_amounts(&sample, [nothing], script.host.clock.now());
    let report = script.report();
    assert_eq!(report.dictionary.stacks.len(), report.compacted().dictionary.stacks.len());
}
