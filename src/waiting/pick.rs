//! Chooses what an inbox runs next.

use std::time::{Duration, SystemTime};

use super::{
    mailbox::LockedInbox,
    slot::{Slot, SlotKind},
};
use crate::{
    definition::request::TurnRequest,
    store::state::{
        cause::Cause,
        waiting::{Recurrence, Taken, Waiting},
    },
    types::{
        error::Result,
        ids::{TurnKey, short_hash},
        limits::Limits,
        time::{self, from_micros, until},
    },
};

const MAX_BURST: usize = 50;
/// The first input of a burst waits at most this many quiet periods, so that someone who keeps
/// writing still gets an answer.
const MAX_QUIET_PERIODS: u32 = 10;

pub(crate) enum Next {
    Turn(Box<Pick>),
    /// Nothing is due before this time, if ever.
    Wait(Option<SystemTime>),
}

pub(crate) struct Pick {
    pub taken: Taken,
    pub request: TurnRequest,
}

impl LockedInbox {
    pub(crate) async fn next(&self, limits: &Limits) -> Result<Next> {
        let now = time::now();
        let due: Vec<_> = self.slots.iter().filter(|slot| slot.is_due(now)).collect();
        let schedule = self.first_schedule().await?;
        let schedule_time = schedule.as_ref().map(|(_, recurrence)| recurrence.next);
        let goes_first = |time: SystemTime| {
            time <= now && due.first().is_none_or(|first| time < from_micros(first.time))
        };
        let mut next = match (schedule, due.split_first()) {
            (Some((slot, recurrence)), _) if goes_first(recurrence.next) => {
                self.occurrence(slot, recurrence.rule.latest(recurrence.next, now)?).await?
            }
            (_, Some((first, rest))) => self.burst(first, rest, limits).await?,
            (_, None) => Next::Wait(
                self.slots.iter().find_map(Slot::due).into_iter().chain(schedule_time).min(),
            ),
        };
        if let Next::Turn(pick) = &mut next {
            pick.taken.last_due = due.last().map(ToString::to_string).unwrap_or_default();
        }
        Ok(next)
    }

    async fn first_schedule(&self) -> Result<Option<(&Slot, Recurrence)>> {
        let mut all = Vec::new();
        for slot in self.slots.iter().filter(|slot| slot.recurs()) {
            all.extend(self.read(slot).await?.0.recurrence.map(|recurrence| (slot, recurrence)));
        }
        Ok(all.into_iter().min_by_key(|(_, recurrence)| recurrence.next))
    }

    async fn occurrence(&self, slot: &Slot, time: SystemTime) -> Result<Next> {
        let (waiting, mut request) = self.read(slot).await?;
        let kind;
        (kind, request.cause) = match slot.kind {
            SlotKind::Reminder => ("reminder", Cause::Reminder),
            _ => ("schedule", Cause::Schedule),
        };
        let key = format!("{kind}:{}:{}", waiting.key, time::format(time));
        pick(waiting, &key, request, &[slot], Some(time))
    }

    /// The first input, with those after it that it merges with.
    async fn burst(&self, first: &Slot, rest: &[&Slot], limits: &Limits) -> Result<Next> {
        let (head, mut request) = self.read(first).await?;
        let (mut slots, mut keys) = (vec![first], vec![head.key.clone()]);
        if let Some(mut quiet) = head.quiet {
            let merge_key = request.merge_key()?;
            for slot in rest.iter().take(MAX_BURST - 1) {
                let (more, other) = self.read(slot).await?;
                let merged = request.merged_with(&other);
                let fits = other.merge_key()? == merge_key && merged.validate(limits).is_ok();
                let Some(period) = more.quiet.filter(|_| fits) else { break };
                (request, quiet) = (merged, period);
                slots.push(slot);
                keys.push(more.key);
            }
            let can_grow = slots.len() > rest.len() && slots.len() < MAX_BURST;
            if let Some(end) = quiet_period_end(&slots, quiet).filter(|_| can_grow) {
                return Ok(Next::Wait(Some(end)));
            }
        }
        let mut key = head.key.clone();
        if keys.len() > 1 {
            key = format!("burst:{}", short_hash(&format!("{keys:?}")));
            request.cause = Cause::Inbox { merged: keys };
        }
        pick(head, &key, request, &slots, None)
    }
}

/// When the quiet period after a burst is over, unless it is already.
fn quiet_period_end(burst: &[&Slot], quiet: Duration) -> Option<SystemTime> {
    let (first, last) = (from_micros(burst.first()?.time), from_micros(burst.last()?.time));
    let end = (last + quiet).min(first + quiet * MAX_QUIET_PERIODS);
    // A far longer wait means that the clock was set back.
    Some(end).filter(|end| !until(*end).is_zero() && until(*end) <= quiet * MAX_QUIET_PERIODS)
}

fn pick(
    Waiting { address, .. }: Waiting,
    key: &str,
    request: TurnRequest,
    slots: &[&Slot],
    occurrence: Option<SystemTime>,
) -> Result<Next> {
    let (turn, slots) = (TurnKey::new(key)?, slots.iter().map(ToString::to_string).collect());
    let taken = Taken { address, turn, slots, last_due: String::new(), occurrence, refusal: None };
    let request = TurnRequest { key: Some(key.to_owned()), ..request };
    Ok(Next::Turn(Box::new(Pick { taken, request })))
}

impl TurnRequest {
    /// All that two requests must share to be merged.
    fn merge_key(&self) -> Result<String> {
        let mut merge_key = Self { key: None, ..self.clone() };
        merge_key.content.pieces.clear();
        (merge_key.bounds.max_steps, merge_key.bounds.max_tokens) = (None, None);
        merge_key.bounds.allowances.clear();
        merge_key.to_stored()
    }

    fn merged_with(&self, other: &Self) -> Self {
        let (mut merged, own, others) = (self.clone(), &self.bounds, &other.bounds);
        merged.content.pieces.extend(other.content.pieces.iter().cloned());
        merged.bounds.max_steps = own.max_steps.into_iter().chain(others.max_steps).min();
        merged.bounds.max_tokens = own.max_tokens.into_iter().chain(others.max_tokens).min();
        others.allowances.iter().for_each(|it| merged.bounds.draw_on(it.clone()));
        merged
    }
}
