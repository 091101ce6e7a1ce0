//! Named lists of lines, which state records and transcripts both are.

use tokio_postgres::types::Type;

use super::{PostgresStore, database::Database};
use crate::{
    store::state::Lease,
    types::error::{Error, Result},
};

/// The records of one of the two stores.
pub(super) struct Records<'a> {
    database: &'a Database,
    store: &'static str,
}

pub(super) enum Change<'a> {
    Replace(&'a [String]),
    /// Adds the last line, or creates the record with all of them.
    Append(&'a [String]),
    /// Creates the record, unless it exists or was imported before.
    Import(&'a [String]),
    Delete,
}

impl PostgresStore {
    pub(super) fn state(&self) -> Records<'_> {
        Records { database: &self.0, store: "state" }
    }

    pub(super) fn transcripts(&self) -> Records<'_> {
        Records { database: &self.0, store: "transcript" }
    }
}

impl Records<'_> {
    pub(super) async fn read(&self, key: &str) -> Result<Option<Vec<String>>> {
        let schema = &self.database.schema;
        let sql = format!(
            "SELECT first_line, 0 FROM {schema}.records WHERE store = $1 AND key = $2
             UNION ALL
             SELECT line, position FROM {schema}.later_lines WHERE store = $1 AND key = $2
             ORDER BY 2"
        );
        Ok(Some(self.select(&sql, key).await?).filter(|lines| !lines.is_empty()))
    }

    pub(super) async fn first_line(&self, key: &str) -> Result<Option<String>> {
        let schema = &self.database.schema;
        let sql = format!("SELECT first_line FROM {schema}.records WHERE store = $1 AND key = $2");
        Ok(self.select(&sql, key).await?.pop())
    }

    /// A range of the primary key, whose collation is byte order.
    pub(super) async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT key FROM {}.records WHERE store = $1 AND key >= $2 AND key < $2 || '{}'
             ORDER BY key",
            self.database.schema,
            char::MAX
        );
        self.select(&sql, prefix).await
    }

    pub(super) async fn list_range(
        &self,
        prefix: &str,
        after: &str,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT key FROM {}.records WHERE store = $1 AND key >= $2 AND key > $3 AND key < $4
             ORDER BY key LIMIT $5",
            self.database.schema
        );
        let (end, limit) =
            (format!("{prefix}{}", char::MAX), i64::try_from(limit).unwrap_or(i64::MAX));
        let before = before.map_or(end.as_str(), |before| before.min(&end));
        let parameters = [
            (&self.store as _, Type::TEXT),
            (&prefix as _, Type::TEXT),
            (&after as _, Type::TEXT),
            (&before as _, Type::TEXT),
            (&limit as _, Type::INT8),
        ];
        self.database.texts(&self.database.query(&sql, &parameters).await?)
    }

    /// `false` if nothing was done: the lease is lost, or the import was not needed.
    pub(super) async fn write(
        &self,
        lease: Option<&Lease>,
        key: &str,
        change: Change<'_>,
    ) -> Result<bool> {
        let (change, lines) = match change {
            Change::Replace([]) | Change::Append([]) | Change::Import([]) => {
                return Err(Error::invalid_input(
                    "a record can't be empty; give at least one line",
                ));
            }
            Change::Replace(lines) => ("replace", lines),
            Change::Append(lines) => ("append", lines),
            Change::Import(lines) => ("import", lines),
            Change::Delete => ("delete", [].as_slice()),
        };
        let (name, fence) = lease.map(|lease| (lease.name(), lease.fence().cast_signed())).unzip();
        let sql =
            format!("CALL {}.write_record($1, $2, $3, $4, $5, $6, NULL)", self.database.schema);
        let parameters = [
            (&name as _, Type::TEXT),
            (&fence as _, Type::INT8),
            (&self.store as _, Type::TEXT),
            (&key as _, Type::TEXT),
            (&change as _, Type::TEXT),
            (&lines as _, Type::TEXT_ARRAY),
        ];
        self.database.value(&self.database.query(&sql, &parameters).await?, 0)
    }

    pub(super) fn locate(&self, key: &str) -> String {
        format!("the {} record {key} in {}", self.store, self.database.describe_schema())
    }

    async fn select(&self, sql: &str, key: &str) -> Result<Vec<String>> {
        let rows =
            self.database.query(sql, &[(&self.store, Type::TEXT), (&key, Type::TEXT)]).await?;
        self.database.texts(&rows)
    }
}
