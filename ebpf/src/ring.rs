use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};
use profcol_abi::{PairEnd, RecordKind};
use profcol_sys::Timestamp;

use crate::{Record, Sample, Snapshot, TriggerId};

/// The buffer through which the programs send their records.
pub struct Ring {
    records: RingBuf<MapData>,
    /// By CPU, until their samples follow.
    snapshots: foldhash::HashMap<u16, Snapshot>,
}

impl Ring {
    pub(crate) fn new(records: RingBuf<MapData>) -> Self {
        Self { records, snapshots: Default::default() }
    }

    /// Hands over the records that are ready, and stops after the first sample that is later than `until`.
    pub fn drain(&mut self, until: Timestamp, mut handle: impl FnMut(Record<'_>)) {
        while let Some(record) = self.records.next() {
            let is = |kind: RecordKind| record.first() == Some(&(kind as u8));
            if is(RecordKind::Snapshot) {
                self.snapshots.extend(Snapshot::parse(&record).map(|it| (it.header.cpu, it)));
            } else if is(RecordKind::PairEnd) {
                let Ok(PairEnd { trigger, tid, since, time, .. }) = bytemuck::try_pod_read_unaligned(&record)
                else {
                    continue;
                };
                handle(Record::PairEnd {
                    trigger: TriggerId(trigger as u8),
                    tid,
                    since: Timestamp(since),
                    time: Timestamp(time),
                });
            } else if let Some(mut sample) = Sample::parse(&record) {
                let time = sample.time;
                sample.snapshot =
                    self.snapshots.remove(&sample.cpu).filter(|it| it.header.time == time.0).map(Into::into);
                handle(Record::Sample(&sample));
                if time > until {
                    break;
                }
            }
        }
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.as_fd()
    }
}
