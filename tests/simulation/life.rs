//! Runs one life: its machines take turns on one thread, and faults befall them in between.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io,
    sync::{Arc, Once},
    time::Duration,
};

use tokio::task::JoinHandle;

use crate::{
    faults::Fault,
    host::Program,
    letta::StandIn,
    machine::Machine,
    promises::Promise,
    users,
    world::{REPLICAS, World},
};

/// How far one machine runs ahead of the others: while any is busy,  and at most.
const STRIDE: Duration = Duration::from_millis(5);
const LONGEST_STRIDE: Duration = Duration::from_millis(250);
/// Work that is still open this long after the last fault will never be done.
const CALM: Duration = Duration::from_secs(15 * 60);

thread_local! {
    /// Tokio keeps a task's panic to itself.
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub struct Report {
    pub faults: BTreeMap<Fault, u64>,
    pub turns: usize,
    pub failure: Option<String>,
    pub log: String,
}

enum Replica {
    Down { until: Duration },
    Up { machine: Machine, program: JoinHandle<()>, frozen_until: Option<Duration> },
}

struct Life {
    world: Arc<World>,
    letta: StandIn,
    program: Arc<Program>,
    replicas: [Replica; REPLICAS],
    outside: Machine,
    letta_is_down_until: Option<Duration>,
    now: Duration,
}

pub fn live(seed: u64) -> Report {
    let state_dir = tempfile::tempdir().unwrap();
    watch_for_panics();
    let outside = Machine::new(Duration::ZERO, seed, || None);
    let world = World::new(seed, outside.handle().clone());
    let _warnings = log_warnings(&world);
    let mut life = Life {
        letta: StandIn::start(outside.handle(), world.clone()),
        program: Program::new(&world, state_dir.path().to_owned()),
        world: world.clone(),
        replicas: [const { Replica::Down { until: Duration::ZERO } }; REPLICAS],
        outside,
        letta_is_down_until: None,
        now: Duration::ZERO,
    };
    let users = world.outside.spawn(users::live(world.clone(), life.letta.clone()));
    let failure = loop {
        life.step();
        if let Some(panic) = PANIC.take() {
            break Some(format!("a task {panic}"));
        }
        let is_overdue = life.now > world.state().faults.last + CALM;
        let mut book = world.book();
        if is_overdue {
            let (owed, waits, open) = (book.owed(&world.plan), &book.waits, &book.open_work);
            let why = format!("owed: {owed:?}; users wait to {waits:?}; open: {open:?}");
            book.require(Promise::Finished, false, why);
        }
        if book.broken.is_some() || users.is_finished() {
            break book.broken.take().map(|(promise, why)| format!("{promise:?} is broken: {why}"));
        }
    };
    let (faults, turns) = (world.state().faults.counts.clone(), world.book().turns());
    Report { faults, turns, failure, log: world.take_log() }
}

impl Life {
    fn step(&mut self) {
        let world = self.world.clone();
        let quiet = self.now.saturating_sub(world.state().last_active + STRIDE);
        let stride = (quiet * 2).clamp(STRIDE, LONGEST_STRIDE);
        world.state().is_dozing = stride > STRIDE;
        let mut end = self.now + Duration::from_millis(stride.as_millis() as u64);
        if self.letta_is_down_until.take_if(|until| *until <= self.now).is_some() {
            self.letta.restart();
        }
        end = end.min(self.outside.run_until(end, &world.halt));
        let first = world.dice("first").usize(..REPLICAS);
        for replica in (first..REPLICAS).chain(0..first) {
            self.carry_out_faults();
            self.revive(replica);
            if let Replica::Up { machine, frozen_until: None, .. } = &mut self.replicas[replica] {
                world.state().running = replica;
                end = end.min(machine.run_until(end, &world.halt));
            }
        }
        self.carry_out_faults();
        self.now = self.now.max(end);
    }

    /// Starts or thaws a replica whose time has come, and takes down one that has shut down.
    fn revive(&mut self, replica: usize) {
        self.world.state().running = replica;
        match &mut self.replicas[replica] {
            Replica::Down { until } if *until <= self.now => {
                self.world.log(format_args!("{replica} STARTS"));
                let (letta, seed) = (self.letta.clone(), self.world.dice(replica).u64(..));
                let machine = Machine::new(self.now, seed, move || letta.dial(replica));
                let program = machine.handle().spawn(self.program.clone().run(replica));
                self.replicas[replica] = Replica::Up { machine, program, frozen_until: None };
            }
            Replica::Up { program, .. } if program.is_finished() => self.kill(replica),
            Replica::Up { machine, frozen_until, .. } => {
                if frozen_until.take_if(|until| *until <= self.now).is_some() {
                    self.world.log(format_args!("{replica} THAWS"));
                    machine.jump_to(self.now);
                }
            }
            Replica::Down { .. } => {}
        }
    }

    fn kill(&mut self, replica: usize) {
        self.world.state().doors[replica] = None;

        self.replicas[replica] = Replica::Down { until: self.now + self.world.span(replica) };
    }

    fn carry_out_faults(&mut self) {
        let struck = std::mem::take(&mut self.world.state().struck);
        for (replica, fault) in struck {
            let end = self.now + self.world.span(fault);
            match (fault, &mut self.replicas[replica]) {
                (Fault::Kill, _) => self.kill(replica),
                (Fault::Freeze, Replica::Up { frozen_until, .. }) => {
                    *frozen_until = Some(end);
                }
                (Fault::Deploy, _) => self.world.state().doors[replica] = None,
                (Fault::CutLink, _) => self.letta.cut(replica),
                (Fault::KillLetta, _) => {
                    self.letta.kill();
                    self.letta_is_down_until = Some(end);
                }
                _ => {}
            }
        }
    }
}

fn watch_for_panics() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.set(PANIC.take().or(Some(panic.to_string())));
            print(panic);
        }));
    });
    PANIC.take();
}

/// Puts the crate's warnings into the life's log.
fn log_warnings(world: &Arc<World>) -> tracing::subscriber::DefaultGuard {
    struct Lines(Arc<World>);
    impl io::Write for Lines {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            self.0.log(String::from_utf8_lossy(line).trim());
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let world = world.clone();
    let lines = tracing_subscriber::fmt().without_time().with_max_level(tracing::Level::WARN);
    tracing::subscriber::set_default(lines.with_writer(move || Lines(world.clone())).finish())
}
