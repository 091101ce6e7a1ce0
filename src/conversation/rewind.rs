//! Takes a conversation back to before one of its turns.
//!
//! Letta's side is made ready first, as a copy that nothing names yet. One write of the record then
//! moves the key to that copy and says what else has to go. Whoever next claims the conversation
//! sees to that (`turn/rewound.rs`), so a crash leaves either no rewind or a whole one.

use std::{collections::HashSet, time::SystemTime};

use futures::{TryFutureExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::{Conversation, creation, identity, restore};
use crate::{
    copies::AgentCopy,
    definition::{input::Input, notes},
    letta::protocol::{note::ASK_USER, record::Body},
    store::{
        state::{
            keys::{DECIDED, INTENT_NAME, PARKED, PENDING},
            records::{ConversationRecord, Parked, Rewinding},
        },
        transcript::{Transcript, TranscriptTurn},
    },
    tool::parking,
    turn::{Exclusive, Mode, Turn, archived, long_calls, rewound::brief},
    types::{
        error::{Error, ErrorKind, Result},
        ids::TurnKey,
        memory::Reverted,
        message::{CallStatus, Status, ToolCall},
    },
};

/// The record is read before every turn, so it keeps only this many of the calls that were rewound.
const MAX_DROPPED_CALLS: usize = 50;

/// What a [rewind](Conversation::rewind) dropped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rewound {
    /// The keys of the dropped turns, oldest first. They stay used.
    pub turns: Vec<String>,
    /// Their calls that succeeded or whose effect is unknown. None of that is undone.
    pub effects: Vec<ToolCall>,
    /// The ids of their parked calls, which can no longer be decided.
    pub withdrawn: Vec<String>,
    /// Whether Letta no longer had the point, as after a compaction. The model then gets the
    /// earlier turns as a recap of the transcript, and history starts empty.
    pub rebuilt: bool,
    /// What became of their changes of memory, and of those of the dreams that rest on them.
    #[serde(default)]
    pub memory: Reverted,
}

/// Where the turns that are kept end in Letta.
enum Point {
    /// With this record.
    After(String),
    /// None of the dropped turns reached Letta.
    End,
    /// Nothing of Letta's can be kept.
    Start,
    /// A summary may tell of the dropped turns.
    Lost,
}

impl Conversation {
    /// Drops the turn with this key and all later ones, and keeps the conversation's key. The
    /// model, history and transcript all forget them. To send another in their place, use
    /// [`replace`](Self::replace).
    ///
    /// Their changes of memory are undone, except [those that a later change rests on](crate::Reverted::kept).
    ///
    /// **What their tools did is not undone.** The model is told of
    /// those calls, and a repeat of one needs approval unless its tool is
    /// [idempotent](crate::Tool::idempotent) or [`once_per`](crate::Tool::once_per). The dropped
    /// turns' keys still return their outcomes, so send the new message under a new key.
    ///
    /// ```
    /// # async fn example(chat: letta_agent::Conversation) -> letta_agent::Result<()> {
    /// for call in chat.rewind("ticket-981").await?.effects {
    ///     println!("{} has run all the same", call.name);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # What stays
    ///
    /// | Of the dropped turns | After the rewind |
    /// |---|---|
    /// | Calls that succeeded or are unknown | The next turn tells the model of the latest 50. |
    /// | Reminders, long calls and undelivered outcomes | They still come due, and are delivered. |
    /// | What the application told the model | It forgets an [event](crate::Input::event). It is told again of decisions, and of the results of the last ten long calls. |
    /// | Audit records and spent budgets | They are kept. |
    /// | Messages in Letta | A remote server keeps them, archived, until the agent is deleted. |
    ///
    /// If Letta's summary may tell of the dropped turns, the conversation is
    /// [rebuilt](Rewound::rebuilt) from the transcript. That lacks any turns that only Letta knew,
    /// as in an adopted conversation or with a scratch transcript.
    ///
    /// One write decides a rewind, so a crash leaves it either not begun or seen by every reader.
    /// The transcript tells which.
    ///
    /// # Errors
    ///
    /// - [`NotFound`](ErrorKind::NotFound), if the transcript has no such turn, as after a rewind
    ///   that dropped it, or if neither Letta nor the transcript has what came before it.
    /// - [`Busy`](ErrorKind::Busy), while a turn is queued, running or due.
    /// - [`Archived`](ErrorKind::Archived), or [`InvalidInput`](ErrorKind::InvalidInput) for the key.
    ///
    /// After a store's error the rewind may have begun. The conversation's next use finishes it.
    pub async fn rewind(&self, turn: impl AsRef<str>) -> Result<Rewound> {
        let key = TurnKey::new(turn.as_ref())?;
        // A failure is passed on as a value, so that the lease is released in good order.
        let rewind = |this: Self, owner| async move {
            Ok(async { this.prepare_rewind(&owner, &key).await?.await }.await)
        };
        self.exclusive(Mode::Idle, rewind).await?
    }

    /// [Rewinds](Self::rewind) to before a turn and [sends](Self::send) another in its place, as one step.
    /// Use it to edit a message or regenerate a reply.
    ///
    /// A crash leaves either the old turns or the new one. For that the new turn is recorded even if it
    /// never reaches the model, and its key is then used. If its key is used already, nothing is rewound.
    ///
    /// ```
    /// # use letta_agent::{Conversation, Input};
    /// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
    /// let edited = Input::text("Refund order B-42").key("ticket-981-edited");
    /// println!("{}", chat.replace("ticket-981", edited).await?.text().await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `rewind` and of `send`. Nothing has changed, unless the error names a
    /// [turn in doubt](Error::turn_in_doubt).
    pub async fn replace(&self, turn: impl AsRef<str>, input: impl Into<Input>) -> Result<Turn> {
        let key = TurnKey::new(turn.as_ref())?;
        let job = self.job(input.into().into_request(&self.inner.definition.0.limits)?);
        let own_key = job.request.key.clone();
        let is_known = async || match &own_key {
            Some(key) => self.turn(key).await.map(|turn| turn.is_some()),
            None => Ok(false),
        };
        if is_known().await? {
            return self.queue.submit(job).await;
        }
        // Before Letta is asked to fork in vain.
        job.request.tools(&job.tools)?;
        job.request.bounds.check(0, 0)?;
        let first = job.clone();
        let replace = |this: Self, owner: Exclusive| async move {
            let replace = async {
                let rewind = Box::pin(Box::pin(this.prepare_rewind(&owner, &key)).await?);
                Box::pin(owner.submit_with_rewind(first, rewind.map_ok(drop))).await
            };
            Ok(replace.await)
        };
        match self.exclusive(Mode::Idle, replace).await.and_then(|replaced| replaced) {
            // A copy of this request was first.
            Err(error)
                if matches!(error.kind(), ErrorKind::Busy | ErrorKind::NotFound)
                    && is_known().await? =>
            {
                self.queue.submit(job).await
            }
            replaced => replaced,
        }
    }

    /// The calls that had an effect, or may have, in turns that were rewound. The transcript no longer has
    /// them, so show them beside it: each comes with the number of its turns that were before the call.
    ///
    /// They are among the latest 50 that the model is told of, oldest first, and a long output is cut. A
    /// tool is taken for a look-up and left out if it is [idempotent](crate::Tool::idempotent), is always
    /// allowed and names no effect.
    ///
    /// ```
    /// # async fn example(chat: letta_agent::Conversation) -> letta_agent::Result<()> {
    /// for (turns_before, call) in chat.rewound_calls().await? {
    ///     println!("After {turns_before} turns, {} ran: {:?}", call.name, call.output);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn rewound_calls(&self) -> Result<Vec<(usize, ToolCall)>> {
        let ConversationRecord { dropped_calls, dropped_after, .. } = self.stored_record().await?;
        let placed = dropped_calls
            .into_iter()
            .filter_map(|call| Some((*dropped_after.get(call.key())?, call)));
        let is_look_up = |call: &ToolCall| {
            let tool = self.inner.tools.get(&call.name).filter(|_| call.own_key.is_none());
            tool.is_some_and(|tool| tool.idempotent && tool.is_always_allowed())
        };
        Ok(placed.filter(|(_, call)| !is_look_up(call)).collect())
    }

    /// The transcript, without the turns of a rewind that counts and has yet to finish.
    pub(super) async fn kept_transcript(&self) -> Result<Option<Transcript>> {
        // A transcript stays readable when its conversation's record is not.
        let record = self.stored_record().await.ok();
        let transcript = self.inner.transcript(&self.queue.address).read().await?;
        Ok(match record {
            Some(record) => record.without_rewound(transcript),
            None => transcript,
        })
    }

    /// Makes Letta's side ready, and returns the rewind itself. Nothing has changed until that is awaited.
    async fn prepare_rewind<'a>(
        &'a self,
        owner: &'a Exclusive,
        key: &TurnKey,
    ) -> Result<impl Future<Output = Result<Rewound>> + use<'a>> {
        let (inner, address) = (&self.inner, &self.queue.address);
        if owner.record().await?.archived {
            return Err(archived(address));
        }
        let mut kept = inner.transcript(address).read().await?.unwrap_or_default().turns;
        let first = kept.iter().rposition(|turn| turn.key.as_deref() == Some(key.as_str()));
        let dropped = kept.split_off(first.ok_or_else(|| no_such_turn(key))?);
        let turns: Vec<_> = dropped.iter().filter_map(|turn| turn.key.clone()).collect();
        let parked = self.parked_by(&turns).await?;
        let denied = self.denials_told_by(&turns).await?;

        let (agent, copies) = (inner.copy().await?, &inner.runtime.copies);
        restore::ensure_whole(&inner.runtime, &agent, owner).await?;
        self.settle_in_letta(owner, &agent).await?;
        let record = owner.record().await?;
        let has_completed = kept.iter().any(|turn| turn.status == Some(Status::Completed));
        let point = find_point(&agent, &record, &dropped, has_completed).await?;
        // Adopted history and that of an earlier run's scratch transcript are in Letta alone.
        let may_lack_history =
            record.adopted_from.is_some() || inner.runtime.services.transcripts.is_scratch();
        let copy = match &point {
            Point::After(last) => Some(
                creation::fork(inner, &agent, owner, address, &record.letta_id, Some(last)).await?,
            ),
            Point::End => None,
            Point::Lost if kept.is_empty() && may_lack_history => return Err(lost_point(key)),
            Point::Start | Point::Lost => {
                let made = copies.make_conversation(&agent, address, Vec::new()).await?;
                Some((made, copies.new_context(&agent, owner.lease(), address, Vec::new()).await?))
            }
        };
        let is_empty = matches!(point, Point::Start | Point::Lost);
        let rebuilt = is_empty && kept.iter().any(|turn| turn.status.is_some());

        let effects: Vec<_> = calls_of(&dropped)
            .filter(|call| matches!(call.status, CallStatus::Succeeded | CallStatus::Unknown))
            .filter(|call| call.name != ASK_USER)
            .cloned()
            .collect();
        // The outcomes of calls that stay, which only a dropped turn told the model of.
        let is_dropped = |call: &&ToolCall| turns.contains(&long_calls::follow_up_key(call));
        let completed = record.completed.iter().filter(is_dropped);
        let told =
            effects.iter().chain(&denied).chain(approved_but_not_run(&dropped)).chain(completed);
        let told: Vec<_> = told.cloned().collect();
        let own = parked.iter().filter(|parked| parked.joins.is_none());
        let withdrawn = own.map(|parked| parked.id.clone()).collect();
        let rewinding = Rewinding {
            first_turn: dropped.first().map(|turn| turn.id.clone()).unwrap_or_default(),
            turns: turns.clone(),
            parked: parked.into_iter().map(|parked| parked.id).collect(),
            since: dropped.first().and_then(TranscriptTurn::time).or(Some(record.created)),
        };
        Ok(async move {
            // The model heard of these in a turn that is now dropped.
            let incomplete = kept.iter().rposition(|turn| turn.status == Some(Status::Completed));
            let incomplete = kept.get(incomplete.map_or(0, |last| last + 1)..).unwrap_or_default();
            let commit = |record: &mut ConversationRecord| {
                // The first dropped turn told the model of the imported ones before it.
                let imported = kept.iter().rev().take_while(|turn| turn.key.is_none()).last();
                record.untold_from =
                    imported.map(|turn| turn.id.clone()).or(record.untold_from.take());
                if let Some((made, context)) = &copy {
                    record.move_to(made.id.clone(), made.created());
                    record.context = context.clone();
                    // The seals that left these out are dropped, and the inputs may be kept.
                    let unanswered = incomplete.iter().filter(|turn| turn.failed_unanswered());
                    record.left_out.extend(unanswered.map(|turn| turn.id.clone()));
                }
                if is_empty {
                    (record.restoring, record.has_history) = (rebuilt, has_completed);
                }
                let is_repeatable = |call: &&ToolCall| {
                    let tool = inner.tools.get(&call.name);
                    tool.is_some_and(|tool| tool.idempotent || tool.effect.once_per.is_some())
                };
                record.guard_repeats(effects.iter().filter(|call| !is_repeatable(call)));
                record.retell(calls_of(incomplete), &told);
                record.place_dropped(&effects, kept.len());
                record
                    .replaced
                    .retain(|input| kept.iter().any(|turn| turn.id == input.turn.as_str()));
                (record.rewinding, record.last_turn) =
                    (Some(rewinding), kept.last().map(|turn| turn.id.clone()));
                record.notes_read.clear();
                record.failed_turn = None;
            };
            owner.update_record(commit).await?;
            if copy.is_some() {
                creation::retire(inner, &agent, &record.letta_id, &owner.record().await?).await;
            }
            let memory = self.queue.finish_rewind(owner).await?;
            // Calls of other conversations may have joined one that is withdrawn.
            inner.wake();
            Ok(Rewound { turns, effects, withdrawn, rebuilt, memory })
        })
    }

    /// The calls that these turns parked. It is `Busy` if any turn has yet to run or go on: a
    /// decision stands once it is recorded, and so does a journal.
    async fn parked_by(&self, turns: &[String]) -> Result<Vec<Parked>> {
        let (state, address) = (self.inner.state(), &self.queue.address);
        let journals = state.list(&PENDING.of_conversation(address)).await?;
        let mut is_due = journals.iter().any(|key| key.name() != INTENT_NAME);
        let mut parked = state.get_undamaged(&PARKED.of_agent(&address.agent)).await?;
        parked.retain(|parked| parked.address == *address && turns.contains(&parked.origin.turn));
        for parked in &parked {
            is_due |= state.has(&DECIDED.named(&address.agent, &parked.id)).await?;
        }
        if is_due {
            let message = "a turn is about to run in the conversation; rewind once it has ended";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(parked)
    }

    /// The calls of kept turns whose denial only these turns told the model of.
    async fn denials_told_by(&self, turns: &[String]) -> Result<Vec<ToolCall>> {
        let mut denied = Vec::new();
        for id in turns.iter().filter_map(|key| parking::follows_up(key)) {
            let decided = self.inner.state().get(&DECIDED.named(&self.inner.address, id)).await?;
            if let Some(decided) = decided
                && !decided.approved
                && !turns.contains(&decided.parked.origin.turn)
            {
                denied.push(decided.denied_call());
            }
        }
        Ok(denied)
    }
}

impl ConversationRecord {
    pub(crate) fn without_rewound(&self, mut transcript: Option<Transcript>) -> Option<Transcript> {
        if let Some((Transcript { turns, .. }, rewinding)) =
            transcript.as_mut().zip(self.rewinding.as_ref())
        {
            turns.truncate(turns.iter().take_while(|turn| turn.id != rewinding.first_turn).count());
        }
        transcript
    }

    /// Whether a rewind that has yet to finish drops this parked call.
    pub(super) fn is_withdrawing(&self, id: &str) -> bool {
        self.rewinding.iter().flat_map(|rewinding| &rewinding.parked).any(|parked| parked == id)
    }

    /// Makes a repeat of these calls need approval, as that of an unknown effect does.
    fn guard_repeats<'a>(&mut self, calls: impl Iterator<Item = &'a ToolCall>) {
        for entry in calls.map(|call| call.guard_entry(call.own_key.is_some())) {
            if !self.unknown.contains(&entry) {
                self.unknown.push(entry);
            }
        }
    }

    /// Notes that `effects` came after the turns that are kept, as did any earlier ones that came later.
    fn place_dropped(&mut self, effects: &[ToolCall], kept: usize) {
        let own = effects.iter().filter(|call| !call.is_repeat);
        self.dropped_after.extend(own.map(|call| (call.key().to_owned(), kept)));
        self.dropped_after.retain(|key, before| {
            *before = kept.min(*before);
            self.dropped_calls.iter().any(|call| call.key() == key)
        });
    }

    /// Has the next turn tell the model of `kept` calls, and of all the effects that were rewound.
    /// Those of earlier rewinds are among them, since the turn that told of them may be dropped.
    fn retell<'a>(&mut self, kept: impl Iterator<Item = &'a ToolCall>, effects: &[ToolCall]) {
        for call in effects {
            self.dropped_calls.retain(|known| known.key() != call.key());
            self.dropped_calls.push(brief(call));
        }
        self.dropped_calls.drain(..self.dropped_calls.len().saturating_sub(MAX_DROPPED_CALLS));
        self.untold = kept.map(notes::abridge).collect();
        self.untold.drain(..self.untold.len().saturating_sub(MAX_DROPPED_CALLS));
        self.untold.extend(self.dropped_calls.iter().cloned());
    }
}

fn calls_of(turns: &[TranscriptTurn]) -> impl Iterator<Item = &ToolCall> {
    turns.iter().flat_map(|turn| &turn.messages).flat_map(|message| message.tool_calls())
}

/// The approved calls of these follow-up turns that had no effect.
fn approved_but_not_run(turns: &[TranscriptTurn]) -> impl Iterator<Item = &ToolCall> {
    let follow_ups =
        turns.iter().filter(|it| it.key.as_deref().and_then(parking::follows_up).is_some());
    let approved = follow_ups.filter_map(|turn| calls_of(std::slice::from_ref(turn)).next());
    approved.filter(|call| matches!(call.status, CallStatus::Failed | CallStatus::Refused))
}

/// Reads back from Letta's newest record until it is past the dropped turns.
async fn find_point(
    copy: &AgentCopy,
    record: &ConversationRecord,
    dropped: &[TranscriptTurn],
    has_completed: bool,
) -> Result<Point> {
    let ids: HashSet<_> = dropped.iter().map(|turn| turn.id.as_str()).collect();
    let began = dropped.iter().flat_map(|turn| &turn.messages).filter_map(|it| it.time).min();
    let is_before_them = |time: Option<SystemTime>| {
        time.zip(began).is_some_and(|(time, began)| time + identity::skew(&copy.connection) < began)
    };
    let history = identity::history_of(copy, record);
    let (mut records, mut point) = (history.stream(), Point::End);
    let mut has_met_first = false;
    while let Some(found) = records.try_next().await? {
        let turn = match &found.body {
            Body::User(user) => user.turn_id(),
            _ => None,
        };
        if turn.is_some_and(|id| ids.contains(id)) {
            point = Point::Start;
            has_met_first |= turn == dropped.first().map(|first| first.id.as_str());
            continue;
        }
        // Letta can't fork at a placeholder, and one for an input may stand for a dropped turn's.
        if found.is_placeholder() && matches!(point, Point::Start)
            || found.is_unknown_input() && !has_met_first
        {
            return Ok(Point::Lost);
        }
        if matches!(point, Point::Start) {
            point = Point::After(found.id().to_owned());
        }
        if matches!(found.body, Body::Summary(_)) {
            return Ok(if is_before_them(found.time()) { point } else { Point::Lost });
        }
        if turn.is_some() || found.is_unknown_input() {
            return Ok(point);
        }
    }
    // With no kept turn in Letta, the model knew those from a recap, which a dropped turn carried.
    Ok(if has_completed || record.restoring { Point::Start } else { point })
}

fn no_such_turn(key: &TurnKey) -> Error {
    let message = format!(
        "the conversation's transcript has no turn {:?}: it was never sent, or is rewound already",
        key.as_str()
    );
    Error::new(ErrorKind::NotFound, message)
}

fn lost_point(key: &TurnKey) -> Error {
    let message = format!(
        "Letta has compacted what came before the turn {:?}, and the transcript doesn't have it; \
         rewind to a later turn, or start a new conversation",
        key.as_str()
    );
    Error::new(ErrorKind::NotFound, message)
}
