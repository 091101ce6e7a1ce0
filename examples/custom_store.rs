//! A host's own transcript store, checked by the conformance suite.
//!
//! `cargo run --example custom_store --features testing`

use std::collections::BTreeMap;

use letta_agent::{Result, TranscriptStore, Transcripts, async_trait, testing};
use tokio::sync::RwLock;

/// Stands in for a table `(id, position, line)` whose primary key is `(id, position)`.
#[derive(Debug, Default)]
struct TableStore(RwLock<Table>);

type Table = BTreeMap<(String, usize), String>;

fn rows<'a>(table: &'a Table, id: &str) -> impl DoubleEndedIterator<Item = (usize, &'a String)> {
    let range = (id.to_owned(), 0)..=(id.to_owned(), usize::MAX);
    table.range(range).map(|((_, position), line)| (*position, line))
}

#[async_trait]
impl TranscriptStore for TableStore {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        let table = self.0.read().await;
        let lines: Vec<_> = rows(&table, id).map(|(_, line)| line.clone()).collect();
        Ok((!lines.is_empty()).then_some(lines))
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        Ok(self.0.read().await.get(&(id.to_owned(), 0)).cloned())
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        // Holding the lock throughout does what one transaction would.
        let mut table = self.0.write().await;
        table.retain(|(row_id, _), _| row_id != id);
        table.extend((0..).map(|position| (id.to_owned(), position)).zip(lines.iter().cloned()));
        Ok(())
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        let mut table = self.0.write().await;
        table.entry((id.to_owned(), 0)).or_insert_with(|| header.to_owned());
        let last = rows(&table, id).next_back().map_or(0, |(position, _)| position);
        table.insert((id.to_owned(), last + 1), line.to_owned());
        Ok(())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let table = self.0.read().await;
        let headers =
            table.keys().filter(|(id, position)| *position == 0 && id.starts_with(prefix));
        Ok(headers.map(|(id, _)| id.clone()).collect())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.0.write().await.retain(|(row_id, _), _| row_id != id);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let store = TableStore::default();
    testing::check_transcript_store(&store).await;

    // This handle adds the rules, and is what a runtime takes.
    let transcripts = Transcripts::new(store);
    println!("the store conforms, and holds {} transcripts", transcripts.ids().await?.len());
    Ok(())
}
