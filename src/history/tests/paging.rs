use futures::{StreamExt, TryStreamExt};

use super::*;
use crate::history::{Cursor, Cut, Record};

fn ids(records: &[Record]) -> Vec<String> {
    records.iter().map(|record| record.id().to_owned()).collect()
}

fn ids_of(numbers: impl Iterator<Item = usize>) -> Vec<String> {
    numbers.map(|number| format!("m{number}")).collect()
}

fn frame(ids: &[&str], next_before: Option<&str>, has_more: bool) -> Value {
    let rows: Vec<_> = ids.iter().map(|id| json!({ "id": id })).collect();
    json!({ "messages": rows, "next_before": next_before, "has_more": has_more })
}

#[tokio::test]
async fn pages_join_up_while_turns_are_added() {
    for limit in [1, 3, 5, 10, 11] {
        let (history, pager) = serve(chat(10));
        let (mut cursor, mut seen) = (None, Vec::new());
        loop {
            let page = history.page(cursor, limit).await.unwrap();
            assert_eq!(page.records.len(), limit.min(10 - seen.len()));
            seen.splice(..0, ids(&page.records));
            *pager.rows.lock().unwrap() = chat(10 + seen.len());
            let Some(older) = page.older else { break };
            cursor = Some(serde_json::from_value::<Cursor>(json!(older)).unwrap());
        }
        assert_eq!(seen, ids_of(0..10));
    }
}

#[tokio::test]
async fn ten_thousand_light_records_take_two_requests() {
    let (history, pager) = serve(chat(10_000));
    let loaded = history.load().await.unwrap();
    assert_eq!((ids(&loaded.records), loaded.cut), (ids_of(0..10_000), None));
    assert_eq!(*pager.limits.lock().unwrap(), [101, 9_901]);
}

#[tokio::test]
async fn a_load_says_what_cut_it() {
    let (history, _) = serve([vec![summary()], chat(150)].concat());
    let loaded = history.load_at_most(120).await.unwrap();
    assert_eq!((ids(&loaded.records), loaded.cut), (ids_of(30..150), Some(Cut::Bound)));
    assert_eq!(history.load_at_most(151).await.unwrap().cut, Some(Cut::Compaction));
    let empty = serve(Vec::new()).0.load().await.unwrap();
    assert_eq!((empty.records.len(), empty.cut), (0, None));
    assert_eq!(history.load_at_most(0).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(history.page(None, usize::MAX).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn the_stream_and_the_tail_read_only_what_they_need() {
    let (history, pager) = serve(chat(1_500));
    assert_eq!(history.stream().next().await.unwrap().unwrap().id(), "m1499");
    let texts: Vec<_> = history.tail(3).await.unwrap().iter().map(|m| m.text()).collect();
    assert_eq!(texts, ["1497", "1498", "1499"]);
    assert_eq!(*pager.limits.lock().unwrap(), [101, 101]);
    let all: Vec<_> = history.stream().try_collect().await.unwrap();
    assert_eq!(ids(&all), ids_of((0..1_500).rev()));
}

#[tokio::test]
async fn the_tail_holds_all_of_a_long_reply() {
    let rows = std::iter::once(user("go")).chain((0..250).map(|_| assistant("x")));
    let tail = serve(numbered(rows)).0.tail(1).await.unwrap();
    assert_eq!((tail.len(), tail[0].text().matches('x').count()), (1, 250));
}

#[tokio::test]
async fn the_tail_is_the_same_when_a_page_begins_among_the_copies_of_a_message() {
    let request = user("go");
    for copy in [foreign("go"), request.clone()] {
        // The first page holds 100 records, so each length puts its start somewhere else.
        for length in 95..=100 {
            let mut rows = vec![user("hi"), assistant("hello"), request.clone()];
            rows.extend([assistant("lost"), copy.clone(), assistant("lost"), copy.clone()]);
            rows.extend(vec![assistant("x"); length]);
            let (history, _) = serve(numbered(rows));
            let all = crate::history::project(&history.load().await.unwrap().records);
            for count in 1..=3 {
                assert_eq!(history.tail(count).await.unwrap(), all[all.len() - count..]);
            }
        }
    }
}

#[tokio::test]
async fn heavy_pages_shrink() {
    let picture = user_with("la-1", json!([image_part(150_000)]));
    let (history, pager) =
        serve(numbered(vec![json!({}); 200].into_iter().chain(vec![picture; 100])));
    assert_eq!(history.load().await.unwrap().records.len(), 300);
    let limits = pager.limits.lock().unwrap();
    assert!(limits[1] < limits[0], "{limits:?}");
}

#[tokio::test]
async fn a_page_that_closes_the_link_is_asked_for_in_parts() {
    let pager = Rows { rows: Mutex::new(chat(600)), max_frame: Some(30_000), ..Rows::default() };
    let loaded = History::new(Arc::new(pager)).load().await.unwrap();
    assert_eq!(ids(&loaded.records), ids_of(0..600));

    let down = script(vec![Err(Error::new(ErrorKind::Disconnected, "down")); 3]);
    assert_eq!(down.load().await.unwrap_err().kind(), ErrorKind::Disconnected);
}

#[tokio::test]
async fn a_cursor_that_letta_forgot_is_an_error_and_not_the_newest_page() {
    let (history, pager) = serve(chat(40));
    let cursor = history.page(None, 20).await.unwrap().older;
    *pager.rows.lock().unwrap() = [&[summary()], &chat(40)[20..]].concat();
    assert_eq!(ids(&history.page(cursor.clone(), 5).await.unwrap().records), ["summary"]);
    pager.rows.lock().unwrap().remove(1);
    assert_eq!(history.page(cursor, 5).await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn each_fault_is_an_error_that_ends_the_stream() {
    let first = frame(&["d", "c", "b"], Some("b"), true);
    let with_row = |row| json!({ "messages": [row], "has_more": false });
    let cases = [
        ("without an id", vec![with_row(json!({ "message_type": "user_message" }))]),
        ("without an id", vec![frame(&[""], None, false)]),
        ("repeats", vec![frame(&["a", "a"], None, false)]),
        ("repeats", vec![first.clone(), frame(&["b", "d"], None, false)]),
        ("more records than", vec![json!({ "messages": chat(102), "has_more": false })]),
        ("doesn't advance", vec![frame(&["a"], None, true)]),
        ("doesn't advance", vec![first.clone(), first.clone()]),
        ("doesn't advance", vec![first.clone(), frame(&["b", "a"], Some("c"), true)]),
        ("is empty", vec![frame(&[], Some("a"), true)]),
        ("no longer fits", vec![first.clone(), frame(&[], None, false)]),
        ("no longer fits", vec![first.clone(), frame(&["a"], None, false)]),
        ("another agent's", vec![with_row(json!({ "id": "a", "agent_id": "agent-2" }))]),
        ("can't be read", vec![json!({ "messages": 7 })]),
    ];
    for (expected, frames) in cases {
        let history = script(frames.iter().map(|frame| Ok(frame.to_string())).collect());
        let items: Vec<_> = history.stream().collect().await;
        let error = items.last().unwrap().as_ref().unwrap_err();
        assert!(error.to_string().contains(expected), "{expected}: {error}");
    }
}

#[tokio::test]
async fn half_a_surrogate_pair_does_not_block_history() {
    let row = r#"{"id":"a","message_type":"user_message","content":"\ud83d|\ud83d\ude00|\\ud83d|\ude00"}"#;
    let history = script(vec![Ok(format!(r#"{{"messages":[{row}],"has_more":false}}"#))]);
    let records = history.load().await.unwrap().records;
    assert_eq!(records[0].text(), "\u{fffd}|😀|\\ud83d|\u{fffd}");
}
