use std::fmt;

use crate::types::{
    error::{Error, Result},
    ids::{
        AgentAddress, ConversationAddress, ConversationKey, HEADLESS_AGENT, LettaAgentId,
        LettaConversationId,
    },
};

/// `letta:<agent>:<conversation>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SessionId {
    pub agent: LettaAgentId,
    pub conversation: LettaConversationId,
}

impl SessionId {
    pub(crate) fn new(agent: &str, conversation: &str) -> Result<Self> {
        check_segment(agent)?;
        check_segment(conversation)?;
        Ok(Self { agent: agent.into(), conversation: conversation.into() })
    }

    pub(crate) fn parse(id: &str) -> Result<Self> {
        let (agent, conversation) =
            id.strip_prefix("letta:").and_then(|ids| ids.split_once(':')).ok_or_else(|| {
                let form = "letta:<agent>:<conversation>";
                Error::invalid_input(format!("{id:?} is not a session's id; give it as `{form}`"))
            })?;
        Self::new(agent, conversation)
    }

    pub(crate) fn address(&self) -> Result<ConversationAddress> {
        Ok(ConversationAddress { agent: agent(), key: ConversationKey::new(&self.to_string())? })
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "letta:{}:{}", self.agent, self.conversation)
    }
}

pub(crate) fn agent() -> AgentAddress {
    AgentAddress { id: HEADLESS_AGENT.to_owned(), tenant: None }
}

/// An id goes on a command line, where it must not pass for a flag.
pub(crate) fn check_segment(id: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if id.len() <= 120 && id.starts_with(char::is_alphanumeric) && id.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Error::invalid_input(format!("{id:?} is not one of Letta's ids; copy it from Letta")))
}
