//! Renews the leases that are due at about the same time in one statement.
//!
//! A replica holds a lease for each conversation that has a queued turn. A commit for each of thousands
//! would leave the database no time for anything else.

use std::{sync::Mutex, time::Duration};

use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::database::Database;
use crate::{store::state::Lease, types::ids::hex, util::sync::lock};

const LONGEST_GATHERING: Duration = Duration::from_millis(150);

#[derive(Default)]
pub(super) struct Renewals {
    /// Each as a row of SQL, with whom to tell that it is renewed.
    waiting: Mutex<Vec<(String, oneshot::Sender<()>)>>,
    gathering: tokio::sync::Mutex<()>,
}

impl Renewals {
    /// Says whether the lease is renewed. If it isn't, the caller has to ask for it alone, which also
    /// tells whether it is lost.
    pub(super) async fn renew(&self, database: &Database, lease: &Lease, ttl: Duration) -> bool {
        // In hex, the name can't be taken for SQL.
        let name = hex(lease.name().as_bytes());
        let row = format!("('{name}', {}, {})", lease.fence().cast_signed(), ttl.as_secs_f64());
        let (tell, mut told) = oneshot::channel();
        lock(&self.waiting).push((row, tell));
        let batch = tokio::select! {
            biased;
            renewed = &mut told => return renewed.is_ok(),
            batch = self.gather(ttl) => batch,
        };
        let (rows, callers): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        // One dead connection must not cost all these leases their time.
        if rows.len() > 1 && timeout(ttl / 8, renew_all(database, &rows)).await == Ok(true) {
            callers.into_iter().for_each(|caller| _ = caller.send(()));
        } else {
            drop(callers);
        }
        told.await.is_ok()
    }

    async fn gather(&self, ttl: Duration) -> Vec<(String, oneshot::Sender<()>)> {
        let _alone = self.gathering.lock().await;
        sleep(LONGEST_GATHERING.min(ttl / 100)).await;
        let mut batch = std::mem::take(&mut *lock(&self.waiting));
        batch.retain(|(_, caller)| !caller.is_closed());
        batch
    }
}

/// Says whether every one was renewed. It waits for no lock, and its answer is one number, so the
/// server never waits for this side while it holds one.
async fn renew_all(database: &Database, rows: &[String]) -> bool {
    let (schema, values) = (&database.schema, rows.join(", "));
    let sql = format!(
        "WITH held AS (
             SELECT name, seconds FROM {schema}.leases
             JOIN (VALUES {values}) AS due (hex, number, seconds)
                 ON name = convert_from(decode(hex, 'hex'), 'UTF8') COLLATE \"C\" AND fence = number
             WHERE expires > clock_timestamp()
             FOR NO KEY UPDATE OF leases SKIP LOCKED
         )
         UPDATE {schema}.leases SET expires = clock_timestamp() + make_interval(secs => seconds)
             FROM held WHERE leases.name = held.name"
    );
    database.script(&sql).await.is_ok_and(|changed| changed == rows.len() as u64)
}
