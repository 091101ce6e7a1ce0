//! A turn's state, with the part of it that its stored journal doesn't have yet.

use crate::{
    store::state::journal::{Entry, Mark, TurnState},
    types::event::Event,
};

#[derive(Debug)]
pub(super) struct Journal {
    pub state: TurnState,
    events: Vec<Event>,
    /// Each with the number of those events that came before it.
    marks: Vec<(usize, Mark)>,
}

impl Journal {
    pub(super) fn new(state: TurnState) -> Self {
        Self { state, events: Vec::new(), marks: Vec::new() }
    }

    pub(super) fn add(&mut self, event: &Event) {
        self.state.add(event);
        let follows_mark = self.marks.last().is_some_and(|(at, _)| *at == self.events.len());
        match (event, self.events.last_mut().filter(|_| !follows_mark)) {
            (Event::Reasoning { .. }, _) => {}
            (Event::Text { text: more }, Some(Event::Text { text })) => text.push_str(more),
            _ => self.events.push(event.clone()),
        }
    }

    pub(super) fn mark(&mut self, mark: Mark) {
        self.state.mark(&mark);
        self.marks.push((self.events.len(), mark));
    }

    pub(super) fn has_unwritten(&self) -> bool {
        !self.events.is_empty() || !self.marks.is_empty()
    }

    pub(super) fn take_entry(&mut self, starting: Option<String>) -> Option<Entry> {
        (self.has_unwritten() || starting.is_some()).then(|| Entry::Progress {
            events: std::mem::take(&mut self.events),
            starting,
            marks: std::mem::take(&mut self.marks),
        })
    }
}
