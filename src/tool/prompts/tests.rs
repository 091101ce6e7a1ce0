use std::collections::VecDeque;

use futures::{FutureExt, StreamExt};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::types::interaction::{Answer, Choice, InteractionKind, Origin};

fn request(id: usize, kind: InteractionKind) -> InteractionRequest {
    let origin = Origin {
        agent: "a".into(),
        tenant: None,
        conversation: "c".into(),
        turn: "t".into(),
        context: Value::Null,
    };
    InteractionRequest { id: id.to_string(), origin, text: String::new(), kind }
}

fn approval(id: usize) -> InteractionRequest {
    request(
        id,
        InteractionKind::Approval {
            tool: "pay".into(),
            arguments: json!({}),
            summary: None,
            warning: None,
        },
    )
}

#[test]
fn a_response_is_checked_against_its_request_and_a_bad_one_leaves_it_open() {
    let question = |free_text, multi_select| {
        let options = ["a", "b"].map(|id| Choice { id: id.into(), label: id.into() }).into();
        request(0, InteractionKind::Question { options, free_text, multi_select })
    };
    let answer = |answer: Answer| InteractionResponse::answer("0", answer);
    let cases = [
        (approval(0), InteractionResponse::approve("1"), false),
        (approval(0), answer("yes".into()), false),
        (approval(0), InteractionResponse::deny("0", "é".repeat(2001)), false),
        (approval(0), InteractionResponse::deny("0", ""), true),
        (question(true, true), InteractionResponse::approve("0"), false),
        (question(true, true), InteractionResponse::defer("0"), false),
        (question(true, true), answer(Answer::options(["c"])), false),
        (question(true, true), answer(Answer::options(["a", "a"])), false),
        (question(true, true), answer(Answer::options([""; 0])), false),
        (question(true, true), answer(" ".into()), false),
        (question(true, true), answer("é".repeat(2001).into()), false),
        (
            question(true, true),
            answer(Answer::options(["a", "b"]).with_text("é".repeat(2000))),
            true,
        ),
        (question(true, false), answer(Answer::options(["a", "b"])), false),
        (question(false, true), answer(Answer::options(["a"]).with_text("more")), false),
        (question(false, false), InteractionResponse::cancel("0"), true),
    ];
    for (request, response, fits) in cases {
        assert_eq!(serde_json::from_value::<InteractionRequest>(json!(request)).unwrap(), request);
        assert_eq!(
            serde_json::from_value::<InteractionResponse>(json!(response)).unwrap(),
            response
        );
        let broker = ToolInteractions::new();
        let mut prompts = broker.connect().unwrap();
        let _asked = broker.ask(request, terms()).unwrap();
        let prompt = prompts.next().now_or_never().flatten().unwrap();
        let result = prompt.respond(response.clone()).map_err(|error| error.kind());
        assert_eq!(
            result,
            if fits { Ok(()) } else { Err(ErrorKind::InvalidResponse) },
            "{response:?}"
        );
        assert_eq!(broker.open_requests().is_empty(), fits);
    }
}

#[derive(Clone, Debug)]
enum Action {
    Connect,
    Disconnect,
    Ask,
    Take,
    Approve,
    DropPrompt,
    ApproveById(usize),
    Expire(usize),
    Close,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        6 => Just(Action::Connect),
        2 => Just(Action::Disconnect),
        12 => Just(Action::Ask),
        12 => Just(Action::Take),
        8 => Just(Action::Approve),
        4 => Just(Action::DropPrompt),
        4 => (0..8_usize).prop_map(Action::ApproveById),
        4 => (0..8_usize).prop_map(Action::Expire),
        1 => Just(Action::Close),
    ]
}

proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn a_turn_is_approved_exactly_when_someone_was_told_that_their_approval_counted(
        actions in prop::collection::vec(action(), 0..60),
    ) {
        let broker = ToolInteractions::new();
        let (mut renderer, mut shown, mut last_shown) = (None, VecDeque::<Prompt>::new(), None);
        // For each prompt: the turn's side, what it got on expiry, and the approvals that counted.
        let mut turns: Vec<(Asked, Option<Reply>, u32)> = Vec::new();
        let index = |prompt: &Prompt| prompt.request().id.parse::<usize>().unwrap();
        for action in actions {
            match action {
                Action::Connect => if let Ok(prompts) = broker.connect() {
                    prop_assert!(renderer.replace(prompts).is_none(), "two renderers at once");
                },
                Action::Disconnect => renderer = None,
                Action::Ask => turns.extend(broker.ask(approval(turns.len()), terms()).map(|asked| (asked, None, 0))),
                Action::Take => if let Some(prompt) = renderer.as_mut().and_then(|r| r.next().now_or_never()).flatten() {
                    prop_assert!(last_shown.replace(index(&prompt)) < Some(index(&prompt)), "out of order");
                    shown.push_back(prompt);
                },
                Action::Approve => if let Some(prompt) = shown.pop_front() {
                    let (turn, was_withdrawn) = (index(&prompt), prompt.withdrawn().now_or_never().is_some());
                    prop_assert_eq!(prompt.approve(), !was_withdrawn);
                    turns[turn].2 += u32::from(!was_withdrawn);
                },
                Action::DropPrompt => drop(shown.pop_back()),
                Action::ApproveById(turn) => if broker.respond(InteractionResponse::approve(turn.to_string())).is_ok() {
                    turns[turn].2 += 1;
                },
                Action::Expire(turn) => if let Some((asked, got @ None, _)) = turns.get_mut(turn) {
                    *got = Some(asked.expire().unwrap_or(Reply::Cancel));
                },
                Action::Close => broker.close(),
            }
            prop_assert!(renderer.is_some() || broker.open_requests().is_empty(), "open with nobody to answer");
        }
        drop(renderer);
        for (mut asked, got, approvals) in turns {
            let reply = got.or_else(|| asked.reply().now_or_never()).expect("no turn is left waiting");
            prop_assert_eq!(approvals, u32::from(reply == Reply::Approve));
        }
    }
}

fn terms() -> Terms {
    Terms { max_chars: 2000, ..Terms::default() }
}
