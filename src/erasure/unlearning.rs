//! Takes what dreams have learnt from one conversation out of every version of the agent's memory.
//!
//! A line counts as learnt if no file had it when that dream began. It gives way to the lines that it
//! replaced, in the dream's own version and in all later ones. A line that was only moved stays, and so
//! does one that somebody has since put in other words.

use std::{
    collections::{HashMap, HashSet},
    time::SystemTime,
};

use super::shared::renew;
use crate::{
    conversation::inner::RuntimeInner,
    letta::protocol::memory::INDEX,
    memory::frontmatter,
    recall::remove_vectors,
    store::{
        memory::Versions,
        state::{keys, knowledge::Version},
    },
    types::{error::Result, ids::ConversationAddress, memory::Author},
};

/// One change that a dream made.
struct Learnt {
    number: u64,
    path: String,
    before: Option<String>,
    added: HashSet<String>,
    removed: Vec<String>,
    /// Whether it also brought lines from elsewhere, which its file has to keep.
    has_moved: bool,
    /// The other files into which the model has carried its lines, each with such a line.
    carried: HashSet<(String, String)>,
}

/// It is safe to repeat, since it goes from the newest version to the oldest.
pub(super) async fn unlearn(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    created: Option<SystemTime>,
) -> Result<()> {
    let (state, path) = (runtime.state(), address.agent.path());
    // The key may name a new conversation by now.
    let successor = state.get(&keys::conversation(address)).await?.map(|it| it.created);
    let is_own = |version: &Version| {
        matches!(&version.author, Author::Dream { conversation, .. } if conversation == address.key.as_str())
            && successor.is_none_or(|time| version.time < time)
    };
    let all = Versions::of_agent(state, &address.agent);
    let has_dreamt =
        all.since(all.index().await?.version, created).await?.iter().any(|(_, it)| is_own(it));
    let live = async || {
        Result::<_>::Ok(state.get(&keys::agent(&address.agent)).await?.filter(|it| !it.deleting))
    };
    // The mark may be all that a crash has left to do.
    if !live().await?.is_some_and(|agent| has_dreamt || agent.is_erasing) {
        return Ok(());
    }
    let identity = state.identity_lease(&address.agent).await?;
    let Some(mut agent) = live().await? else { return Ok(()) };
    let mut locked = all.lock().await?;
    let versions = locked.versions.all().await?;
    let learnt = Learnt::find(&versions, is_own);
    renew(&identity, &mut agent, true).await?;
    for (at, version) in versions.iter().enumerate().rev() {
        let (number, mut new) = (at as u64 + 1, version.clone());
        learnt
            .iter()
            .rev()
            .filter(|it| it.number <= number)
            .for_each(|it| it.take_out_of(number, &mut new));
        if new != *version {
            locked.rewrite(number, &new).await?;
        }
    }
    locked.release().await;
    remove_vectors(state, &path).await?.release().await;
    runtime.services.index.forget(&path);
    renew(&identity, &mut agent, false).await?;
    identity.release().await;
    match runtime.copies.sweep(Some(&path), None).await {
        // The regular look at all copies tries again.
        Err(error) if error.is_retryable() => Ok(()),
        swept => swept,
    }
}

/// The lines that can hold a fact: those of the text, the name and the description.
fn lines(content: Option<&str>) -> HashSet<&str> {
    let content = content.unwrap_or_default();
    let body = frontmatter::body(content);
    let front = content.strip_suffix(body).unwrap_or_default().lines();
    let front = front.filter(|line| stand_in(line).is_some_and(|it| it != line.trim()));
    body.lines()
        .chain(front)
        .map(str::trim)
        .filter(|line| line.contains(char::is_alphanumeric))
        .collect()
}

/// What takes the place of a line of the frontmatter that Letta demands.
fn stand_in(line: &str) -> Option<&'static str> {
    match line.split_once(':')?.0.trim_end() {
        "name" => Some("name: notes"),
        "description" => Some("description: Notes"),
        _ => None,
    }
}

impl Learnt {
    /// `versions` are all of them, oldest first.
    fn find(versions: &[Version], is_own: impl Fn(&Version) -> bool) -> Vec<Self> {
        let (mut known, mut learnt) = (HashSet::<&str>::new(), Vec::<Self>::new());
        let (mut files, mut latest_dream) = (HashMap::<_, HashSet<_>>::new(), None);
        for (version, number) in versions.iter().zip(1..) {
            let before = version
                .previous
                .and_then(|it| versions.get(usize::try_from(it).ok()?.checked_sub(1)?));
            let before = before.and_then(|it| it.content.as_deref());
            let (old, new) = (lines(before), lines(version.content.as_deref()));
            let brought = || new.difference(&old).copied();
            for earlier in learnt.iter_mut().filter(|_| version.author != Author::Host) {
                let carried = brought().filter(|line| earlier.added.contains(*line));
                earlier.carried.extend(carried.map(|line| (version.path.clone(), line.to_owned())));
            }
            if let Author::Dream { dream, .. } = &version.author
                && is_own(version)
            {
                if latest_dream.replace(dream) != Some(dream) {
                    known = files.values().flatten().copied().collect();
                }
                let removed = frontmatter::body(before.unwrap_or_default()).lines();
                let removed =
                    removed.filter(|line| old.contains(line.trim()) && !new.contains(line.trim()));
                learnt.push(Self {
                    number,
                    path: version.path.clone(),
                    before: before.map(str::to_owned),
                    added: brought()
                        .filter(|line| !known.contains(line))
                        .map(str::to_owned)
                        .collect(),
                    removed: removed.map(str::to_owned).collect(),
                    has_moved: brought().any(|line| known.contains(line)),
                    carried: HashSet::new(),
                });
            }
            known.extend(&new);
            if !version.is_superseded {
                files.insert(&version.path, new);
            }
        }
        learnt
    }

    fn take_out_of(&self, number: u64, version: &mut Version) {
        let (is_own, was_there) = (number == self.number, version.content.is_some());
        if is_own {
            (version.author, version.call) = (Author::Forgotten, None);
        }
        version.content = match &version.content {
            _ if is_own && !self.has_moved => self.before.clone(),
            Some(content) => self.without(&version.path, content, is_own),
            None => None,
        };
        // Other files may have come to need an index.
        if was_there && version.path.rsplit('/').next() == Some(INDEX) {
            version.content.get_or_insert_with(|| "# Index\n".to_owned());
        }
    }

    /// `None` if that leaves the file empty.
    fn without(&self, path: &str, content: &str, is_own_version: bool) -> Option<String> {
        let is_learnt = |line: &str| match path == self.path {
            true => self.added.contains(line.trim()),
            false => self.carried.contains(&(path.to_owned(), line.trim().to_owned())),
        };
        let (body, present, mut front, mut kept) =
            (frontmatter::body(content), lines(Some(content)), String::new(), String::new());
        for line in content.strip_suffix(body).unwrap_or_default().split_inclusive('\n') {
            match stand_in(line).filter(|_| is_learnt(line)) {
                Some(stand_in) => front.extend([stand_in, "\n"]),
                None => front += line,
            }
        }
        let mut replaced =
            self.removed.iter().filter(|line| path == self.path && !present.contains(line.trim()));
        for line in body.split_inclusive('\n') {
            match is_learnt(line) {
                true => kept.extend(replaced.by_ref().flat_map(|line| [line, "\n"])),
                false => kept += line,
            }
        }
        // Where the dream's line has been replaced in turn, the one before it is out of date.
        if is_own_version || self.added.iter().all(|line| stand_in(line).is_some()) {
            kept.extend(replaced.flat_map(|line| ["\n", line]));
        }
        (body.trim().is_empty() || !kept.trim().is_empty()).then(|| front + &kept)
    }
}

#[test]
fn only_what_was_learnt_goes_and_nothing_else_is_lost() {
    let dream = |conversation: &str| Author::Dream {
        dream: "d".into(),
        conversation: conversation.into(),
        turns: Vec::new(),
    };
    let steps = [
        ("policy.md", "## Wishes\n---\nBe brief.", None, Author::Host),
        ("a.md", "Tea.\nNo nuts.", None, Author::Host),
        ("b.md", "## Wishes\n---\nNo nuts.\nSecret.", None, dream("gone")),
        ("a.md", "Tea.", Some(2), dream("gone")),
        ("a.md", "Jam.", Some(4), Author::Host),
        ("c.md", "Cats.\nSecret.", None, dream("other")),
        ("policy.md", "## Wishes\n---\nBe kind.", Some(1), Author::Host),
    ];
    let mut versions = steps.map(|(path, text, previous, author)| Version {
        previous,
        ..Version::new(path, Some(text.into()), author)
    });
    // The second round is that of a runtime which takes the erasure up after a crash.
    for oldest in [4, 1] {
        let learnt = Learnt::find(&versions, |it| it.author == dream("gone"));
        for (version, number) in versions.iter_mut().zip(1..).skip(oldest - 1) {
            learnt
                .iter()
                .rev()
                .filter(|it| it.number <= number)
                .for_each(|it| it.take_out_of(number, version));
        }
    }
    let expected = [
        "## Wishes\n---\nNo nuts.\n",
        "Tea.\nNo nuts.",
        "Jam.\nNo nuts.",
        "Cats.\n",
        "## Wishes\n---\nBe kind.",
    ];
    assert_eq!(
        Vec::from_iter(versions[2..].iter().filter_map(|it| it.content.as_deref())),
        expected
    );
}

#[test]
fn a_line_goes_though_an_old_version_had_it_or_a_turn_has_moved_it() {
    let dream = Author::Dream { dream: "d".into(), conversation: "gone".into(), turns: Vec::new() };
    let turn = Author::Turn { conversation: "other".into(), turn: "t".into() };
    let steps = [
        ("ann.md", "In Rome.\n", None, Author::Host),
        ("ann.md", "In Oslo.\n", Some(1), Author::Host),
        ("ann.md", "In Rome.\n", Some(2), dream.clone()),
        ("b.md", "---\nname: Gout\ndescription: Notes on gout\n---\nIll.\n", None, dream.clone()),
        ("b.md", "---\nname: Gout\ndescription: Notes on gout\n---\nTea.\n", Some(4), turn.clone()),
        ("ann.md", "In Rome.\nIll.\n", Some(3), turn),
    ];
    let mut versions = steps.map(|(path, text, previous, author)| Version {
        previous,
        ..Version::new(path, Some(text.into()), author)
    });
    let learnt = Learnt::find(&versions, |it| it.author == dream);
    for (version, number) in versions.iter_mut().zip(1..).skip(4) {
        learnt.iter().rev().for_each(|it| it.take_out_of(number, version));
    }
    let [.., b, ann] = versions.map(|it| it.content.unwrap_or_default());
    assert_eq!([b, ann], ["---\nname: notes\ndescription: Notes\n---\nTea.\n", "In Oslo.\n"]);
}
