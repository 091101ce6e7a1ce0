//! Which fault strikes, and when.
//!
//! Faults are timed by work and not by the clock: one strikes after a drawn number of store calls,
//! frames and effects. So they land in the middle of things, and in the recovery from the last one.

use std::collections::BTreeMap;

use fastrand::Rng;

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
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::Kill,
        Self::Freeze,
        Self::Deploy,
        Self::CutLink,
        Self::KillLetta,
        Self::Outage,
        Self::Stall,
        Self::FailedWrite,
        Self::DoubtedWrite,
    ];

    fn can_strike(self, work: Work) -> bool {
        match self {
            Self::FailedWrite | Self::DoubtedWrite => work == Work::Write,
            Self::Stall => work != Work::Other,
            _ => true,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Read,
    Write,
    /// A frame, or a step of a tool.
    Other,
}

pub struct Faults {
    rng: Rng,
    /// Each life has only some kinds, since a mix of all rarely has three of one kind in a row.
    menu: Vec<Fault>,
    longest_gap: u32,
    next: (u32, Fault),
    /// How many more may strike.
    pub budget: u32,
    pub counts: BTreeMap<Fault, u64>,
}

impl Faults {
    pub fn draw(mut rng: Rng) -> Self {
        let mut menu = Fault::ALL.to_vec();
        rng.shuffle(&mut menu);
        menu.truncate(rng.usize(1..=menu.len()));
        let longest_gap = [30, 80, 200][rng.usize(..3)];
        let next = (rng.u32(..100), menu[0]);
        Self { rng, menu, longest_gap, next, budget: 0, counts: BTreeMap::new() }
    }

    /// Counts one piece of work, and returns the fault that strikes there.
    pub fn strike(&mut self, work: Work) -> Option<Fault> {
        let (gap, fault) = self.next;
        self.next.0 = gap.saturating_sub(1);
        if gap > 0 || self.budget == 0 || !fault.can_strike(work) {
            return None;
        }
        self.next = (self.rng.u32(..self.longest_gap), *self.rng.choice(&self.menu).unwrap());
        self.budget -= 1;
        *self.counts.entry(fault).or_default() += 1;
        Some(fault)
    }
}
