//! Fetches the pages of a conversation's history, and never another conversation's.

use async_trait::async_trait;

use super::{Conversation, identity, rebuild};
use crate::{history::Pager, letta::protocol::record::RecordPage, types::error::Result};

/// A page with no records is far shorter than this, so a longer one need not be parsed here.
const EMPTY_PAGE_BYTES: usize = 1024;

#[async_trait]
impl Pager for Conversation {
    fn agent_id(&self) -> &str {
        self.inner.letta_id.as_str()
    }

    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String> {
        let (record, connection) = (self.stored_record().await?, self.inner.connection().await?);
        if !identity::is_own(&self.inner, &connection, &record).await? {
            return Err(rebuild::lost(&record));
        }
        let page =
            connection.records(&record.letta_id, record.has_pictures).page(before, limit).await?;
        let is_empty = page.len() < EMPTY_PAGE_BYTES
            && RecordPage::parse(&page).is_ok_and(|page| page.messages.is_empty());
        if is_empty && before.is_none() && record.has_history && !record.restoring {
            return Err(rebuild::lost(&record));
        }
        Ok(page)
    }
}
