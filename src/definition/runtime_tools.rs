//! The crate's own tools that start other turns. A definition only declares them; they get their
//! handlers when an agent is opened in a runtime.

use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};

use super::{AgentDefinition, AgentDefinitionBuilder, tool::Tool};
use crate::{tool::Permission, types::limits::MAX_TOOL_TIMEOUT};

#[derive(Clone, Debug)]
pub(crate) enum RuntimeTool {
    Agent(AgentDefinition),
    SetReminder,
    ListReminders,
    CancelReminder,
}

impl RuntimeTool {
    fn declare<A: DeserializeOwned + JsonSchema>(
        self,
        name: impl Into<String>,
        description: impl Into<String>,
    ) -> Tool {
        let unbound = |_: A, _| async { Err::<(), _>("this tool needs a runtime".into()) };
        Tool { runtime_tool: Some(self), ..Tool::new(name, description, unbound) }
    }
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Task {
    /// What to do, with all that it needs to know. It can't see this conversation.
    pub task: String,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Reminder {
    /// A short name. It replaces a reminder of the same name.
    pub name: String,
    /// What you will be told when it is due
    pub note: String,
    /// Once, this many minutes from now
    pub in_minutes: Option<u32>,
    /// Or once, at a time with its offset, such as 2030-05-17T09:00:00+02:00
    pub at: Option<String>,
    /// Or again and again, by a cron line, at most hourly
    pub cron: Option<String>,
    /// The cron line's IANA zone, such as Europe/Paris
    pub time_zone: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Named {
    pub name: String,
}

impl Tool {
    /// A tool that hands a task to another agent, and returns its answer.
    ///
    /// The task runs for the caller's tenant, with its context, in a new conversation. It draws on
    /// the caller's budget and token cap, and takes no place among the turns in flight. It is
    /// cancelled with the caller's turn, or after the tool's [timeout](Self::timeout) of 299 s. A
    /// turn that resumes after a crash gets the answer of the same task.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Permission, Tool};
    /// # fn example(researcher: AgentDefinition) {
    /// let research = Tool::agent("research", "Have a question looked into", researcher);
    /// let lead = AgentDefinition::builder("lead").tool(research, Permission::Allow);
    /// # }
    /// ```
    ///
    /// # Corner cases
    ///
    /// - The task's conversation has a key that begins with `task:`, and stays until it is
    ///   forgotten or its agent is deleted. Its answer goes to its caller, and not to the outbox. The
    ///   follow-up of a call that it parked has no caller, and does go there.
    /// - The task has the caller's step cap. [`Outcome::usage`](crate::Outcome::usage) is each
    ///   turn's own.
    /// - The timeout includes any wait for a person. The task of a
    ///   [background turn](crate::guide::background) also waits out an outage, and then only its own
    ///   limits apply.
    /// - Past the [depth limit](crate::Limits::max_agent_depth), the model is told to do the task
    ///   itself.
    /// - If the task fails, so does the call. It is unknown if the task may have had an effect.
    /// - After a crash, the task of a background turn goes on, and any other only if its own
    ///   definition resumes. It then has a token cap of its own, and no longer uses up the caller's.
    ///   If another replica has taken it over, a cancel can't reach it. If its caller gives up, it
    ///   ends as interrupted too.
    pub fn agent(
        name: impl Into<String>,
        description: impl Into<String>,
        definition: AgentDefinition,
    ) -> Self {
        RuntimeTool::Agent(definition).declare::<Task>(name, description).timeout(MAX_TOOL_TIMEOUT)
    }
}

impl AgentDefinitionBuilder {
    /// Adds the tools `set_reminder`, `list_reminders` and `cancel_reminder`, with which the model
    /// starts later turns in its conversation. They run on a host that
    /// [serves](crate::Runtime::serve) the definition.
    ///
    /// A reminder keeps the context, tool subset and caps of the turn that set it. It is due in a
    /// minute to a year, and recurs at most hourly. A conversation has
    /// [up to 20](crate::Limits::max_reminders).
    ///
    /// Its text has up to 2,000 characters, and comes back as an [event](crate::Input::event). The
    /// model sees only its own reminders in that conversation, and none of the host's schedules.
    pub fn reminders(self) -> Self {
        let tools = [
            RuntimeTool::SetReminder.declare::<Reminder>(
                "set_reminder",
                "Have yourself woken later in this conversation.",
            ),
            RuntimeTool::ListReminders
                .declare::<()>("list_reminders", "List this conversation's reminders."),
            RuntimeTool::CancelReminder.declare::<Named>("cancel_reminder", "Cancel a reminder."),
        ];
        tools
            .into_iter()
            .fold(self, |builder, tool| builder.tool(tool.idempotent(), Permission::Allow))
    }
}
