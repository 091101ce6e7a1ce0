//! The tools with which a model wakes itself later.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{caller::Caller, mailbox::Mailbox, slot::Sort};
use crate::{
    store::state::waiting::Waiting,
    tool::{Permission, Tool, ToolContext, ToolError},
    turn::{
        definition::AgentDefinitionBuilder,
        request::{Kind, Piece, TurnRequest},
    },
    types::{
        error::{Error, ErrorKind, Result},
        schedule::{Rule, Schedule},
        time::{self, until},
    },
};

const MAX_NAME_BYTES: usize = 64;
const MAX_NOTE_CHARS: usize = 2_000;
const MINUTE: Duration = Duration::from_secs(60);
const MIN_INTERVAL: Duration = Duration::from_secs(60 * 60);
const MAX_AHEAD: Duration = Duration::from_secs(366 * 24 * 60 * 60);

#[derive(Deserialize, JsonSchema)]
struct Reminder {
    /// A short name. It replaces a reminder of the same name.
    name: String,
    /// What you will be told when it is due
    note: String,
    /// Once, this many minutes from now
    in_minutes: Option<u32>,
    /// Or once, at a time with its offset, such as 2030-05-17T09:00:00+02:00
    at: Option<String>,
    /// Or again and again, by a cron line, at most hourly
    cron: Option<String>,
    /// The cron line's IANA zone, such as Europe/Paris
    time_zone: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Named {
    name: String,
}

impl AgentDefinitionBuilder {
    /// Adds the tools `set_reminder`, `list_reminders` and `cancel_reminder`, with which the model
    /// starts later turns in its conversation. They run on a host that
    /// [serves](crate::Runtime::serve) the definition.
    ///
    /// A reminder keeps the context, tool subset and caps of the turn that set it. It is due in a
    /// minute to a year, and recurs at most hourly. A conversation has
    /// [up to 20](crate::Limits::max_reminders).
    pub fn reminders(self) -> Self {
        let tools = [
            Tool::new("set_reminder", "Have yourself woken later in this conversation.", set),
            Tool::new("list_reminders", "List this conversation's reminders.", list),
            Tool::new("cancel_reminder", "Cancel a reminder.", cancel),
        ];
        tools.into_iter().fold(self, |builder, tool| {
            builder.tool(Tool { needs_caller: true, ..tool.idempotent() }, Permission::Allow)
        })
    }
}

async fn set(reminder: Reminder, cx: ToolContext) -> Result<String, ToolError> {
    let Caller { queue, bounds, limits, .. } = Caller::from_context(&cx)?;
    let (rule, name) = (reminder.rule().map_err(for_model)?, reminder.name.trim());
    let said = format!("Your reminder {name:?} is due: {}", reminder.note);
    let mut request =
        TurnRequest { kind: Kind::Reminder, pieces: vec![Piece::Text(said)], ..bounds };
    request.caps.budget = None;
    let waiting = Waiting::new(&queue.address, name, &request)?;
    let mut mailbox = Mailbox::lock(&queue.services, &queue.address.path()).await?;
    let next = mailbox.schedule(Sort::Reminder, rule, waiting, limits.reminders).await;
    mailbox.release().await;
    Ok(format!("Set. It is next due at {}.", time::format(next.map_err(for_model)?)))
}

async fn list((): (), cx: ToolContext) -> Result<Vec<Value>, ToolError> {
    let queue = Caller::from_context(&cx)?.queue;
    let (mailbox, mut all) =
        (Mailbox::lock(&queue.services, &queue.address.path()).await?, Vec::new());
    for slot in mailbox.slots.iter().filter(|slot| slot.sort == Sort::Reminder) {
        let (Waiting { key, recurrence, .. }, request) = mailbox.read(slot).await?;
        all.extend(recurrence.map(|it| {
            json!({"name": key, "says": request.text(), "next": time::format(it.next), "rule": it.rule})
        }));
    }
    mailbox.release().await;
    Ok(all)
}

async fn cancel(Named { name }: Named, cx: ToolContext) -> Result<&'static str, ToolError> {
    let queue = Caller::from_context(&cx)?.queue;
    let mut mailbox = Mailbox::lock(&queue.services, &queue.address.path()).await?;
    let was_set = mailbox.unschedule(Sort::Reminder, name.trim()).await?;
    mailbox.release().await;
    was_set
        .then_some("Cancelled.")
        .ok_or_else(|| ToolError::for_model("No reminder has that name."))
}

impl Reminder {
    fn rule(&self) -> Result<Rule> {
        let refuse = |why: &str| Err(Error::invalid_input(why));
        if !(1..=MAX_NAME_BYTES).contains(&self.name.trim().len()) {
            return refuse(&format!("The name must have 1 to {MAX_NAME_BYTES} bytes."));
        }
        if self.note.chars().count() > MAX_NOTE_CHARS {
            return refuse(&format!("The note can have up to {MAX_NOTE_CHARS} characters."));
        }
        // Some models fill in every field, with blanks and zeros for those that they don't mean.
        let given = |text: &Option<String>| text.clone().filter(|text| !text.trim().is_empty());
        let minutes = self.in_minutes.filter(|minutes| *minutes > 0);
        let at = match (minutes, given(&self.at), given(&self.cron), given(&self.time_zone)) {
            (Some(minutes), None, None, _) => Some(time::now() + MINUTE * minutes),
            (None, Some(at), None, _) => time::parse(at.trim()).filter(|at| until(*at) >= MINUTE),
            (None, None, Some(line), Some(zone)) => return seldom(Schedule::cron(&line, &zone)?.0),
            _ => return refuse("Give one of in_minutes, at, or cron with time_zone."),
        };
        match at.filter(|at| until(*at) <= MAX_AHEAD) {
            Some(at) => Ok(Rule::Once(at)),
            None => refuse(&format!(
                "The time must have its offset, and be a minute to a year ahead. It is now {}.",
                time::format(time::now())
            )),
        }
    }
}

/// A line that comes twice in one hour does so in every hour that it names, so a few times tell.
fn seldom(rule: Rule) -> Result<Rule> {
    let mut times = vec![time::now()];
    for _ in 0..4 {
        times.extend(times.last().map(|last| rule.next(*last)).transpose()?.flatten());
    }
    match times.iter().skip(1).is_sorted_by(|earlier, later| **earlier + MIN_INTERVAL <= **later) {
        true => Ok(rule),
        false => Err(Error::invalid_input("A reminder can recur at most hourly.")),
    }
}

fn for_model(error: Error) -> ToolError {
    match error.kind() {
        ErrorKind::InvalidInput => ToolError::for_model(error.to_string()),
        _ => error.into(),
    }
}
