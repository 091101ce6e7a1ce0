//! Memory, tasks and descriptors, from Linux's `/proc` and from Tokio.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::runtime::Handle;

#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    resident_kib: usize,
    /// Tokio's tasks for this process, and threads for Letta.
    pub tasks: usize,
    pub descriptors: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub host: Footprint,
    letta: Footprint,
}

#[derive(Clone)]
pub struct Gauges {
    letta_pid: u32,
    tokio: Handle,
    peak: Arc<Mutex<Reading>>,
}

impl Footprint {
    fn of(pid: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name))?;
            line.split_whitespace().next()?.parse().ok()
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count();
        Some(Self { resident_kib: field("VmRSS:")?, tasks: field("Threads:")?, descriptors })
    }

    fn raise_to(&mut self, other: Self) {
        self.resident_kib = self.resident_kib.max(other.resident_kib);
        self.tasks = self.tasks.max(other.tasks);
        self.descriptors = self.descriptors.max(other.descriptors);
    }

    fn cells(self) -> String {
        let mib = self.resident_kib as f64 / 1024.0;
        format!("{mib:.1} | {} | {}", self.tasks, self.descriptors)
    }
}

impl Gauges {
    /// Prints the table's head, and samples the peak ten times a second from then on.
    pub fn start(letta_pid: u32) -> Self {
        println!("| | Host MiB | Tasks | Descriptors | Letta MiB | Threads | Descriptors |");
        println!("|---|--:|--:|--:|--:|--:|--:|");
        let gauges = Self { letta_pid, tokio: Handle::current(), peak: Arc::default() };
        let sampler = gauges.clone();
        std::thread::spawn(move || {
            while sampler.sample().is_some() {
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        gauges
    }

    pub fn read(&self) -> Reading {
        self.sample().expect("the load test needs Linux's /proc, and Letta alive")
    }

    pub fn report(&self, stage: &str) -> Reading {
        let reading = self.read();
        reading.print(stage);
        reading
    }

    pub fn report_peak(&self) {
        self.peak.lock().unwrap().print("peak");
    }

    fn sample(&self) -> Option<Reading> {
        // Locked first, so that one sample doesn't count the other's descriptors.
        let mut peak = self.peak.lock().unwrap();
        let tasks = self.tokio.metrics().num_alive_tasks();
        let host = Footprint { tasks, ..Footprint::of(std::process::id())? };
        let letta = Footprint::of(self.letta_pid)?;
        peak.host.raise_to(host);
        peak.letta.raise_to(letta);
        Some(Reading { host, letta })
    }
}

impl Reading {
    fn print(&self, stage: &str) {
        println!("| {stage} | {} | {} |", self.host.cells(), self.letta.cells());
    }
}
