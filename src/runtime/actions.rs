//! Runs an operator's action once, under their name in the audit trail.

use std::time::Duration;

use tokio::time::Instant;

use super::Runtime;
use crate::{
    store::state::{keys::ACTIONS, operating::Acted},
    tool::audit::AuditRecord,
    types::{
        error::{Error, ErrorKind, Result},
        ids::short_hash,
        message::CallStatus,
        time,
    },
};

const MAX_BYTES: usize = 256;

/// Something that an operator does, for [`Runtime::act`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Action {
    key: String,
    operator: String,
    name: String,
    agent: String,
    subject: String,
}

impl Action {
    /// `name` says what is done, such as `erase_tenant`. `key` is the same in each copy of one request,
    /// such as a random id that a page puts into a button. Each has 1 to 256 bytes.
    pub fn new(
        operator: impl Into<String>,
        name: impl Into<String>,
        key: impl Into<String>,
    ) -> Self {
        let (operator, name, key) = (operator.into(), name.into(), key.into());
        Self { key, operator, name, agent: String::new(), subject: String::new() }
    }

    /// The id of the definition that it concerns.
    pub fn agent(self, id: impl Into<String>) -> Self {
        Self { agent: id.into(), ..self }
    }

    /// What it is done to, such as a tenant's key or an approval's id. Only a digest of it is written.
    pub fn subject(self, subject: impl Into<String>) -> Self {
        Self { subject: subject.into(), ..self }
    }

    fn record(&self, status: CallStatus, code: &str, took: Duration) -> AuditRecord {
        let mut record =
            AuditRecord::new(&self.agent, &self.name, &self.subject, status, code, took);
        record.operator = Some(self.operator.clone());
        record
    }
}

impl Runtime {
    /// The first `limit` records of the [audit trail](crate::Audit::files) of all replicas from `time` on,
    /// oldest first.
    ///
    /// For more, ask again from the last one's time, and leave out those that you have. A record is stored up
    /// to two seconds after its time, so to follow the trail, stay that far behind the slowest clock.
    ///
    /// ```
    /// # use std::time::{Duration, SystemTime};
    /// # async fn example(runtime: letta_agent::Runtime) -> letta_agent::Result<()> {
    /// let an_hour_ago = SystemTime::now() - Duration::from_secs(3_600);
    /// for record in runtime.shared_audit_trail(an_hour_ago, 100).await? {
    ///     println!("{} of {}: {}", record.tool, record.agent, record.code);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidConfig`](ErrorKind::InvalidConfig), if the store serves one process, whose trail is in its files.
    pub async fn shared_audit_trail(
        &self,
        time: std::time::SystemTime,
        limit: usize,
    ) -> Result<Vec<AuditRecord>> {
        if !self.inner.state().is_shared() {
            let message =
                "this store has no audit trail; read the files in `audit` in the state directory";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        self.inner.services.audit.stored_since(time, limit).await
    }

    /// Does an operator's action once on all replicas, and puts it into the [audit trail](crate::Audit).
    ///
    /// A repeat waits for the first, runs nothing and returns `None`. That holds for as long as
    /// [keys are kept](crate::RuntimeBuilder::key_retention). An error of `work`
    /// frees the key. `work` runs to its end even if this future is dropped.
    ///
    /// The trail gets a record with the code `begun` before `work` starts, and one with `ok` or the error's
    /// [code](crate::ErrorKind::code) after it.
    ///
    /// ```
    /// # use letta_agent::{Action, Runtime};
    /// # async fn example(runtime: Runtime, request_id: &str) -> letta_agent::Result<()> {
    /// let (action, own) = (Action::new("Dana", "erase_tenant", request_id), runtime.clone());
    /// runtime.act(action.subject("ann"), async move { own.erase_tenant("ann").await }).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// That of `work`. With any of these, it hasn't run:
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput), if the operator, the name or the key is blank or too long.
    /// - [`KeyConflict`](ErrorKind::KeyConflict), if an earlier copy was cut off, and may have had its effect.
    /// - [`Busy`](crate::ErrorKind::Busy), if the first of several copies takes over a minute.
    /// - A store's error, also if the audit trail can't be written.
    pub async fn act<T: Send + 'static>(
        &self,
        action: Action,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Option<T>> {
        let words = [&action.operator, &action.name, &action.key];
        if words.iter().any(|word| word.trim().is_empty() || word.len() > MAX_BYTES) {
            let message =
                format!("an action's operator, name and key need 1 to {MAX_BYTES} bytes each");
            return Err(Error::invalid_input(message));
        }
        self.detached(|runtime| async move {
            let Action { key, operator, name, agent, subject } = &action;
            let digest =
                short_hash(&serde_json::json!([key, operator, name, agent, subject]).to_string());
            let (state, audit, key) =
                (runtime.state(), &runtime.services.audit, ACTIONS.at(&digest));
            let lease = state.lease(key.as_str(), "the action").await?;
            if let Some(first) = state.get(&key).await? {
                lease.release().await;
                let message = "an earlier try of this action was cut off; check whether it had its effect, and use a new key if not";
                return first.is_done.then_some(None).ok_or_else(|| Error::new(ErrorKind::KeyConflict, message));
            }
            audit.write(action.record(CallStatus::NotStarted, "begun", Duration::ZERO)).await?;
            let began = Instant::now();
            let done = match lease.put(&key, &Acted { time: time::now(), is_done: false }).await {
                Ok(()) => work.await,
                Err(error) => Err(error),
            };
            let (status, code) = match &done {
                Ok(_) => (CallStatus::Succeeded, "ok"),
                Err(error) => (CallStatus::Failed, error.kind().code()),
            };
            if let Err(error) = audit.write(action.record(status, code, began.elapsed())).await {
                tracing::error!(%error, "can't write the audit trail");
            }
            let noted = match done {
                Ok(_) => lease.put(&key, &Acted { time: time::now(), is_done: true }).await,
                Err(_) => lease.delete(&key).await,
            };
            if let Err(error) = noted {
                tracing::warn!(%error, "can't note how an action ended, so a repeat of it is refused");
            }
            lease.release().await;
            done.map(Some)
        })
        .await
    }
}
