use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::{
    Role,
    history::{Search, Target, project_text, search},
    store::transcript::TranscriptTurn,
    util::needle::Needle,
};

fn target(key: &str, history: History) -> Target {
    let turns = Box::pin(async move {
        Ok(vec![TranscriptTurn::imported(
            "turn".into(),
            project_text(&history.load().await?.records),
        )])
    });
    Target {
        key: key.into(),
        title: Some(format!("\x1b[1m{key}")),
        last_active: std::time::UNIX_EPOCH,
        turns,
    }
}

/// Three conversations of four records, which all match `tea`.
fn three() -> Vec<Target> {
    let rows = || numbered([user("tea 1"), assistant("tea 2"), user("tea 3"), assistant("tea 4")]);
    ["a", "b", "c"].map(|key| target(key, serve(rows()).0)).into()
}

#[tokio::test]
async fn matches_are_visible_text_newest_first() {
    let hidden = foreign("<system-reminder>a.c</system-reminder>");
    let rows =
        numbered([hidden, user("is A.C on?"), assistant("abc"), user("x"), assistant("a.c\nis")]);
    let results = search("a.c".into(), vec![target("k", serve(rows).0)]).await.unwrap();
    let found: Vec<_> = results.matches.iter().map(|m| (m.role, m.snippet.as_str())).collect();
    assert_eq!(found, [(Role::Assistant, "a.c is"), (Role::User, "is A.C on?")]);
    let first = &results.matches[0];
    assert_eq!((first.conversation.as_str(), first.title.as_deref()), ("k", Some("k")));
    assert!(first.time.is_some() && !results.truncated && !results.cancelled);
}

#[tokio::test]
async fn a_snippet_has_the_length_that_is_asked_for() {
    let text = format!("{0}tea{0}", "x".repeat(200));
    let snippet = async |options: Search| {
        let targets = vec![target("k", serve(numbered([user(&text)])).0)];
        search(options, targets).await.unwrap().matches.remove(0).snippet
    };
    assert_eq!(snippet("tea".into()).await.trim_matches('…').len(), 220);
    for (chars, expected) in [(0, "…tea…"), (7, "…xxteaxx…"), (usize::MAX, &text)] {
        assert_eq!(snippet(Search::new("tea").snippet_chars(chars)).await, expected);
    }
}

#[tokio::test]
async fn each_limit_flags_only_a_real_cut() {
    let tea = || Search::new("tea");
    let cases = [
        (tea().max_conversations(2), 8),
        (tea().max_records_each(1), 3),
        (tea().max_records(6), 6),
        (tea().max_records(8), 8),
        (tea().max_matches(4), 4),
        (tea().max_matches(11), 11),
        (tea().max_conversations(3).max_records_each(4).max_records(12).max_matches(12), 12),
    ];
    for (options, count) in cases {
        let results = search(options, three()).await.unwrap();
        assert_eq!((results.matches.len(), results.truncated), (count, count < 12));
    }
}

#[tokio::test]
async fn cancelling_keeps_what_was_found() {
    let (progress, mut reports) = tokio::sync::mpsc::unbounded_channel();
    let options = Search::new("tea")
        .on_progress(move |report| progress.send(report).unwrap())
        .cancel_on(async move {
            let report = reports.recv().await.unwrap();
            assert_eq!(
                (report.conversations, report.total_conversations, report.matches),
                (1, 4, 4)
            );
        });
    let mut targets = three();
    targets.insert(1, target("hangs", script(Vec::new())));
    let results = tokio::spawn(search(options, targets)).await.unwrap().unwrap();
    assert_eq!((results.matches.len(), results.cancelled, results.truncated), (4, true, true));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_keeps_what_was_found() {
    let mut targets = three();
    targets.push(target("hangs", script(Vec::new())));
    let results = search("tea".into(), targets).await.unwrap();
    assert_eq!((results.matches.len(), results.cancelled, results.truncated), (12, false, true));
}

#[tokio::test]
async fn a_vanished_conversation_is_skipped_but_a_fault_is_an_error() {
    let after = |kind| {
        let broken = target("broken", script(vec![Err(Error::new(kind, "no"))]));
        search("tea".into(), std::iter::once(broken).chain(three()).collect())
    };
    let results = after(ErrorKind::NotFound).await.unwrap();
    assert_eq!((results.matches.len(), results.truncated), (12, true));
    assert_eq!(after(ErrorKind::Server).await.unwrap_err().kind(), ErrorKind::Server);
}

#[test]
fn bad_options_are_refused() {
    Search::new("é".repeat(200)).timeout(Duration::MAX).validate().unwrap();
    for options in ["".into(), " ".into(), "é".repeat(201).into(), Search::new("a").max_matches(0)]
    {
        assert_eq!(options.validate().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn case_is_ignored_beyond_ascii() {
    let pairs = [("STRASSE", "Straße"), ("ß", "ẞ"), ("istanbul", "İstanbul"), ("οδοσ", "ΟΔΟΣ")];
    for (a, b) in pairs {
        assert_eq!(Needle::new(a).snippet(b, 220).as_deref(), Some(b));
        assert_eq!(Needle::new(b).snippet(a, 220).as_deref(), Some(a));
    }
    assert_eq!(Needle::new("é").snippet("e", 220), None);
}

proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn a_snippet_holds_its_match(
        before in "[İßa🦀\u{301}\u{307} ]{0,300}",
        word in "Q[İßz🦀\u{301}]{0,20}Q",
        after in "[İßa🦀\u{301}\u{307} ]{0,300}",
    ) {
        let text = format!("{before}{word}{after}");
        for query in [word.to_lowercase(), word.to_uppercase()] {
            let snippet = Needle::new(&query).snippet(&text, 220).unwrap();
            prop_assert!(snippet.contains(&word) && snippet.chars().count() <= 222);
            let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
            prop_assert!(line.contains(snippet.trim_matches('…')));
        }
    }
}
