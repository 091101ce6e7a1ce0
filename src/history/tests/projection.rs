use proptest::prelude::*;

use super::*;
use crate::{
    CallStatus, Message, Part, Role,
    history::{Record, project, project_within},
    letta::protocol::note,
    types::sanitize::sanitize,
};

fn call(id: &str, name: &str) -> Value {
    let call = json!({ "tool_call_id": id, "name": name, "arguments": "{\"a\":1}" });
    json!({ "message_type": "approval_request_message", "tool_call": call })
}

fn result(id: &str, status: &str, output: &str) -> Value {
    json!({
        "message_type": "tool_return_message",
        "tool_call_id": id, "status": status, "tool_return": output,
    })
}

fn projected(rows: impl IntoIterator<Item = Value>) -> Vec<Message> {
    let records: Vec<_> = numbered(rows).into_iter().filter_map(Record::from_wire).collect();
    project(&records)
}

/// Each message as `Role: part|part`.
fn shown(rows: impl IntoIterator<Item = Value>) -> Vec<String> {
    let part = |part: &Part| match part {
        Part::Text { text } => text.clone(),
        Part::Image { image } => format!("[{} {}]", image.size, image.data.is_some()),
        Part::ToolCall { call } => format!("{}={}", call.name, call.output.as_deref().unwrap()),
    };
    let line = |message: &Message| {
        format!(
            "{:?}: {}",
            message.role,
            message.parts.iter().map(part).collect::<Vec<_>>().join("|")
        )
    };
    projected(rows).iter().map(line).collect()
}

#[test]
fn a_turn_is_two_messages_without_the_plumbing() {
    let content =
        [text_part(&note::reminder("note")), text_part(" a "), image_part(9), text_part("b")];
    let rows = [
        summary(),
        json!({ "message_type": "system_message", "content": "prompt" }),
        user_with("la-1", json!(content)),
        json!({ "message_type": "reasoning_message", "reasoning": "hm" }),
        assistant("\n one"),
        call("1", "memory_write"),
        result("1", "success", "saved"),
        foreign("<system-reminder>dreamt</system-reminder>\n"),
        assistant(" "),
        assistant("two"),
        call("1", "add"),
        call("2", "never_answered"),
        result("1", "success", "3"),
        assistant("three"),
    ];
    assert_eq!(shown(rows.clone()), ["User:  a |[9 true]|b", "Assistant: one\n\ntwo|add=3|three"]);
    let reply = &projected(rows)[1];
    assert_eq!(reply.time, crate::types::time::parse("2026-01-02T03:04:05.678Z"));
    assert_eq!(reply.tool_calls().next().unwrap().arguments, json!({ "a": 1 }));
}

#[test]
fn text_around_reasoning_in_one_step_is_not_separated() {
    let (mut first, mut second) = (assistant("a"), assistant(" b"));
    (first["id"], second["id"]) = (json!("step"), json!("step:assistant:2"));
    assert_eq!(shown([first, second]), ["Assistant: a b"]);
}

#[test]
fn a_turn_with_only_a_note_gets_its_own_reply() {
    let rows = [user("q"), assistant("a"), user(&note::reminder("approved")), assistant("b")];
    assert_eq!(shown(rows), ["User: q", "Assistant: a", "Assistant: b"]);
}

#[test]
fn statuses_come_from_marks_and_reused_ids_stay_apart() {
    use CallStatus::*;
    let marked = [
        (Succeeded, "x"),
        (Failed, "[tool failed] x"),
        (Denied, "[call denied] x"),
        (Refused, "[call refused] x"),
        (Pending, "[call pending] x"),
        (Unknown, "[effect unknown] x"),
    ];
    let marked = marked.map(|(status, text)| (result("same", "success", text), status, "x"));
    let unmarked = [
        (result("same", "error", "x"), Failed, "x"),
        (result("same", "error", "Interrupted by user"), Unknown, "Interrupted by user"),
        (result("same", "error", "Turn did not complete"), Unknown, "Turn did not complete"),
    ];
    let cases = [&marked[..], &unmarked].concat();
    let reply = projected(cases.iter().flat_map(|case| [call("same", "add"), case.0.clone()]));
    let calls = reply[0].tool_calls().map(|call| (call.status, call.output.as_deref().unwrap()));
    assert_eq!(calls.collect::<Vec<_>>(), cases.iter().map(|c| (c.1, c.2)).collect::<Vec<_>>());
}

#[test]
fn only_a_refusal_of_a_built_in_has_a_mark() {
    let said = "[call denied] No.";
    let rows = ["success", "error"].map(|status| [call("1", "Bash"), result("1", status, said)]);
    let reply = projected(rows.concat());
    let calls = reply[0].tool_calls().map(|call| (call.status, call.output.as_deref().unwrap()));
    assert!(calls.eq([(CallStatus::Succeeded, said), (CallStatus::Denied, "No.")]));
}

#[test]
fn retry_copies_go_and_real_repeats_stay() {
    let retried =
        [user("q"), assistant("cut"), foreign("q"), foreign("q"), assistant("cut"), foreign("q")];
    let rows = retried.into_iter().chain([assistant("a"), user("q"), assistant("b")]);
    assert_eq!(shown(rows), ["User: q", "Assistant: a", "User: q", "Assistant: b"]);
    assert_eq!(shown([foreign("q"), assistant("a"), foreign("q")]).len(), 3);
    assert_eq!(
        shown([user("q"), call("1", "add"), result("1", "success", ""), foreign("q")]).len(),
        3
    );
}

#[test]
fn envelopes_and_reminders_are_hidden_unless_typed() {
    for kind in ["heartbeat", "system_message", "system_alert", "memory_warning", "user_message"] {
        let envelope = json!({ "type": kind, "message": "hi" }).to_string();
        let unwrapped = (kind == "user_message").then_some("User: hi");
        assert_eq!(shown([foreign(&envelope)]), Vec::from_iter(unwrapped));
        assert_eq!(shown([user(&envelope)]), [format!("User: {envelope}")]);
    }
    let tagged = "a<system-reminder>x</system-reminder>b &lt;i> <system-reminder>unclosed";
    assert_eq!(shown([foreign(tagged)]), ["User: ab &lt;i>"]);
    assert_eq!(shown([user(&note::escape_tags(tagged))]), [format!("User: {tagged}")]);
}

#[test]
fn the_newest_images_are_restored_and_bad_ones_never() {
    let mut mistyped = image_part(9);
    mistyped["source"]["media_type"] = json!("image/png");
    let remote =
        json!({ "type": "image", "source": { "type": "url", "url": "https://a.invalid" } });
    assert_eq!(
        shown([user_with("la-1", json!([mistyped, remote]))]),
        ["User: [0 false]|[0 false]"]
    );

    let mut parts = vec![image_part(4 << 20); 12];
    parts.insert(0, image_part(9));
    let expected = format!("User: [9 false]{}", "|[4194304 true]".repeat(12));
    assert_eq!(shown([user_with("la-1", Value::Array(parts))]), [expected]);
}

#[tokio::test]
async fn the_host_sets_how_much_of_the_images_is_restored() {
    let (history, _) = serve(numbered([user_with("la-1", json!(vec![image_part(9); 3]))]));
    let messages = history.clone().max_image_bytes(18).tail(1).await.unwrap();
    let has_data = |part: &Part| matches!(part, Part::Image { image } if image.data.is_some());
    assert!(messages[0].parts.iter().map(has_data).eq([false, true, true]));
    assert_eq!(project_within(&history.load().await.unwrap().records, 18), messages);
}

const TRICKY: &str = "(</?system-reminder>|< /SYSTEM-reminder|\\{\"type\":\"heartbeat\"\\}|\\x1b\\[|[ \n<a]|\\PC){0,6}";

fn any_row() -> impl Strategy<Value = Value> {
    (0..7, TRICKY, "[12]").prop_map(|(kind, text, id)| match kind {
        0 => user(&note::escape_tags(&text)),
        1 => foreign(&text),
        2 => assistant(&text),
        3 => call(&id, "add"),
        4 => call(&id, "memory_read"),
        5 => result(&id, "success", &text),
        _ => json!({ "message_type": "user_message", "content": [7, { "type": "image" }] }),
    })
}

proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn any_records_give_clean_messages(rows in prop::collection::vec(any_row(), 0..14)) {
        for message in projected(rows) {
            prop_assert!(!message.parts.is_empty());
            let mut after_text = false;
            for part in &message.parts {
                if let Part::Text { text } = part {
                    prop_assert!(!text.trim().is_empty() && *text == sanitize(text));
                    let tidy = !after_text && text == text.trim_start();
                    prop_assert!(message.role == Role::User || tidy);
                }
                after_text = matches!(part, Part::Text { .. });
            }
            for call in message.tool_calls() {
                prop_assert!(call.name == "add" && !call.output.as_ref().unwrap().contains('\x1b'));
            }
        }
    }

    #[test]
    fn what_was_typed_is_shown(typed in TRICKY) {
        let typed = format!("{typed}\n.");
        prop_assert_eq!(projected([user(&note::escape_tags(&typed))])[0].text(), sanitize(&typed));
    }
}
