//! A schema for one test, on a throwaway server or at `DATABASE_URL`.

use std::sync::{Arc, Mutex};

use letta_agent::postgres::{PostgresStore, PostgresStoreBuilder};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};
use tokio_postgres::{Client, NoTls};
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;

pub struct Database {
    pub url: String,
    pub schema: String,
    cluster: Option<Cluster>,
}

pub fn external_url() -> Option<String> {
    std::env::var("DATABASE_URL").ok().filter(|url| !url.is_empty())
}

impl Database {
    pub async fn start() -> Self {
        let schema = format!("test_{}", uuid::Uuid::new_v4().simple());
        match external_url() {
            Some(url) => Self { url, schema, cluster: None },
            None => {
                let cluster = Cluster::start().await;
                Self { url: cluster.url(), schema, cluster: Some(cluster) }
            }
        }
    }

    pub fn builder(&self) -> PostgresStoreBuilder {
        PostgresStore::builder(&self.url).schema(&self.schema)
    }

    pub async fn store(&self) -> PostgresStore {
        self.builder().connect().await.unwrap()
    }

    /// A plain connection, with the test's schema as its search path.
    pub async fn client(&self) -> Client {
        let client = connect(&self.url).await;
        client.batch_execute(&format!("SET search_path = {}", self.schema)).await.unwrap();
        client
    }

    pub async fn count(&self, table_and_filter: &str) -> i64 {
        let sql = format!("SELECT count(*) FROM {table_and_filter}");
        self.client().await.query_one(&sql, &[]).await.unwrap().get(0)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if self.cluster.is_some() {
            return;
        }
        let (url, sql) =
            (self.url.clone(), format!("DROP SCHEMA IF EXISTS {} CASCADE", self.schema));
        let clean_up = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async { connect(&url).await.batch_execute(&sql).await })
        });
        let _ = clean_up.join();
    }
}

pub async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// A network path to the database that can fail.
pub struct Relay {
    pub url: String,
    path: Arc<Mutex<Path>>,
}

#[derive(Clone, Default)]
struct Path {
    broken: CancellationToken,
    /// Whether connections are left hanging when it breaks, and not closed.
    hangs: Arc<Mutex<bool>>,
}

impl Relay {
    pub async fn start(database: &Database) -> Self {
        let mut url = reqwest::Url::parse(&database.url).unwrap();
        let server = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap_or(5432));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let relay = Self { url: url.into(), path: Arc::default() };
        let current = Arc::clone(&relay.path);
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let path = current.lock().unwrap().clone();
                let mut server = TcpStream::connect(&server).await.unwrap();
                [&client, &server].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
                tokio::spawn(async move {
                    let copy = copy_bidirectional(&mut client, &mut server);
                    let broke = path.broken.run_until_cancelled(copy).await.is_none();
                    if broke && *path.hangs.lock().unwrap() {
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        relay
    }

    /// Closes every connection, and each new one.
    pub fn cut(&self) {
        self.path.lock().unwrap().broken.cancel();
    }

    /// Leaves every connection, and each new one, open and silent for good.
    pub fn hang(&self) {
        *self.path.lock().unwrap().hangs.lock().unwrap() = true;
        self.cut();
    }

    /// Lets new connections through again.
    pub fn mend(&self) {
        *self.path.lock().unwrap() = Path::default();
    }
}
