//! Takes turns' tokens from the budgets that the store counts.
//!
//! A budget's record has what it has counted of each turn, for as long as that turn has a journal. So
//! a turn charges its total, as often as it likes, and only the difference is added.

use std::time::Duration;

use super::Services;
use crate::{
    store::state::{
        journal::Queued,
        keys::{BUDGETS, PENDING},
        records::{Charge, Spending},
    },
    types::{
        budget::{Allowance, Bounds, Budget, UNNAMED},
        error::{Error, Result},
        ids::AgentAddress,
        time,
    },
    util::boxed,
};

/// How long a turn that hasn't ended is taken to have its journal. That can go with its conversation.
const CHECK_AFTER: Duration = Duration::from_secs(60 * 60);

impl Services {
    /// The budget as it is stored. From now on, this runtime's turns keep its count up to date.
    pub(crate) fn allowance(&self, budget: &Budget) -> Allowance {
        let allowance = budget.counter.allowance();
        self.budgets.insert(&allowance.id, &budget.counter);
        allowance
    }

    /// Has the store count the budget in these bounds.
    pub(crate) fn store_budget(&self, bounds: &mut Bounds) {
        if let Some(budget) = bounds.budget.take() {
            bounds.draw_on(self.allowance(&budget));
        }
    }

    /// What the store has counted in the current period.
    pub(crate) async fn spent(&self, allowance: &Allowance) -> Result<u64> {
        let period = allowance.period(time::now())?;
        let spending = self.state.get(&BUDGETS.at(&allowance.id)).await?;
        Ok(spending.filter(|it| it.period >= period).map_or(0, |it| it.tokens))
    }

    /// The error of the first of them that is used up.
    pub(super) async fn used_up(&self, allowances: &[Allowance]) -> Result<Option<Error>> {
        for allowance in allowances {
            // Turns that the store doesn't count may have drawn on it since it was stored.
            let live =
                self.budgets.get(&allowance.id).filter(|_| allowance.id.starts_with(UNNAMED));
            let limit = live.map_or(allowance.limit, |counter| counter.allowance().limit);
            if self.spent(allowance).await? >= limit {
                return Ok(Some(allowance.used_up()));
            }
        }
        Ok(None)
    }

    /// Takes a deleted agent's turns out of the budgets' records. Their tokens stay spent.
    pub(crate) async fn drop_charges_of(&self, agent: &AgentAddress) -> Result<()> {
        let (state, below) = (&self.state, format!("{}/", agent.path()));
        let is_own = |charge: &Charge| charge.journal.starts_with(&below);
        for key in state.list(&BUDGETS.all()).await? {
            if state.get_unless_damaged(&key).await?.is_some_and(|it| it.turns.values().any(is_own))
            {
                let lease = state.lease(&format!("budget/{}", key.path()), "the budget").await?;
                if let Some(mut spending) = state.get(&key).await? {
                    spending.turns.retain(|_, charge| !is_own(charge));
                    lease.put(&key, &spending).await?;
                }
                lease.release().await;
            }
        }
        Ok(())
    }

    /// Deletes the counts of the budgets with this name.
    pub(crate) async fn erase_budgets(&self, name: &str) -> Result<()> {
        for id in Budget::ids_named(name) {
            if self.state.has(&BUDGETS.at(&id)).await? {
                let lease = self.state.lease(&format!("budget/{id}"), "the budget").await?;
                lease.delete(&BUDGETS.at(&id)).await?;
                lease.release().await;
            }
        }
        Ok(())
    }

    /// `tokens` are all that the turn has used. They have to be in its journal or its outcome.
    #[boxed]
    pub(super) async fn charge(
        &self,
        allowances: &[Allowance],
        queued: &Queued,
        tokens: u64,
        has_ended: bool,
    ) -> Result<()> {
        for allowance in allowances.iter().filter(|_| tokens > 0) {
            let (state, key) = (&self.state, BUDGETS.at(&allowance.id));
            let lease = state.lease(&format!("budget/{}", allowance.id), "the budget").await?;
            let (now, stored) = (time::now(), state.get(&key).await?);
            let (mut period, mut spent, mut turns) =
                stored.map(|it| (it.period, it.tokens, it.turns)).unwrap_or_default();
            // It only moves on, since another replica's clock may be ahead.
            let current = allowance.period(now)?;
            if current > period {
                (period, spent) = (current, 0);
            }
            let counted = match turns.remove(queued.id.as_str()) {
                Some(charge) => charge.tokens,
                None if state.has(&PENDING.at(&queued.journal_path())).await? => 0,
                // This replica was frozen, and another has charged and settled the turn meanwhile.
                None => {
                    lease.release().await;
                    continue;
                }
            };
            for (turn, charge) in std::mem::take(&mut turns) {
                if charge.check_at > now || state.has(&PENDING.at(&charge.journal)).await? {
                    turns.insert(turn, charge);
                }
            }
            let charge = Charge {
                tokens: tokens.max(counted),
                journal: queued.journal_path(),
                check_at: if has_ended { now } else { now + CHECK_AFTER },
            };
            turns.insert(queued.id.to_string(), charge);
            let tokens = spent.saturating_add(tokens.saturating_sub(counted));
            lease.put(&key, &Spending { period, tokens, turns, time: now }).await?;
            self.budgets.get(&allowance.id).inspect(|counter| counter.note_stored(tokens));
            lease.release().await;
        }
        Ok(())
    }
}
