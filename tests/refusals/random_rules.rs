//! Seeded lives of a conversation whose provider refuses requests by random rules.

use letta_agent::{Input, Status};

use crate::{
    common::*,
    picky::{Rule::*, *},
};

const RULES: [Rule; 17] = [
    Word,
    Word,
    WordInReply,
    BytesOver(9_000),
    BytesOver(14_000),
    WindowOf(8_000),
    LimitOver(3_000),
    PicturesOver(0),
    PicturesOver(1),
    Field("store"),
    Field("minimum"),
    Field("cache_control"),
    UserAfterTool,
    UserAfterUser,
    SystemRole,
    ListOfParts,
    LongCallId,
];

#[tokio::test]
#[ignore = "slow"]
async fn no_conversation_stays_broken_and_no_tool_runs_twice() {
    for seed in matrix::sample(0..8, 2) {
        let mut random = fastrand::Rng::with_seed(seed);
        let picky = Picky::start(&[]).await;
        let chat = picky.chat(ALL_FORMATS[seed as usize % ALL_FORMATS.len()]).await;
        let (mut rules, mut paid) = (Vec::new(), Vec::new());
        for turn in 0..12 {
            // A rule that comes late meets a history that was sent before it.
            if turn % 3 == 0 {
                rules.push(RULES[random.usize(..RULES.len())]);
                picky.refuse(&rules);
            }
            let input = match random.u8(..9) {
                0 => Input::text(format!("Is {POISON} safe?")),
                1 => Input::text("do:say it"),
                2 => Input::text("do:look"),
                3 => Input::text(format!("do:read {}", random.u32(1_000..12_000))),
                4 => Input::text("long ".repeat(random.usize(200..2_500))),
                5 => Input::text(format!("do:pay {turn}")).with_image(picture()),
                6 => Input::text("do:muse"),
                _ => Input::text(format!("do:pay {turn}")),
            };
            let outcome = run(&chat, input).await;
            paid.extend(outcome.tool_calls.iter().filter(|it| it.name == "pay").map(|_| turn));
            if outcome.status != Status::Completed {
                assert_eq!(outcome.status, Status::Failed, "turn {turn}, {rules:?}: {outcome:?}");
                let next = run(&chat, "Hello?").await;
                assert_eq!(
                    (next.text.as_str(), next.error),
                    ("ok", None),
                    "turn {turn}, {rules:?}"
                );
            }
        }
        paid.dedup();
        assert_eq!(picky.ledger.cents(), paid, "{rules:?}");
        picky.stop().await;
    }
}
