//! The cap on the conversations that a lane gets ready at once.
//!
//! A conversation has a seat from when its alarm is answered until its turn has a slot, or its
//! deliveries are made. One that gets none keeps its alarm, for a later poll or another replica.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use crate::util::sync::lock;

/// As many seats again are kept for the agents that have none, so that no tenant shuts the others out.
pub(crate) const SEATS: usize = 512;

#[derive(Debug, Default)]
pub(crate) struct Room(Mutex<Taken>);

#[derive(Debug, Default)]
struct Taken {
    all: usize,
    by_agent: HashMap<String, usize>,
}

/// Dropping it frees it.
#[derive(Debug)]
pub(crate) struct Seat {
    room: Arc<Room>,
    agent: String,
}

impl Room {
    /// `agent` is the agent's path.
    pub(crate) fn enter(self: &Arc<Self>, agent: &str) -> Option<Seat> {
        let mut taken = lock(&self.0);
        let limit = if taken.by_agent.contains_key(agent) { SEATS } else { 2 * SEATS };
        (taken.all < limit).then(|| {
            taken.all += 1;
            *taken.by_agent.entry(agent.to_owned()).or_default() += 1;
            Seat { room: Arc::clone(self), agent: agent.to_owned() }
        })
    }

    pub(crate) fn is_full(&self) -> bool {
        lock(&self.0).all >= 2 * SEATS
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = lock(&self.room.0);
        taken.all -= 1;
        match taken.by_agent.get_mut(&self.agent) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(taken.by_agent.remove(&self.agent)),
        }
    }
}

#[test]
fn one_agent_never_takes_the_last_seat() {
    let room = Arc::new(Room::default());
    let mut seats = Vec::from_iter(std::iter::from_fn(|| room.enter("busy")));
    assert_eq!(seats.len(), SEATS);
    seats.extend((0..).map_while(|other| room.enter(&other.to_string())));
    assert!(seats.len() == 2 * SEATS && room.is_full());
    seats.pop();
    assert!(room.enter("busy").is_none() && room.enter("quiet").is_some());
    seats.clear();
    assert!(lock(&room.0).by_agent.is_empty());
}
