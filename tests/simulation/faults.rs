//! Which fault strikes, and when.
//!
//! Faults are timed by work and not by the clock: one strikes after a drawn amount of store calls,
//! frames and effects. So they land in the middle of things, and in the recovery from the last one.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use crate::machine::now;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fault {
    Kill,
    /// The replica stands still, for less than its leases last or for more.
    Freeze,
    /// The replica shuts down in good order, and another starts.
    Deploy,
    CutLink,
    KillLetta,
    /// The replica can't reach the store for a while.
    Outage,
    /// The store takes up to a minute and more over one call.
    Stall,
    /// The write fails, and says so.
    FailedWrite,
    /// The write gets no answer. It has landed, or lands later, or never does.
    DoubtedWrite,
    /// One of the models is down for a while, or both are.
    ModelDown,
    /// The hook before each turn fails for a while.
    HookDown,
}

impl Fault {
    pub const ALL: [Self; 11] = [
        Self::Kill,
        Self::Freeze,
        Self::Deploy,
        Self::CutLink,
        Self::KillLetta,
        Self::Outage,
        Self::Stall,
        Self::FailedWrite,
        Self::DoubtedWrite,
        Self::ModelDown,
        Self::HookDown,
    ];
    /// Those that use up none of a turn's attempts.
    pub const HARMLESS: [Self; 3] = [Self::Deploy, Self::ModelDown, Self::HookDown];

    fn can_strike(self, work: Work) -> bool {
        match self {
            Self::FailedWrite | Self::DoubtedWrite => matches!(work, Work::Write | Work::Release),
            Self::Stall => matches!(work, Work::Write | Work::Release | Work::Read),
            _ => true,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// A read of the store, or the grant of a lease.
    Read,
    Release,
    Write,
    /// A command to Letta, or its response.
    Request,
    /// A frame of a turn.
    Frame,
    /// The start of a tool, or its effect.
    Tool,
}

impl Work {
    /// By their numbers alone, most faults would fall where nothing is at stake.
    fn weight(self) -> u32 {
        match self {
            Self::Read | Self::Release | Self::Request => 1,
            Self::Frame => 8,
            Self::Write => 25,
            Self::Tool => 40,
        }
    }
}

pub struct Faults {
    rng: Rng,
    /// Each life has only some kinds, since a mix of all rarely has three of one kind in a row.
    menu: Vec<Fault>,
    longest_gap: u32,
    next: (u32, Fault),
    /// How many more may strike.
    pub budget: u32,
    /// When the last one struck.
    pub last: Duration,
    pub counts: BTreeMap<Fault, u64>,
}

impl Faults {
    pub fn draw(mut rng: Rng, kinds: &[Fault]) -> Self {
        let mut menu = kinds.to_vec();
        rng.shuffle(&mut menu);
        menu.truncate(rng.usize(1..=menu.len()));
        let longest_gap = [250, 500, 1_000][rng.usize(..3)];
        let next = (rng.u32(..longest_gap), menu[0]);
        Self {
            rng,
            menu,
            longest_gap,
            next,
            budget: 0,
            last: Duration::ZERO,
            counts: BTreeMap::new(),
        }
    }

    /// Counts one piece of work, and returns the fault that strikes there.
    pub fn strike(&mut self, work: Work) -> Option<Fault> {
        let (gap, fault) = self.next;
        self.next.0 = gap.saturating_sub(work.weight());
        if self.next.0 > 0 || self.budget == 0 || !fault.can_strike(work) {
            return None;
        }
        self.next = (self.rng.u32(..self.longest_gap), *self.rng.choice(&self.menu).unwrap());
        (self.budget, self.last) = (self.budget - 1, now());
        *self.counts.entry(fault).or_default() += 1;
        Some(fault)
    }
}
