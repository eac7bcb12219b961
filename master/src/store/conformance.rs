//! What every store must do.

use std::sync::Arc;

use bytes::Bytes;

use super::log::{self, Link};
use super::{Batch, Store, end_of};

fn put(key: &str, value: impl Into<Bytes>) -> Batch {
    Batch { writes: [(key.into(), Some(value.into()))].into(), ..Batch::default() }
}

/// `open` gives the same store each time, empty at first.
pub(super) async fn check(open: impl Fn() -> Arc<dyn Store>) {
    let store = open();
    a_failed_condition_writes_nothing(&*store).await;
    scans_are_ordered_and_bounded(&*store).await;
    a_snapshot_does_not_change(&*store).await;
    racing_increments_all_count(&store).await;
    let large = Bytes::from_iter((0..3_000_000).map(|n| (n % 251) as u8));
    for size in [3_000_000, 10, 8_000, 1_000_001] {
        assert!(store.commit(put("large", large.slice(..size))).await.unwrap());
        assert!(store.get("large").await.unwrap() == Some(large.slice(..size)));
    }
    drop(store);

    let store = open();
    assert!(store.get("large").await.unwrap() == Some(large.slice(..1_000_001)));
    assert!(store.commit(Batch { events: vec!["last".into()], ..Batch::default() }).await.unwrap());
    let mut link = Link::default();
    for (_, stored) in store.scan(log::PREFIX..&end_of(log::PREFIX), usize::MAX).await.unwrap() {
        let (found, event) = Link::decode(&stored).unwrap();
        link = link.next(event);
        assert_eq!(found, link);
    }
    assert_eq!((link.seq, *store.head().borrow()), (201, 201));
}

async fn a_failed_condition_writes_nothing(store: &dyn Store) {
    let create = |value| Batch { conditions: [("once".into(), None)].into(), ..put("once", value) };
    assert!(store.commit(create("first")).await.unwrap());
    assert!(
        !store.commit(Batch { events: vec!["lost".into()], ..create("second") }).await.unwrap()
    );
    assert_eq!(store.get("once").await.unwrap().unwrap(), "first");
    assert_eq!(*store.head().borrow(), 0);
}

async fn scans_are_ordered_and_bounded(store: &dyn Store) {
    for key in ["s/c", "s/a", "s/B", "s/d", "s0"] {
        assert!(store.commit(put(key, key)).await.unwrap());
    }
    assert!(
        store
            .commit(Batch { writes: [("s/c".into(), None)].into(), ..Batch::default() })
            .await
            .unwrap()
    );
    for (limit, expected) in [(2, &["s/B", "s/a"][..]), (9, &["s/B", "s/a", "s/d"])] {
        let found = store.scan("s/"..&end_of("s/"), limit).await.unwrap();
        assert_eq!(found.iter().map(|(key, _)| key).collect::<Vec<_>>(), expected);
    }
}

async fn a_snapshot_does_not_change(store: &dyn Store) {
    assert!(store.commit(put("s/e", vec![1; 10_000])).await.unwrap());
    let before = store.scan(""..&end_of(""), usize::MAX).await.unwrap();
    let snapshot = store.snapshot().await.unwrap();
    for value in [Some(vec![2; 20_000].into()), None, Some("new".into())] {
        let writes = ["s/a", "s/c", "s/e"].map(|key| (key.into(), value.clone())).into();
        assert!(store.commit(Batch { writes, ..Batch::default() }).await.unwrap());
        assert_eq!(snapshot.scan(""..&end_of(""), usize::MAX).await.unwrap(), before);
        assert_eq!(snapshot.scan(""..&end_of(""), 3).await.unwrap(), before[..3]);
    }
}

async fn racing_increments_all_count(store: &Arc<dyn Store>) {
    let increment = |store: Arc<dyn Store>| async move {
        loop {
            let old = store.get("count").await.unwrap();
            let next = put("count", vec![old.as_ref().map_or(1, |old| old[0] + 1)]);
            let batch = Batch {
                conditions: [("count".into(), old)].into(),
                events: vec!["one more".into()],
                ..next
            };
            if store.commit(batch).await.unwrap() {
                return;
            }
        }
    };
    tokio::task::JoinSet::from_iter((0..200).map(|_| increment(store.clone()))).join_all().await;
    assert_eq!(store.get("count").await.unwrap().unwrap(), [200][..]);
}
