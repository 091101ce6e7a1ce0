use crate::{
    common::example::{assert_in_order, command, output},
    scratch,
};

#[tokio::test]
async fn fix_until_green_says_that_it_is_a_demo_and_takes_two_rounds() {
    let (_keep, home) = scratch();
    let demo = output(&mut command("fix_until_green", &home).await, "").await;
    assert!(demo.status.success(), "{demo:?}");
    assert_in_order(&String::from_utf8_lossy(&demo.stderr), &["a demo in", "scripted demo model"]);
    assert_in_order(
        &String::from_utf8_lossy(&demo.stdout),
        &["Edit: Succeeded", "The check fails", "Edit: Succeeded", "Green after 2 round"],
    );
}
