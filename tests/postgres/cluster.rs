//! A PostgreSQL server for one test.

use std::{
    env, fs,
    io::Write,
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio_postgres::NoTls;

use crate::common::eventually;

pub const PASSWORD: &str = "swordfish-7731";
/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

/// Runs the server until its input ends, which it does however the test process goes. A line of
/// input stops the server as a crash would; the end of input also removes its files.
const KEEPER: &str = r#"
    "$1" -D "$2/data" -p "$3" >>"$2/log" 2>&1 </dev/null &
    read -r _ && keep=yes
    kill -s QUIT $! ; wait
    [ -n "$keep" ] || rm -rf "$2"
"#;

/// A throwaway server from the machine's binaries, on loopback only.
pub struct Cluster {
    programs: PathBuf,
    dir: TempDir,
    user: Option<u32>,
    pub port: u16,
    /// Keeps the port from other tests while no server listens, which only Linux allows.
    _reservation: Option<TcpSocket>,
    keeper: Option<Child>,
}

/// The directory of `initdb` and `postgres`: on the `PATH`, or Debian's newest.
pub fn programs() -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let mut debian: Vec<_> = versions.collect();
    debian.sort_by_key(|entry| entry.file_name().to_string_lossy().parse::<u32>().ok());
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(debian.iter().rev().map(|entry| entry.path().join("bin")))
        .find(|dir| dir.join("initdb").is_file() && dir.join("postgres").is_file())
}

impl Cluster {
    pub async fn start() -> Self {
        let mut cluster = Self::create();
        cluster.resume().await;
        cluster
    }

    fn create() -> Self {
        let programs = programs().expect(
            "PostgreSQL's initdb and postgres were not found; install them (`apt-get install \
             postgresql` or `brew install postgresql`), or set DATABASE_URL",
        );
        let dir = TempDir::with_prefix("letta-agent-postgres-").unwrap();
        let user = (dir.path().metadata().unwrap().uid() == 0).then_some(NOBODY);
        chown(dir.path(), user, user).unwrap();
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).and_then(|()| socket.bind(([127, 0, 0, 1], 0).into())).unwrap();
        let port = socket.local_addr().unwrap().port();
        let _reservation = cfg!(target_os = "linux").then_some(socket);
        let cluster = Self { programs, dir, user, port, _reservation, keeper: None };
        let password_file = cluster.write("password", PASSWORD.as_bytes());
        let initdb = (cluster.command(cluster.programs.join("initdb")))
            .args(["--pgdata=data", "--username=service", "--auth=scram-sha-256", "--no-sync"])
            .args(["--encoding=UTF8", "--locale=C", "--pwfile"])
            .arg(password_file)
            .output()
            .unwrap();
        assert!(initdb.status.success(), "{}", String::from_utf8_lossy(&initdb.stderr));
        // The machine doesn't crash in these tests, so nothing is lost without fsync.
        cluster
            .configure("listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nfsync = off");
        cluster
    }

    pub fn url(&self) -> String {
        format!("postgres://service:{PASSWORD}@127.0.0.1:{}/postgres", self.port)
    }

    /// Adds settings for the next start.
    pub fn configure(&self, settings: &str) {
        let path = self.dir.path().join("data/postgresql.conf");
        writeln!(fs::File::options().append(true).open(path).unwrap(), "{settings}").unwrap();
    }

    /// Writes a file that only the server can read.
    pub fn write(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        chown(&path, self.user, self.user).unwrap();
        path
    }

    pub async fn resume(&mut self) {
        let mut keeper = self.command("/bin/sh");
        keeper.args(["-c", KEEPER, "keeper"]).arg(self.programs.join("postgres"));
        keeper.arg(self.dir.path()).arg(self.port.to_string());
        // In a group of its own, it outlives a signal to the test's and can clean up.
        keeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        self.keeper = Some(keeper.spawn().unwrap());
        eventually(async || {
            let log = fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
            assert!(!log.contains("could not create any"), "PostgreSQL didn't start: {log}");
            tokio::time::sleep(Duration::from_millis(50)).await;
            // A test may have changed how to log in to the other databases.
            tokio_postgres::connect(&(self.url() + "?dbname=template1"), NoTls).await.ok().map(drop)
        })
        .await;
    }

    /// Stops it with no checkpoint and no goodbye.
    pub fn crash(&mut self) {
        let mut keeper = self.keeper.take().unwrap();
        keeper.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        keeper.wait().unwrap();
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.dir.path())
            .env_clear()
            .env("PATH", "/bin:/usr/bin")
            .env("LC_ALL", "C");
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.keeper.as_mut().map(Child::wait);
    }
}
