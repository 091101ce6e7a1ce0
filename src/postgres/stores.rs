//! The two store traits.

use std::time::Duration;

use async_trait::async_trait;
use tokio_postgres::types::Type;

use super::{PostgresStore, records::Change};
use crate::{
    store::{
        state::{Acquired, Lease, StateStore, lease_lost},
        transcript::TranscriptStore,
    },
    types::{error::Result, time::FOREVER},
};

fn seconds(ttl: Duration) -> f64 {
    ttl.min(FOREVER).as_secs_f64()
}

impl PostgresStore {
    async fn write_fenced(&self, lease: &Lease, key: &str, change: Change<'_>) -> Result<()> {
        let done = self.state().write(Some(lease), key, change).await?;
        if done { Ok(()) } else { Err(lease_lost(lease)) }
    }
}

#[async_trait]
impl StateStore for PostgresStore {
    async fn acquire(&self, name: &str, holder: &str, ttl: Duration) -> Result<Acquired> {
        let sql = format!("CALL {}.acquire_lease($1, $2, $3, NULL, NULL)", self.0.schema);
        let rows = (self.0)
            .query(
                &sql,
                &[(&name, Type::TEXT), (&holder, Type::TEXT), (&seconds(ttl), Type::FLOAT8)],
            )
            .await?;
        Ok(match self.0.value::<Option<i64>>(&rows, 0)? {
            Some(fence) => Acquired::Granted(Lease::new(name, fence.cast_unsigned())),
            None => Acquired::HeldBy(self.0.value(&rows, 1)?),
        })
    }

    async fn renew(&self, lease: &Lease, ttl: Duration) -> Result<()> {
        if self.0.renewals.renew(&self.0, lease, ttl.min(FOREVER)).await {
            return Ok(());
        }
        let sql = format!("CALL {}.renew_lease($1, $2, $3, NULL)", self.0.schema);
        let (name, fence) = (lease.name(), lease.fence().cast_signed());
        let rows = (self.0)
            .query(
                &sql,
                &[(&name, Type::TEXT), (&fence, Type::INT8), (&seconds(ttl), Type::FLOAT8)],
            )
            .await?;
        if self.0.value(&rows, 0)? { Ok(()) } else { Err(lease_lost(lease)) }
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        let sql = format!("CALL {}.release_lease($1, $2)", self.0.schema);
        let (name, fence) = (lease.name(), lease.fence().cast_signed());
        self.0.query(&sql, &[(&name, Type::TEXT), (&fence, Type::INT8)]).await.map(drop)
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.state().read(key).await
    }

    async fn put(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.write_fenced(lease, key, Change::Replace(&[entry.to_owned()])).await
    }

    async fn append(&self, lease: &Lease, key: &str, entry: &str) -> Result<()> {
        self.write_fenced(lease, key, Change::Append(&[entry.to_owned()])).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.state().list(prefix).await
    }

    async fn list_range(
        &self,
        prefix: &str,
        after: &str,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>> {
        self.state().list_range(prefix, after, before, limit).await
    }

    async fn delete(&self, lease: &Lease, key: &str) -> Result<()> {
        self.write_fenced(lease, key, Change::Delete).await
    }

    fn locate(&self, key: &str) -> String {
        self.state().locate(key)
    }
}

#[async_trait]
impl TranscriptStore for PostgresStore {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        self.transcripts().read(id).await
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        self.transcripts().first_line(id).await
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        self.transcripts().write(None, id, Change::Replace(lines)).await.map(drop)
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        let lines = [header.to_owned(), line.to_owned()];
        self.transcripts().write(None, id, Change::Append(&lines)).await.map(drop)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.transcripts().list(prefix).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.transcripts().write(None, id, Change::Delete).await.map(drop)
    }

    fn locate(&self, id: &str) -> String {
        self.transcripts().locate(id)
    }

    fn is_shared(&self) -> bool {
        true
    }
}
