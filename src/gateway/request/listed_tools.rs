//! Shows tools in their usual field, where Letta has made them the first item of a Responses request.
//!
//! It does so for the models that can be given more tools later. [`close`] undoes [`open`].

use super::json::Json;

/// The item's type, and the field that keeps the rest of the item meanwhile.
const ITEM: &str = "additional_tools";

pub(super) fn open(request: &mut Json<'_>) {
    let is_listed = request.get("tools").is_none()
        && request.items("input").first().is_some_and(|item| item.is("type", &[ITEM]));
    let Some(input) = request.items_mut("input").filter(|_| is_listed) else { return };
    let mut item = input.remove(0);
    item.remove("tools").into_iter().for_each(|tools| request.put("tools", tools));
    request.put(ITEM, item);
}

pub(super) fn close(request: &mut Json<'_>) {
    if let Some(mut item) = request.remove(ITEM)
        && let Some(tools) = request.remove("tools")
        && let Some(input) = request.items_mut("input")
    {
        item.put("tools", tools);
        input.insert(0, item);
    }
}

#[test]
fn listed_tools_go_back_as_they_came_or_leave_no_item() {
    let body = r#"{"input":[{"type":"additional_tools","role":"developer","tools":[{"name":"pay"}]},{"role":"user"}],"a":1}"#;
    for (keeps_tools, expected) in [(true, body), (false, r#"{"input":[{"role":"user"}],"a":1}"#)] {
        let mut request = Json::open(serde_json::from_str(body).unwrap(), 6);
        open(&mut request);
        assert_eq!((request.items("tools").len(), request.items("input").len()), (1, 1));
        if !keeps_tools {
            request.remove("tools");
        }
        close(&mut request);
        assert_eq!(serde_json::to_string(&request).unwrap(), expected);
    }
}
