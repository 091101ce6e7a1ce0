//! The pool: bounded calls, and what their failures mean.

use std::{
    error::Error as _,
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use deadpool_postgres::{Hook, HookError, Manager, ManagerConfig, Object, Pool, PoolError};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::{
    Config, Row, SimpleQueryMessage,
    config::Host,
    error::{DbError, SqlState},
    types::{FromSqlOwned, ToSql, Type},
};

use super::{dial::Dialer, renewals::Renewals};
use crate::types::{
    error::{Error, ErrorKind, Result},
    time::after,
};

pub(super) type Parameters<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// A name that is safe to put into SQL. It is displayed in double quotes.
pub(super) struct Schema(String);

impl Schema {
    pub(super) fn new(name: String) -> Result<Self> {
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        if is_plain && (1..=63).contains(&name.len()) && !name.starts_with("pg_") {
            return Ok(Self(name));
        }
        let message = format!(
            "{name:?} can't be the schema; use 1 to 63 of a-z, 0-9 and _, and no pg_ first"
        );
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    pub(super) fn name(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(super) struct Database {
    pool: Pool,
    timeout: Duration,
    unreplicated: Arc<AtomicU64>,
    pub renewals: Renewals,
    pub schema: Schema,
    /// Host, port and database, for messages.
    pub place: String,
}

impl Database {
    pub(super) fn new(
        config: Config,
        dialer: Dialer,
        schema: Schema,
        pool_size: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let (place, unreplicated) = (place(&config), Arc::clone(&dialer.unreplicated));
        // The procedures count on each statement seeing what was committed before it, and the
        // journal on a commit being on disk. Stricter settings of that are left alone. Only a
        // warning says that a commit hasn't reached the standby.
        let settings = format!(
            "SET default_transaction_isolation = 'read committed'; SET statement_timeout = {}; \
             SET client_min_messages = warning; \
             SELECT set_config('synchronous_commit', 'on', false) \
             WHERE current_setting('synchronous_commit') = 'off'",
            timeout.as_millis().max(1)
        );
        let configure = Hook::async_fn(move |client, _| {
            let settings = settings.clone();
            Box::pin(
                async move { client.batch_execute(&settings).await.map_err(HookError::Backend) },
            )
        });
        let pool = Pool::builder(Manager::from_connect(config, dialer, ManagerConfig::default()))
            .max_size(pool_size);
        let pool = pool.post_create(configure).build().map_err(|error| {
            Error::new(ErrorKind::InvalidConfig, format!("can't set up the pool: {error}"))
        })?;
        Ok(Self { pool, timeout, unreplicated, renewals: Renewals::default(), schema, place })
    }

    /// Runs one statement, in one round trip.
    pub(super) async fn query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let (deadline, unreplicated) = (after(self.timeout), self.unreplicated());
        let client = self.client(deadline).await?;
        let answer = timeout_at(deadline, client.query_typed(sql, parameters)).await;
        self.finish(client, answer.ok(), unreplicated)
    }

    /// Runs statements as one message, and so as one transaction that never waits for this side.
    /// Returns how many rows the last one changed.
    pub(super) async fn script(&self, sql: &str) -> Result<u64> {
        let (deadline, unreplicated) = (after(self.timeout), self.unreplicated());
        let client = self.client(deadline).await?;
        let answer = timeout_at(deadline, client.simple_query(sql)).await;
        Ok(match self.finish(client, answer.ok(), unreplicated)?.last() {
            Some(SimpleQueryMessage::CommandComplete(rows)) => *rows,
            _ => 0,
        })
    }

    fn unreplicated(&self) -> u64 {
        self.unreplicated.load(Ordering::SeqCst)
    }

    /// A column of an answer's first row.
    pub(super) fn value<T: FromSqlOwned>(&self, rows: &[Row], column: usize) -> Result<T> {
        let value = rows.first().and_then(|row| row.try_get(column).ok());
        value.ok_or_else(|| {
            Error::corrupt(self.describe_schema(), "a query gave an unexpected answer")
        })
    }

    /// The first column of each row.
    pub(super) fn texts(&self, rows: &[Row]) -> Result<Vec<String>> {
        rows.chunks(1).map(|row| self.value(row, 0)).collect()
    }

    pub(super) fn describe_schema(&self) -> String {
        format!("the schema {} of {}", self.schema, self.place)
    }

    async fn client(&self, deadline: Instant) -> Result<Object> {
        match timeout_at(deadline, self.pool.get()).await.map_err(|_| self.silent())? {
            Ok(client) => Ok(client),
            Err(
                PoolError::Backend(error) | PoolError::PostCreateHook(HookError::Backend(error)),
            ) => Err(self.explain(&error)),
            Err(error) => Err(self.unavailable(error)),
        }
    }

    fn finish<T>(
        &self,
        client: Object,
        answer: Option<Result<T, tokio_postgres::Error>>,
        unreplicated_before: u64,
    ) -> Result<T> {
        let result = match answer {
            Some(Err(error)) if error.is_closed() && self.unreplicated() != unreplicated_before => {
                Err(self.unavailable("its synchronous standby didn't confirm a commit"))
            }
            Some(answer) => answer.map_err(|error| self.explain(&error)),
            None => Err(self.silent()),
        };
        // The connection may be dead, or lead to a server that is no longer the primary.
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::StoreUnavailable) {
            drop(Object::take(client));
        }
        result
    }

    fn silent(&self) -> Error {
        self.unavailable(format_args!("no answer within {:?}", self.timeout))
    }

    fn unavailable(&self, cause: impl fmt::Display) -> Error {
        let message = format!(
            "the database {} is unavailable ({cause}); check that it is running, and try again",
            self.place
        );
        Error::new(ErrorKind::StoreUnavailable, message)
    }

    /// The driver's error is not kept as the source, since its details can quote a stored line.
    fn explain(&self, error: &tokio_postgres::Error) -> Error {
        if let Some(refusal) = error.as_db_error() {
            return self.explain_refusal(refusal);
        }
        let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        // rustls reports a certificate that it refuses as invalid data.
        let is_network = (error.source().and_then(|source| source.downcast_ref::<io::Error>()))
            .is_some_and(|source| source.kind() != io::ErrorKind::InvalidData);
        if is_network || error.is_closed() || error.source().is_none() {
            return self.unavailable(cause);
        }
        let message = format!(
            "can't use the database {} ({error}: {cause}); check the URL and the certificates, or \
             on a network that you trust add `sslmode=prefer`",
            self.place
        );
        Error::new(ErrorKind::InvalidConfig, message)
    }

    fn explain_refusal(&self, refusal: &DbError) -> Error {
        let (code, why) = (refusal.code(), refusal.message());
        let is_passing =
            [SqlState::READ_ONLY_SQL_TRANSACTION, SqlState::LOCK_NOT_AVAILABLE].contains(code);
        // The first two characters of a code are its class.
        let (kind, next_step) = match code.code().get(..2).unwrap_or_default() {
            "08" | "40" | "53" | "57" | "58" => return self.unavailable(why),
            _ if is_passing => return self.unavailable(why),
            "28" | "3D" => {
                (ErrorKind::InvalidConfig, "check the URL's user, password and database")
            }
            _ if *code == SqlState::INSUFFICIENT_PRIVILEGE => {
                (ErrorKind::InvalidConfig, "grant the user that right")
            }
            "22" => (ErrorKind::InvalidInput, "store only text without NUL"),
            _ => (ErrorKind::Store, "check that nothing else uses or has changed the schema"),
        };
        Error::new(kind, format!("the database {} refused ({why}); {next_step}", self.place))
    }
}

fn place(config: &Config) -> String {
    let host = match config.get_hosts().first() {
        Some(Host::Tcp(name)) => name.clone(),
        #[cfg(unix)]
        Some(Host::Unix(directory)) => directory.display().to_string(),
        None => config.get_hostaddrs().first().map(ToString::to_string).unwrap_or_default(),
    };
    let port = config.get_ports().first().unwrap_or(&5432);
    format!("{host}:{port}/{}", config.get_dbname().or(config.get_user()).unwrap_or_default())
}
