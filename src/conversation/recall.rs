//! Gathers what a ranked search covers, from the index where that is current and else from the store.

use std::{pin::pin, sync::Arc};

use futures::{StreamExt, stream};

use super::{
    Conversation,
    inner::{AgentInner, RuntimeInner},
    pager::HISTORY,
};
use crate::{
    history::{Search, SearchResults},
    memory::frontmatter,
    recall::{self, Hit, Place, Query, Source, Talk, segment::Segment},
    store::{
        memory::{Owner, Versions},
        state::{
            keys::{self, CONVERSATIONS},
            records::ConversationRecord,
        },
    },
    types::{
        error::{ErrorKind, Result},
        ids::ConversationAddress,
        sanitize::sanitize,
    },
    util::{boxed, threads::blocking},
};

/// How many transcripts are read at once.
const READS: usize = 4;

/// What a search may find, beside the agent's own files and the library.
pub(crate) struct Reach {
    /// One conversation, or else all.
    pub only: Option<ConversationAddress>,
    pub has_shown_files: bool,
}

/// The results have no matches yet.
pub(crate) async fn find(
    agent: &Arc<AgentInner>,
    search: &Search,
    reach: &Reach,
) -> Result<(Arc<Query>, Vec<Hit>, SearchResults)> {
    search.validate()?;
    let (index, mut results, mut sources) =
        (&agent.runtime.services.index, SearchResults::default(), Vec::new());
    let gathering = async {
        tokio::select! {
            biased;
            is_cancelled = search.stop() => Ok(Some(is_cancelled)),
            gathered = gather(agent, search, reach, &mut sources, &mut results) => gathered.map(|()| None),
        }
    };
    let (stopped, vector) = futures::join!(gathering, index.embed_query(&search.query));
    if let Some(is_cancelled) = stopped? {
        (results.cancelled, results.truncated) = (is_cancelled, true);
    }
    let query = Arc::new(Query::new(&search.query, vector, search.after, search.before));
    let (own, limit, index) = (Arc::clone(&query), search.max_matches, Arc::clone(index));
    blocking(move || {
        for source in &sources {
            let lacking = source.unembedded().count();
            results.unembedded += lacking;
            if lacking > 0 {
                index.want_vectors(&source.owner);
            }
        }
        let (hits, has_more) = recall::rank(&sources, &own, limit);
        results.truncated |= has_more;
        results.progress.matches = hits.len();
        Ok((query, hits, results))
    })
    .await
}

async fn gather(
    agent: &Arc<AgentInner>,
    search: &Search,
    reach: &Reach,
    sources: &mut Vec<Source>,
    results: &mut SearchResults,
) -> Result<()> {
    let runtime = &agent.runtime;
    agent.record().await?;
    for owner in [Owner::Agent(agent.address.clone()), Owner::Library(agent.address.id.clone())] {
        sources.extend(files(runtime, &owner, reach.has_shown_files).await?);
    }
    let mut records = conversations(agent, reach).await?;
    results.truncated = records.len() > search.max_conversations;
    records.truncate(search.max_conversations);
    results.progress.total_conversations = records.len();
    let read = |record: ConversationRecord| async move {
        let mut all = Vec::from_iter(talk(runtime, Some(agent), &record).await?);
        if agent.has_strangers() {
            all.extend(
                files(runtime, &Owner::Conversation(record.address), reach.has_shown_files).await?,
            );
        }
        Result::<_>::Ok(all)
    };
    let mut reads = pin!(stream::iter(records).map(read).buffered(READS));
    while let Some(read) = reads.next().await {
        match read {
            Ok(more) => {
                results.progress.records +=
                    more.iter().map(|it| it.segment.entries.len()).sum::<usize>();
                sources.extend(more);
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
                results.truncated = true
            }
            Err(error) => return Err(error),
        }
        results.progress.conversations += 1;
        search.report(results.progress);
    }
    Ok(())
}

/// The most recently active first.
pub(crate) async fn conversations(
    agent: &AgentInner,
    reach: &Reach,
) -> Result<Vec<ConversationRecord>> {
    let mut records = match &reach.only {
        Some(address) => Vec::from_iter(agent.state().get(&keys::conversation(address)).await?),
        None => agent.state().get_undamaged(&CONVERSATIONS.of_agent(&agent.address)).await?,
    };
    records.retain(|record| record.lives_in(&agent.identity) && !record.address.is_for_dreams());
    records.sort_by_key(|record| std::cmp::Reverse(record.last_active.unwrap_or(record.created)));
    Ok(records)
}

/// `None` if a part of it may be only in its history, which takes the open `agent` to read.
#[boxed]
pub(crate) async fn talk(
    runtime: &RuntimeInner,
    agent: Option<&Arc<AgentInner>>,
    record: &ConversationRecord,
) -> Result<Option<Source>> {
    let (index, path) = (&runtime.services.index, record.address.path());
    let ConversationRecord { created, rewinds, rewinding, erasures, last_turn, .. } = record;
    let stamp = format!("{created:?} {rewinds} {} {:?}", rewinding.is_some(), erasures.last());
    let segment = match index.talk(&path, &stamp, last_turn.as_deref()).await? {
        Talk::Known(known) => known,
        Talk::ToRead(reading) => {
            let (mut turns, is_whole) = match agent {
                Some(agent) => Conversation::new(agent, &record.address).searchable().await?,
                None if runtime.transcript_may_lack_turns(record) => return Ok(None),
                None => (
                    record
                        .without_rewound(runtime.transcript(record).read().await?)
                        .unwrap_or_default()
                        .turns,
                    true,
                ),
            };
            turns.retain(|turn| turn.status.is_some());
            // Letta's history may have the text of a running turn, so no turn is added after it.
            let last = turns.last().map(|turn| turn.id.clone()).filter(|id| id != HISTORY);
            let (index, dropped) = (Arc::clone(index), record.dropped_calls.clone());
            // It is kept even if the search has stopped waiting for it.
            blocking(move || {
                let mut segment = Segment::default();
                turns.iter().for_each(|turn| segment.add_turn(turn));
                dropped.iter().for_each(|call| segment.add_dropped_call(call));
                let segment = Arc::new(segment);
                if is_whole {
                    index.keep_talk(reading, last, Arc::clone(&segment));
                }
                Ok(segment)
            })
            .await?
        }
    };
    let (owner, title) =
        (Owner::Conversation(record.address.clone()), record.title.as_deref().map(sanitize));
    let vectors = index.vectors(runtime.state(), &path).await?;
    Ok(Some(Source { owner, place: Place::Talk { title }, segment, vectors }))
}

/// One source for each of the owner's files.
pub(crate) async fn files(
    runtime: &RuntimeInner,
    owner: &Owner,
    has_shown: bool,
) -> Result<Vec<Source>> {
    let (cache, path, versions) =
        (&runtime.services.index, owner.path(), Versions::of(runtime.state(), owner));
    let (index, vectors) = (versions.index().await?, cache.vectors(runtime.state(), &path).await?);
    let mut sources = Vec::new();
    for (name, file) in
        index.files.iter().filter(|(name, _)| has_shown || !index.is_always_shown(name))
    {
        let stamp = format!("{} {}", file.version, file.digest);
        let segment = match cache.file(&path, name, &stamp) {
            Some(known) => known,
            None => {
                let (version, is_plain) = (versions.get(file.version).await?, index.is_plain);
                let made = blocking(move || {
                    let content = version.content.unwrap_or_default();
                    let text = if is_plain { &content } else { frontmatter::body(&content) };
                    // The indexes that Letta demands say nothing until somebody writes in them.
                    let is_blank = !is_plain && matches!(text.trim(), "# Memory" | "# Index");
                    Ok(Arc::new(Segment::of_file(
                        &version.path,
                        if is_blank { "" } else { text },
                        version.time,
                    )))
                });
                let made = made.await?;
                cache.keep_file(&path, name, &stamp, Arc::clone(&made));
                made
            }
        };
        let place = Place::File { path: name.clone() };
        sources.push(Source { owner: owner.clone(), place, segment, vectors: vectors.clone() });
    }
    Ok(sources)
}
