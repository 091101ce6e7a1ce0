//! Undoes changes by adding versions that put their files back.

use std::{
    collections::{BTreeMap, HashSet},
    time::SystemTime,
};

use super::Locked;
use crate::{
    letta::protocol::memory::{INDEX, indexes_above},
    store::state::knowledge::Version,
    types::{
        error::Result,
        memory::{Author, Reverted},
    },
};

/// What the look back through one file's versions has found.
#[derive(Default)]
struct Trail {
    /// The versions from this one on have been undone before.
    undone_from: Option<u64>,
    /// The oldest change that can be undone, and the version before it.
    oldest: Option<(u64, Option<u64>)>,
    has_other_change: bool,
    keeps_some: bool,
}

impl Locked<'_> {
    /// Undoes the wanted changes since `time`, apart from those that another change of their file has
    /// come after. It is safe to repeat.
    pub(crate) async fn undo(
        &mut self,
        time: Option<SystemTime>,
        is_wanted: impl Fn(u64, &Version) -> bool,
    ) -> Result<Reverted> {
        let (mut trails, mut taken_out) = (BTreeMap::<String, Trail>::new(), HashSet::new());
        for (number, version) in self.versions.since(self.index.version, time).await? {
            let trail = trails.entry(version.path.clone()).or_default();
            match version.undoes {
                _ if version.is_superseded || trail.undone_from.is_some_and(|it| number >= it) => {}
                Some(first) => trail.undone_from = Some(first),
                None if !is_wanted(number, &version) => trail.has_other_change = true,
                None if trail.has_other_change => {
                    trail.keeps_some = true;
                    taken_out
                        .extend(only_in(self.content_of(version.previous).await?, version.content));
                }
                None => trail.oldest = Some((number, version.previous)),
            }
        }
        let (mut report, mut steps) = (Reverted::default(), Vec::new());
        for (path, Trail { oldest, keeps_some, .. }) in trails {
            report.kept.extend(keeps_some.then(|| path.clone()));
            steps.extend(oldest.map(|(number, previous)| (path, number, previous)));
        }
        // A directory's index comes back before its files, and goes after them.
        steps.sort_by_key(|(path, _, previous)| {
            let rank = 2 * path.matches('/').count() as isize + isize::from(!path.ends_with(INDEX));
            if previous.is_some() { rank } else { isize::MAX - rank }
        });
        let mut moves = Vec::new();
        for (path, _, previous) in &steps {
            let (old, new) = (self.content_of(*previous).await?, self.content(path).await?);
            moves.push((path.clone(), only_in(new.clone(), old.clone()), only_in(old, new)));
        }
        // A change that stays may have moved a line to another file, whose change then has to stay too.
        let mut only_places = HashSet::new();
        while let Some(at) = moves.iter().position(|(_, added, _)| !added.is_disjoint(&taken_out)) {
            let (path, _, removed) = moves.swap_remove(at);
            taken_out.extend(removed);
            only_places.insert(path);
        }
        for (path, number, previous) in steps {
            let content = self.content_of(previous).await?;
            if only_places.contains(&path)
                || !self.index.is_plain && !self.keeps_indexes(&path, previous.is_some())
            {
                report.kept.extend((!report.kept.contains(&path)).then_some(path));
                continue;
            }
            self.add(Version {
                undoes: Some(number),
                ..Version::new(&path, content, Author::Host)
            })
            .await?;
            report.undone.push(path);
        }
        Ok(report)
    }

    async fn content_of(&self, version: Option<u64>) -> Result<Option<String>> {
        match version {
            Some(number) => Ok(self.versions.get(number).await?.content),
            None => Ok(None),
        }
    }

    /// Whether each directory has its index once this file is there, or is gone.
    fn keeps_indexes(&self, path: &str, is_there: bool) -> bool {
        let files = &self.index.files;
        match is_there {
            _ if !files.contains_key(INDEX) => true,
            true => indexes_above(path).all(|index| files.contains_key(&index)),
            false => !self.index.is_index_in_use(path),
        }
    }
}

/// The lines with words that one text has and the other lacks.
fn only_in(one: Option<String>, other: Option<String>) -> HashSet<String> {
    let other: HashSet<_> = other.iter().flat_map(|text| text.lines()).map(str::trim).collect();
    let lines = one.iter().flat_map(|text| text.lines()).map(str::trim);
    lines
        .filter(|line| line.contains(char::is_alphanumeric) && !other.contains(line))
        .map(str::to_owned)
        .collect()
}
