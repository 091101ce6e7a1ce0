//! Blanks a text in what an agent's conversations share: its memory and its named effects.

use super::{blank::Blank, text::Pass};
use crate::{
    store::{
        memory::Versions,
        state::{
            IdentityLease,
            keys::{self, EFFECTS},
            records::AgentRecord,
        },
    },
    tool::effect_name::EffectName,
    types::{
        error::{Error, Result},
        ids::random_id,
    },
    util::threads::blocking,
};

/// Makes every copy of the agent stale.
pub(super) async fn renew(
    lease: &IdentityLease,
    record: &mut AgentRecord,
    is_erasing: bool,
) -> Result<()> {
    (record.erasure, record.is_erasing) = (random_id(), is_erasing);
    lease.0.put(&keys::agent(&record.address), record).await
}

impl Pass<'_> {
    /// Returns the agent's `erasure`, which is a new one if anything had the text. Any conversation may
    /// have been shown that, and so has to be gone through again.
    pub(super) async fn blank_shared(&mut self) -> Result<String> {
        let state = self.runtime.state();
        let lease = state.identity_lease(&self.agent.address).await?;
        let mut record = self.agent.record(state).await?;
        let versions = Versions { state, agent: &self.agent.address };
        let rewriting = versions.rewriting_lease().await?;
        let mut has_index = true;
        for number in 1..=versions.index().await?.version {
            let (mut version, eraser) = (versions.get(number).await?, self.eraser.clone());
            let path = version.path.clone();
            let Some(version) =
                blocking(move || Ok(version.blank(&eraser).then_some(version))).await?
            else {
                continue;
            };
            if !record.is_erasing {
                renew(&lease, &mut record, true).await?;
            }
            // The index has the paths, and is made again by a later change.
            if version.path != path && std::mem::take(&mut has_index) {
                rewriting.delete(&versions.index_key()).await?;
            }
            rewriting.put(&versions.key(number), &version).await?;
            self.report.versions += 1;
        }
        rewriting.release().await;
        let mut busy = None;
        for key in state.list(&EFFECTS.of_agent(&self.agent.address)).await? {
            if !self.go_past(key.as_str(), state.get(&key).await)?.blank(&self.eraser) {
                continue;
            }
            // Its call holds the name for as long as it runs.
            let Some(held) =
                EffectName::at(&self.agent.address, &key).hold(state, Default::default()).await?
            else {
                busy = Some(Error::busy("an effect's name", "a call that is running"));
                continue;
            };
            if !record.is_erasing {
                renew(&lease, &mut record, true).await?;
            }
            if let Some(mut effect) = state.get(&key).await?
                && effect.blank(&self.eraser)
            {
                held.store(&effect).await?;
                self.report.effects += 1;
            }
            held.lease.release().await;
        }
        if record.is_erasing {
            renew(&lease, &mut record, false).await?;
        }
        lease.release().await;
        self.busy = self.busy.take().or(busy);
        Ok(record.erasure)
    }
}
