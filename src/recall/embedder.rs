//! The host's way to turn texts into embeddings.

use std::{fmt, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use reqwest::Url;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use super::Vector;
use crate::{
    letta::connection::http_client,
    types::error::{Error, ErrorKind, Result},
    util::{secret::Secret, threads::blocking},
};

/// The characters of a text that are embedded, and how many are tried if that is refused.
pub(crate) const MAX_CHARS: usize = 1_000;
const FEWER_CHARS: usize = 250;
const MAX_DIMENSIONS: usize = 16_384;
const MAX_ANSWER_BYTES: usize = 32 << 20;
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

type Embedded = Result<Vec<Vec<f32>>, Box<dyn std::error::Error + Send + Sync>>;

/// Turns texts into embeddings, with which a [ranked search](crate::history::Search::ranked) finds by
/// meaning too. Give it to [`RuntimeBuilder::embeddings`](crate::RuntimeBuilder::embeddings).
///
/// It gets the first 1,000 characters of each query, message, call and passage, in batches of
/// up to 32. Embeddings are made in the background, stored, and erased with their text. While it fails, or
/// takes over two seconds for a query, words alone rank.
#[derive(Clone)]
pub struct Embedder {
    pub(crate) model: String,
    embed: Arc<dyn Fn(Vec<String>) -> BoxFuture<'static, Embedded> + Send + Sync>,
}

#[derive(Deserialize)]
struct Answer {
    data: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl Embedder {
    /// A function of the host's, which returns a vector for each text. Stored embeddings are used for as
    /// long as `model` stays the same.
    ///
    /// ```
    /// # async fn embed(_: &[String]) -> std::io::Result<Vec<Vec<f32>>> { Ok(vec![]) }
    /// let embedder = letta_agent::Embedder::new("ours-v1", |texts| async move { Ok(embed(&texts).await?) });
    /// ```
    pub fn new<F, Fut>(model: impl Into<String>, embed: F) -> Self
    where
        F: Fn(Vec<String>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Vec<Vec<f32>>, Box<dyn std::error::Error + Send + Sync>>>
            + Send
            + 'static,
    {
        Self { model: model.into(), embed: Arc::new(move |texts| embed(texts).boxed()) }
    }

    /// A server with OpenAI's `/embeddings` below this base URL.
    ///
    /// ```
    /// let embedder = letta_agent::Embedder::server("http://127.0.0.1:8080/v1", "all-MiniLM-L6-v2", None)?;
    /// # letta_agent::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidConfig`](ErrorKind::InvalidConfig), unless it is an `http` or `https` URL.
    pub fn server(base_url: &str, model: &str, api_key: Option<&str>) -> Result<Self> {
        let url = Url::parse(base_url.trim())
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidConfig,
                "the embeddings' base URL is invalid; give one such as http://127.0.0.1:8080/v1",
            )
        })?;
        url.set_path(&format!(
            "{}/embeddings",
            url.path().trim_end_matches('/').trim_end_matches("/embeddings")
        ));
        let server = Arc::new((
            url,
            model.to_owned(),
            api_key.map(|key| Secret::new(key.trim())),
            OnceCell::new(),
        ));
        Ok(Self::new(model, move |texts| {
            let server = Arc::clone(&server);
            async move {
                let (url, model, key, client) = &*server;
                let client = client.get_or_try_init(|| http_client(url, CONNECT_LIMIT)).await?;
                let mut request =
                    client.post(url.clone()).header("content-type", "application/json");
                if let Some(key) = key {
                    request = request.bearer_auth(key.expose());
                }
                let sent =
                    request.body(json!({"model": model, "input": texts}).to_string()).send().await;
                read(
                    sent.and_then(reqwest::Response::error_for_status)
                        .map_err(reqwest::Error::without_url)?,
                )
                .await
            }
        }))
    }

    /// Tries the start of a text that is refused.
    pub(crate) async fn embed_one(&self, text: &str, limit: Duration) -> Result<Vector> {
        let embed = async |chars| self.embed(vec![text.chars().take(chars).collect()], limit).await;
        let mut vectors = match embed(MAX_CHARS).await {
            Err(error) if !error.is_retryable() && text.chars().nth(FEWER_CHARS).is_some() => {
                embed(FEWER_CHARS).await
            }
            embedded => embedded,
        }?;
        Ok(vectors.pop().unwrap_or_default())
    }

    /// The error is retryable if it says nothing about the texts. The host's code runs as a task of its own, which ends if this future is dropped.
    pub(crate) async fn embed(&self, texts: Vec<String>, limit: Duration) -> Result<Vec<Vector>> {
        let failed = |why: String| {
            Error::new(ErrorKind::Model, format!("the embedder fails: {why}")).retryable(false)
        };
        let (embed, count) = (Arc::clone(&self.embed), texts.len());
        let task = AbortOnDropHandle::new(tokio::spawn(async move { embed(texts).await }));
        let answer = tokio::time::timeout(limit, task).await.map_err(|_| {
            Error::new(ErrorKind::Timeout, format!("the embedder took over {limit:?}"))
                .retryable(true)
        })?;
        let vectors = answer.map_err(|_| failed("it panicked".into()))?.map_err(|error| {
            // llama.cpp refuses a text that is too long with a 500.
            let passes = |it: &reqwest::Error| {
                it.status().is_none_or(|status| matches!(status.as_u16(), 408 | 429 | 502..))
            };
            failed(error.to_string()).retryable(error.downcast_ref().is_some_and(passes))
        })?;
        let is_sound = |it: &Vec<f32>| {
            (1..=MAX_DIMENSIONS).contains(&it.len()) && it.iter().all(|it| it.is_finite())
        };
        match vectors.len() == count && vectors.iter().all(is_sound) {
            true => Ok(vectors.iter().map(|it| Vector::new(it)).collect()),
            false => Err(failed(format!(
                "it didn't give each text 1 to {MAX_DIMENSIONS} finite numbers"
            ))),
        }
    }
}

async fn read(mut response: reqwest::Response) -> Embedded {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_ANSWER_BYTES {
            return Err("its answer is too large".into());
        }
    }
    let Answer { mut data } = blocking(move || Ok(serde_json::from_slice(&body))).await??;
    data.sort_by_key(|item| item.index);
    Ok(data.into_iter().map(|item| item.embedding).collect())
}

impl fmt::Debug for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedder").field("model", &self.model).finish_non_exhaustive()
    }
}
