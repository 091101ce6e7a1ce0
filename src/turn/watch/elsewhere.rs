//! Finds the starts and outcomes of other replicas' turns in the store, for a watched conversation.
//!
//! It only reads, and takes no lease, so the replica that runs a turn pays nothing for watchers.

use std::collections::{HashMap, HashSet};

use super::{Board, Hub, Source};
use crate::{
    store::state::{
        journal::{self, Queued},
        keys::{self, INTENT_NAME, PENDING, SETTLED},
        records::Settled,
    },
    turn::Services,
    types::{
        error::Result,
        ids::{TurnKey, short_hash},
        message::{Message, Role},
    },
    util::sync::lock,
};

#[derive(Default)]
pub(super) struct Elsewhere {
    /// The names of the outcomes at the last look. `None` before the first.
    settled: Option<HashSet<String>>,
}

/// What one look found.
struct Found {
    /// The names of all journals and outcomes.
    journals: HashSet<String>,
    outcomes: HashSet<String>,
    begun: Vec<Queued>,
    ended: Vec<(Settled, Message)>,
    rewinds: Option<u64>,
}

impl Elsewhere {
    pub(super) async fn look(&mut self, services: &Services, hub: &Hub) -> Result<()> {
        let (ended_before, rewinds_before) = {
            let board = lock(&hub.board);
            let Some(log) = &board.log else { return Ok(()) };
            (log.ended_here.clone().unwrap_or_default(), log.rewinds)
        };
        let found = self.read(services, hub, &ended_before).await?;
        hub.change(|board| {
            found.tell(board);
            let Some(log) = &mut board.log else { return };
            // Their outcomes were stored before this look began, so they are known from now on.
            log.ended_here.iter_mut().for_each(|all| all.retain(|key| !ended_before.contains(key)));
            // If this replica rewound meanwhile, the record that was read may be out of date.
            if log.rewinds == rewinds_before && log.rewinds != found.rewinds {
                log.note_rewinds(found.rewinds);
            }
        });
        self.settled = Some(found.outcomes);
        Ok(())
    }

    async fn read(
        &self,
        services: &Services,
        hub: &Hub,
        ended_here: &HashSet<String>,
    ) -> Result<Found> {
        let (state, address) = (&services.state, &hub.address);
        let active: HashSet<_> =
            lock(&hub.board).places.keys().map(|key| short_hash(key)).collect();
        // An outcome is stored before its journal goes, so in this order a turn is in some list.
        let journals = state.list(&PENDING.of_conversation(address)).await?;
        let mut begun = Vec::new();
        for key in &journals {
            if key.name() != INTENT_NAME && !active.contains(key.name()) {
                begun.extend(journal::read(state, key).await?.map(|(queued, _)| queued));
            }
        }
        begun.sort_by_key(|queued| queued.time);
        let outcomes = state.list(&SETTLED.of_conversation(address)).await?;
        let record = state.get(&keys::conversation(address)).await?;

        let mut settled = Vec::new();
        for key in &outcomes {
            // The first look takes a turn for unended while its transcript may still lack it.
            let is_new = match &self.settled {
                Some(known) => !known.contains(key.name()),
                None => journals.iter().any(|journal| journal.name() == key.name()),
            };
            if is_new {
                // The inputs of a burst each have a copy of its one outcome.
                let found = state.get(key).await?;
                settled.extend(found.filter(|it| short_hash(&it.outcome.key) == key.name()));
            }
        }
        settled.retain(|settled| !ended_here.contains(&settled.outcome.key));
        settled.sort_by_key(|settled| settled.time);
        // The watchers have yet to hear the start of a turn that ran between two looks. Its journal
        // has its input, and once that is gone its transcript does.
        let (mut inputs, mut needs_transcript) = (HashMap::new(), false);
        for Settled { outcome, .. } in &settled {
            let key = TurnKey::new(&outcome.key)?;
            if !active.contains(&key.file_name()) {
                match journal::read(state, &PENDING.of_turn(address, &key)).await? {
                    Some((queued, _)) => _ = inputs.insert(queued.id.to_string(), queued.message),
                    None => needs_transcript = true,
                }
            }
        }
        if let Some(record) = record.as_ref().filter(|_| needs_transcript) {
            let transcript = services.transcripts.of(address.path(), &record.letta_agent);
            for turn in transcript.read().await?.unwrap_or_default().turns {
                let said = turn.messages.into_iter().find(|message| message.role == Role::User);
                inputs.extend(said.map(|said| (turn.id, said)));
            }
        }
        let with_input = |settled: Settled| {
            let input = inputs.remove(settled.id.as_str());
            (settled, input.unwrap_or_else(|| Message::new(Role::User)))
        };
        let ended = settled.into_iter().map(with_input).collect();
        let outcomes: HashSet<_> = outcomes.iter().map(|key| key.name().to_owned()).collect();
        begun.retain(|queued| !outcomes.contains(&queued.key.file_name()));
        Ok(Found {
            journals: journals.iter().map(|key| key.name().to_owned()).collect(),
            outcomes,
            begun,
            ended,
            rewinds: record.map(|record| record.rewinds),
        })
    }
}

impl Found {
    fn tell(&self, board: &mut Board) {
        let is_own = |board: &Board, key: &str| {
            let ended_here = board.log.as_ref().and_then(|log| log.ended_here.as_ref());
            board.get(key).is_some_and(Source::is_here)
                || ended_here.is_some_and(|ended| ended.contains(key))
        };
        let start = |board: &mut Board, key: &str, input: &Message| {
            if board.get(key).is_none() {
                board.start(Source::Elsewhere { key: key.to_owned(), input: input.clone() });
            }
        };
        for (Settled { outcome, .. }, input) in &self.ended {
            if !is_own(board, &outcome.key) {
                start(board, &outcome.key, input);
                board.end(outcome);
            }
        }
        for queued in &self.begun {
            if !is_own(board, queued.key.as_str()) {
                start(board, queued.key.as_str(), &queued.message);
            }
        }
        // A turn that was never sent leaves no outcome behind.
        for key in board.keys_elsewhere() {
            if !self.journals.contains(&short_hash(&key)) {
                board.remove(&key);
                board.log.iter_mut().for_each(super::Log::cut);
            }
        }
    }
}
