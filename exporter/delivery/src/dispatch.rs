//! The task that takes work out of a queue, from an exporter's first start to its final stop.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use profcol_pipeline::{Stop, lock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::backlog::Work;
use crate::queue::{Control, Outlet, Queue, Stage};
use crate::{parcel, transfer};

/// At the final stop, what is in memory is given up once nothing has got through for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends through `outlet` from now on.
pub(crate) fn start(queue: &Arc<Queue>, outlet: Arc<Outlet>) {
    let mut backlog = lock(&queue.backlog);
    queue.control.send_replace(Control { outlet: Some(outlet), ..Control::default() });
    if !std::mem::replace(&mut backlog.has_dispatcher, true) {
        tokio::spawn(run(queue.clone()));
    }
}

/// Lets the dispatcher end, once the queue is empty or given up.
pub(crate) fn close(queue: &Queue) {
    queue.control.send_modify(|control| {
        (control.is_closed, control.stage) = (true, control.stage.max(Stage::Leaving));
    });
}

/// Also returns if a later configuration opens the queue again.
pub(crate) async fn ended(queue: &Queue) {
    let _ =
        queue.control.subscribe().wait_for(|control| control.outlet.is_none() || !control.is_closed).await;
}

async fn run(queue: Arc<Queue>) {
    let (mut transfers, mut controls, mut waiting_since) = (JoinSet::new(), queue.control.subscribe(), None);
    loop {
        let Control { outlet: Some(outlet), stage, .. } = controls.borrow_and_update().clone() else {
            return;
        };
        let enter = |stage: Stage| {
            queue.control.send_if_modified(|control| {
                let is_current = control.outlet.as_ref().is_some_and(|current| Arc::ptr_eq(current, &outlet));
                control.stage = if is_current { stage.max(control.stage) } else { control.stage };
                is_current
            });
        };
        if stage == Stage::Leaving && outlet.ending.is_exiting() {
            enter(Stage::Draining);
            continue;
        }
        let work = match transfers.len() < outlet.settings.num_consumers.into() {
            true => lock(&queue.backlog).take(&outlet.settings, &outlet.memory, stage),
            false => Err(None),
        };
        let due = match work {
            Ok(work) => {
                transfers.spawn(deliver(queue.clone(), outlet, work));
                continue;
            }
            Err(due) => due,
        };
        if transfers.is_empty() && retire(&queue, &outlet) {
            return;
        }
        let is_waiting = stage == Stage::Draining && !transfers.is_empty();
        waiting_since = is_waiting.then(|| waiting_since.unwrap_or_else(Instant::now));
        let deadline = || {
            let since = waiting_since?;
            Some(lock(&outlet.memory.pool.last_arrival).map_or(since, |last| last.max(since)) + DRAIN_TIMEOUT)
        };
        let ends = async {
            if outlet.ending.announced(outlet.signal).await != Stop::Final {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            _ = controls.changed() => {}
            () = ends, if stage == Stage::Running => enter(Stage::Leaving),
            () = outlet.ending.exits(), if stage == Stage::Leaving => {}
            Some(_) = transfers.join_next() => {}
            () = sleep_until(deadline().unwrap_or_else(Instant::now)), if is_waiting => {
                if deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                    enter(Stage::GivenUp);
                }
            }
            () = queue.changed.notified() => {}
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
    }
}

async fn deliver(queue: Arc<Queue>, outlet: Arc<Outlet>, work: Work) {
    let part = match work {
        Work::Part(part) => Some(part),
        Work::Group(entries, room) => parcel::open(&queue, &outlet, entries, room).await,
    };
    if let Some(part) = part {
        transfer::run(&queue, outlet, part).await;
    }
}

/// Decides under the lock, so that nothing is accepted that no dispatcher would see.
fn retire(queue: &Queue, outlet: &Outlet) -> bool {
    let mut backlog = lock(&queue.backlog);
    let is_done = if outlet.ending.is_exiting() { !backlog.has_any_in_memory() } else { backlog.is_empty() };
    let is_over = queue.control.borrow().is_closed && backlog.reserved == 0 && is_done;
    if is_over {
        // Nobody can read the counters any more.
        if let count @ 1.. = queue.given_up.load(Relaxed) {
            outlet.log.warn(format!(
                "dropped at the stop: {count} {}",
                outlet.signal.items_name().replace('_', " ")
            ));
        }
        backlog.has_dispatcher = false;
        queue.control.send_modify(|control| control.outlet = None);
        outlet.memory.pool.freed.notify_waiters();
    }
    is_over
}
