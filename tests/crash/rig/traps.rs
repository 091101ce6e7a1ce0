//! Stops a process at a moment that a test is watching for.

use std::sync::{Arc, Mutex};

use futures::FutureExt;
use letta_agent::testing::Gate;
use serde::{Deserialize, Serialize};

/// A moment is a line of text. This is the first, after `skip` others, that has all the words.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Moment {
    words: Vec<String>,
    skip: usize,
}

pub fn moment(words: &[&str]) -> Moment {
    Moment { words: words.iter().map(ToString::to_string).collect(), skip: 0 }
}

impl Moment {
    pub fn skip(self, skip: usize) -> Self {
        Self { skip, ..self }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Traps(Arc<Mutex<Set>>);

#[derive(Debug, Default)]
struct Set {
    armed: Vec<(Moment, Gate)>,
    sprung: Vec<Gate>,
}

impl Traps {
    /// Sets a trap that springs once.
    pub fn set(&self, moment: Moment) -> Gate {
        let gate = Gate::new();
        self.0.lock().unwrap().armed.push((moment, gate.clone()));
        gate
    }

    /// Says whether a trap was set for this moment, and tells whoever set it.
    pub fn springs(&self, now: &str) -> bool {
        self.take(now).inspect(|gate| _ = gate.pass().now_or_never()).is_some()
    }

    /// Waits for [`Self::release`] if a trap was set for this moment.
    pub async fn pass(&self, now: &str) {
        if let Some(gate) = self.take(now) {
            gate.pass().await;
        }
    }

    /// Lets everything go on, and removes the traps that haven't sprung.
    pub fn release(&self) {
        std::mem::take(&mut *self.0.lock().unwrap()).sprung.iter().for_each(Gate::open);
    }

    fn take(&self, now: &str) -> Option<Gate> {
        let mut set = self.0.lock().unwrap();
        let index = set.armed.iter_mut().position(|(moment, _)| {
            moment.words.iter().all(|word| now.contains(word))
                && moment.skip.checked_sub(1).inspect(|left| moment.skip = *left).is_none()
        })?;
        let (_, gate) = set.armed.remove(index);
        set.sprung.push(gate.clone());
        Some(gate)
    }
}
