//! How a parked call waits for its follow-up turn.
//!
//! Like a long call, it has an alarm at its deadline, and gets one that is due at once when its
//! answer comes. Each is stored before the record that calls for it, and removed after it, under the
//! conversation's lease. A call that has joined another is always due, since the other's decision
//! is written under a different lease.

use super::{Backlog, alarm::Alarm};
use crate::{
    store::state::{LeaseGuard, State, keys::PARKED, records::Parked},
    tool::parking,
    types::{error::Result, ids::AgentAddress, time::to_micros},
    util::boxed,
};

/// The alarm of a call that is decided, or has joined another.
pub(crate) fn at_once(parked: &Parked) -> Alarm {
    Alarm { name: parked.id.clone(), ..Alarm::of_journals(&parked.address.path()) }
}

/// The alarm of a call that is not decided, if it needs one.
pub(crate) fn undecided(parked: &Parked) -> Option<Alarm> {
    let time = if parked.joins.is_some() { 0 } else { to_micros(parked.expires?) };
    Some(Alarm { time, ..at_once(parked) })
}

/// The call that an alarm is for, if that is still parked.
pub(crate) async fn parked_call(state: &State, alarm: &Alarm) -> Result<Option<Parked>> {
    let Some((slot, _)) = alarm.name.split_once('-') else { return Ok(None) };
    let parked = state.get(&PARKED.at(&format!("{}/{slot}", alarm.agent()))).await?;
    Ok(parked.filter(|parked| parked.id == alarm.name))
}

impl Backlog {
    pub(crate) async fn park(&self, lease: &LeaseGuard, parked: &Parked) -> Result<()> {
        let alarm = undecided(parked);
        if let Some(alarm) = &alarm {
            self.store_alarm(lease, alarm).await?;
        }
        let stored = lease.put(&parking::key(&parked.address.agent, &parked.id), parked).await;
        // A write that failed may still have landed.
        alarm.into_iter().for_each(|alarm| self.ring(alarm));
        stored
    }

    /// Deletes a parked call, so that an identical one can be parked again. Unless the call is being
    /// dropped, its follow-up must have been sent or have an outcome.
    #[boxed]
    pub(crate) async fn unpark(
        &self,
        lease: &LeaseGuard,
        agent: &AgentAddress,
        id: &str,
    ) -> Result<()> {
        let key = parking::key(agent, id);
        let parked = self.state.get_unless_damaged(&key).await?;
        let Some(parked) = parked.filter(|parked| parked.id == id) else { return Ok(()) };
        lease.delete(&key).await?;
        for alarm in undecided(&parked).into_iter().chain([at_once(&parked)]) {
            self.clear_alarm(lease, &alarm).await?;
        }
        Ok(())
    }
}
