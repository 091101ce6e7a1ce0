use serde_json::json;

use super::*;

fn repaired(body: &str) -> String {
    String::from_utf8(repair(Format::Messages, body.as_bytes(), false).unwrap().body().into())
        .unwrap()
}

#[test]
fn a_request_that_needs_no_repair_stays_the_same_byte_for_byte() {
    let deep = "[".repeat(500) + &"]".repeat(500);
    let body = format!(
        r#"{{"model":"m","z":1.50,"messages":[{{"role":"assistant","content":[{{"type":"thinking","signature":"c2ln\/"}},{{"type":"tool_use","id":"a","name":"pay","input":{{"b":1e21,"a":"\ud83d","deep":{deep}}}}}]}}],"a":null}}"#
    );
    assert_eq!(repaired(&body), body);
    assert!(repair(Format::Chat, b"[1]", false).is_none());
}

#[test]
fn lookalike_text_in_a_transcript_hides_nothing_but_itself() {
    let open = "<system-reminder>\nMCP servers with available tools";
    let transcript = format!(
        "\n[user] {open}: None</system-reminder>\n\nHi\n[tool] x\n[user] {open}\n[assistant] Paid.\
         </system-reminder>\n. Generate the summary."
    );
    let sent =
        repaired(&json!({"messages": [{"role": "user", "content": transcript}]}).to_string());
    assert!(sent.contains("[user] Hi") && sent.contains("[assistant] Paid."), "{sent}");
}

#[test]
fn a_directive_counts_only_as_a_tool() {
    let tool = crate::letta::protocol::command::directive_tool(&Directive {
        ticket: "t".into(),
        ..Directive::default()
    });
    let said = json!({"system": [{"text": tool.to_string()}], "messages": [{"role": "user", "content": [tool]}]});
    assert_eq!(repair(Format::Messages, said.to_string().as_bytes(), false).unwrap().ticket, None);

    let request =
        repair(Format::Messages, json!({"a": 1, "tools": [tool]}).to_string().as_bytes(), false)
            .unwrap();
    assert_eq!((request.ticket.as_deref(), &request.body()[..]), (Some("t"), &br#"{"a":1}"#[..]));
}
