use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};
use profcol_abi::{Notice, PairEnd, RecordKind};
use profcol_sys::{ProcessAddress, Timestamp};

use crate::{Record, Sample, Snapshot, TriggerId};

/// The buffer through which the programs send their records.
pub struct Ring {
    records: RingBuf<MapData>,
    cpu_slots: u16,
    /// By slot, until their samples follow.
    snapshots: foldhash::HashMap<u16, Snapshot>,
}

impl Ring {
    pub(crate) fn new(records: RingBuf<MapData>, cpu_slots: u16) -> Self {
        Self { records, cpu_slots, snapshots: Default::default() }
    }

    /// Hands over the records that are ready, and stops after the first sample that is later than `until`.
    pub fn drain(&mut self, until: Timestamp, mut handle: impl FnMut(Record<'_>)) {
        while let Some(record) = self.records.next() {
            let is = |kind: RecordKind| record.first() == Some(&(kind as u8));
            if is(RecordKind::Snapshot) {
                self.snapshots.extend(Snapshot::parse(&record).map(|it| (it.header.slot, it)));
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
            } else if !is(RecordKind::Sample) {
                parse_notice(&record).into_iter().for_each(&mut handle);
            } else if let Some((mut sample, slot)) = Sample::parse(&record, self.cpu_slots) {
                let time = sample.time;
                sample.snapshot =
                    self.snapshots.remove(&slot).filter(|it| it.header.time == time.0).map(Into::into);
                handle(Record::Sample(&sample));
                if time > until {
                    break;
                }
            }
        }
    }
}

fn parse_notice(record: &[u8]) -> Option<Record<'_>> {
    let (notice, bytes) = record.split_at_checked(size_of::<Notice>())?;
    let Notice { kind, site, pid, address } = bytemuck::pod_read_unaligned(notice);
    let address = ProcessAddress(address);
    let all = [
        (RecordKind::Freed, Record::Freed { pid, address }),
        (RecordKind::TooFast, Record::TooFast { site }),
        (RecordKind::OutOfMemory, Record::OutOfMemory { pid }),
        (RecordKind::Node, Record::Node { pid, address, bytes }),
    ];
    all.into_iter().find_map(|(its, record)| (its as u16 == kind).then_some(record))
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.as_fd()
    }
}
