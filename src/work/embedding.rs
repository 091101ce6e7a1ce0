//! Makes the embeddings that an owner lacks.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use crate::{
    conversation::{inner::RuntimeInner, recall},
    recall::{Embedder, Index, MAX_CHARS, Source, Vector, lease_vectors},
    store::{memory::Owner, state::keys},
    types::error::{Error, ErrorKind, Result},
};

/// How many texts the embedder gets at once, and how many embeddings are stored at once.
const BATCH: usize = 32;
const ROUND: usize = 512;
const LIMIT: Duration = Duration::from_secs(120);
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

pub(super) async fn run(runtime: Weak<RuntimeInner>, index: Arc<Index>) {
    let (Some(embedder), [first_pause, longest_pause]) = (&index.embedder, PAUSES) else { return };
    let (mut pause, mut unfinished) = (first_pause, HashSet::new());
    loop {
        let owner = index.next_wanted().await;
        match round(&runtime, embedder, &owner, unfinished.remove(&owner)).await {
            Ok(has_more) => {
                pause = first_pause;
                // It lines up again, so that a large import holds up no other tenant.
                if has_more {
                    index.want_vectors(&owner);
                    unfinished.insert(owner);
                }
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {}
            Err(error) => {
                tracing::warn!(%error, "embeddings have to wait");
                index.want_vectors(&owner);
                tokio::time::sleep(pause).await;
                pause = longest_pause.min(pause * 2);
            }
        }
    }
}

/// Says whether more are lacking. It doesn't keep the runtime alive while the embedder works.
async fn round(
    runtime: &Weak<RuntimeInner>,
    embedder: &Embedder,
    owner: &Owner,
    goes_on: bool,
) -> Result<bool> {
    let (upgrade, path) = (|| runtime.upgrade().ok_or_else(Error::shut_down), owner.path());
    let texts = {
        let runtime = upgrade()?;
        let lacking = async || {
            let sources = sources(&runtime, owner).await?;
            let lacking = sources.iter().flat_map(Source::unembedded).take(ROUND);
            Result::<_>::Ok(Vec::from_iter(
                lacking.map(|it| (it.digest, String::from_iter(it.text.chars().take(MAX_CHARS)))),
            ))
        };
        let texts = lacking().await?;
        // Another replica may have made them. For a few, making them again is cheaper than reading all.
        match texts.len() > BATCH && !goes_on && runtime.state().is_shared() {
            true => {
                runtime.services.index.drop_vectors(&path);
                lacking().await?
            }
            false => texts,
        }
    };
    let (mut has_more, mut made) = (texts.len() == ROUND, BTreeMap::new());
    for batch in texts.chunks(BATCH) {
        let (digests, texts): (Vec<_>, _) = batch.iter().cloned().unzip();
        match embed(embedder, texts).await {
            Ok(vectors) => made.extend(digests.into_iter().zip(vectors)),
            Err(error) if made.is_empty() => return Err(error),
            // What is made is stored first. The next round meets the failure again, if it lasts.
            Err(_) => {
                has_more = true;
                break;
            }
        }
    }
    if made.is_empty() {
        return Ok(false);
    }
    let runtime = upgrade()?;
    let (state, index) = (runtime.state(), &runtime.services.index);
    let lease = lease_vectors(state, &path).await?;
    let sources = sources(&runtime, owner).await?;
    let wanted: HashSet<_> =
        sources.iter().flat_map(Source::unembedded).map(|it| it.digest).collect();
    made.retain(|digest, _| wanted.contains(digest));
    if let Some(mut vectors) = index.vectors(state, &path).await?.filter(|_| !made.is_empty()) {
        // With no other holder, adding to them copies none.
        drop(sources);
        index.drop_vectors(&path);
        Arc::make_mut(&mut vectors)
            .add(&lease, &path, &embedder.model, Vec::from_iter(made))
            .await?;
        index.keep_vectors(&path, vectors);
    }
    lease.release().await;
    Ok(has_more)
}

async fn sources(runtime: &RuntimeInner, owner: &Owner) -> Result<Vec<Source>> {
    let mut sources = recall::files(runtime, owner, true).await?;
    if let Owner::Conversation(address) = owner {
        let record = runtime.state().get(&keys::conversation(address)).await?;
        let Some(record) = record.filter(|it| !it.forgetting && !address.is_for_dreams()) else {
            return Ok(Vec::new());
        };
        sources.extend(
            recall::talk(runtime, runtime.agents.get(&address.agent).as_ref(), &record).await?,
        );
    }
    Ok(sources)
}

/// A text that the embedder refuses while it takes others gets an empty embedding.
async fn embed(embedder: &Embedder, texts: Vec<String>) -> Result<Vec<Vector>> {
    match embedder.embed(texts.clone(), LIMIT).await {
        Err(error) if !error.is_retryable() || error.kind() == ErrorKind::Timeout => {}
        embedded => return embedded,
    }
    let mut vectors = Vec::new();
    for text in texts {
        vectors.push(match embedder.embed_one(&text, LIMIT).await {
            Err(error) if !error.is_retryable() => {
                embedder.embed_one("Hello", LIMIT).await?;
                // It may have been down until just now.
                embedder
                    .embed_one(&text, LIMIT)
                    .await
                    .or_else(|it| if it.is_retryable() { Err(it) } else { Ok(Vector::default()) })?
            }
            embedded => embedded?,
        });
    }
    Ok(vectors)
}
