//! Decides what the model is told in each input of a turn.

use std::{mem::replace, time::SystemTime};

use serde_json::Value;

use super::{Command, Delivery, Machine};
use crate::{
    definition::{
        notes::{self, Note},
        request::Content,
    },
    letta::protocol::seal::Seal,
    store::state::{
        cause::Cause,
        journal::{Mark, ResultSeen},
        records::ConversationRecord,
    },
    types::message::ToolCall,
};

/// What the driver found when it made the conversation ready for an input.
pub(crate) struct Prepared {
    pub record: ConversationRecord,
    /// Whether Letta has the turn's input from an earlier attempt.
    pub has_input: bool,
    /// The inputs that this one or an earlier one replaced, and that Letta doesn't have.
    pub replaced: Vec<Content>,
    /// The latest turns of a conversation that Letta had lost.
    pub recap: Option<Vec<String>>,
    /// The hits of a search with the input.
    pub recalled: Option<String>,
    /// What the gateway knows the conversation by.
    pub ticket: Option<String>,
    pub now: SystemTime,
}

impl Machine {
    /// The content of the message that Letta is sent. There is none if the model only has to be asked
    /// again, so that it gets the same request however long an outage lasts.
    pub(crate) fn compose(&mut self, what: &Delivery, prepared: &Prepared) -> Vec<Value> {
        let record = &prepared.record;
        // The gateway finds pictures and summarised inputs by the ticket in the last input.
        let has_same_ticket =
            replace(&mut self.attempts.ticket, prepared.ticket.clone()) == prepared.ticket;
        if let Some(in_notes) = self.attempts.intact.take()
            && has_same_ticket
            && prepared.has_input
        {
            self.carry_on_after_results(&in_notes);
            return Vec::new();
        }
        if *what != Delivery::Nudge {
            self.attempts.told = record.untold.iter().map(|call| call.key().to_owned()).collect();
            self.attempts.is_rebuilt |= record.restoring;
        }
        let notes = match what {
            Delivery::Nudge => vec![Note::ResultMissing],
            _ if prepared.has_input => self.notes_to_go_on(prepared.now),
            _ => self.notes_to_begin(prepared),
        };
        let mut content = notes::render(&notes);
        if let Some(ticket) = prepared.ticket.clone() {
            let seal = Seal {
                ticket,
                turn: self.plan.queued.id.to_string(),
                follows_failure: record.has_failed,
                calls: notes::endings(&notes),
                left_out: [record.left_out.clone(), self.left_out()].concat(),
                ..Seal::default()
            };
            seal.apply(&mut content);
        }
        content
    }

    /// The model gets these results as answers to its calls, as if nothing had happened. So a repeat
    /// is a new call, and doesn't get the recorded result.
    fn carry_on_after_results(&mut self, in_notes: &[String]) {
        for entry in &mut self.calls.all {
            let key = entry.call.key().to_owned();
            if !in_notes.contains(&key) && entry.repeatable_as.take().is_some() {
                self.commands.push_front(Command::Mark(Mark::Repeated { key }));
            }
        }
    }

    fn notes_to_begin<'a>(&'a self, prepared: &'a Prepared) -> Vec<Note<'a>> {
        let (cause, content) = (&self.plan.queued.cause, &self.plan.content);
        let mut notes = Vec::from_iter(self.is_guarded.then_some(Note::SentAt(prepared.now)));
        notes.extend(prepared.recap.iter().flatten().map(|part| Note::Recap(part)));
        notes.push(Note::Untold(&prepared.record.untold));
        if let Some(decided) = cause.decided() {
            let parked = &decided.parked.call;
            let ran = self.state().calls().find(|call| call.key() == parked.key());
            notes.push(Note::Decision(decided, ran.unwrap_or(parked)));
        }
        if self.state().steps > 0 {
            notes.push(Note::BegunBefore);
            notes.extend(self.calls_with(|_| true).map(Note::Call));
        }
        // History would take the user's own images for a tool's too, and hide them.
        if content.pieces.is_empty() {
            notes.push(self.unsent_images());
        }
        notes.extend(prepared.recalled.as_deref().map(Note::Recalled));
        let hook = self.state().hook.as_ref();
        notes.extend(hook.and_then(|hook| hook.note.as_deref()).map(Note::FromHost));
        notes.extend(content.result.as_ref().map(|_| Note::ResultWanted));
        if let Cause::Completion(call) = cause {
            notes.push(Note::Completion(call));
        }
        for content in prepared.replaced.iter().chain([content]) {
            match content.event() {
                Some(text) if *cause == Cause::Dream => notes.push(Note::Dream(text)),
                Some(text) => notes.push(Note::Event(text)),
                None => notes.extend(content.visible().map(Note::Said)),
            }
        }
        notes
    }

    fn notes_to_go_on(&self, now: SystemTime) -> Vec<Note<'_>> {
        // Letta syncs nothing, so it may have lost even the calls that the model has seen.
        let seen = self.calls_with(|seen| seen == ResultSeen::Yes).collect();
        let mut notes = vec![Note::Resumed(now), Note::MadeBefore(seen)];
        notes.extend(self.calls_with(|seen| seen != ResultSeen::Yes).map(Note::Call));
        notes.push(self.unsent_images());
        notes
    }

    /// The images of the calls that ran before the input, and so have no result in Letta.
    fn unsent_images(&self) -> Note<'_> {
        Note::ToolImages(self.calls.all.iter().flat_map(|call| &call.images).collect())
    }

    fn calls_with(&self, is_wanted: fn(ResultSeen) -> bool) -> impl Iterator<Item = &ToolCall> {
        let state = self.state();
        state.calls().filter(move |call| state.facts(call).is_some_and(|it| is_wanted(it.seen)))
    }
}
