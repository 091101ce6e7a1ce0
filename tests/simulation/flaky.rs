//! One replica's way to the shared stores, which takes time and meets faults.

use std::{fmt, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use letta_agent::{
    Acquired, Error, ErrorKind, Lease, Result, StateStore, TranscriptStore, async_trait,
};
use tokio::time::sleep;

use crate::{
    faults::{Fault, Work},
    machine::now,
    plan::millis,
    world::World,
};

#[derive(Clone)]
pub struct Flaky {
    pub world: Arc<World>,
    pub replica: usize,
}

impl fmt::Debug for Flaky {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the stores of replica {}", self.replica)
    }
}

fn no_answer<T>() -> Result<T> {
    Err(Error::new(ErrorKind::StoreUnavailable, "no answer"))
}

impl Flaky {
    /// A machine is stopped only while all its tasks wait, so this is where a kill or a freeze lands.
    async fn suffer(&self, fault: Fault) {
        let is_stall = fault == Fault::Stall;
        sleep(if is_stall { self.world.span(fault) } else { Duration::from_millis(1) }).await;
    }

    /// A fault delays the answer, which may be stale by then.
    async fn answer<T>(&self, read: T) -> T {
        if let Some(fault) = self.world.work(self.replica, Work::Read) {
            self.suffer(fault).await;
        }
        read
    }

    async fn reach(&self, what: &str) -> Result<()> {
        sleep(millis(&mut self.world.dice(what), 1..self.world.plan.store_latency)).await;
        if self.is_cut_off() { no_answer() } else { Ok(()) }
    }

    fn is_cut_off(&self) -> bool {
        now() < self.world.state().outage_until[self.replica]
    }

    async fn write(
        &self,
        what: String,
        may_land_late: bool,
        write: BoxFuture<'static, Result<()>>,
    ) -> Result<()> {
        self.reach(&what).await?;
        let work = if what.starts_with("release") { Work::Release } else { Work::Write };
        let (world, replica, mut dice) = (self.world.clone(), self.replica, self.world.dice(&what));
        let write = write.inspect(move |written| match written {
            Ok(()) => world.log(format_args!("{replica} {what}")),
            Err(_) => world.log(format_args!("{replica} FENCED {what}")),
        });

        match (self.world.work(replica, work), dice.u8(..3)) {
            (None, _) => write.await,
            (Some(Fault::FailedWrite), _) => Err(Error::new(ErrorKind::Store, "the disk is full")),
            (Some(Fault::DoubtedWrite), 0) => no_answer(),
            (Some(Fault::DoubtedWrite), 1) if may_land_late => {
                let delay =
                    if dice.bool() { millis(&mut dice, 0..30) } else { self.world.span("late") };
                self.world.outside.spawn(async move { sleep(delay).then(|()| write).await });
                no_answer()
            }
            (Some(Fault::DoubtedWrite), _) => write.await.and(no_answer()),
            (Some(fault), _) if dice.bool() => self.suffer(fault).then(|()| write).await,
            (Some(fault), _) => {
                let written = write.await;
                self.suffer(fault).await;
                written
            }
        }
    }

    fn owned(&self, lease: &Lease, key: &str) -> (Arc<World>, Lease, String) {
        (self.world.clone(), lease.clone(), key.to_owned())
    }
}

#[async_trait]
impl StateStore for Flaky {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        self.reach(name).await?;
        let acquired = self.world.store.acquire(name, holder, ttl).await?;
        if let Acquired::Granted(_) = acquired {
            self.world.log(format_args!("{} acquire {name}", self.replica));
            self.world.stir();
            self.answer(()).await;
            if self.is_cut_off() {
                return no_answer();
            }
        }
        Ok(acquired)
    }

    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        self.reach(lease.name()).await?;
        self.world.store.renew(lease, ttl).await
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        let (what, (world, lease, _)) =
            (format!("release {}", lease.name()), self.owned(lease, ""));
        self.write(what, true, async move { world.store.release(&lease).await }.boxed()).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.reach(key).await?;
        self.answer(self.world.store.get(key).await).await
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let what = format!("put {key} {entry}");
        let ((world, lease, key), entry) = (self.owned(lease, key), entry.to_owned());
        self.write(what, true, async move { world.store.put(&lease, &key, &entry).await }.boxed())
            .await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        let what = format!("append {key} {entry}");
        let ((world, lease, key), entry) = (self.owned(lease, key), entry.to_owned());
        self.write(
            what,
            true,
            async move { world.store.append(&lease, &key, &entry).await }.boxed(),
        )
        .await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.reach(prefix).await?;
        self.world.store.list(prefix).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        let (what, (world, lease, key)) = (format!("delete {key}"), self.owned(lease, key));
        self.write(what, true, async move { world.store.delete(&lease, &key).await }.boxed()).await
    }
}

#[async_trait]
impl TranscriptStore for Flaky {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        self.reach(id).await?;
        self.answer(self.world.transcripts.load(id).await).await
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        self.reach(id).await?;
        self.world.transcripts.header(id).await
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        let what = format!("transcript save {id} with {} lines", lines.len());
        let (store, id, lines) = (self.world.transcripts.clone(), id.to_owned(), lines.to_vec());
        self.write(what, false, async move { store.save(&id, &lines).await }.boxed()).await
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        let (what, store) =
            (format!("transcript append {id} {line}"), self.world.transcripts.clone());
        let [id, header, line] = [id, header, line].map(str::to_owned);
        self.write(what, false, async move { store.append(&id, &header, &line).await }.boxed())
            .await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.reach(prefix).await?;
        self.world.transcripts.list(prefix).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let (what, store) = (format!("transcript delete {id}"), self.world.transcripts.clone());
        let id = id.to_owned();
        self.write(what, false, async move { store.delete(&id).await }.boxed()).await
    }
}
