//! Scores entries by BM25 and by their embeddings, and lets a message gain from its neighbours.

use std::{collections::HashSet, ops::Range, sync::Arc, time::SystemTime};

use super::{
    Vector, Vectors,
    segment::{Entry, Segment},
    words::words,
};
use crate::{
    history::{Match, MatchKind},
    store::memory::Owner,
    types::sanitize::sanitize,
    util::needle::excerpt,
};

/// BM25's usual constants.
const K1: f32 = 1.2;
const B: f32 = 0.75;
/// An answer often lacks the question's words, so a message gets these shares of the scores of those
/// that are one and two places away. Adding their words would drown short messages among long ones.
const NEIGHBOURS: [f32; 2] = [0.3, 0.15];
/// The weight of meaning beside words, where both are measured in standard deviations.
const MEANING: f32 = 1.0;
/// So many of a text's matching words are looked at for its snippet.
const MAX_SNIPPET_WORDS: usize = 200;

/// A segment, and where it is from.
#[derive(Clone)]
pub(crate) struct Source {
    pub owner: Owner,
    pub place: Place,
    pub segment: Arc<Segment>,
    pub vectors: Option<Arc<Vectors>>,
}

#[derive(Clone)]
pub(crate) enum Place {
    Talk { title: Option<String> },
    File { path: String },
}

pub(crate) struct Query {
    terms: HashSet<u64>,
    vector: Option<Vector>,
    after: Option<SystemTime>,
    before: Option<SystemTime>,
}

pub(crate) struct Hit {
    pub source: Source,
    pub entry: Entry,
}

impl Source {
    /// The entries that lack an embedding, if the host has an embedder.
    pub(crate) fn unembedded(&self) -> impl Iterator<Item = &Entry> {
        let entries = self
            .vectors
            .iter()
            .flat_map(|all| self.segment.entries.iter().map(move |it| (all, it)));
        entries.filter(|(all, entry)| all.get(entry.digest).is_none()).map(|(_, entry)| entry)
    }
}

impl Query {
    pub(crate) fn new(
        text: &str,
        vector: Option<Vector>,
        after: Option<SystemTime>,
        before: Option<SystemTime>,
    ) -> Self {
        let (mut terms, mut common) = (HashSet::new(), HashSet::new());
        words(text, |word| {
            if word.is_common { &mut common } else { &mut terms }.extend([word.term])
        });
        Self { terms: if terms.is_empty() { common } else { terms }, vector, after, before }
    }

    fn admits(&self, entry: &Entry) -> bool {
        !entry.is_outdated && crate::history::is_between(entry.time, self.after, self.before)
    }

    fn words_in(&self, text: &str) -> Vec<(u64, Range<usize>)> {
        let mut found = Vec::new();
        words(text, |word| {
            found.extend(self.terms.contains(&word.term).then_some((word.term, word.range)))
        });
        found
    }

    /// About `width` characters of the text, where it has most of the query's words.
    pub(crate) fn snippet(&self, text: &str, width: usize) -> String {
        let text = sanitize(text);
        let mut found = self.words_in(&text);
        found.truncate(MAX_SNIPPET_WORDS);
        let company = |(_, own): &&(u64, Range<usize>)| {
            let near =
                found.iter().filter(|(_, other)| other.start.abs_diff(own.start) <= width / 2);
            near.map(|(term, _)| term).collect::<HashSet<_>>().len()
        };
        let best = found.iter().rev().max_by_key(company).map_or(0..0, |(_, range)| range.clone());
        excerpt(&text, best, width)
    }

    pub(crate) fn describe(&self, Hit { source, entry }: &Hit, width: usize) -> Match {
        let snippet = self.snippet(&entry.text, width);
        let mut ranges: Vec<_> =
            self.words_in(&snippet).into_iter().map(|(_, range)| range).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            last.end = if overlaps { last.end.max(next.end) } else { last.end };
            overlaps
        });
        let (kind, title, path) = match (&source.place, &source.owner) {
            (Place::Talk { title }, _) if entry.is_call => (MatchKind::Call, title.clone(), None),
            (Place::Talk { title }, _) => (MatchKind::Message, title.clone(), None),
            (Place::File { path }, Owner::Library(_)) => {
                (MatchKind::Knowledge, None, Some(path.clone()))
            }
            (Place::File { path }, _) => (MatchKind::Note, None, Some(path.clone())),
        };
        let conversation = match &source.owner {
            Owner::Conversation(address) => address.key.to_string(),
            _ => String::new(),
        };
        let (role, time, turn) = (entry.role, entry.time, entry.turn.as_deref().map(str::to_owned));
        Match { conversation, title, role, time, snippet, kind, turn, path, words: ranges }
    }
}

/// The best `limit` hits with one for each message or passage, and whether there were more.
pub(crate) fn rank(sources: &[Source], query: &Query, limit: usize) -> (Vec<Hit>, bool) {
    let mut scores = by_words(sources, query);
    if let Some(vector) = &query.vector {
        add_meaning(sources, vector, &mut scores);
    }
    let mut found = Vec::new();
    for (source, scores) in sources.iter().zip(&scores).filter(|(_, scores)| !scores.is_empty()) {
        let mut best: Vec<Option<(f32, &Entry)>> = vec![None; source.segment.count as usize];
        for (entry, &score) in
            source.segment.entries.iter().zip(scores).filter(|(it, _)| query.admits(it))
        {
            if let Some(best) =
                best.get_mut(entry.number as usize).filter(|it| it.is_none_or(|it| it.0 < score))
            {
                *best = Some((score, entry));
            }
        }
        let score_at = |at: Option<usize>| at.and_then(|at| *best.get(at)?).map_or(0.0, |it| it.0);
        let shares =
            if matches!(source.place, Place::Talk { .. }) { NEIGHBOURS.as_slice() } else { &[] };
        for (at, (own, entry)) in best.iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?)))
        {
            let near = |(share, step): (&f32, usize)| {
                share * (score_at(at.checked_sub(step)) + score_at(Some(at + step)))
            };
            let score = own + shares.iter().zip(1..).map(near).sum::<f32>();

            found.extend((score > 0.0).then_some((score, entry, source)));
        }
    }
    let order = |one: &(f32, &Entry, &Source), other: &(f32, &Entry, &Source)| {
        other
            .0
            .total_cmp(&one.0)
            .then_with(|| (other.1.time, other.1.digest).cmp(&(one.1.time, one.1.digest)))
    };
    let has_more = found.len() > limit;
    if has_more {
        found.select_nth_unstable_by(limit, order);
        found.truncate(limit);
    }
    found.sort_by(order);
    let hits = found
        .into_iter()
        .map(|(_, entry, source)| Hit { source: source.clone(), entry: entry.clone() });
    (hits.collect(), has_more)
}

/// For each source, the scores of its entries, or none if it has no term of the query.
fn by_words(sources: &[Source], query: &Query) -> Vec<Vec<f32>> {
    let segments = || sources.iter().map(|source| &*source.segment);
    let count = segments().map(|it| it.entries.len()).sum::<usize>() as f32;
    let mean_length = (segments().map(|it| it.length).sum::<u64>() as f32 / count).max(1.0);
    let (mut scores, mut terms) = (vec![Vec::new(); sources.len()], Vec::from_iter(&query.terms));
    // Sums of floats depend on their order, and ties must fall alike each time.
    terms.sort_unstable();
    for term in terms {
        let holders =
            segments().filter_map(|it| it.postings.get(term)).map(Vec::len).sum::<usize>() as f32;
        let rarity = (1.0 + (count - holders + 0.5) / (holders + 0.5)).ln();
        for (segment, scores) in segments().zip(&mut scores) {
            for &(at, times) in segment.postings.get(term).into_iter().flatten() {
                scores.resize(segment.entries.len(), 0.0);
                if let Some((score, entry)) =
                    scores.get_mut(at as usize).zip(segment.entries.get(at as usize))
                {
                    let damping = K1 * (1.0 - B + B * entry.length as f32 / mean_length);
                    *score += rarity * times as f32 * (K1 + 1.0) / (times as f32 + damping);
                }
            }
        }
    }
    scores
}

/// An entry that has no embedding yet counts as average in meaning.
fn add_meaning(sources: &[Source], query: &Vector, scores: &mut [Vec<f32>]) {
    let likeness = |source: &Source| {
        let of = |entry: &Entry| source.vectors.as_ref()?.get(entry.digest)?.likeness(query);
        Vec::from_iter(source.segment.entries.iter().map(of))
    };
    let likeness: Vec<_> = sources.iter().map(likeness).collect();
    scores.iter_mut().zip(&likeness).for_each(|(scores, all)| scores.resize(all.len(), 0.0));
    let (_, of_words) = spread(scores.iter().flatten().copied());
    let (mean, of_meaning) = spread(likeness.iter().flatten().flatten().copied());
    for (score, likeness) in scores.iter_mut().flatten().zip(likeness.iter().flatten()) {
        let meaning = likeness.map_or(0.0, |it| (it - mean) / of_meaning);
        *score = *score / of_words + MEANING * meaning.max(0.0);
    }
}

/// The mean and the standard deviation, which is never zero.
fn spread(values: impl Iterator<Item = f32>) -> (f32, f32) {
    let (count, sum, squares) = values
        .map(f64::from)
        .fold((0.0, 0.0, 0.0), |all, it| (all.0 + 1.0, all.1 + it, all.2 + it * it));
    let (mean, mean_square) = (sum / f64::max(count, 1.0), squares / f64::max(count, 1.0));
    (mean as f32, (mean_square - mean * mean).max(1e-6).sqrt() as f32)
}
