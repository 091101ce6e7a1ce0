//! Watching a conversation, whoever sends its turns.

use futures::Stream;

use super::Conversation;
use crate::types::{error::Result, feed::FeedItem};

impl Conversation {
    /// Its turns' starts, events, prompts and outcomes as they happen, whoever sent them.
    ///
    /// With the [number](FeedItem::number) of the last item that was read, it goes on from there
    /// with no gap or repeat. With `None`, or where that can't be done, it begins with a
    /// [`Reload`](crate::Update::Reload). One also comes after a rewind, and to a watcher that has
    /// fallen too far behind: no watcher holds up a turn or another watcher.
    ///
    /// Of a turn that another replica runs it has the start and the outcome. The stream ends when
    /// the runtime shuts down, after the outcomes of this runtime's turns.
    ///
    /// ```
    /// # use futures::StreamExt;
    /// # use letta_agent::{Conversation, Update};
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let mut feed = chat.feed(None).await?;
    /// while let Some(item) = feed.next().await {
    ///     if let Update::Ended { outcome, .. } = item.update {
    ///         println!("{}: {}", item.number, outcome.text);
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn feed(
        &self,
        after: Option<u64>,
    ) -> Result<impl Stream<Item = FeedItem> + Send + Unpin + use<>> {
        self.queue.watch(after).await
    }
}
