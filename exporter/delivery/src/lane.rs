//! The way into one signal's queue.

use std::sync::Arc;

use profcol_pipeline::{Batch, Client, ConsumeError, Data, Meter, StartError, Step, Stop};
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::backlog::{Content, Entry, Size, Waiter};
use crate::disk::{Directory, StoredFile};
use crate::memory::Share;
use crate::queue::{Outlet, Queue, Reservation};
use crate::request::Request;

/// What an entry takes beside its request.
const ENTRY_BYTES: usize = size_of::<Entry>() + 64;

pub(crate) struct Lane {
    pub queue: Arc<Queue>,
    pub outlet: Arc<Outlet>,
    pub directory: Option<Arc<Directory>>,
    pub refused: Meter,
}

/// A file that goes again unless its request is acknowledged, also if the sender leaves while it is written.
struct Draft(Option<StoredFile>);

impl Drop for Draft {
    fn drop(&mut self) {
        self.0.iter().for_each(StoredFile::remove);
    }
}

impl Lane {
    pub async fn recover(&self) -> Result<(), StartError> {
        let Some(directory) = self.directory.clone() else { return Ok(()) };
        let is_partitioned = !self.partition_keys().is_empty();
        for (number, (file, size)) in (0..).zip(spawn_blocking(move || directory.open()).await??) {
            // Headers can hold secrets and are not stored, so it is unknown what belongs together.
            let partition = if is_partitioned { number } else { 0 };
            self.queue.restore(Entry::on_disk(file, size, partition), &self.outlet);
        }
        Ok(())
    }

    fn partition_keys(&self) -> &[String] {
        self.outlet.settings.batch.0.as_ref().map_or(&[], |batch| &batch.partition.metadata_keys)
    }

    fn partition_of(&self, client: &Client) -> u64 {
        if self.partition_keys().is_empty() {
            return 0;
        }
        let values: Vec<Vec<_>> =
            self.partition_keys().iter().map(|key| client.values(key).collect()).collect();
        let digest = Sha256::digest(format!("{values:?}"));
        u64::from_le_bytes(std::array::from_fn(|at| digest[at]))
    }

    pub async fn accept(&self, mut batch: Batch) -> Result<(), ConsumeError> {
        // The decoded form is many times larger, and the waits below can be long.
        let data = std::mem::replace(&mut batch.data, Data::Logs(Arc::default()));
        let request = Request::encode(&self.outlet.backend.adapt(data));
        let (size, terms) = (Size::of(&request), batch.terms);
        let refused = |error: &ConsumeError| {
            // A processor keeps what is refused here, or counts it itself.
            self.refused.add(if terms.is_acknowledged { 0 } else { size.items as usize });
            self.outlet.log.warn(format!("refusing {}: {error}", self.outlet.signal));
        };
        let (reservation, share) = self.reserve(size, terms.is_last).await.inspect_err(refused)?;
        let content = match (share, self.directory.clone()) {
            (None, Some(directory)) => {
                batch.wait_for(Step::Draft).await?;
                let written =
                    spawn_blocking(move || directory.store(&request).map(|file| Draft(Some(file)))).await;
                let failure =
                    |error| ConsumeError::retryable(format!("cannot write to the disk queue: {error}"));
                let mut draft = written
                    .unwrap_or_else(|error| Err(error.into()))
                    .map_err(failure)
                    .inspect_err(refused)?;
                batch.wait_for(Step::Commit).await?;
                Content::Disk(draft.0.take().ok_or_else(ConsumeError::stopping)?)
            }
            (share, _) => {
                batch.wait_for(Step::Commit).await?;
                Content::Memory(request, share.ok_or_else(ConsumeError::stopping)?)
            }
        };
        let has_a_copy = terms.is_retried && !terms.is_acknowledged;
        let (reply, answer) = self.outlet.settings.waits_for_result().then(oneshot::channel).unzip();
        let waiter = reply.map(|reply| Waiter { reply, has_a_copy });
        let partition = self.partition_of(&batch.client);
        reservation.commit(Entry { content, size, partition, since: Instant::now(), waiter });

        let Some(answer) = answer else { return Ok(()) };
        // Only a client needs the answer, and any other sender would hold up the reload.
        let is_released = async {
            if has_a_copy || !self.is_reloading().await {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            answer = answer => answer.unwrap_or_else(|_| Err(ConsumeError::stopping())),
            () = is_released => Ok(()),
        }
    }

    /// Answers once the graph begins to stop.
    async fn is_reloading(&self) -> bool {
        self.outlet.ending.announced(self.outlet.signal).await == Stop::Reload
            || self.outlet.ending.is_reloading()
    }

    /// What a processor flushes at its end is taken beyond the limits, as its own limit bounds that.
    async fn reserve(&self, size: Size, is_last: bool) -> Result<(Reservation, Option<Share>), ConsumeError> {
        let Outlet { settings, memory, ending, signal, .. } = &*self.outlet;
        let memory_bytes = self.directory.is_none().then_some(size.bytes as usize + ENTRY_BYTES);
        loop {
            let freed = memory.pool.freed.notified();
            if let Some(room) = self.queue.reserve(&self.outlet, size, memory_bytes, !is_last)? {
                return Ok(room);
            }
            let full = ConsumeError::retryable("the sending queue is full");
            if !settings.block_on_overflow {
                return Err(full);
            }
            tokio::select! {
                () = freed => {}
                _ = ending.announced(*signal) => return Err(full),
            }
        }
    }
}
