//! The CPU time of other processes, from `/proc`.

use std::fs;

use anyhow::{Context, Result};

/// Linux reports times in hundredths of a second, whatever its own tick.
const TICK_MS: f64 = 10.0;

struct Stat {
    pid: u32,
    parent: u32,
    /// User and system time, with that of the children that it has waited for.
    ticks: u64,
}

/// The milliseconds that these processes and all their descendants have used.
pub fn of_families(roots: &[u32]) -> Result<f64> {
    let texts = fs::read_dir("/proc")?.flatten();
    let texts = texts.flat_map(|entry| fs::read_to_string(entry.path().join("stat")));
    let all: Vec<_> = texts.filter_map(|text| parse(&text)).collect();
    let (mut pids, mut ticks) = (roots.to_vec(), 0);
    while let Some(pid) = pids.pop() {
        ticks += all.iter().find(|stat| stat.pid == pid).context("a process has ended")?.ticks;
        pids.extend(all.iter().filter(|stat| stat.parent == pid).map(|stat| stat.pid));
    }
    Ok(ticks as f64 * TICK_MS)
}

fn parse(text: &str) -> Option<Stat> {
    let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
    let times = fields.get(11..15)?.iter().map(|ticks| ticks.parse::<u64>().ok());
    Some(Stat {
        pid: text.split(' ').next()?.parse().ok()?,
        parent: fields.get(1)?.parse().ok()?,
        ticks: times.sum::<Option<_>>()?,
    })
}
