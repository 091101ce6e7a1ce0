//! What the machines of one life share: the plan, the stores, the faults and the record of events.

use std::{
    fmt::{Display, Write},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use fastrand::Rng;
use letta_agent::{InMemoryTranscriptStore, testing::ScriptedModel};
use tokio::{runtime::Handle, sync::Notify};

use crate::{
    faults::{Fault, Faults, Work},
    host::Door,
    letta::{Request, Step, Surroundings},
    machine::now,
    model,
    plan::{Plan, millis},
    promises::Book,
    store::MemoryStore,
};

pub const REPLICAS: usize = 2;

pub struct World {
    pub seed: u64,
    pub plan: Plan,
    pub store: MemoryStore,
    pub transcripts: InMemoryTranscriptStore,
    /// The machine of Letta, the users and the database, which never fails.
    pub outside: Handle,
    /// Stops the machine that is running, so that the others or a fault can have their turn.
    pub halt: Notify,
    state: Mutex<State>,
    book: Mutex<Book>,
    log: Mutex<String>,
}

pub struct State {
    pub faults: Faults,
    /// The faults that have struck a replica, and that the life has yet to carry out.
    pub struck: Vec<(usize, Fault)>,
    /// The replica that is running, or that ran last.
    pub running: usize,
    /// The way into each replica that takes requests.
    pub doors: [Option<Door>; REPLICAS],
    pub outage_until: [Duration; REPLICAS],
    /// For the first model and for its fallback.
    pub model_down_until: [Duration; 2],
    pub hook_down_until: Duration,
    /// When a machine last did something that another can see.
    pub last_active: Duration,
    /// Whether the machines are taking long strides, since nothing has happened of late.
    pub is_dozing: bool,
}

impl World {
    pub fn new(seed: u64, outside: Handle) -> Arc<Self> {
        let mut rng = Rng::with_seed(seed);
        let (dice, plan) = (rng.fork(), Plan::draw(&mut rng));
        let state = State {
            faults: Faults::draw(
                dice,
                if plan.has_crashes { &Fault::ALL } else { &Fault::HARMLESS },
            ),
            struck: Vec::new(),
            running: 0,
            doors: Default::default(),
            outage_until: Default::default(),
            model_down_until: Default::default(),
            hook_down_until: Duration::ZERO,
            last_active: Duration::ZERO,
            is_dozing: false,
        };
        Arc::new(Self {
            seed,
            plan,
            store: MemoryStore::default(),
            transcripts: InMemoryTranscriptStore::new(),
            outside,
            halt: Notify::new(),
            state: Mutex::new(state),
            book: Mutex::default(),
            log: Mutex::default(),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap()
    }

    pub fn log(&self, event: impl Display) {
        writeln!(self.log.lock().unwrap(), "{:>7} {event}", now().as_millis()).unwrap();
    }

    pub fn take_log(&self) -> String {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    /// Dice that depend on the seed, the time and `what`, and not on who else has rolled.
    pub fn dice(&self, what: impl Hash) -> Rng {
        let mut hasher = DefaultHasher::new();
        (self.seed, now(), what).hash(&mut hasher);
        Rng::with_seed(hasher.finish())
    }

    /// How long a fault lasts: mostly a moment, often about as long as a lease, and now and then
    /// longer than a request may take.
    pub fn span(&self, what: impl Hash) -> Duration {
        let mut dice = self.dice(what);
        let longest = match dice.u8(..20) {
            0 => Duration::from_secs(90),
            1..10 => self.plan.lease_ttl * 2,
            _ => Duration::from_secs(1),
        };
        millis(&mut dice, 1..longest.as_millis() as u64)
    }

    /// Notes that the running machine has done something that another can see.
    pub fn stir(&self) {
        let mut state = self.state();
        state.last_active = now();
        if std::mem::take(&mut state.is_dozing) {
            self.halt.notify_waiters();
        }
    }

    /// A piece of a replica's work, at which a fault may strike.
    pub fn work(&self, replica: usize, work: Work) -> Option<Fault> {
        if work != Work::Read {
            self.stir();
        }
        let mut state = self.state();
        let fault = state.faults.strike(work)?;
        self.log(format_args!("FAULT {fault:?} at replica {replica}"));
        match fault {
            Fault::Stall | Fault::FailedWrite | Fault::DoubtedWrite => {}
            Fault::Outage => {
                state.outage_until[replica] = now() + self.span(fault);
            }
            Fault::ModelDown => {
                let count = self.dice("models").usize(1..=2);
                state.model_down_until[..count].fill(now() + self.span(fault));
            }
            Fault::HookDown => state.hook_down_until = now() + self.span(fault),
            _ => {
                state.struck.push((replica, fault));
                self.halt.notify_waiters();
            }
        }
        Some(fault)
    }
}

impl Surroundings for World {
    fn model(&self, request: &Request<'_>) -> Step {
        let is_fallback = request.model == ScriptedModel::OTHER_MODEL;
        if now() < self.state().model_down_until[usize::from(is_fallback)] {
            return Step { is_down: true, pace: Duration::from_millis(5), ..Step::default() };
        }
        let job = model::current_job(&self.plan, request);
        self.book().model_is_asked(&self.plan, job, request);
        model::step(&self.plan, job, request)
    }

    fn on_frame(&self, replica: usize, is_command: bool, frame: &str) {
        self.log(format_args!("{replica} {} {frame}", if is_command { "->" } else { "<-" }));
        let is_request = frame.contains(r#""request_id":"request-"#);
        self.work(replica, if is_request { Work::Request } else { Work::Frame });
    }
}
