//! Where it is noted which copies a server has.
//!
//! A private server's notes are in its home, so that they are lost together with the copies. They lie
//! below the store's id: a copy that the store doesn't know is dropped, and that must not befall those
//! of another store. A remote server's notes are in the store, where all replicas see them.

use std::time::SystemTime;

use super::Copies;
use crate::{
    letta::{
        Link,
        process::files::{Files, decode_name, encode_name},
    },
    store::state::{
        LeaseGuard,
        keys::{COPIES, Key},
        knowledge::CopyRecord,
        records::{ConversationRecord, proof_key},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::LettaConversationId,
        time::{from_micros, to_micros},
    },
    util::{boxed, threads::blocking},
};

const AGENT_FILE: &str = "agent.json";

/// A private server's copy of a conversation. All of it is in the name of an empty file.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shelved {
    /// The conversation's.
    pub path: String,
    pub id: LettaConversationId,
    pub created: SystemTime,
}

impl Shelved {
    /// The copy that the record names.
    pub(super) fn of(record: &ConversationRecord) -> Option<Self> {
        Some(Self {
            path: record.address.path(),
            id: record.letta_id.clone(),
            created: record.letta_created?,
        })
    }

    pub(super) fn proof_key(&self) -> String {
        proof_key(&self.path, &self.id, Some(self.created))
    }

    fn name(&self) -> String {
        format!("{}/{}.{}", self.path, to_micros(self.created), encode_name(self.id.as_str()))
    }

    fn read(name: &str) -> Option<Self> {
        let (path, name) = name.rsplit_once('/')?;
        let (created, id) = name.split_once('.')?;
        let created = from_micros(created.parse().ok()?);
        Some(Self { path: path.to_owned(), id: decode_name(id)?.as_str().into(), created })
    }
}

/// Works on a private server's files, off the async threads. `None` for any other server.
pub(super) async fn with_files<T: Send + 'static>(
    link: &Link,
    work: impl FnOnce(&Files) -> Result<T> + Send + 'static,
) -> Result<Option<T>> {
    match link.files().cloned() {
        Some(files) => blocking(move || work(&files)).await.map(Some),
        None => Ok(None),
    }
}

/// No added server has an empty name, so the first's can't clash.
fn remote_key(link: &Link, path: &str) -> Key<CopyRecord> {
    COPIES.at(&format!("on_{}/{path}", link.name().unwrap_or_default()))
}

impl Copies {
    fn on_shelf(&self, name: &str) -> String {
        format!("letta-agent/copies/store-{}/{name}", self.store_id)
    }

    /// The right to change the server's copy of the agent at `path`.
    pub(super) async fn lease(&self, link: &Link, path: &str) -> Result<LeaseGuard> {
        let server = match link.files() {
            Some(_) => {
                crate::types::ids::short_hash(&format!("{} {:?}", self.state.holder(), link.name()))
            }
            None => format!("on_{}", link.name().unwrap_or_default()),
        };
        self.state.lease(&format!("copy/{server}/{path}"), "the agent's copy in Letta").await
    }

    /// A note that is damaged counts as none.
    #[boxed]
    pub(super) async fn load(&self, link: &Link, path: &str) -> Result<Option<CopyRecord>> {
        let file = self.on_shelf(&format!("{path}/{AGENT_FILE}"));
        match with_files(link, move |files| files.backend.read(&file)).await? {
            Some(bytes) => Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok())),
            None => self.state.get_unless_damaged(&remote_key(link, path)).await,
        }
    }

    pub(super) async fn save(
        &self,
        link: &Link,
        lease: &LeaseGuard,
        path: &str,
        copy: &CopyRecord,
    ) -> Result<()> {
        let file = self.on_shelf(&format!("{path}/{AGENT_FILE}"));
        let json = serde_json::to_vec(copy)
            .map_err(|why| Error::new(ErrorKind::Store, why.to_string()))?;
        match with_files(link, move |files| files.backend.write(&file, &json)).await? {
            Some(()) => Ok(()),
            None => lease.put(&remote_key(link, path), copy).await,
        }
    }

    pub(super) async fn unshelve_agent(
        &self,
        link: &Link,
        lease: &LeaseGuard,
        path: &str,
    ) -> Result<()> {
        let folder = self.on_shelf(path);
        match with_files(link, move |files| files.backend.remove_tree(&folder)).await? {
            Some(()) => Ok(()),
            None => lease.delete(&remote_key(link, path)).await,
        }
    }

    /// The paths of the agents that the server has copies of.
    pub(super) async fn shelved_agents(&self, link: &Link) -> Result<Vec<String>> {
        let shelf = self.on_shelf("");
        let name =
            |folder: &String| folder.trim_end_matches('/').rsplit('/').next().map(str::to_owned);
        match with_files(link, move |files| files.backend.children(&shelf)).await? {
            Some(folders) => Ok(folders.iter().filter_map(name).collect()),
            None => {
                let keys = self.state.list(&remote_key(link, "")).await?;
                Ok(keys.iter().map(|key| key.name().to_owned()).collect())
            }
        }
    }

    /// When the note on a private server's copy was last written.
    pub(super) async fn last_change(&self, link: &Link, path: &str) -> Result<Option<SystemTime>> {
        let folder = self.on_shelf(path);
        let modified = move |files: &Files| {
            Ok(files.backend.path().join(folder).metadata().and_then(|it| it.modified()).ok())
        };
        Ok(with_files(link, modified).await?.flatten())
    }

    /// The copies below the path of an agent or of a conversation.
    #[boxed]
    pub(super) async fn shelved_conversations(
        &self,
        link: &Link,
        path: &str,
    ) -> Result<Vec<Shelved>> {
        let (shelf, folder) = (self.on_shelf(""), self.on_shelf(path));
        let names = with_files(link, move |files| files.backend.files_below(&folder)).await?;
        let names = names.iter().flatten().filter_map(|name| name.strip_prefix(&shelf));
        Ok(names.filter_map(Shelved::read).collect())
    }

    pub(super) async fn shelve(&self, link: &Link, copy: &Shelved) -> Result<()> {
        let file = self.on_shelf(&copy.name());
        let write = move |files: &Files| match files.backend.path().join(&file).exists() {
            true => Ok(()),
            false => files.backend.write(&file, b""),
        };
        with_files(link, write).await.map(drop)
    }

    pub(super) async fn unshelve(&self, link: &Link, copy: &Shelved) -> Result<()> {
        let (file, folder) = (self.on_shelf(&copy.name()), self.on_shelf(&copy.path));
        let remove = move |files: &Files| {
            files.backend.remove(&file).map(|()| files.backend.remove_if_empty(&folder))
        };
        with_files(link, remove).await.map(drop)
    }
}
