//! The conformance suite of [`StateStore`].

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{Acquired, ErrorKind, Lease, Result, StateStore, types::ids::random_id};

const LONG: Duration = Duration::from_secs(60);

/// Checks that a store does all that [`StateStore`] demands. It uses keys of its own and removes
/// them, so it can run on a shared database.
///
/// # Panics
///
/// If the store breaks a rule, or fails.
pub async fn check_state_store(store: &dyn StateStore) {
    let suite = Suite { store, root: format!("suite-{}", random_id()) };
    let checks = async {
        suite.leases_exclude().await?;
        suite.racers_get_one_grant().await?;
        suite.records_keep_their_entries().await?;
        suite.lists_go_by_prefix().await?;
        suite.ranges_agree_with_lists().await?;
        suite.released_leases_are_fenced().await?;
        if store.leases_expire() {
            suite.expired_leases_are_fenced().await?;
        }
        let lease = suite.grant("clean-up", LONG).await?;
        for key in store.list(&suite.key("")).await? {
            store.delete(&lease, &key).await?;
        }
        store.release(&lease).await
    };
    if let Err(error) = checks.await {
        panic!("the state store failed: {error}");
    }
}

struct Suite<'a> {
    store: &'a dyn StateStore,
    root: String,
}

impl Suite<'_> {
    fn key(&self, rest: &str) -> String {
        format!("{}/{rest}", self.root)
    }

    async fn grant(&self, name: &str, ttl: Duration) -> Result<Lease> {
        match self.store.acquire(&self.key(name), "first", ttl).await? {
            Acquired::Granted(lease) => Ok(lease),
            Acquired::HeldBy(holder) => {
                panic!("the free lease {name} is said to be held by {holder}")
            }
        }
    }

    async fn ranges_agree_with_lists(&self) -> Result<()> {
        let (lease, prefix) = (self.grant("range", LONG).await?, self.key("range/"));
        let keys = ["a", "a-b", "a/b", "a/c/d", "a0", "b/a"].map(|name| format!("{prefix}{name}"));
        for key in keys.iter().chain([&self.key("range0")]) {
            self.store.put(&lease, key, "entry").await?;
        }
        for (start, after) in std::iter::once("").chain(keys.iter().map(String::as_str)).enumerate()
        {
            for (end, limit) in [(3, 9), (keys.len(), 2), (keys.len(), 9)] {
                let before = keys.get(end).map(String::as_str);
                let listed = self.store.list_range(&prefix, after, before, limit).await?;
                let wanted: Vec<_> =
                    keys.iter().take(end).skip(start).take(limit).cloned().collect();
                assert_eq!(listed, wanted, "a range must be in byte order, without its bounds");
            }
        }
        self.store.release(&lease).await
    }

    async fn leases_exclude(&self) -> Result<()> {
        let (store, first) = (self.store, self.grant("a", LONG).await?);
        assert_eq!(first.name(), self.key("a"), "a lease must carry its name");
        for holder in ["first", "second"] {
            let again = store.acquire(first.name(), holder, LONG).await?;
            assert_eq!(
                again,
                Acquired::HeldBy("first".into()),
                "a held lease must name its holder"
            );
        }
        let other = self.grant("b", LONG).await?;
        store.renew(&first, LONG).await?;
        store.release(&first).await?;
        let second = self.grant("a", LONG).await?;
        assert!(second.fence() > first.fence(), "each grant must have a higher fence");
        store.release(&first).await?;
        assert!(
            store.renew(&second, LONG).await.is_ok(),
            "releasing an old grant must leave the new one"
        );
        store.release(&second).await?;
        store.release(&other).await
    }

    async fn racers_get_one_grant(&self) -> Result<()> {
        let name = self.key("race");
        let mut grants = Vec::new();
        for acquired in join_all((0..8).map(|_| self.store.acquire(&name, "racer", LONG))).await {
            if let Acquired::Granted(lease) = acquired? {
                self.store.release(&lease).await?;
                grants.push(lease);
            }
        }
        assert_eq!(grants.len(), 1, "exactly one of those who race for a lease must get it");
        Ok(())
    }

    async fn records_keep_their_entries(&self) -> Result<()> {
        let (store, lease, key) =
            (self.store, self.grant("records", LONG).await?, self.key("record"));
        assert_eq!(store.get(&key).await?, None, "a missing record must be None");
        let mut entries: Vec<_> =
            (0..12).map(|n| format!(r#"{{"n":{n},"text":"Ünï 🙂 \u0000 '"}}"#)).collect();
        entries.push("x".repeat(1 << 20));
        for entry in &entries {
            store.append(&lease, &key, entry).await?;
        }
        assert!(
            store.get(&key).await? == Some(entries),
            "entries must come back whole and in order"
        );
        store.put(&lease, &key, "only").await?;
        store.append(&lease, &key, "next").await?;
        assert_eq!(
            store.get(&key).await?,
            Some(vec!["only".into(), "next".into()]),
            "put must replace all"
        );
        store.delete(&lease, &key).await?;
        store.delete(&lease, &key).await?;
        assert_eq!(store.get(&key).await?, None, "a deleted record must be gone");
        store.release(&lease).await
    }

    async fn lists_go_by_prefix(&self) -> Result<()> {
        let (store, lease) = (self.store, self.grant("lists", LONG).await?);
        for name in ["a_b/z", "a_b/c/d", "a_b/c-1", "a_b/c", "a_b", "a_bc/e", "axb/f"] {
            store.append(&lease, &self.key(name), "1").await?;
            store.append(&lease, &self.key(name), "2").await?;
        }
        let below = ["a_b/c", "a_b/c-1", "a_b/c/d", "a_b/z"].map(|name| self.key(name));
        assert_eq!(
            store.list(&self.key("a_b/")).await?,
            below,
            "a list must hold each key below once, in byte order"
        );
        assert!(
            store.list(&self.key("none/")).await?.is_empty(),
            "an unused prefix must list nothing"
        );
        assert!(store.list("").await?.contains(&self.key("a_b")), "the empty prefix must list all");
        store.delete(&lease, &self.key("a_b")).await?;
        assert_eq!(
            store.list(&self.key("a_b/")).await?,
            below,
            "a delete must leave the keys below"
        );
        store.release(&lease).await
    }

    async fn released_leases_are_fenced(&self) -> Result<()> {
        let old = self.grant("released", LONG).await?;
        self.store.put(&old, &self.key("fenced"), "kept").await?;
        self.store.release(&old).await?;
        self.assert_fenced(&old).await?;
        let new = self.grant("released", LONG).await?;
        self.assert_fenced(&old).await?;
        self.store.release(&new).await
    }

    async fn expired_leases_are_fenced(&self) -> Result<()> {
        let old = self.grant("expired", Duration::from_millis(200)).await?;
        let give_up = Instant::now() + Duration::from_secs(30);
        let new = loop {
            if let Acquired::Granted(new) = self.store.acquire(old.name(), "second", LONG).await? {
                break new;
            }
            assert!(Instant::now() < give_up, "a lease that isn't renewed must expire");
            sleep(Duration::from_millis(25)).await;
        };
        assert!(new.fence() > old.fence(), "a takeover must have a higher fence");
        self.assert_fenced(&old).await?;
        self.store.release(&new).await
    }

    async fn assert_fenced(&self, lost: &Lease) -> Result<()> {
        let (store, key) = (self.store, self.key("fenced"));
        for (action, result) in [
            ("put", store.put(lost, &key, "lost").await),
            ("append", store.append(lost, &key, "lost").await),
            ("delete", store.delete(lost, &key).await),
            ("renew", store.renew(lost, LONG).await),
        ] {
            let kind = result.err().map(|error| error.kind());
            assert_eq!(
                kind,
                Some(ErrorKind::LeaseLost),
                "{action} must be refused under a lost lease"
            );
        }
        assert_eq!(
            store.get(&key).await?,
            Some(vec!["kept".into()]),
            "a refused write must change nothing"
        );
        Ok(())
    }
}
