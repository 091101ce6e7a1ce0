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
    ///
    /// # When a reload comes
    ///
    /// - The watcher is more than 4,096 items or 4 MiB behind, which is all that a feed keeps.
    /// - Nobody has watched the conversation for a minute or two, so nothing was kept.
    /// - The number is from another replica, or from before a restart.
    /// - The conversation was rewound or forgotten.
    /// - Another replica's turn, whose start the feed had, failed without being sent.
    ///
    /// On a shared store, a feed looks for other replicas' work twice a second, or as rarely as
    /// every 10 s if the store is slow. It only reads, so it doesn't slow the replica that runs a
    /// turn.
    pub async fn feed(
        &self,
        after: Option<u64>,
    ) -> Result<impl Stream<Item = FeedItem> + Send + Unpin + use<>> {
        self.queue.watch(after).await
    }
}
