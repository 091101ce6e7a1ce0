//! Finds out why Letta refused a command.
//!
//! A refusal has no code, and its words change between versions. So whether it was for a missing
//! agent or conversation is settled by asking Letta for that.

use serde_json::{Value, json};

use crate::{
    letta::connection::Connection,
    types::error::{Error, ErrorKind, Result},
    util::boxed,
};

/// What a command is about.
pub(super) struct Subject {
    pub agent: Option<String>,
    conversation: Option<String>,
}

impl Subject {
    pub(super) fn of(command: &Value) -> Self {
        let id = |name: &str| command[name].as_str().or(command["body"][name].as_str());
        // Every agent has a `default`, which is in no list.
        let conversation = id("conversation_id").filter(|id| *id != "default");
        Self {
            agent: id("agent_id").map(str::to_owned),
            conversation: conversation.map(Into::into),
        }
    }
}

impl Connection {
    /// The response to a command. A refusal is `NotFound` if what the command names isn't there,
    /// and otherwise `Server`.
    #[boxed]
    pub(in crate::letta) async fn request(&self, command: Value) -> Result<Value> {
        let subject = Subject::of(&command);
        self.explain(self.exchange(command).await, subject).await
    }

    /// The same unparsed, for a response that may be large.
    #[boxed]
    pub(in crate::letta) async fn request_text(&self, command: Value) -> Result<String> {
        let subject = Subject::of(&command);
        self.explain(self.exchange_text(command).await, subject).await
    }

    pub(super) async fn explain<T>(&self, answer: Result<T>, subject: Subject) -> Result<T> {
        match answer {
            Err(error) if error.is_refusal() && self.is_missing(subject).await? => {
                Err(Error::new(ErrorKind::NotFound, error.to_string()))
            }
            answer => answer,
        }
    }

    #[boxed]
    async fn is_missing(&self, Subject { agent, conversation }: Subject) -> Result<bool> {
        let of_agent = agent.as_ref().map_or(json!({}), |id| json!({"agent_id": id}));
        if let Some(id) = conversation
            && self.lacks("conversation", &id, of_agent).await?
        {
            return Ok(true);
        }
        match agent {
            Some(id) => self.lacks("agent", &id, json!({"query_text": id})).await,
            None => Ok(false),
        }
    }

    /// Retrieving is quick, but can be refused for other reasons. Only a list proves an absence.
    async fn lacks(&self, kind: &str, id: &str, mut query: Value) -> Result<bool> {
        let answer = async |command| match self.exchange(command).await {
            Err(error) if error.is_refusal() => Ok(None),
            response => response.map(Some),
        };
        let retrieve = json!({"type": format!("{kind}_retrieve"), format!("{kind}_id"): id});
        if answer(retrieve).await?.is_some() {
            return Ok(false);
        }
        query["limit"] = 1_000_000.into();
        let listed = answer(json!({"type": format!("{kind}_list"), "query": query})).await?;
        let listed = listed.as_ref().and_then(|listed| listed[format!("{kind}s")].as_array());
        Ok(listed.is_some_and(|all| all.iter().all(|entry| entry["id"] != id)))
    }
}

/// The system's code for what went wrong, such as `ENOENT`, which Node puts before its own words.
pub(super) fn system_code(refusal: &Error) -> Option<String> {
    let is_code = |word: &&str| {
        word.len() > 2 && word.starts_with('E') && word.bytes().all(|it| it.is_ascii_uppercase())
    };
    let text = refusal.to_string();
    text.split(' ').filter_map(|word| word.strip_suffix(':')).find(is_code).map(str::to_owned)
}
