use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    definition::{expose, host_tool, tool::Tool},
    letta::{process::session_id::check_segment, protocol::note::BUILTIN_TOOLS},
    tool::{
        Permission,
        set::{RegisteredTool, Rule, Toolset, invalid_tool},
    },
    types::{
        error::{Error, Result},
        limits::Limits,
        time::FOREVER,
    },
};

/// Which of Letta's built-in tools run without a prompt. **Those calls bypass the broker.**
///
/// Letta's own allow and deny rules apply as well. Host tools keep their permission in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PermissionMode {
    /// Reading and searching, and shell commands that Letta takes for read-only.
    #[default]
    Standard,
    /// Those, and edits to files.
    AcceptEdits,
    /// Everything.
    Unrestricted,
}

impl PermissionMode {
    pub(super) fn flag(self) -> &'static str {
        match self {
            Self::Standard => "standard",
            Self::AcceptEdits => "acceptEdits",
            Self::Unrestricted => "unrestricted",
        }
    }
}

/// How to run a [`Session`](super::Session). Resuming doesn't remember any of it but the model.
#[derive(Clone, Debug)]
#[must_use]
pub struct SessionOptions {
    pub(super) agent: Option<String>,
    pub(super) model: Option<String>,
    pub(super) mode: PermissionMode,
    pub(super) cloud: bool,
    pub(super) limits: Limits,
    pub(super) start_timeout: Duration,
    pub(super) control_timeout: Duration,
    tools: Vec<Result<RegisteredTool>>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            agent: None,
            model: None,
            mode: PermissionMode::default(),
            cloud: false,
            limits: Limits::default(),
            start_timeout: Duration::from_secs(90),
            control_timeout: Duration::from_secs(30),
            tools: Vec::new(),
        }
    }
}

impl SessionOptions {
    /// Letta's own choice of model, the standard permission mode, and no host tools.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates the session in this Letta agent, and so with its memory, and not in a new one.
    pub fn agent(self, letta_id: impl Into<String>) -> Self {
        Self { agent: Some(letta_id.into()), ..self }
    }

    /// The model, as Letta Code's `--model` takes it. On resuming, Letta applies it to the agent.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// The permission mode to begin with.
    pub fn permission_mode(self, mode: PermissionMode) -> Self {
        Self { mode, ..self }
    }

    /// Adds a host tool. Its calls can't be parked, so [`Permission::Defer`] is refused.
    ///
    /// Headless mode has no gateway, so this needs [`Server::without_gateway`](crate::Server::without_gateway).
    pub fn tool(mut self, tool: Tool, permission: Permission) -> Self {
        self.tools.push(match permission {
            Permission::Defer => {
                Err(invalid_tool(tool.name(), "headless mode can't park a call; use `Ask`"))
            }
            _ => host_tool(tool, Rule::Always(permission)),
        });
        self
    }

    /// Uses Letta's cloud backend, with the user's credentials, and not the local one.
    pub fn cloud(self) -> Self {
        Self { cloud: true, ..self }
    }

    /// Bounds on the session's turns.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// How long Letta Code may take to start up, 90 s by default.
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: timeout.min(FOREVER), ..self }
    }

    /// How long it may take to answer a control request, 30 s by default.
    pub fn control_timeout(self, timeout: Duration) -> Self {
        Self { control_timeout: timeout.min(FOREVER), ..self }
    }

    /// Checks the options, and returns all the tools of a session that has them.
    pub(super) fn validate(&self) -> Result<Toolset> {
        self.limits.validate()?;
        self.agent.as_deref().map(check_segment).transpose()?;
        let is_name = |model: &String| {
            !model.is_empty()
                && !model.starts_with('-')
                && !model.contains(|c: char| c.is_whitespace() || c.is_control())
        };
        if let Some(model) = self.model.as_ref().filter(|model| !is_name(model)) {
            let message = format!("{model:?} is not a model; give it as `provider/model`");
            return Err(Error::invalid_input(message));
        }
        if self.start_timeout.is_zero() || self.control_timeout.is_zero() {
            return Err(Error::invalid_input("a timeout is zero; give it a positive value"));
        }
        // Letta asks only about the calls that its mode doesn't allow.
        let builtin =
            |name: &str| Ok(RegisteredTool::builtin(name.into(), Rule::Always(Permission::Ask)));
        expose(BUILTIN_TOOLS.into_iter().map(builtin).chain(self.tools.clone()).collect())
    }
}
