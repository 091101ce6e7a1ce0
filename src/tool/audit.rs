//! The audit trail of tool calls and of operators' actions.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{
    store::state::{State, keys::Key, operating::expiring_name},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{random_id, sha256_hex},
        message::{CallStatus, ToolCall},
        time,
    },
    util::{
        boxed,
        fs::{Flush, PrivateDir},
        telemetry,
        threads::blocking,
    },
};

const FORMAT_VERSION: u32 = 1;
/// How many stored records are listed at once to remove them.
const PAGE: usize = 1_000;

/// Where the audit trail of tool calls and [operators' actions](crate::Runtime::act) goes.
/// It never holds arguments or output.
///
/// A failure to write it is logged and doesn't stop a turn: the journal is what guards the calls.
#[derive(Clone, Default)]
pub struct Audit(Target);

#[derive(Clone, Default)]
enum Target {
    #[default]
    Files,
    Sink(Arc<dyn Fn(AuditRecord) + Send + Sync>),
    Off,
}

impl Audit {
    /// One NDJSON file for each UTC day, in `audit` in the state directory. This is the default.
    ///
    /// A replica's disk may not last. So on a store that replicas share, each record is also kept there,
    /// and [`Runtime::shared_audit_trail`](crate::Runtime::shared_audit_trail) reads those of all replicas.
    pub fn files() -> Self {
        Self(Target::Files)
    }

    /// Hands each record to `sink`, which runs off the async runtime and may block briefly.
    pub fn sink(sink: impl Fn(AuditRecord) + Send + Sync + 'static) -> Self {
        Self(Target::Sink(Arc::new(sink)))
    }

    /// No audit trail.
    pub fn off() -> Self {
        Self(Target::Off)
    }
}

impl fmt::Debug for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Target::Files => "Audit::files",
            Target::Sink(_) => "Audit::sink",
            Target::Off => "Audit::off",
        })
    }
}

/// One ended tool call, or the beginning or end of an [operator's action](crate::Runtime::act).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditRecord {
    v: u32,
    /// When it ended.
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    /// The agent definition's id.
    pub agent: String,
    /// The tool's name, or `(unknown)` if the model made one up. For an action, its name.
    pub tool: String,
    /// How far it got.
    pub status: CallStatus,
    /// Why, in a word: `ok`, `error`, `timeout`, `panic`, `denied`, `expired`, `invalid_arguments`, …
    pub code: String,
    /// How long the tool ran, in milliseconds.
    pub duration_ms: u64,
    /// The SHA-256 of the call's idempotency key, in hex. For an action, that of its subject.
    pub call_sha256: String,
    /// For an action, who took it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operator: Option<String>,
}

impl AuditRecord {
    pub(crate) fn new(
        agent: &str,
        tool: &str,
        key: &str,
        status: CallStatus,
        code: &str,
        took: Duration,
    ) -> Self {
        Self {
            v: FORMAT_VERSION,
            time: time::now(),
            agent: agent.to_owned(),
            tool: tool.to_owned(),
            status,
            code: code.to_owned(),
            duration_ms: took.as_millis().try_into().unwrap_or(u64::MAX),
            call_sha256: sha256_hex(key),
            operator: None,
        }
    }
}

/// Records in the store are named after their time.
fn stored(name: &str) -> Key<AuditRecord> {
    crate::store::state::keys::Table::new("audit").at(name)
}

pub(crate) const UNKNOWN_TOOL: &str = "unknown_tool";

#[derive(Clone, Debug)]
pub(crate) struct AuditTrail {
    audit: Audit,
    state_dir: PrivateDir,
    state: State,
    /// Appends to one file must not overlap.
    writing: Arc<std::sync::Mutex<()>>,
}

impl AuditTrail {
    pub(crate) fn new(audit: Audit, state_dir: PrivateDir, state: State) -> Self {
        Self { audit, state_dir, state, writing: Arc::default() }
    }

    /// The first `limit` records in the store from `time` on.
    pub(crate) async fn stored_since(
        &self,
        time: SystemTime,
        limit: usize,
    ) -> Result<Vec<AuditRecord>> {
        let (after, mut records) = (stored(&expiring_name(time, "")), Vec::new());
        for key in self.state.list_range(&stored(""), after.as_str(), None, limit).await? {
            records.extend(self.state.get(&key).await?);
        }
        Ok(records)
    }

    async fn remove_stored_before(&self, time: SystemTime) -> Result<()> {
        let Some(lease) = self.state.try_lease("audit".to_owned()).await? else { return Ok(()) };
        let (all, end) = (stored(""), stored(&expiring_name(time, "")));
        loop {
            let keys = self.state.list_range(&all, all.as_str(), Some(end.as_str()), PAGE).await?;
            for key in &keys {
                lease.delete(key).await?;
            }
            if keys.len() < PAGE {
                lease.release().await;
                return Ok(());
            }
        }
    }

    async fn store(&self, record: &AuditRecord) -> Result<()> {
        if !self.state.is_shared() || !matches!(self.audit.0, Target::Files) {
            return Ok(());
        }
        let key = stored(&expiring_name(record.time, &random_id()));
        let lease = self.state.try_lease(key.as_str().to_owned()).await?;
        lease.ok_or_else(|| Error::busy("an audit record", "another"))?.put(&key, record).await
    }

    /// Removes the file of each day that ended longer ago than `age`, and no other file, and the
    /// stored records of that age.
    pub(crate) async fn remove_older_than(&self, age: Duration) -> Result<()> {
        let Some(oldest) = time::now().checked_sub(age) else { return Ok(()) };
        let Ok(cutoff) = jiff::Timestamp::try_from(oldest) else {
            return Ok(());
        };
        let (first_kept, dir) =
            (jiff::tz::Offset::UTC.to_datetime(cutoff).date(), self.state_dir.clone());
        let is_expired = move |file: &&String| {
            let day = jiff::civil::Date::strptime("audit/%Y-%m-%d.ndjson", file);
            day.is_ok_and(|day| day < first_kept)
        };
        blocking(move || {
            dir.files_below("audit")?
                .iter()
                .filter(is_expired)
                .try_for_each(|file| dir.remove(file))
        })
        .await?;
        match self.state.is_shared() {
            true => self.remove_stored_before(oldest).await,
            false => Ok(()),
        }
    }

    #[boxed]
    pub(crate) async fn record(&self, agent: &str, call: &ToolCall, code: &str, took: Duration) {
        // A made-up name is the model's text, and could hold anything.
        let tool = if code == UNKNOWN_TOOL { "(unknown)" } else { &call.name };
        telemetry::call_ended(agent, tool, call.status, code, took);
        let record = AuditRecord::new(agent, tool, call.tool_key(), call.status, code, took);
        if let Err(error) = self.write(record).await {
            tracing::error!(%error, "can't write the audit trail");
        }
    }

    pub(crate) async fn write(&self, record: AuditRecord) -> Result<()> {
        let (target, dir, writing) =
            (self.audit.0.clone(), self.state_dir.clone(), Arc::clone(&self.writing));
        let in_store = record.clone();
        let write = move || match target {
            Target::Off => Ok(()),
            Target::Sink(sink) => {
                sink(record);
                Ok(())
            }
            Target::Files => {
                let line = serde_json::to_string(&record)
                    .map_err(|error| Error::new(ErrorKind::Store, error.to_string()))?;
                let day = jiff::Timestamp::now().strftime("%Y-%m-%d");
                let _writing = crate::util::sync::lock(&writing);
                dir.append(&format!("audit/{day}.ndjson"), (line + "\n").as_bytes(), Flush::Now)
            }
        };
        let slow = |_| {
            Error::new(
                ErrorKind::StoreUnavailable,
                "the audit trail is slow; check its disk, store or sink",
            )
        };
        let both = futures::future::join(blocking(write), self.store(&in_store));
        let (written, stored) =
            tokio::time::timeout(Duration::from_secs(2), both).await.map_err(slow)?;
        written.and(stored)
    }
}
