//! The slash commands.

use std::path::PathBuf;

use anyhow::{Context, bail};
use letta_agent::Image;

use crate::Session;

/// How many messages a resumed conversation shows.
pub const TAIL: usize = 6;

const HELP: &str = "\
/new [NAME]     start a conversation
/list           list the conversations
/switch NAME    go to one, by its name or title
/rename TITLE   give this one a title
/search TEXT    search all of them
/history [N]    show the last N messages
/memory [FILE]  show what the agent remembers
/image PATH     attach a picture to the next message
/help           show this
/quit           leave";

/// A message can start with a path, such as /etc/hosts.
pub fn is_command(line: &str) -> bool {
    line.strip_prefix('/')
        .is_some_and(|rest| !rest.split(' ').next().unwrap_or_default().contains('/'))
}

impl Session {
    pub async fn command(&mut self, line: &str) -> anyhow::Result<()> {
        let (command, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        match (command, argument.trim()) {
            ("/help", _) => self.terminal.say(HELP),
            ("/new", name) => self.start_conversation(name).await?,
            ("/list", _) => self.list().await?,
            ("/history", "") => self.show_conversation(50).await?,
            ("/history", count) => {
                self.show_conversation(count.parse().context("/history takes a number")?).await?
            }
            ("/memory", file) => self.show_memory(file).await?,
            ("/switch" | "/rename" | "/search" | "/image", "") => {
                bail!("{command} needs an argument; see /help")
            }
            ("/switch", name) => self.switch(name).await?,
            ("/rename", title) => {
                self.chat.rename(title).await?;
                self.terminal.note(&format!("renamed to {title}"));
            }
            ("/search", query) => self.search(query).await?,
            ("/image", path) => {
                let image = Image::from_file(pasted_path(path)).await?;
                self.terminal
                    .note(&format!("the {} goes with your next message", image.media_type()));
                self.images.push(image);
            }
            _ => bail!("there is no command {command}; see /help"),
        }
        Ok(())
    }

    pub async fn show_conversation(&mut self, count: usize) -> anyhow::Result<()> {
        let title =
            self.chat.info().await?.title.map(|title| format!(": {title}")).unwrap_or_default();
        self.terminal.note(&format!("conversation {}{title}", self.chat.key()));
        for message in self.chat.history().tail(count).await? {
            self.terminal.show_message(&message);
        }
        Ok(())
    }

    async fn start_conversation(&mut self, name: &str) -> anyhow::Result<()> {
        let all = self.agent.conversations().await?;
        let is_taken = |name: &str| all.iter().any(|info| info.key == name);
        if is_taken(name) {
            bail!("there already is a conversation {name}; use /switch");
        }
        let numbered = (2..).map(|number| format!("chat-{number}")).find(|name| !is_taken(name));
        self.chat = self
            .agent
            .conversation(numbered.as_deref().filter(|_| name.is_empty()).unwrap_or(name))
            .await?;
        self.show_conversation(TAIL).await
    }

    async fn list(&mut self) -> anyhow::Result<()> {
        for info in self.agent.conversations().await? {
            let mark = if info.key == self.chat.key() { '*' } else { ' ' };
            let active = jiff::Timestamp::try_from(info.last_active)?.strftime("%F %R UTC");
            self.terminal.say(
                format!("{mark} {:16} {active}  {}", info.key, info.title.unwrap_or_default())
                    .trim_end(),
            );
        }
        Ok(())
    }

    async fn switch(&mut self, name: &str) -> anyhow::Result<()> {
        let all = self.agent.conversations().await?;
        let by_title = || {
            all.iter().find(|info| {
                info.title.as_ref().is_some_and(|title| title.eq_ignore_ascii_case(name))
            })
        };
        let found = all.iter().find(|info| info.key == name).or_else(by_title);
        let found = found
            .with_context(|| format!("there is no conversation {name}; see /list, or use /new"))?;
        self.chat = self.agent.conversation(&found.key).await?;
        self.show_conversation(TAIL).await
    }

    async fn search(&mut self, query: &str) -> anyhow::Result<()> {
        let results = self.agent.search(query).await?;
        for found in &results.matches {
            self.terminal.say(&format!("{}: {}", found.conversation, found.snippet));
        }
        let cut = if results.truncated { ", and a limit cut the search short" } else { "" };
        self.terminal.note(&format!("{} found{cut}", results.matches.len()));
        Ok(())
    }

    async fn show_memory(&mut self, file: &str) -> anyhow::Result<()> {
        let memory = self.agent.memory();
        let paths = match file {
            "" => memory.list().await?.into_iter().map(|file| file.path).collect(),
            file => vec![file.to_owned()],
        };
        for path in paths {
            let content = memory.read(&path).await?;
            self.terminal.note(&path);
            self.terminal.say(content.trim_end());
        }
        Ok(())
    }
}

/// A path as people paste it: quoted, with escaped spaces, or starting with `~`.
pub fn pasted_path(pasted: &str) -> PathBuf {
    let pasted = pasted.trim();
    let unquoted =
        ['"', '\''].iter().find_map(|&quote| pasted.strip_prefix(quote)?.strip_suffix(quote));
    let path = match unquoted {
        // This is how a terminal quotes an apostrophe.
        Some(path) => path.replace(r"'\''", "'"),
        None if cfg!(windows) => pasted.to_owned(),
        None => {
            pasted.split(r"\\").map(|part| part.replace('\\', "")).collect::<Vec<_>>().join("\\")
        }
    };
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
