//! What the users and the model will do in one life, all drawn from its seed.

use std::time::Duration;

use fastrand::Rng;
use letta_agent::Budget;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Its turns resume after a crash.
pub const DESK: &str = "desk";
/// Only its background turns do.
pub const KIOSK: &str = "kiosk";
/// The agent that the other two hand tasks to.
pub const RESEARCHER: &str = "researcher";

/// Users act during this span.
pub const DAY: Duration = Duration::from_secs(60);
/// Text that shows careless cutting, escaping or trimming.
const AWKWARD: &str = "naïve 😀 \"quoted\" back\\slash\n  indented";

/// The word of it that is erased in the end.
pub const ERASED: &str = "naïve";

/// A conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub agent: &'static str,
    pub tenant: &'static str,
    pub chat: &'static str,
}

impl Place {
    pub fn shares_agent_with(self, other: Self) -> bool {
        (self.agent, self.tenant) == (other.agent, other.tenant)
    }
}

pub const PLACES: [Place; 4] = [
    Place { agent: DESK, tenant: "ann", chat: "main" },
    Place { agent: DESK, tenant: "ann", chat: "side" },
    Place { agent: DESK, tenant: "bob", chat: "main" },
    Place { agent: KIOSK, tenant: "ann", chat: "main" },
];

/// The conversation that is erased in the middle of its work.
pub const DOOMED: Place = Place { agent: DESK, tenant: "eve", chat: "main" };

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Erasure {
    Conversation,
    Agent,
}

/// One input, with what the model makes of it.
#[derive(Debug)]
pub struct Job {
    pub number: usize,
    pub place: Place,
    pub way: Way,
    pub at: Duration,
    /// The numbers of the calls that the model makes in each step, before it answers.
    pub steps: Vec<Vec<usize>>,
    pub pace: Duration,
    /// The provider refuses the request for the answer.
    pub fails: bool,
    /// Two users offer it at once, under one key.
    pub is_doubled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Inbox,
    /// Through the inbox, to be due after this span.
    Later(Duration),
    /// The same, and withdrawn at about that time.
    Withdraw(Duration),
    /// Through the inbox, to be merged with its neighbours.
    Burst,
    /// Through the inbox, to cancel the turn that is running.
    Replace,
    Send,
    /// Sent, and cancelled after this span.
    Cancel(Duration),
    /// By another agent's call.
    Task,
}

#[derive(Debug)]
pub struct Call {
    pub job: usize,
    pub tool: Tool,
    pub arguments: Arguments,
    /// How long the tool works before its effect, and again after it.
    pub work: Duration,
    pub ending: Ending,
    /// After a cut, the model makes it once more unless it has the tool's own result.
    pub is_repeated: bool,
    /// What a person decides, if asked.
    pub verdict: Verdict,
    /// Whether that person parks the call first.
    pub is_deferred: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tool {
    /// Allowed, and with no way to find out what a cut-off call did.
    Pay,
    /// The same, but the model gives arguments that don't fit.
    PayWrongly,
    /// Once for each order, with a check.
    Refund,
    /// Asks for approval.
    Wire,
    /// Always parked.
    Ship,
    /// Completed after this span, which may be past its deadline.
    Export(Duration),
    /// Hands this job to the researcher.
    Research(usize),
    /// The crate's own `memory_write`.
    Remember,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Succeeds,
    /// With a clear error, and no effect.
    Fails,
    /// It has its effect, and then outlasts its timeout.
    Hangs,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Approve,
    /// Approve, for one cent more.
    Change,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Arguments {
    /// The call's number.
    pub call: usize,
    pub order: u32,
    pub cents: u32,
    /// A model may leave it out, so only the simulation notices if it is lost.
    #[serde(default)]
    pub memo: String,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub jobs: Vec<Job>,
    pub calls: Vec<Call>,
    /// When a conversation is rewound, and by how many turns.
    pub rewinds: Vec<(Duration, Place, usize)>,
    /// When the host writes a note into an agent's memory.
    pub notes: Vec<(Duration, Place)>,
    pub schedule: Option<Place>,
    /// How long after its inputs are accepted [`DOOMED`] is erased, and how.
    pub erasure: Option<(Duration, Erasure)>,
    /// Whether the model is behind a gateway, as far as the crate can tell.
    pub is_guarded: bool,
    /// How many of the replicas have someone at their prompts.
    pub renderers: usize,
    /// How many of them serve the definitions.
    pub servers: usize,
    /// Whether they hold on to the agents that they have opened.
    pub keeps_handles: bool,
    /// Whether a parked call is soon denied if nobody decides.
    pub parked_calls_expire: bool,
    /// Whether faults strike that use up attempts. If not, a turn is allowed only one more.
    pub has_crashes: bool,
    pub has_fallback: bool,
    /// Whether a hook gives each turn a note and its tenant's budget.
    pub has_hook: bool,
    pub lease_ttl: Duration,
    /// A call of the store takes fewer milliseconds than this.
    pub store_latency: u64,
}

pub fn millis(rng: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        // With fewer conversations, more turns meet in each.
        let mut places = PLACES.to_vec();
        rng.shuffle(&mut places);
        places.truncate(rng.usize(1..=PLACES.len()));
        let when = |rng: &mut Rng| millis(rng, 0..DAY.as_millis() as u64);
        let place = |rng: &mut Rng| *rng.choice(&places).unwrap();
        let mut plan = Self {
            rewinds: (0..rng.u8(..4)).map(|_| (when(rng), place(rng), rng.usize(1..4))).collect(),
            notes: (0..rng.u8(..3)).map(|_| (when(rng), place(rng))).collect(),
            schedule: rng.bool().then(|| place(rng)),
            is_guarded: rng.bool(),
            renderers: rng.usize(..=2),
            servers: [1, 2, 2][rng.usize(..3)],
            keeps_handles: rng.bool(),
            parked_calls_expire: rng.u8(..4) == 0,
            has_crashes: rng.u8(..6) > 0,
            has_fallback: rng.bool(),
            has_hook: rng.bool(),
            lease_ttl: Duration::from_secs([3, 3, 15][rng.usize(..3)]),
            store_latency: [3, 4, 60][rng.usize(..3)],
            ..Self::default()
        };
        let mut at = Duration::ZERO;
        for _ in 0..rng.u8(6..14) {
            at = if rng.u8(..3) == 0 {
                plan.jobs.last().map_or(at, |job| job.at)
            } else {
                when(rng)
            };
            let way = match rng.u8(..24) {
                0 => Way::Later(millis(rng, 0..20_000)),
                1 => Way::Withdraw(millis(rng, 0..3_000)),
                2 => Way::Burst,
                3 => Way::Replace,
                4..6 => Way::Cancel(millis(rng, 0..1_000)),
                6..15 => Way::Send,
                _ => Way::Inbox,
            };
            let place = place(rng);
            for _ in 0..if way == Way::Burst { 3 } else { 1 } {
                plan.add_job(rng, place, way, at);
                at += millis(rng, 0..1_500);
            }
        }
        if let Some(erasure) =
            [Some(Erasure::Conversation), Some(Erasure::Agent), None][rng.usize(..3)]
        {
            plan.erasure = Some((millis(rng, 0..3_000), erasure));
            let at = when(rng) / 4;
            (0..3).for_each(|_| _ = plan.add_job(rng, DOOMED, Way::Inbox, at));
        }
        plan
    }

    fn add_job(&mut self, rng: &mut Rng, place: Place, way: Way, at: Duration) -> usize {
        let (number, pace) = (self.jobs.len(), millis(rng, 2..200));
        let fails = !matches!(way, Way::Task | Way::Burst) && rng.u8(..20) == 0;
        let is_doubled = matches!(way, Way::Inbox | Way::Send) && rng.u8(..4) == 0;
        self.jobs.push(Job { number, place, way, at, steps: Vec::new(), pace, fails, is_doubled });
        for _ in 0..if way == Way::Burst { 0 } else { rng.u8(..3) } {
            let step = (0..rng.u8(1..3)).map(|_| self.add_call(rng, number)).collect();
            self.jobs[number].steps.push(step);
        }
        number
    }

    fn add_call(&mut self, rng: &mut Rng, job: usize) -> usize {
        let Job { place, way, at, .. } = self.jobs[job];
        let tool = match rng.u8(..if way == Way::Task { 7 } else { 17 }) {
            // Erasing frees the names of effects, and leaves tasks be.
            4..7 | 15.. if place == DOOMED => Tool::Pay,
            0..4 => Tool::Pay,
            4..7 => Tool::Refund,
            7 => Tool::PayWrongly,
            8..11 => Tool::Wire,
            11 => Tool::Ship,
            12..14 => Tool::Export(millis(rng, 0..30_000)),
            14 => Tool::Remember,
            _ => {
                let place = Place { agent: RESEARCHER, chat: "task:", ..place };
                Tool::Research(self.add_job(rng, place, Way::Task, at))
            }
        };
        let (call, order, cents) = (self.calls.len(), rng.u32(..4), rng.u32(1..1_000));
        let ending = match rng.u8(..12) {
            0 => Ending::Fails,
            1 => Ending::Hangs,
            _ => Ending::Succeeds,
        };
        self.calls.push(Call {
            job,
            tool,
            arguments: Arguments { call, order, cents, memo: AWKWARD.to_owned() },
            work: if rng.bool() { Duration::ZERO } else { millis(rng, 0..1_000) },
            ending,
            is_repeated: rng.bool()
                && ending != Ending::Fails
                && !matches!(tool, Tool::Research(_)),
            verdict: [Verdict::Approve, Verdict::Approve, Verdict::Change, Verdict::Deny]
                [rng.usize(..4)],
            is_deferred: rng.u8(..3) == 0,
        });
        call
    }

    /// Whether another input or an erasure may cancel the turns of this conversation.
    pub fn may_cancel(&self, place: Place) -> bool {
        let is_above = |job: &Job| {
            job.place == place || place.agent == RESEARCHER && job.place.tenant == place.tenant
        };
        place == DOOMED || self.jobs.iter().any(|job| job.way == Way::Replace && is_above(job))
    }

    /// The job whose input this text is, or begins as.
    pub fn job_in(&self, text: &str) -> Option<&Job> {
        self.jobs.get(text.strip_prefix("[job ")?.split_once(']')?.0.parse::<usize>().ok()?)
    }
}

impl Job {
    pub fn key(&self) -> String {
        format!("job-{}", self.number)
    }

    pub fn tag(&self) -> String {
        format!("[job {}]", self.number)
    }

    pub fn text(&self) -> String {
        format!("{} {AWKWARD}", self.tag())
    }

    /// Whether a caller holds its turn.
    pub fn is_held(&self) -> bool {
        matches!(self.way, Way::Send | Way::Cancel(_))
    }

    /// The model's last words, in the chunks that it streams.
    pub fn answer(&self) -> [String; 2] {
        [format!("Job {} ", self.number), "is done.".to_owned()]
    }
}

impl Call {
    pub fn name(&self) -> &'static str {
        match self.tool {
            Tool::Pay | Tool::PayWrongly => "pay",
            Tool::Refund => "refund",
            Tool::Wire => "wire",
            Tool::Ship => "ship",
            Tool::Export(_) => "export",
            Tool::Research(_) => "research",
            Tool::Remember => "memory_write",
        }
    }

    /// What the tool must get once a person has approved.
    pub fn approved_arguments(&self) -> Arguments {
        let cents = self.arguments.cents + u32::from(self.verdict == Verdict::Change);
        Arguments { cents, ..self.arguments.clone() }
    }
}

/// What every tool reports.
pub const PROGRESS: &str = "[progress]";
/// The text of a schedule's input.
pub const TICK: &str = "[tick]";

pub fn receipt(call: usize) -> String {
    format!("[receipt {call}]")
}

pub fn export_link(call: usize) -> String {
    format!("[link {call}]")
}

pub fn fact(call: usize) -> String {
    format!("[fact {call}]")
}

pub fn note(number: usize) -> String {
    format!("[note {number}]")
}

/// What the hook tells the model in the turn with this key.
pub fn briefing(key: &str) -> String {
    format!("[briefing {key}]")
}

pub fn budget(tenant: &str) -> Budget {
    Budget::monthly(tenant, u64::MAX, "UTC").unwrap()
}
