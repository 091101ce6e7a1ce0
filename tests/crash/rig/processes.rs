//! Watching and signalling the servers that a test's hosts start.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use letta_agent::testing::letta_executable;
use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group, set_child_subreaper};

use crate::common::eventually;

/// Notes each start of real Letta through the script `letta` in its directory.
pub struct Launches(PathBuf);

impl Launches {
    /// With a `proxy`, the host is given that URL, and Letta's own goes to the file `listening`.
    pub async fn watch(dir: &Path, proxy: Option<&str>) -> Self {
        // Orphans then come to this process, and Letta's own check of its parent never fires.
        set_child_subreaper(Some(getpid())).unwrap();
        let redirect = proxy.map_or(String::new(), |url| {
            format!("rm -f \"$d/listening\"; echo 'WebSocket: {url}'; exec > \"$d/listening\"")
        });
        let real = letta_executable().await.unwrap();
        let tell = match std::env::var_os("LETTA_AGENT_CLI") {
            Some(_) => format!("exec '{}' --version", real.display()),
            None => format!("echo {}; exit", letta_agent::LETTA_VERSION),
        };
        let script = format!(
            "#!/bin/sh\nd='{}'\nif [ \"$1\" = --version ]; then {tell}; fi\n\
             while read -r pid rest; do\n\
             [ -e /proc/$pid/fd/0 ] && echo $pid >> \"$d/overlaps\"\n\
             done < \"$d/launches\"\n\
             cat /proc/$$/stat >> \"$d/launches\"\n{redirect}\nexec '{}' \"$@\"\n",
            dir.display(),
            real.display(),
        );
        fs::write(dir.join("launches"), "").unwrap();
        write_script(&dir.join("letta"), &script);
        Self(dir.to_owned())
    }

    pub fn count(&self) -> usize {
        self.all().len()
    }

    pub fn signal_newest(&self, signal: Signal) {
        let pid = Pid::from_raw(self.all().last().unwrap().pid).unwrap();
        kill_process(pid, signal).unwrap();
    }

    /// Kills the newest server together with its children, as a power cut would.
    pub fn kill_newest_group(&self) {
        let group = Pid::from_raw(self.all().last().unwrap().group).unwrap();
        kill_process_group(group, Signal::KILL).unwrap();
    }

    /// Waits until no server, and nothing in a server's process group, is left.
    pub async fn assert_all_end(&self) {
        let groups: Vec<_> = self.all().iter().map(|launch| launch.group).collect();
        eventually(async || {
            let stats = fs::read_dir("/proc").unwrap().flatten();
            let mut stats = stats.flat_map(|entry| fs::read_to_string(entry.path().join("stat")));
            let runs = |stat: Stat| !stat.is_zombie && groups.contains(&stat.group);
            (!stats.any(|line| Stat::parse(&line).is_some_and(runs))).then_some(())
        })
        .await;
        assert!(!self.0.join("overlaps").exists(), "two servers ran on one home");
    }

    fn all(&self) -> Vec<Stat> {
        fs::read_to_string(self.0.join("launches")).unwrap().lines().flat_map(Stat::parse).collect()
    }
}

fn write_script(path: &Path, script: &str) {
    // Written by a child: a file that another thread's fork has open for writing can't be run.
    let mut write = std::process::Command::new("/bin/sh");
    write.args(["-c", "printf %s \"$1\" > \"$0\""]).arg(path).arg(script);
    assert!(write.status().unwrap().success());
    fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
}

struct Stat {
    pid: i32,
    is_zombie: bool,
    group: i32,
}

impl Stat {
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.rsplit_once(") ")?.1.split(' ').collect();
        Some(Self {
            pid: line.split(' ').next()?.parse().ok()?,
            is_zombie: fields[0] == "Z",
            group: fields[2].parse().ok()?,
        })
    }
}
