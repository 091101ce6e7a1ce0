//! Talk from another system.

use std::time::{Duration, SystemTime};

use letta_agent::{ErrorKind, Message, Part, Role};

use crate::common::*;

fn talk(count: u64) -> Vec<Message> {
    let message = |number: u64| {
        let mut message = Message::new([Role::User, Role::Assistant][number as usize % 2]);
        message.parts.push(Part::text(format!("[{number}] {}", "word ".repeat(100))));
        message.time = Some(SystemTime::UNIX_EPOCH + Duration::from_secs(1_600_000_000 + number));
        message
    };
    (0..count).map(message).collect()
}

#[tokio::test]
#[ignore = "slow"]
async fn it_is_in_the_transcript_and_the_model_gets_its_newest_part_once() {
    let (model, mut runtime) = start().await;
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    let (long, used) =
        (agent.conversation("long").await.unwrap(), chat(&runtime, define("desk")).await);
    for messages in [talk(2_000), talk(2_000), Vec::new()] {
        long.import(messages).await.unwrap();
    }
    let transcript = long.transcript().await.unwrap().unwrap();
    assert!(transcript.messages().eq(&talk(2_000)) && model.requests().is_empty());
    assert_eq!(agent.search("[1999]").await.unwrap().matches[0].time, talk(2_000)[1999].time);

    run(&used, "Before").await;
    used.import(talk(2)).await.unwrap();
    runtime.restart().await.unwrap();
    let agent = runtime.open(define("desk").build().unwrap()).await.unwrap();
    for (key, shown, hidden) in [("long", "[1999]", "[0]"), ("main", "[0]", "[2]")] {
        let chat = agent.conversation(key).await.unwrap();
        for text in ["Hello", "Again"] {
            assert_eq!(run(&chat, text).await.text, "ok");
            let body = last_request(&model).json().to_string();
            assert_eq!([shown, hidden].map(|it| body.matches(it).count()), [1, 0], "{key}");
        }
        chat.archive().await.unwrap();
        assert_eq!(chat.import(talk(4)).await.unwrap_err().kind(), ErrorKind::Archived);
    }
    assert_eq!(last_request(&model).user_texts(), ["Before", "Hello", "Again"]);
    runtime.shutdown().await.unwrap();
}
