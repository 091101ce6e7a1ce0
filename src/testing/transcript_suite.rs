//! What every [`TranscriptStore`] must do.

use futures::future::join_all;
use serde_json::json;

use crate::{
    store::transcript::TranscriptStore,
    types::{error::Result, ids::random_id},
};

/// Checks a [`TranscriptStore`] against its contract.
///
/// It works below an id of its own and deletes what it wrote, so a shared database will do.
/// Durability and cost can't be seen from outside, and are not checked.
///
/// # Panics
///
/// If the store breaks the contract or returns an error, with a message that says how.
pub async fn check_transcript_store(store: &dyn TranscriptStore) {
    let suite = Suite { store, root: format!("conformance-{}/", random_id()) };
    if let Err(error) = suite.run().await {
        panic!("the transcript store returned an error for a valid call: {error:?}");
    }
}

struct Suite<'a> {
    store: &'a dyn TranscriptStore,
    root: String,
}

fn line(text: &str) -> String {
    json!({ "text": text }).to_string()
}

impl Suite<'_> {
    async fn run(&self) -> Result<()> {
        self.missing().await?;
        self.appending().await?;
        self.saving().await?;
        self.exact_lines().await?;
        self.renaming().await?;
        self.separate_ids().await?;
        self.concurrency().await?;
        for id in self.store.list(&self.root).await? {
            assert!(id.starts_with(&self.root), "list must honour its prefix, but gave {id}");
            self.store.delete(&id).await?;
        }
        assert!(self.store.list(&self.root).await?.is_empty(), "list must omit deleted ids");
        Ok(())
    }

    fn id(&self, name: &str) -> String {
        format!("{}{name}", self.root)
    }

    /// No texts means no transcript.
    async fn holds(&self, id: &str, texts: &[&str], rule: &str) -> Result<()> {
        let lines: Vec<_> = texts.iter().map(|text| line(text)).collect();
        let header = self.store.header(id).await?;
        let loaded = self.store.load(id).await?;
        let expected = (!lines.is_empty()).then_some(&lines);
        assert!(loaded.as_ref() == expected, "{rule}; load gave {:.300}", format!("{loaded:?}"));
        assert_eq!(header.as_ref(), lines.first(), "header must give the first line, or None");
        Ok(())
    }

    async fn missing(&self) -> Result<()> {
        let (id, other) = (self.id("missing"), self.id("missing-too"));
        self.holds(&id, &[], "a missing transcript must be None").await?;
        self.store.delete(&id).await?;
        self.store.rename(&id, &other).await?;
        self.holds(&other, &[], "renaming a missing transcript must create nothing").await
    }

    async fn appending(&self) -> Result<()> {
        let id = self.id("append");
        self.store.append(&id, &line("header"), &line("z")).await?;
        self.holds(&id, &["header", "z"], "append must create a transcript, header first").await?;
        self.store.mark_in_flight(&id, &line("ignored"), &line("a")).await?;
        self.store.append(&id, &line("ignored"), &line("a")).await?;
        let rule = "append must keep the first header, the order and repeated lines";
        self.holds(&id, &["header", "z", "a", "a"], rule).await?;
        self.store.delete(&id).await?;
        self.holds(&id, &[], "delete must remove the transcript").await?;
        self.store.mark_in_flight(&id, &line("new"), &line("b")).await?;
        self.holds(&id, &["new", "b"], "mark_in_flight must create a transcript afresh").await
    }

    async fn saving(&self) -> Result<()> {
        let id = self.id("save");
        self.store.save(&id, &["one", "two", "three"].map(line)).await?;
        self.holds(&id, &["one", "two", "three"], "save must create a transcript").await?;
        self.store.save(&id, &[line("only")]).await?;
        self.holds(&id, &["only"], "save must replace every line").await?;
        self.store.append(&id, &line("ignored"), &line("more")).await?;
        self.holds(&id, &["only", "more"], "append must follow saved lines").await
    }

    async fn exact_lines(&self) -> Result<()> {
        let id = self.id("exact");
        let long = "é".repeat(500_000);
        let texts = ["header", "İß 🦀 e\u{301} \u{2028}", "'; \"\\ \0 \r\n %_ $1", &long];
        for text in texts.iter().skip(1) {
            self.store.append(&id, &line("header"), &line(text)).await?;
        }
        self.holds(&id, &texts, "lines must come back byte for byte").await
    }

    async fn renaming(&self) -> Result<()> {
        let (from, to) = (self.id("rename"), self.id("_shelf/deep/rename_1"));
        self.store.save(&from, &["header", "turn"].map(line)).await?;
        self.store.rename(&from, &to).await?;
        self.holds(&to, &["header", "turn"], "rename must move every line").await?;
        self.holds(&from, &[], "rename must free the old id").await
    }

    async fn separate_ids(&self) -> Result<()> {
        // `_` is a wildcard in SQL's LIKE.
        let ids = ["a_b", "a_b/c", "a_b/c/d", "a-b/c", "a_bc"].map(|name| self.id(name));
        for id in &ids {
            self.store.save(id, &[line(id)]).await?;
        }
        let [parent, child, grandchild, ..] = &ids;
        let mut listed = self.store.list(&format!("{parent}/")).await?;
        listed.sort_unstable();
        assert_eq!(listed, [child.as_str(), grandchild], "list must match its prefix literally");
        let all = self.store.list("").await?;
        assert!(ids.iter().all(|id| all.contains(id)), "an empty prefix must list every id");
        self.store.delete(parent).await?;
        for id in ids.iter().skip(1) {
            self.holds(id, &[id], "delete must leave other ids alone").await?;
        }
        Ok(())
    }

    async fn concurrency(&self) -> Result<()> {
        let writers = (0..8).map(|writer| async move {
            let id = self.id(&format!("busy/{writer}"));
            let texts: Vec<_> = (0..12).map(|turn| format!("{writer}.{turn}")).collect();
            let mut expected = vec!["header"];
            for text in &texts {
                self.store.append(&id, &line("header"), &line(text)).await?;
                expected.push(text);
            }
            self.holds(&id, &expected, "transcripts written at once must stay apart").await
        });
        join_all(writers).await.into_iter().collect()
    }
}
