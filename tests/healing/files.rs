//! Each kind of file that Letta keeps, with each kind of damage.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use letta_agent::Permission;

use crate::{
    common::{files::*, *},
    site::*,
};

#[derive(Clone, Copy, Debug)]
enum Damage {
    Emptied,
    Cut,
    Removed,
    RolledBack,
}

/// Folders whose files count as one kind.
const GROUPS: [&str; 5] =
    [".letta/state", ".letta/transcripts", "DEFAULT", ".git/hooks", ".git/logs"];
const NOTES_OF_GIT: [&str; 3] = [".git/description", ".git/info/exclude", ".git/COMMIT_EDITMSG"];

/// The first tenant's files and the shared ones, by kind, as paths below Letta's home.
async fn kinds_of_file(site: &Site, earlier: &Site) -> BTreeMap<String, Vec<PathBuf>> {
    let runtime = site.start().await;
    let mut names = Vec::new();
    for tenant in TENANTS {
        let agent = open(&runtime, tenant).await;
        let chat = agent.conversation("main").await.unwrap().info().await.unwrap().letta_id;
        let agent = agent.letta_id();
        names.push([
            (encode(&format!("conversation:{chat}")), "CONVERSATION"),
            (encode(&format!("default:{agent}")), "DEFAULT"),
            (encode(agent), "AGENT"),
            (agent.to_owned(), "AGENT"),
        ]);
    }
    runtime.shutdown().await.unwrap();

    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for file in files_below(&site.letta()) {
        let file = file.strip_prefix(site.letta()).unwrap();
        let path = file.to_str().unwrap();
        let mut kind =
            names[0].iter().fold(path.to_owned(), |path, (id, name)| path.replace(id, name));
        if names[1].iter().any(|(id, _)| path.contains(id)) || path.ends_with(".sample") {
            continue;
        }
        if let Some((repository, _)) = kind.split_once("/objects/") {
            if earlier.letta().join(file).exists() {
                continue;
            }
            kind = format!("{repository}/objects, the recent ones");
        } else if let Some(group) = GROUPS.iter().find(|group| kind.contains(*group)) {
            kind = (*group).to_owned();
        } else if NOTES_OF_GIT.iter().any(|name| kind.ends_with(name)) {
            kind = "git's notes".to_owned();
        }
        kinds.entry(kind).or_default().push(file.to_owned());
    }
    kinds
}

async fn check(site: Site, earlier: &Site, files: &[PathBuf], damage: Damage) {
    for name in files {
        let file = site.letta().join(name);
        match (damage, fs::read(earlier.letta().join(name))) {
            (Damage::Emptied, _) => overwrite(&file, b""),
            (Damage::Cut, _) => cut_in_the_middle(&file),
            (Damage::RolledBack, Ok(bytes)) => overwrite(&file, &bytes),
            (Damage::Removed | Damage::RolledBack, _) => fs::remove_file(file).unwrap(),
        }
    }
    let runtime = site.start().await;
    // The other tenant comes first and makes a conversation, which could take a lost one's id.
    say(&open(&runtime, "beta").await.conversation("new").await.unwrap(), "beta is new").await;
    for tenant in ["beta", "alpha"] {
        let agent = open(&runtime, tenant).await;
        let chat = agent.conversation("main").await.unwrap();
        let outcome = say(&chat, &format!("{tenant} asks")).await;
        assert!(!outcome.rebuilt);
        let request = last_request(&site.model);
        for known in ["You help customers.", "says one", "says two"] {
            assert!(request.mentions(known), "{known:?} is not in {}", request.json());
        }
        assert!(agent.memory().read("facts.md").await.unwrap().contains("remembers two"));
        assert!(request.mentions("remembers two"), "{}", request.json());
        agent.memory().write("more.md", "More").await.unwrap();

        let asked = site.model.requests().len();
        assert!(!say(&chat, &format!("{tenant} says two")).await.rebuilt);
        assert_eq!(site.model.requests().len(), asked, "a key was used again");
    }
    site.assert_no_request_mixes(["alpha ", "beta "]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn damage_to_any_file_is_healed_and_stays_with_its_tenant() {
    let site = Site::new().await;
    site.tell("one").await;
    let earlier = site.copy();
    site.tell("two").await;
    let kinds = kinds_of_file(&site, &earlier).await;
    for expected in ["messages.jsonl", "conversation.json", "agents/", "auth.json", "objects"] {
        assert!(kinds.keys().any(|kind| kind.contains(expected)), "{:#?}", kinds.keys());
    }
    let damages = [Damage::Emptied, Damage::Cut, Damage::Removed, Damage::RolledBack];
    let cases = kinds.keys().flat_map(|kind| damages.map(|damage| (kind, damage)));
    let has_changed = |file: &PathBuf| {
        fs::read(site.letta().join(file)).ok() != fs::read(earlier.letta().join(file)).ok()
    };
    let cases = cases.filter(|(kind, damage)| {
        !matches!(damage, Damage::RolledBack) || kinds[*kind].iter().any(has_changed)
    });
    for (kind, damage) in matrix::sample(cases, 3) {
        check(site.copy(), &earlier, &kinds[kind], damage).await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_power_cut_that_empties_every_recent_file_is_healed_and_leaves_nothing_to_erase() {
    let site = Site::new().await;
    site.tell("one").await;
    let earlier = site.copy();
    site.tell("two").await;
    let mut kinds = kinds_of_file(&site, &earlier).await;
    let hit = ["AGENT.json", "auth.json", "/state", "conversation.json", "manifest", "heads/main"];
    // With no copy of the agent's record either, as in the state of an earlier release.
    kinds.retain(|kind, _| hit.iter().any(|name| kind.contains(name)));
    kinds.values().flatten().for_each(|file| overwrite(&site.letta().join(file), b""));
    let agent =
        kinds.iter().find(|(kind, _)| kind.contains("heads/main") && !kind.contains("logs"));
    let memory = site.letta().join(agent.unwrap().1[0].ancestors().nth(4).unwrap());
    cut_in_the_middle(&memory.join("facts.md"));

    let runtime = site.start().await;
    let (agent, chat) = (open(&runtime, "alpha").await, main_of(&runtime, "alpha").await);
    assert!(!say(&chat, "alpha asks").await.rebuilt, "its log was whole");
    let request = last_request(&site.model);
    assert!(["You help", "says one", "remembers two"].iter().all(|text| request.mentions(text)));
    assert_eq!(chat.history().tail(10).await.unwrap().len(), 6);
    agent.memory().write("more.md", "More").await.unwrap();

    assert_eq!(site.quarantined(), [] as [PathBuf; 0]);
    chat.forget().await.unwrap();
    assert!(!mentions(&site.letta(), "alpha says"));
    assert!(runtime.delete_agent("desk", Some("alpha")).await.unwrap());

    runtime.shutdown().await.unwrap();

    // A deleted agent isn't taken for a lost one.
    site.start().await.shutdown().await.unwrap();
    assert_eq!(files_below(&site.letta().join("backend/agents")).len(), 1);
    assert!(!mentions(&site.letta().join("backend"), "alpha "));
}

#[tokio::test]
#[ignore = "slow"]
async fn a_damaged_ledger_of_inputs_takes_no_tenant_down() {
    let site = Site::new().await;
    let runtime = site.start().await;
    // Only an input that has to queue enters the ledger, as the one after a cancelled prompt does.
    let desk = define("desk").tool(Ledger::default().tool(), Permission::Ask).build().unwrap();
    let chat = runtime.open_for(desk, "alpha").await.unwrap().conversation("main").await.unwrap();
    let mut prompts = runtime.interactions().connect().unwrap();
    site.model.push([pay(1)]);
    let turn = chat.send("alpha pays").await.unwrap();
    let _open = next_prompt(&mut prompts).await;
    within(turn.cancel()).await;
    say(&chat, "alpha says one").await;
    runtime.shutdown().await.unwrap();

    for damage in [|file: &Path| overwrite(file, b""), cut_in_the_middle] {
        let site = site.copy();
        let mut ledgers = files_below(&site.letta().join(".letta"));
        ledgers.retain(|file| file.ends_with("input-dispositions-v2.json"));
        assert_eq!(ledgers.len(), 1);
        ledgers.iter().for_each(|file| damage(file));

        let runtime = site.start().await;
        for tenant in TENANTS {
            let outcome = say(&main_of(&runtime, tenant).await, &format!("{tenant} asks")).await;
            assert!(!outcome.rebuilt);
        }

        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_memory_that_is_lost_with_all_its_history_comes_back_from_the_store() {
    let site = Site::new().await;
    site.tell("one").await;
    let runtime = site.start().await;
    let memory = site.letta().join("backend/memfs").join(open(&runtime, "alpha").await.letta_id());
    runtime.shutdown().await.unwrap();
    let memory = memory.join("memory");
    let empty: fn(&Path) = |memory| {
        files_below(&memory.join(".git/objects")).iter().for_each(|file| overwrite(file, b""));
        overwrite(&memory.join("facts.md"), b"");
    };
    for (round, lose) in [empty, |memory| fs::remove_dir_all(memory).unwrap()].iter().enumerate() {
        lose(&memory);
        let runtime = site.start().await;
        say(&main_of(&runtime, "alpha").await, &format!("alpha asks, round {round}")).await;
        assert!(last_request(&site.model).system().contains("alpha remembers one"));
        runtime.shutdown().await.unwrap();
    }
}
