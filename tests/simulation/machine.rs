//! A simulated computer: a Tokio runtime whose clock moves only while it is told to run.
//!
//! Dropping one is a kill, and not running one is a freeze. All share one thread, and their times
//! count from the start of the life.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, SystemTime},
};

use letta_agent::testing::{Simulator, simulate};
use tokio::{
    io::DuplexStream,
    runtime::{Builder, Handle, Runtime},
    sync::Notify,
    time::Instant,
};

/// Years from any real time, so that code which reads the real clock goes visibly wrong.
const START: Duration = Duration::from_secs(1_000_000_000);

thread_local! {
    static CLOCK: Cell<Clock> = const { Cell::new(Clock::Stopped(Duration::ZERO)) };
}

#[derive(Clone, Copy)]
enum Clock {
    /// `since` is the machine's own reading of the time `born`.
    Running {
        born: Duration,
        since: Instant,
    },
    Stopped(Duration),
}

/// The time on the machine that is running, or that ran last.
pub fn now() -> Duration {
    match CLOCK.get() {
        Clock::Running { born, since } => born + since.elapsed(),
        Clock::Stopped(time) => time,
    }
}

pub fn time_of_day(time: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + START + time
}

struct Outside {
    ids: RefCell<fastrand::Rng>,
    /// How far ahead its time of day is.
    skew: Duration,
    dial: Box<dyn Fn() -> Option<DuplexStream>>,
}

impl Simulator for Outside {
    fn now(&self) -> SystemTime {
        time_of_day(now() + self.skew)
    }

    fn random(&self) -> u128 {
        self.ids.borrow_mut().u128(..)
    }

    fn dial(&self) -> Option<DuplexStream> {
        (self.dial)()
    }
}

pub struct Machine {
    runtime: Runtime,
    outside: Rc<Outside>,
    clock: Clock,
    time: Duration,
}

impl Machine {
    pub fn new(
        born: Duration,
        seed: u64,
        dial: impl Fn() -> Option<DuplexStream> + 'static,
    ) -> Self {
        let mut builder = Builder::new_current_thread();
        // With so long an interval, one yield runs every task until it has to wait.
        builder.enable_time().start_paused(true).event_interval(100_000);
        let runtime = builder.build().unwrap();
        let clock = Clock::Running { born, since: runtime.block_on(async { Instant::now() }) };
        let mut rng = fastrand::Rng::with_seed(seed);
        let skew = Duration::from_millis(rng.u64(..300));
        let outside = Outside { ids: rng.into(), skew, dial: Box::new(dial) };
        Self { runtime, outside: Rc::new(outside), clock, time: born }
    }

    pub fn handle(&self) -> &Handle {
        self.runtime.handle()
    }

    pub fn block_on<T>(&mut self, work: impl Future<Output = T>) -> T {
        CLOCK.set(self.clock);
        simulate(Some(self.outside.clone()));
        let (output, time) = self.runtime.block_on(async { (work.await, now()) });
        simulate(None);
        CLOCK.set(Clock::Stopped(time));
        self.time = time;
        output
    }

    /// Runs until `end`, or until `halt` is notified, and returns the time that it has reached.
    pub fn run_until(&mut self, end: Duration, halt: &Notify) -> Duration {
        if let Some(span) = end.checked_sub(self.time).filter(|span| !span.is_zero()) {
            self.block_on(async {
                let _ = tokio::time::timeout(span, halt.notified()).await;
                tokio::task::yield_now().await;
            });
        }
        self.time
    }

    /// Ends a freeze: the clock jumps, and every timer that is overdue fires at once.
    pub fn jump_to(&mut self, time: Duration) {
        self.block_on(tokio::time::advance(time.saturating_sub(self.time)));
    }
}
