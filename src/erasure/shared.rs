//! Blanks a text in what an agent's conversations share: its memory and its named effects.

use super::{blank::Blank, text::Pass};
use crate::{
    recall::remove_vectors,
    store::{
        memory::{Locked, Versions},
        state::{
            IdentityLease,
            keys::{self, EFFECTS},
            knowledge::Version,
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
    /// The versions that have the text, as they are without it.
    pub(super) async fn blank_versions(
        &mut self,
        locked: &Locked<'_>,
    ) -> Result<Vec<(u64, Version)>> {
        let mut blanked = Vec::new();
        for number in 1..=locked.index.version {
            let (mut version, eraser) = (locked.versions.get(number).await?, self.eraser.clone());
            blanked.extend(
                blocking(move || Ok(version.blank(&eraser).then_some((number, version)))).await?,
            );
        }
        self.report.versions += blanked.len();
        Ok(blanked)
    }

    /// Returns the agent's `erasure`, which is a new one if anything had the text. Any conversation may
    /// have been shown that, and so has to be gone through again.
    pub(super) async fn blank_shared(&mut self) -> Result<String> {
        let state = self.runtime.state();
        let lease = state.identity_lease(&self.agent.address).await?;
        let mut record = self.agent.record(state).await?;
        let (mut locked, path) = (
            Versions::of_agent(state, &self.agent.address).lock().await?,
            self.agent.address.path(),
        );
        let blanked = self.blank_versions(&locked).await?;
        if !blanked.is_empty() && !record.is_erasing {
            renew(&lease, &mut record, true).await?;
        }
        for (number, version) in blanked {
            locked.rewrite(number, &version).await?;
        }
        locked.release().await;
        if record.is_erasing {
            remove_vectors(state, &path).await?.release().await;
            self.runtime.services.index.forget(&path);
        }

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
