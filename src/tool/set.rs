//! The tools that a turn may use, with what governs each.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use futures::future::join_all;
use serde_json::{Map, Value};

use super::{
    Callback, Permission,
    question::Question,
    schema::{ResultSchema, Schema},
    source::ToolSource,
};
use crate::{
    letta::protocol::{
        command,
        note::{ASK_USER, SUBMIT_RESULT, is_hidden_tool},
    },
    types::{
        error::{Error, ErrorKind, Result},
        limits::{LETTA_TOOL_TIMEOUT, Limits},
        nesting::{ArgumentLimits, depth},
    },
};

/// One tool that the model is shown.
#[derive(Clone, Debug)]
pub(crate) struct RegisteredTool {
    pub name: String,
    pub description: String,
    /// `None` for Letta's built-ins, which it checks itself.
    pub schema: Option<Schema>,
    pub action: Action,
    pub rule: Rule,
    pub idempotent: bool,
    pub effect: EffectRules,
    /// For a tool from a [`ToolSource`]: a digest of how the source describes it.
    pub revision: Option<String>,
}

/// What a host's tool knows of its own effects.
#[derive(Clone, Default)]
pub(crate) struct EffectRules {
    pub reconcile: Option<Callback<Option<String>>>,
    pub once_per: Option<Callback<String>>,
    pub summary: Option<Callback<String>>,
    pub long: Option<Long>,
    /// Whether it is one of the crate's own that start other turns in its caller's name.
    pub needs_caller: bool,
    /// Whether a second run of a call gives the result of the first, with no effect of its own.
    pub joins_when_run_again: bool,
}

/// The terms of a tool whose result comes after it has returned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Long {
    pub deadline: Option<Duration>,
}

impl EffectRules {
    /// Whether there is a way to learn more of a call whose effect is unknown.
    pub(crate) fn can_tell(&self) -> bool {
        self.reconcile.is_some() || self.once_per.is_some()
    }
}

#[derive(Clone)]
pub(crate) enum Action {
    Host {
        handler: Callback<String>,
        timeout: Option<Duration>,
    },
    /// Letta runs it once it is approved.
    Builtin,
    AskUser,
    SubmitResult(ResultSchema),
}

#[derive(Clone)]
pub(crate) enum Rule {
    Always(Permission),
    Check(Callback<Permission>),
}

impl RegisteredTool {
    pub(crate) fn builtin(name: String, rule: Rule) -> Self {
        let idempotent = matches!(name.as_str(), "Glob" | "Grep" | "LS" | "Read" | "ViewImage");
        Self {
            name,
            description: String::new(),
            schema: None,
            action: Action::Builtin,
            rule,
            idempotent,
            effect: EffectRules::default(),
            revision: None,
        }
    }

    pub(crate) fn ask_user(limits: &Limits) -> Result<Self> {
        let schema = Schema::derived::<Question>(Question::schema(limits));
        let schema = schema.map_err(|why| invalid_tool(ASK_USER, &why))?;
        let description = "Ask the user a question and wait for the answer.";
        Ok(Self::own(ASK_USER, description, schema, Action::AskUser))
    }

    pub(crate) fn submit_result(result: ResultSchema) -> Self {
        let description =
            "Hand in the result of this turn. Call it once, when you have the result.";
        Self::own(SUBMIT_RESULT, description, result.schema.clone(), Action::SubmitResult(result))
    }

    fn own(name: &str, description: &str, schema: Schema, action: Action) -> Self {
        Self {
            name: name.to_owned(),
            description: description.to_owned(),
            schema: Some(schema),
            action,
            rule: Rule::Always(Permission::Allow),
            idempotent: true,
            effect: EffectRules::default(),
            revision: None,
        }
    }

    pub(crate) fn is_always_allowed(&self) -> bool {
        matches!(self.rule, Rule::Always(Permission::Allow))
            && !matches!(self.action, Action::AskUser)
    }

    pub(crate) fn timeout(&self, limits: &Limits) -> Duration {
        match self.action {
            Action::Host { timeout: Some(timeout), .. } => timeout,
            _ => limits.tool_timeout,
        }
    }

    /// What is wrong with the arguments that a person put in place of the model's.
    pub(crate) fn check_changed(
        &self,
        arguments: &Value,
        limits: ArgumentLimits,
    ) -> Result<(), String> {
        let Some(schema) = &self.schema else {
            return Err("those of a built-in tool can't be changed".to_owned());
        };
        if depth(arguments) > limits.depth || arguments.to_string().len() > limits.bytes {
            return Err("they are too large or too deeply nested".to_owned());
        }
        schema.check(arguments)
    }

    pub(crate) fn is_builtin(&self) -> bool {
        matches!(self.action, Action::Builtin)
    }
}

pub(crate) fn invalid_tool(name: &str, why: &str) -> Error {
    Error::new(ErrorKind::InvalidDefinition, format!("the tool {name:?} is invalid: {why}"))
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Toolset {
    tools: Arc<[Arc<RegisteredTool>]>,
    /// Changes when the registration does.
    digest: Arc<str>,
    /// Their tools join the others in [`current`](Self::current), and nowhere else.
    sources: Vec<Arc<dyn ToolSource>>,
    /// The subset that the sources' tools are limited to.
    only: Option<Vec<String>>,
    /// What a dream has in place of all these.
    of_dreams: Arc<[Arc<RegisteredTool>]>,
}

impl FromIterator<Arc<RegisteredTool>> for Toolset {
    fn from_iter<I: IntoIterator<Item = Arc<RegisteredTool>>>(tools: I) -> Self {
        let mut set = Self { tools: tools.into_iter().collect(), ..Self::default() };
        set.digest = crate::types::ids::json_hash(set.registration().into()).into();
        set
    }
}

impl Toolset {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<RegisteredTool>> {
        self.tools.iter()
    }

    /// Whether it has no tool, and no source that could bring one.
    pub(crate) fn is_empty(&self) -> bool {
        self.tools.is_empty() && self.sources.is_empty()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Arc<RegisteredTool>> {
        self.iter().find(|tool| tool.name == name)
    }

    pub(crate) fn with(&self, more: impl IntoIterator<Item = RegisteredTool>) -> Self {
        let tools = self.iter().cloned().chain(more.into_iter().map(Arc::new));
        Self { only: self.only.clone(), ..Self::from_iter(tools).with_sources(&self.sources) }
    }

    pub(crate) fn with_dream_tools(self, tools: Vec<RegisteredTool>) -> Self {
        Self { of_dreams: tools.into_iter().map(Arc::new).collect(), ..self }
    }

    pub(crate) fn for_dream(&self) -> Self {
        Self { of_dreams: Arc::clone(&self.of_dreams), ..self.of_dreams.iter().cloned().collect() }
    }

    /// The same set, after `change` has seen each tool.
    pub(crate) fn map(&self, change: impl Fn(&mut Arc<RegisteredTool>)) -> Self {
        let mut tools = self.tools.to_vec();
        tools.iter_mut().for_each(change);
        Self { tools: tools.into(), ..self.clone() }
    }

    pub(crate) fn with_sources(self, sources: &[Arc<dyn ToolSource>]) -> Self {
        Self { sources: sources.to_vec(), ..self }
    }

    /// Whether it has the tool, or one of its sources had.
    pub(crate) fn knows(&self, name: &str) -> bool {
        self.get(name).is_some() || self.sources.iter().any(|source| source.lists(name))
    }

    /// A fixed set, with the tools that the sources have now. None takes another tool's name.
    pub(crate) async fn current(&self) -> Self {
        if self.sources.is_empty() {
            return self.clone();
        }
        let mut tools = self.tools.to_vec();
        let offered = join_all(self.sources.iter().map(|source| source.tools())).await;
        for tool in offered.into_iter().flatten() {
            if tools.iter().any(|known| known.name == tool.name) {
                tracing::warn!(tool = tool.name, "a server's tool is left out: its name is taken");
            } else if self.only.as_ref().is_none_or(|only| only.contains(&tool.name)) {
                tools.push(tool);
            }
        }
        tools.into_iter().collect()
    }

    /// The named tools, and the crate's own hidden ones.
    pub(crate) fn only(&self, names: &[String]) -> Self {
        let kept =
            self.iter().filter(|tool| names.contains(&tool.name) || is_hidden_tool(&tool.name));
        Self {
            only: Some(names.to_vec()),
            ..Self::from_iter(kept.cloned()).with_sources(&self.sources)
        }
    }

    pub(crate) fn names(&self, filter: impl Fn(&RegisteredTool) -> bool) -> Vec<String> {
        self.iter().filter(|tool| filter(tool)).map(|tool| tool.name.clone()).collect()
    }

    pub(crate) fn digest(&self) -> &str {
        &self.digest
    }

    /// By tool, the keywords that its schema's `$ref`s point into, for those that have any.
    pub(crate) fn definitions(&self) -> BTreeMap<String, Map<String, Value>> {
        let of = |tool: &Arc<RegisteredTool>| {
            let definitions = tool.schema.as_ref()?.shown.definitions();
            (!definitions.is_empty()).then(|| (tool.name.clone(), definitions))
        };
        self.iter().filter_map(of).collect()
    }

    /// What Letta has to be told of the tools that aren't its own.
    pub(crate) fn registration(&self) -> Vec<Value> {
        let describe = |tool: &Arc<RegisteredTool>| {
            let shown = &tool.schema.as_ref()?.shown;
            let forms = shown.forms.as_ref().map(|forms| format!("\n\n{forms}"));
            let description = format!("{}{}", tool.description, forms.unwrap_or_default());
            Some(command::host_tool(&tool.name, &description, &shown.json, LETTA_TOOL_TIMEOUT))
        };
        self.iter().filter_map(describe).collect()
    }
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host { .. } => "Host",
            Self::Builtin => "Builtin",
            Self::AskUser => "AskUser",
            Self::SubmitResult(_) => "SubmitResult",
        })
    }
}

impl fmt::Debug for EffectRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EffectRules")
            .field("reconcile", &self.reconcile.is_some())
            .field("once_per", &self.once_per.is_some())
            .finish()
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Always(permission) => permission.fmt(f),
            Self::Check(_) => f.write_str("Check"),
        }
    }
}
