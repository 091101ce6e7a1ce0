//! What an agent is, apart from any server.

pub(crate) mod hook;
pub(crate) mod input;
pub(crate) mod notes;
pub(crate) mod request;
pub(crate) mod runtime_tools;
pub(crate) mod tool;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde::de::DeserializeOwned;

use self::{hook::Hook, runtime_tools::RuntimeTool, tool::Tool};
use crate::{
    letta::protocol::note::{BUILTIN_TOOLS, is_reserved_tool},
    tool::{
        Permission, ToolContext, ToolError, callback,
        set::{RegisteredTool, Rule, Toolset, invalid_tool},
        source::ToolSource,
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, HEADLESS_AGENT, is_logical_id, is_tool_name},
        limits::Limits,
        settings::{Dreaming, MemoryAccess, ModelSettings},
    },
};

/// An agent's id, model, instructions, tools and limits. It is validated, immutable and cheap to
/// clone.
///
/// Opening a definition with a changed name, model or instructions updates the same Letta agent,
/// in its existing conversations too. Its memory stays.
///
/// ```
/// # use letta_agent::{AgentDefinition, Permission, Tool};
/// # async fn example(refund: Tool) -> letta_agent::Result<()> {
/// let desk = AgentDefinition::builder("desk")
///     .model("anthropic/claude-sonnet-4-6")
///     .instructions("You handle refunds.")
///     .tool(refund, Permission::Ask)
///     .build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct AgentDefinition(pub(crate) Arc<Definition>);

#[derive(Debug)]
pub(crate) struct Definition {
    pub id: String,
    pub name: String,
    pub model: String,
    pub fallbacks: Vec<String>,
    pub hook: Option<Hook>,
    pub instructions: String,
    pub tools: Toolset,
    /// Those of its tools whose handlers a runtime supplies, by name.
    pub runtime_tools: HashMap<String, RuntimeTool>,
    pub memory: MemoryAccess,
    pub dreaming: Dreaming,
    pub shares_memory: bool,
    /// How many hits of a search go with each input.
    pub recalls: usize,
    pub settings: ModelSettings,
    pub limits: Limits,
    pub revision: u64,
    pub resumes: bool,
}

impl Definition {
    /// Its model, and then its fallbacks.
    pub(crate) fn models(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.model).chain(&self.fallbacks)
    }

    /// Whether the conversations of this agent of its are different people's.
    pub(crate) fn has_strangers(&self, agent: &AgentAddress) -> bool {
        agent.tenant.is_none() && !self.shares_memory
    }

    /// Whether its model's calls can run anything.
    pub(crate) fn runs_tools(&self) -> bool {
        !self.tools.is_empty() || self.memory != MemoryAccess::Off || self.dreaming != Dreaming::Off
    }
}

impl AgentDefinition {
    /// Starts a definition. The id is 1–64 of `a-z 0-9 -` with no `-` at either end, and is what
    /// finds the same agent on the next start.
    pub fn builder(id: impl Into<String>) -> AgentDefinitionBuilder {
        let id = id.into();
        let draft = Definition {
            name: id.clone(),
            id,
            model: String::new(),
            fallbacks: Vec::new(),
            hook: None,
            instructions: String::new(),
            tools: Toolset::default(),
            runtime_tools: HashMap::new(),
            memory: MemoryAccess::default(),
            dreaming: Dreaming::default(),
            shares_memory: false,
            recalls: 0,
            settings: ModelSettings::default(),
            limits: Limits::default(),
            revision: 0,
            resumes: false,
        };
        AgentDefinitionBuilder { draft, tools: Vec::new(), sources: Vec::new(), ask_user: false }
    }

    /// The logical id.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The agent's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The model, as `provider/model`.
    pub fn model(&self) -> &str {
        &self.0.model
    }

    /// The instructions, as they were given.
    pub fn instructions(&self) -> &str {
        &self.0.instructions
    }
}

/// Builds an [`AgentDefinition`]. It needs a model and instructions.
#[derive(Debug)]
#[must_use]
pub struct AgentDefinitionBuilder {
    draft: Definition,
    tools: Vec<Result<RegisteredTool>>,
    /// Each with its name, which no other may have.
    pub(crate) sources: Vec<(String, Result<Arc<dyn ToolSource>>)>,
    ask_user: bool,
}

impl AgentDefinitionBuilder {
    /// The agent's name, of 1–120 characters. It is the id by default.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.draft.name = name.into();
        self
    }

    /// The model, as `provider/model`.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.draft.model = model.into();
        self
    }

    /// Adds a model that takes over while those before it are down or limited, also in the middle
    /// of a turn. No message or call is repeated, and [`Outcome::models`](crate::Outcome::models)
    /// says which models answered.
    ///
    /// Now and then a turn asks a model that was down, so it is used again once it is back. A
    /// refusal, a filter or any other fault of the request is not passed on to a fallback. All
    /// models get the same [settings](Self::model_settings).
    ///
    /// ```
    /// let desk = letta_agent::AgentDefinition::builder("desk")
    ///     .model("anthropic/claude-sonnet-4-6")
    ///     .fallback_model("openai/gpt-4.1");
    /// ```
    pub fn fallback_model(mut self, model: impl Into<String>) -> Self {
        self.draft.fallbacks.push(model.into());
        self
    }

    /// The model's output limit, sampling, reasoning effort and context window.
    pub fn model_settings(mut self, settings: ModelSettings) -> Self {
        self.draft.settings = settings;
        self
    }

    /// The system prompt. A short note on the memory tools is added to it.
    pub fn instructions(mut self, instructions: impl Into<String>) -> Self {
        self.draft.instructions = instructions.into();
        self
    }

    /// Adds a tool. Its name is 1–64 of `A-Z a-z 0-9 _ -`, and not one of the crate's or Letta's.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Permission, Tool};
    /// let time = Tool::new("time", "The time of day", |(), _cx| async { Ok("12:00") });
    /// let clock = AgentDefinition::builder("clock").tool(time, Permission::Allow);
    /// ```
    pub fn tool(self, tool: Tool, permission: Permission) -> Self {
        self.add(tool, Rule::Always(permission))
    }

    /// Adds a tool whose permission depends on each call's arguments and context.
    ///
    /// If `check` fails, panics or passes the tool timeout, a person is asked. It runs again when
    /// a parked call is approved, where only a `Deny` stops the call, so it should have no effects.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Permission, Tool};
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Refund { cents: u32 }
    /// # let refund = Tool::new("refund", "", |_: Refund, _| async { Ok(()) });
    ///
    /// let desk = AgentDefinition::builder("desk").tool_when(refund, |args: Refund, _cx| async move {
    ///     Ok(if args.cents > 10_000 { Permission::Ask } else { Permission::Allow })
    /// });
    /// ```
    pub fn tool_when<A, F, Fut>(self, tool: Tool, check: F) -> Self
    where
        A: DeserializeOwned,
        F: Fn(A, ToolContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Permission, ToolError>> + Send + 'static,
    {
        self.add(tool, Rule::Check(callback(check)))
    }

    fn add(mut self, tool: Tool, rule: Rule) -> Self {
        self.draft
            .runtime_tools
            .extend(tool.runtime_tool.clone().map(|it| (tool.name.clone(), it)));
        self.tools.push(host_tool(tool, rule));
        self
    }

    /// Opts in to one of Letta's own tools: `Read`, `Edit`, `Write`, `ApplyPatch`, `Bash`, `Glob`,
    /// `Grep`, `LS` or `ViewImage`.
    ///
    /// **It runs in Letta's process with all of its rights; a working directory is no sandbox.**
    /// A file tool [asks a person](crate::guide::workspaces#leaving-the-directory) before it leaves
    /// that directory, even under `Allow`.
    ///
    /// Its calls are approved, journalled and audited like a host tool's, but can't be parked.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Permission};
    /// let coder = AgentDefinition::builder("coder")
    ///     .builtin("Read", Permission::Allow)
    ///     .builtin("Bash", Permission::Ask);
    /// ```
    ///
    /// # How they differ from host tools
    ///
    /// - A call counts as started once it is approved. After a cancel or a crash its effect is
    ///   unknown, even if Letta hadn't begun it.
    /// - [`tool_timeout`](crate::Limits::tool_timeout) doesn't apply. `Bash` has Letta's deadline
    ///   of 2 minutes, or up to 10 if the model asks, and the turn's idle limit waits for it. A
    ///   call with `run_in_background` is refused.
    /// - A cancel ends a running command. On Linux, the end of the host or of a started server also
    ///   ends all that its commands started. Elsewhere, a command can outlive a crash.
    ///
    /// # The check of paths
    ///
    /// - Every path of a patch counts, and every file that a search would list or read. `Glob`
    ///   follows links and `Grep` doesn't. Letta isn't given `RIPGREP_CONFIG_PATH`.
    /// - A search from above the state directory is refused unless its glob leaves out every file
    ///   there. Ignore files don't count, since a call can rewrite them. A
    ///   `LETTA_LOCAL_BACKEND_DIR` given with [`Server::env`](crate::Server::env) is protected in
    ///   the same way.
    /// - The model can read the file in which Letta keeps the whole of an output that it cut.
    /// - A `Grep` pattern that begins with `-` is refused, since Letta would pass it to ripgrep as
    ///   an option.
    /// - On a remote server, a conversation with no directory asks a person for every file call.
    pub fn builtin(mut self, name: impl Into<String>, permission: Permission) -> Self {
        self.tools.push(builtin_tool(name.into(), permission));
        self
    }

    /// Lets the model put questions to a person, through the same prompts as approvals.
    pub fn ask_user(self) -> Self {
        Self { ask_user: true, ..self }
    }

    /// What the model may do with memory. It can read and write by default.
    pub fn memory(mut self, access: MemoryAccess) -> Self {
        self.draft.memory = access;
        self
    }

    /// Says that all the conversations of its agent with no tenant are one person's or one team's. They
    /// then share their notes, find each other's past, and are told the results of each other's
    /// [named effects](Tool::once_per), as those of a [tenant](crate::Runtime::open_for) always do.
    ///
    /// Without this they are strangers: what the model writes or finds stays within its conversation,
    /// and it can't change what the host has written. Notes that conversations have by then stay
    /// stored, and are no longer shown.
    pub fn share_memory(mut self) -> Self {
        self.draft.shares_memory = true;
        self
    }

    /// Searches the past with each input, and gives the model up to this many of the best hits with it,
    /// from 0 to 20. Each has about 500 characters. The default is 0.
    ///
    /// They stay with that input, so the provider's cache keeps its prefix. History and transcripts
    /// don't show them. A turn goes on without them if the search fails or takes over ten seconds.
    pub fn recall(mut self, hits: usize) -> Self {
        self.draft.recalls = hits;
        self
    }

    /// When it looks after its notes in the background.
    pub fn dreaming(mut self, dreaming: Dreaming) -> Self {
        self.draft.dreaming = dreaming;
        self
    }

    /// Bounds on the agent's turns.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Limits};
    /// let desk = AgentDefinition::builder("desk").limits(Limits::default().max_tool_calls(10));
    /// ```
    pub fn limits(mut self, limits: Limits) -> Self {
        self.draft.limits = limits;
        self
    }

    /// Orders deployments; 0 by default. A definition with a lower revision than the agent has
    /// seen still opens it, but leaves its name, model and instructions as they are.
    pub fn revision(mut self, revision: u64) -> Self {
        self.draft.revision = revision;
        self
    }

    /// Makes a turn of [`Conversation::send`](crate::Conversation::send) go on, under its key and to
    /// one outcome, after a crash, a lost link, a restart of Letta or a shutdown. Without this, it
    /// ends as [`Interrupted`](crate::Status::Interrupted). A
    /// [background turn](crate::guide::background) always goes on.
    ///
    /// It goes on by itself once the agent is open, on any replica, and so do the turns that were
    /// queued behind it. No call starts twice because of it. See
    /// [the manual](crate::guide::recovery#turns-that-resume).
    ///
    /// ```
    /// # fn main() -> letta_agent::Result<()> {
    /// let desk = letta_agent::AgentDefinition::builder("desk")
    ///     .model("anthropic/claude-haiku-4-5")
    ///     .instructions("Help with refunds.")
    ///     .resume_after_crash()
    ///     .build()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Corner cases
    ///
    /// - Another replica takes the turn over once the dead one's lease has ended, if it serves the
    ///   definition or has the agent open.
    /// - A turn that only lost Letta goes on under the definition that it was sent with. Any other
    ///   goes on under the one that its agent was last opened or served with.
    /// - If the model asks again for a finished call whose result it had not acted on, it gets the
    ///   recorded result, once. Any other repeat is a new call. A built-in's call that had not
    ///   started waits for the model to ask again.
    /// - Images, the tool subset, caps and [budgets](crate::Budget::tokens) carry over. Text, calls and usage add up in one outcome.
    /// - A typed result is checked against its schema but no longer against its Rust type, so an
    ///   alias of a field is refused.
    /// - A resumed turn waits 5 s for a renderer to connect. If it had an approval open, it waits a
    ///   minute and then parks the call. A question, or a built-in's approval, waits until the turn
    ///   is [too old](crate::Limits::resume_within). An approval that was given in the moment
    ///   before the crash may be asked for again.
    /// - A cancelled turn never resumes, unless both the store and the host fail before the cancel
    ///   is written.
    pub fn resume_after_crash(mut self) -> Self {
        self.draft.resumes = true;
        self
    }

    /// Validates the definition.
    ///
    /// # Errors
    ///
    /// [`InvalidDefinition`](ErrorKind::InvalidDefinition), if the model or the instructions are
    /// missing, or if the id, the name, a tool, a limit, a model setting or the dreaming is
    /// invalid. Whether Letta offers the model is checked later, by
    /// [`Runtime::open`](crate::Runtime::open).
    pub fn build(mut self) -> Result<AgentDefinition> {
        if let Some(problem) = self.draft.problem() {
            let message = format!("the definition {:?} is invalid: {problem}", self.draft.id);
            return Err(Error::new(ErrorKind::InvalidDefinition, message));
        }
        self.draft.limits.validate()?;
        self.tools.extend(self.ask_user.then(|| RegisteredTool::ask_user(&self.draft.limits)));
        let tools = expose(self.tools)?;
        let sources = check_sources(self.sources, &tools)?;
        self.draft.tools = tools.with_sources(&sources);
        Ok(AgentDefinition(Arc::new(self.draft)))
    }
}

impl Definition {
    fn problem(&self) -> Option<&'static str> {
        if !is_logical_id(&self.id) {
            Some("its id must be 1 to 64 of `a-z 0-9 -`, with no `-` at either end")
        } else if self.id == HEADLESS_AGENT {
            Some("its id is reserved for headless sessions; choose another")
        } else if self.name.trim().is_empty()
            || self.name.chars().count() > 120
            || self.name.contains(char::is_control)
        {
            Some("its name must be one line of 1 to 120 characters")
        } else if !self.models().all(|model| is_model_name(model)) {
            Some("its model must be given as `provider/model`")
        } else if self.instructions.trim().is_empty() {
            Some("its instructions are blank; say what the agent is for")
        } else if matches!(self.dreaming, Dreaming::EverySteps(steps) if !(1..=10_000).contains(&steps))
        {
            Some("dreaming must be every 1 to 10,000 steps")
        } else if self.recalls > 20 {
            Some("it can recall at most 20 hits with each input")
        } else {
            self.settings.problem()
        }
    }
}

fn is_model_name(model: &str) -> bool {
    let is_word = |part: &str| !part.is_empty() && part.trim() == part;
    model.split_once('/').is_some_and(|(provider, name)| is_word(provider) && is_word(name))
}

pub(crate) fn host_tool(tool: Tool, rule: Rule) -> Result<RegisteredTool> {
    let name = tool.name();
    if !is_tool_name(name) {
        return Err(invalid_tool(name, "its name must be 1 to 64 of `A-Z a-z 0-9 _ -`"));
    }
    if is_reserved_tool(name) {
        return Err(invalid_tool(
            name,
            "its name is reserved by this crate or Letta; choose another",
        ));
    }
    RegisteredTool::host(tool, rule)
}

fn builtin_tool(name: String, permission: Permission) -> Result<RegisteredTool> {
    if !BUILTIN_TOOLS.contains(&name.as_str()) {
        let why =
            format!("it is not a supported built-in; use one of {}", BUILTIN_TOOLS.join(", "));
        return Err(invalid_tool(&name, &why));
    }
    if permission == Permission::Defer {
        return Err(invalid_tool(
            &name,
            "only Letta can run a built-in, so it can't be parked; use `Ask`",
        ));
    }
    Ok(RegisteredTool::builtin(name, Rule::Always(permission)))
}

/// The sources, if all are valid and no name of a source or of a tool is used twice.
fn check_sources(
    named: Vec<(String, Result<Arc<dyn ToolSource>>)>,
    tools: &Toolset,
) -> Result<Vec<Arc<dyn ToolSource>>> {
    let (mut names, mut sources) = (HashSet::new(), Vec::new());
    for (name, source) in named {
        if let Some(twice) = names.replace(name) {
            let message =
                format!("the server {twice:?} is added twice; give each a name of its own");
            return Err(Error::new(ErrorKind::InvalidDefinition, message));
        }
        let source = source?;
        if let Some(taken) = tools.iter().find(|tool| source.lists(&tool.name)) {
            return Err(invalid_tool(&taken.name, "a server's tool has that name; choose another"));
        }
        sources.push(source);
    }
    Ok(sources)
}

/// The tools that the model is shown, if all are valid and no two share a name.
pub(crate) fn expose(tools: Vec<Result<RegisteredTool>>) -> Result<Toolset> {
    let tools = tools.into_iter().collect::<Result<Vec<_>>>()?;
    let mut names = HashSet::new();
    if let Some(twice) = tools.iter().find(|tool| !names.insert(&tool.name)) {
        return Err(invalid_tool(
            &twice.name,
            "it is added twice; give each tool a name of its own",
        ));
    }
    let shown =
        tools.into_iter().filter(|tool| !matches!(tool.rule, Rule::Always(Permission::Deny)));
    Ok(shown.map(Arc::new).collect())
}
