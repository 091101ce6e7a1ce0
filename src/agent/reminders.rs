//! The tools with which a model wakes itself later.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use crate::{
    definition::{
        request::{Content, TurnRequest},
        runtime_tools::{Named, Reminder},
    },
    store::state::{cause::Cause, waiting::Waiting},
    tool::{ToolContext, ToolError},
    types::{
        budget::Bounds,
        error::{Error, ErrorKind, Result},
        schedule::{Rule, Schedule},
        time::{self, until},
    },
    waiting::{Backlog, mailbox::LockedInbox, slot::SlotKind},
};

const MAX_NAME_BYTES: usize = 64;
const MAX_NOTE_CHARS: usize = 2_000;
const MINUTE: Duration = Duration::from_secs(60);
const MIN_INTERVAL: Duration = Duration::from_secs(60 * 60);
const MAX_AHEAD: Duration = Duration::from_secs(366 * 24 * 60 * 60);

pub(super) async fn set(
    backlog: Arc<Backlog>,
    reminder: Reminder,
    cx: ToolContext,
) -> Result<String, ToolError> {
    let caller = cx.caller()?;
    let (rule, name) = (reminder.rule().map_err(for_model)?, reminder.name.trim());
    let said = format!("Your reminder {name:?} is due: {}", reminder.note);
    let request = TurnRequest {
        cause: Cause::Reminder,
        key: None,
        context: cx.context().clone(),
        bounds: Bounds { is_in_doubt: false, ..caller.bounds.without_budget() },
        content: Content { is_event: true, ..Content::text(said) },
    };
    let waiting = Waiting::new(&caller.address, name, &request)?;
    let mut mailbox = LockedInbox::lock(&backlog, &caller.address.path()).await?;
    let next = mailbox.schedule(SlotKind::Reminder, rule, waiting, caller.limits.reminders).await;
    mailbox.release().await;
    Ok(format!("Set. It is next due at {}.", time::format(next.map_err(for_model)?)))
}

pub(super) async fn list(
    backlog: Arc<Backlog>,
    (): (),
    cx: ToolContext,
) -> Result<String, ToolError> {
    let caller = cx.caller()?;
    let (mailbox, mut all) =
        (LockedInbox::lock(&backlog, &caller.address.path()).await?, Vec::new());
    for slot in mailbox.slots.iter().filter(|slot| slot.kind == SlotKind::Reminder) {
        let (Waiting { key, recurrence, .. }, request) = mailbox.read(slot).await?;
        all.extend(recurrence.map(|it| {
            json!({"name": key, "says": request.content.joined_text(), "next": time::format(it.next), "rule": it.rule})
        }));
    }
    mailbox.release().await;
    Ok(Value::from(all).to_string())
}

pub(super) async fn cancel(
    backlog: Arc<Backlog>,
    Named { name }: Named,
    cx: ToolContext,
) -> Result<String, ToolError> {
    let caller = cx.caller()?;
    let mut mailbox = LockedInbox::lock(&backlog, &caller.address.path()).await?;
    // An erasure may have changed a name since its slot was made from it.
    let mut named = Vec::new();
    for slot in mailbox.slots.iter().filter(|slot| slot.kind == SlotKind::Reminder) {
        named.extend((mailbox.read(slot).await?.0.key == name.trim()).then(|| slot.clone()));
    }
    let was_set = mailbox.remove(|slot| named.contains(slot)).await?;
    mailbox.release().await;
    was_set
        .then(|| "Cancelled.".to_owned())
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
            (None, None, Some(line), Some(zone)) => {
                return at_most_hourly(Schedule::cron(&line, &zone)?.0);
            }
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
fn at_most_hourly(rule: Rule) -> Result<Rule> {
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
