use std::sync::{Arc, Mutex};

use futures::{StreamExt, TryStreamExt};
use letta_agent::{
    Conversation, ErrorKind, Permission, Runtime, Server,
    history::{Cursor, Cut, Record, RecordKind, project},
    testing::{Gate, Reply, TestServer},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{common::*, from_history, from_transcript, kind, texts};

fn ids(records: &[Record]) -> Vec<&str> {
    records.iter().map(Record::id).collect()
}

/// All records before the cursor, oldest first, read `limit` at a time.
async fn pages(
    chat: &Conversation,
    mut cursor: Option<Cursor>,
    limit: usize,
) -> letta_agent::Result<Vec<Record>> {
    let mut records = Vec::new();
    loop {
        let page = chat.history().page(cursor, limit).await?;
        assert!(page.records.len() <= limit);
        records.splice(..0, page.records);
        // As it would come back from a browser.
        cursor = serde_json::from_value(json!(page.older)).unwrap();
        if cursor.is_none() {
            return Ok(records);
        }
    }
}

#[tokio::test]
async fn pages_join_up_during_a_turn_after_a_fork_and_across_a_compaction() {
    let (model, runtime) = pool::start().await;
    let chat =
        chat(&runtime, define("desk").tool(Ledger::default().tool(), Permission::Allow)).await;
    let history = chat.history();
    assert!(pages(&chat, None, 5).await.unwrap().is_empty());
    assert!(history.tail(5).await.unwrap().is_empty());
    for number in 1..=4 {
        model.push([
            pay(number),
            Reply::new().and_reasoning("so").and_text(format!("reply {number}")),
        ]);
        run(&chat, format!("turn {number}")).await;
    }
    let before = history.load().await.unwrap();
    assert_eq!((before.records.len(), before.cut), (20, None));
    for limit in [1, 2, 3, 19, 20, 10_000] {
        assert_eq!(ids(&pages(&chat, None, limit).await.unwrap()), ids(&before.records), "{limit}");
    }
    let mut streamed: Vec<_> = history.stream().try_collect().await.unwrap();
    streamed.reverse();
    assert_eq!(ids(&streamed), ids(&before.records));
    let bounded = history.load_at_most(7).await.unwrap();
    assert_eq!(
        (ids(&bounded.records), bounded.cut),
        (ids(&before.records[13..]), Some(Cut::Bound))
    );
    assert_eq!(history.load_at_most(20).await.unwrap().cut, None);

    let newest = history.page(None, 3).await.unwrap();
    let gate = Gate::new();
    model.push([pay(5), Reply::text("reply").and_wait(&gate).and_text(" 5")]);
    let mut turn = chat.send("turn 5").await.unwrap();
    while within(turn.next()).await.is_some() && turn.message().text().is_empty() {}
    let older = pages(&chat, newest.older.clone(), 4).await.unwrap();
    assert_eq!(ids(&older), ids(&before.records[..17]));
    let during = pages(&chat, None, 4).await.unwrap();
    assert_eq!(ids(&during[..20]), ids(&before.records));
    assert_eq!(project(&during)[8].text(), "turn 5");
    assert_eq!(kind(chat.fork("copy").await), ErrorKind::Busy);
    assert_eq!(kind(chat.compact().await), ErrorKind::Busy);
    gate.open();
    assert_eq!(within(turn.text()).await.unwrap(), "reply 5");

    let whole = texts(&from_history(&chat).await);
    let copy = chat.fork("copy").await.unwrap();
    assert_eq!(texts(&project(&pages(&copy, None, 3).await.unwrap())), whole);
    assert_eq!(kind(pages(&copy, newest.older, 3).await), ErrorKind::NotFound);
    run(&copy, "only in the copy").await;
    assert_eq!(last_request(&model).user_texts().len(), 6);
    assert_eq!(texts(&from_history(&copy).await)[10..], ["only in the copy", "ok"]);
    assert_eq!(texts(&from_transcript(&copy).await), texts(&from_history(&copy).await));
    assert_eq!(texts(&from_history(&chat).await), whole);

    let (early, late) =
        (history.page(None, 21).await.unwrap().older, history.page(None, 1).await.unwrap().older);
    model.push([Reply::error(400, "no summary today"), Reply::text("They paid five times.")]);
    assert!(within(chat.compact()).await.unwrap_err().to_string().contains("no summary today"));
    assert_eq!(texts(&from_history(&chat).await), whole);
    within(chat.compact()).await.unwrap();
    let after = history.load().await.unwrap();
    assert_eq!((after.cut, after.records[0].kind()), (Some(Cut::Compaction), RecordKind::Summary));
    assert!(after.records[0].text().contains("They paid five times."));
    assert_eq!(kind(pages(&chat, early, 2).await), ErrorKind::NotFound);
    let all_but_newest = &after.records[..after.records.len() - 1];
    assert_eq!(ids(&pages(&chat, late, 2).await.unwrap()), ids(all_but_newest));
    let shown = texts(&project(&after.records));
    assert!(shown.len() < whole.len() && whole.ends_with(&shown), "{shown:?}");
    assert_eq!(run(&chat, "turn 6").await.text, "ok");
    assert!(!last_request(&model).mentions("turn 1"));
    assert_eq!(
        texts(&from_transcript(&chat).await),
        [whole, vec!["turn 6".into(), "ok".into()]].concat()
    );
    runtime.shutdown().await.unwrap();
}

/// A relay in front of the server that keeps all that the server says.
async fn tap(server: &TestServer) -> (Server, Arc<Mutex<Vec<u8>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream =
        format!("127.0.0.1:{}", reqwest::Url::parse(server.url()).unwrap().port().unwrap());
    let url = server.url().replace(&upstream, &listener.local_addr().unwrap().to_string());
    let heard = Arc::<Mutex<Vec<u8>>>::default();
    let log = Arc::clone(&heard);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let letta = TcpStream::connect(&upstream).await.unwrap();
            let ((mut from_client, mut to_client), (mut from_letta, mut to_letta)) =
                (client.into_split(), letta.into_split());
            tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_letta).await });
            let log = Arc::clone(&log);
            tokio::spawn(async move {
                let mut chunk = Vec::new();
                while from_letta.read_buf(&mut chunk).await? > 0 {
                    log.lock().unwrap().extend(&chunk);
                    to_client.write_all(&chunk).await?;
                    chunk.clear();
                }
                std::io::Result::Ok(())
            });
        }
    });
    (Server::remote(url).without_gateway().token(server.token()), heard)
}

#[tokio::test]
async fn opening_a_long_conversation_reads_only_its_tail() {
    let (model, server, dir) =
        (model().await, TestServer::start().await.unwrap(), tempfile::tempdir().unwrap());
    let builder = Runtime::builder("test").state_dir(dir.path()).provider(model.provider());
    let desk = || define("desk").tool(Ledger::default().tool(), Permission::Allow);
    let runtime = builder.clone().server(server.remote().without_gateway()).start().await.unwrap();
    let long = chat(&runtime, desk()).await;
    run(&long, "the oldest words").await;
    // Each call makes two records, so these fill more than a first page.
    model.push([(0..50).fold(Reply::new(), |reply, n| reply.and_call("pay", json!({"cents": n})))]);
    run(&long, "pay everyone").await;
    // A tail reads one message further, to be sure that its first isn't a copy of that.
    run(&long, "lately").await;
    run(&long, "the newest words").await;
    runtime.shutdown().await.unwrap();

    let (tapped, heard) = tap(&server).await;
    let has_sent = |text| String::from_utf8_lossy(&heard.lock().unwrap()).contains(text);
    let runtime = builder.server(tapped).start().await.unwrap();
    let long = chat(&runtime, desk()).await;
    assert!(!has_sent("the newest words"));
    assert_eq!(texts(&long.history().tail(2).await.unwrap()), ["the newest words", "ok"]);
    assert!(has_sent("the newest words") && !has_sent("the oldest words"));
    // A turn also asks for the very first record, which has Letta check its file.
    assert_eq!(run(&long, "back again").await.text, "ok");
    assert!(!has_sent("pay everyone"));

    let whole = from_history(&long).await;
    assert!(has_sent("pay everyone"));
    assert_eq!((whole.len(), whole[3].tool_calls().count()), (10, 50));
    assert_eq!(long.history().tail(7).await.unwrap(), whole[3..]);
    runtime.shutdown().await.unwrap();
}
