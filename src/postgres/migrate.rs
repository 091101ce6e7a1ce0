//! Creates and upgrades the schema.

use tokio_postgres::types::Type;

use super::database::Database;
use crate::types::error::{Error, ErrorKind, Result};

/// A schema of version N has had the first N. One that was released never changes.
const MIGRATIONS: [&str; 2] = [include_str!("migrations/1.sql"), include_str!("migrations/2.sql")];

pub(super) async fn run(database: &Database) -> Result<()> {
    check_encoding(database).await?;
    let mut version = stored_version(database).await?;
    if version < MIGRATIONS.len() as u64 {
        database.script(&script(database)).await?;
        // A newer release may have come first.
        version = stored_version(database).await?;
    }
    if version > MIGRATIONS.len() as u64 {
        return Err(Error::newer_format(database.describe_schema(), version));
    }
    Ok(())
}

/// Otherwise the first emoji would fail a turn.
async fn check_encoding(database: &Database) -> Result<()> {
    let rows = database.query("SELECT current_setting('server_encoding')", &[]).await?;
    match database.value::<String>(&rows, 0)?.as_str() {
        "UTF8" | "SQL_ASCII" => Ok(()),
        other => {
            let place = &database.place;
            let message = format!("the database {place} is in {other}; use one in UTF8");
            Err(Error::new(ErrorKind::InvalidConfig, message))
        }
    }
}

async fn stored_version(database: &Database) -> Result<u64> {
    let schema = &database.schema;
    let exists = "SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema_versions'";
    if database.query(exists, &[(&schema.name(), Type::TEXT)]).await?.is_empty() {
        return Ok(0);
    }
    let newest = format!("SELECT coalesce(max(version), 0) FROM {schema}.schema_versions");
    let version: i32 = database.value(&database.query(&newest, &[]).await?, 0)?;
    Ok(version.unsigned_abs().into())
}

/// Takes each step that is still missing once the lock is held.
fn script(database: &Database) -> String {
    let (schema, name) = (&database.schema, database.schema.name());
    let steps: String = (MIGRATIONS.iter().zip(1..))
        .map(|(sql, version)| {
            format!(
                "INSERT INTO {schema}.schema_versions VALUES ({version}) ON CONFLICT DO NOTHING;
                 IF FOUND THEN EXECUTE $step$ {} $step$; END IF;",
                sql.replace("{schema}", &schema.to_string())
            )
        })
        .collect();
    // `CREATE SCHEMA IF NOT EXISTS` would need the right to create one even where it exists.
    format!(
        "DO $migration$ BEGIN
             PERFORM pg_advisory_xact_lock(hashtext('letta-agent'), hashtext('{name}'));
             IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{name}') THEN
                 CREATE SCHEMA {schema};
             END IF;
             CREATE TABLE IF NOT EXISTS {schema}.schema_versions (
                 version integer PRIMARY KEY,
                 applied timestamptz NOT NULL DEFAULT now()
             );
             {steps}
         END $migration$"
    )
}
