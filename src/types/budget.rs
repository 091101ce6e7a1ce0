use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::{
    error::{Error, ErrorKind, Result},
    ids::{random_id, short_hash},
    schedule::{local, time_zone},
};

/// The folder of the budgets that have no name.
pub(crate) const UNNAMED: &str = "unnamed/";

/// A number of tokens that turns share. Clones draw on the same budget.
///
/// Once it is used up, turns fail with [`BudgetExhausted`](ErrorKind::BudgetExhausted) before their
/// next request to the model, so each that is running can overshoot it by one step. It counts
/// [`Usage::total_tokens`](crate::Usage::total_tokens), and a repeated key costs nothing.
///
/// ```
/// # use letta_agent::{Budget, Conversation, Input, Runtime};
/// # async fn example(runtime: Runtime, chat: Conversation) -> letta_agent::Result<()> {
/// let budget = Budget::monthly("customer-42", 100_000, "Europe/Paris")?;
/// chat.send(Input::text("Sum up the ticket.").budget(&budget)).await?.text().await?;
/// println!("{} tokens so far this month", runtime.spent(&budget).await?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Budget {
    pub(crate) counter: Arc<Counter>,
    /// A budget that this one is a part of.
    outer: Option<Arc<Self>>,
}

/// What this process knows of a budget's use.
#[derive(Debug)]
pub(crate) struct Counter {
    terms: Allowance,
    /// By turns that the store doesn't count.
    in_memory: AtomicU64,
    in_store: AtomicU64,
}

/// A budget whose use the store counts, as a request or a journal names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Allowance {
    /// Its record's path.
    pub id: String,
    pub limit: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    renewal: Option<Renewal>,
}

/// Each has a time zone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Renewal {
    Daily(String),
    Monthly(String),
}

impl Budget {
    /// A budget of this many tokens, for as long as the host keeps it or an
    /// [inbox](crate::Inbox) has inputs that draw on it.
    ///
    /// If a turn of [`Conversation::send`](crate::Conversation::send) resumes in another process,
    /// what was left becomes a token cap. Its follow-ups don't draw on it.
    pub fn tokens(limit: u64) -> Self {
        Self::new(Allowance { id: format!("{UNNAMED}{}", random_id()), limit, renewal: None })
    }

    /// A budget that lives in the store, across restarts and replicas. All budgets with this name
    /// count together, and each holds that count to its own limit. A [daily](Self::daily) and a
    /// [monthly](Self::monthly) one each have a count of their own. If the name is a tenant's key, the
    /// counts are [erased](crate::Runtime::erase_tenant) with that tenant.
    ///
    /// A turn's tokens are taken from it once, through any crash. So are those of the turn's
    /// compactions, tasks, follow-ups and reminders. The provider never reports a request that is cut
    /// off, by a crash, a cancel or the end of a trial, so that goes uncounted. So does a compaction that
    /// the host asks for, which is no turn's.
    pub fn named(name: impl AsRef<str>, limit: u64) -> Self {
        Self::renewing(name.as_ref(), limit, None)
    }

    /// A [named](Self::named) budget that is whole again at each midnight in an IANA time zone.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), for the zone.
    pub fn daily(name: impl AsRef<str>, limit: u64, zone: &str) -> Result<Self> {
        time_zone(zone.trim())?;
        Ok(Self::renewing(name.as_ref(), limit, Some(Renewal::Daily(zone.trim().to_owned()))))
    }

    /// Like [`daily`](Self::daily), but it is whole again on the first of each month.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), for the zone.
    pub fn monthly(name: impl AsRef<str>, limit: u64, zone: &str) -> Result<Self> {
        time_zone(zone.trim())?;
        Ok(Self::renewing(name.as_ref(), limit, Some(Renewal::Monthly(zone.trim().to_owned()))))
    }

    fn renewing(name: &str, limit: u64, renewal: Option<Renewal>) -> Self {
        let kind = match renewal {
            None => "named",
            Some(Renewal::Daily(_)) => "daily",
            Some(Renewal::Monthly(_)) => "monthly",
        };
        Self::new(Allowance { id: format!("{kind}/{}", short_hash(name)), limit, renewal })
    }

    /// The paths of the records of all the budgets with this name.
    pub(crate) fn ids_named(name: &str) -> [String; 3] {
        let renewals =
            [None, Some(Renewal::Daily(String::new())), Some(Renewal::Monthly(String::new()))];
        renewals.map(|renewal| Self::renewing(name, 0, renewal).counter.terms.id.clone())
    }

    fn new(terms: Allowance) -> Self {
        let (in_memory, in_store) = Default::default();
        Self { counter: Arc::new(Counter { terms, in_memory, in_store }), outer: None }
    }

    /// The tokens used, as far as turns in this process have told this value.
    /// [`Runtime::spent`](crate::Runtime::spent) brings it up to date with the store.
    pub fn spent(&self) -> u64 {
        self.counter.in_memory.load(Relaxed).saturating_add(self.counter.in_store.load(Relaxed))
    }

    /// The tokens left, by the same count.
    pub fn remaining(&self) -> u64 {
        let own = self.counter.terms.limit.saturating_sub(self.spent());
        self.outer.as_ref().map_or(own, |outer| own.min(outer.remaining()))
    }

    pub(crate) fn is_named(&self) -> bool {
        !self.counter.terms.id.starts_with(UNNAMED)
    }

    pub(crate) fn spend(&self, tokens: u64) {
        let add = |spent: u64| Some(spent.saturating_add(tokens));
        let _ = self.counter.in_memory.fetch_update(Relaxed, Relaxed, add);
        self.outer.iter().for_each(|outer| outer.spend(tokens));
    }

    /// Only the store can tell whether a named budget is used up.
    pub(crate) fn check(&self) -> Result<()> {
        self.outer.iter().try_for_each(|outer| outer.check())?;
        match self.is_named() || self.remaining() > 0 {
            true => Ok(()),
            false => Err(self.counter.terms.used_up()),
        }
    }
}

impl Counter {
    /// What is left for the turns that the store counts.
    pub(crate) fn allowance(&self) -> Allowance {
        let limit = self.terms.limit.saturating_sub(self.in_memory.load(Relaxed));
        Allowance { limit, ..self.terms.clone() }
    }

    pub(crate) fn note_stored(&self, spent: u64) {
        self.in_store.store(spent, Relaxed);
    }
}

impl Allowance {
    /// The day or month that `time` is in, as text that sorts. It is empty if the budget never renews.
    pub(crate) fn period(&self, time: SystemTime) -> Result<String> {
        let (zone, format) = match &self.renewal {
            None => return Ok(String::new()),
            Some(Renewal::Daily(zone)) => (zone, "%Y-%m-%d"),
            Some(Renewal::Monthly(zone)) => (zone, "%Y-%m"),
        };
        Ok(local(time, zone)?.strftime(format).to_string())
    }

    pub(crate) fn used_up(&self) -> Error {
        let next = match self.renewal {
            None => "give the turn another",
            Some(Renewal::Daily(_)) => "raise it, or wait for the next day",
            Some(Renewal::Monthly(_)) => "raise it, or wait for the next month",
        };
        let message = format!("the budget of {} tokens is used up; {next}", self.limit);
        Error::new(ErrorKind::BudgetExhausted, message)
    }
}

/// What a turn may do and cost. The turns that it causes inherit them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Bounds {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only_tools: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_steps: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    /// Within another agent's task: how many more levels of agents can work below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub levels_left: Option<u32>,
    /// The budgets whose use the store counts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowances: Vec<Allowance>,
    /// Whether the work was imported, so that the original may have made any of its calls already.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_in_doubt: bool,
    /// It lives in one process, so it is neither stored nor compared.
    #[serde(skip)]
    pub budget: Option<Budget>,
}

impl PartialEq for Bounds {
    fn eq(&self, other: &Self) -> bool {
        (&self.only_tools, self.max_steps, self.max_tokens, self.levels_left)
            == (&other.only_tools, other.max_steps, other.max_tokens, other.levels_left)
            && (&self.allowances, self.is_in_doubt) == (&other.allowances, other.is_in_doubt)
    }
}

impl Bounds {
    /// For storing a turn's own bounds: what is left of its budget becomes a token cap.
    pub(crate) fn with_budget_as_cap(&self) -> Self {
        Self { max_tokens: self.tokens_without_budget(0), ..self.without_budget() }
    }

    /// Adds a budget that the store counts. Of two with one count, the lower limit holds.
    pub(crate) fn draw_on(&mut self, allowance: Allowance) {
        match self.allowances.iter_mut().find(|known| known.id == allowance.id) {
            Some(known) => known.limit = known.limit.min(allowance.limit),
            None => self.allowances.push(allowance),
        }
    }

    /// Whether the store counts the budget: it has a name, or these bounds draw on it there already.
    pub(crate) fn has_stored_budget(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| {
            let id = budget.counter.allowance().id;
            budget.is_named() || self.allowances.iter().any(|allowance| allowance.id == id)
        })
    }

    /// Whether the turn's tokens are taken from this budget in memory.
    pub(crate) fn spends(&self, budget: &Budget) -> bool {
        std::iter::successors(self.budget.as_ref(), |inner| inner.outer.as_deref())
            .any(|own| Arc::ptr_eq(&own.counter, &budget.counter))
    }

    /// For a later turn that this one causes, which has no share in a budget that lives in memory.
    pub(crate) fn without_budget(&self) -> Self {
        Self { budget: None, ..self.clone() }
    }

    /// Makes what is left of the token cap a budget, on which other turns can then draw too.
    pub(crate) fn share(&mut self, used: u64) {
        if let Some(cap) = self.max_tokens {
            let outer = self.budget.take().map(Arc::new);
            self.budget = Some(Budget { outer, ..Budget::tokens(cap.saturating_sub(used)) });
        }
    }

    /// The token cap of a turn that has used `tokens` and has to go on without its budget.
    pub(crate) fn tokens_without_budget(&self, tokens: u64) -> Option<u64> {
        let allowed = self.budget.as_ref().map(|budget| budget.remaining().saturating_add(tokens));
        self.max_tokens.into_iter().chain(allowed).min()
    }

    /// Whether a turn that has used this much may take another step.
    pub(crate) fn check(&self, steps: u64, tokens: u64) -> Result<()> {
        let reached = |kind, cap, unit, option| {
            let message =
                format!("the turn reached its cap of {cap} {unit}; raise `Input::{option}`");
            Err(Error::new(kind, message))
        };
        match (self.max_steps, self.max_tokens) {
            (Some(cap), _) if steps >= cap => {
                reached(ErrorKind::StepLimit, cap, "steps", "max_steps")
            }
            (_, Some(cap)) if tokens >= cap => {
                reached(ErrorKind::TokenLimit, cap, "tokens", "max_tokens")
            }
            _ => self.budget.as_ref().map_or(Ok(()), Budget::check),
        }
    }
}

#[test]
fn a_period_ends_at_midnight_in_the_budgets_zone() {
    let period = |budget: &Budget, time| {
        budget.counter.allowance().period(super::time::parse(time).unwrap()).unwrap()
    };
    let daily = Budget::daily("a", 1, "Europe/Paris").unwrap();
    assert_eq!(period(&daily, "2026-07-31T21:59:59Z"), "2026-07-31");
    assert_eq!(period(&daily, "2026-07-31T22:00:00Z"), "2026-08-01");
    let monthly = Budget::monthly("a", 1, " america/new_york ").unwrap();
    assert_eq!(period(&monthly, "2027-01-01T04:59:59Z"), "2026-12");
    assert_eq!(period(&monthly, "2027-01-01T05:00:00Z"), "2027-01");
    assert_eq!(period(&Budget::named("a", 1), "2027-01-01T05:00:00Z"), "");
    assert_eq!(Budget::daily("a", 1, "Paris").unwrap_err().kind(), ErrorKind::InvalidInput);
}
