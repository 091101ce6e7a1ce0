//! What is up, and what work is open.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout};

use crate::{OpenWork, Result, Runtime, WorkKind};

/// Work that is listed and paged by itself, so that no other hides it.
struct Group {
    name: &'static str,
    kinds: &'static [WorkKind],
    /// Whether it is of the turns that wait at a prompt, or else of all others.
    has_prompts: bool,
}

const fn group(name: &'static str, kinds: &'static [WorkKind]) -> Group {
    Group { name, kinds, has_prompts: false }
}

const BEGUN: &[WorkKind] = &[WorkKind::Running, WorkKind::Waiting];
const GROUPS: [Group; 8] = [
    Group { has_prompts: true, ..group("prompts", BEGUN) },
    group("parked", &[WorkKind::Parked]),
    group("running", BEGUN),
    group("failed", &[WorkKind::Failed]),
    group("undelivered", &[WorkKind::Undelivered]),
    group("queued", &[WorkKind::Queued]),
    group("held", &[WorkKind::Held, WorkKind::Dream]),
    group("later", &[WorkKind::Started, WorkKind::Scheduled]),
];
const PAGE: usize = 25;
/// A page ends after this, however short it is.
const ENOUGH: Duration = Duration::from_secs(3);
const LIMIT: Duration = Duration::from_secs(10);

/// `after` says where each group's page begins. A group that can't be listed says why, so that the rest still
/// shows while the store is down.
pub(super) async fn read(runtime: &Runtime, after: &BTreeMap<String, String>) -> Value {
    let groups = GROUPS.map(|group| async move {
        let listed =
            match timeout(LIMIT, list(runtime, &group, after.get(group.name).cloned())).await {
                Ok(listed) => listed.map_err(|error| error.to_string()),
                Err(_) => Err(format!("the store didn't answer within {LIMIT:?}")),
            };
        (group.name.to_owned(), listed.unwrap_or_else(|error| json!({"items": [], "error": error})))
    });
    let (health, groups) = futures::join!(runtime.health(), join_all(groups));
    json!({"health": health, "groups": Map::from_iter(groups)})
}

async fn list(runtime: &Runtime, group: &Group, mut after: Option<String>) -> Result<Value> {
    let (began, mut items) = (Instant::now(), Vec::<OpenWork>::new());
    // Few turns have a prompt, so those are looked for in larger steps.
    let size = if group.has_prompts { PAGE * 8 } else { PAGE };
    loop {
        let page = runtime.open_work_of(group.kinds, after.as_deref(), size).await?;
        items.extend(page.items.into_iter().filter(|it| it.prompt.is_some() == group.has_prompts));
        after = page.next;
        if after.is_none() || items.len() >= PAGE || began.elapsed() >= ENOUGH {
            items.sort_by_key(|it| (it.error.is_none(), it.time, it.due));
            return Ok(json!({"items": items, "next": after}));
        }
    }
}
