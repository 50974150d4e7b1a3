//! The index against the store that it mirrors. `tests/index_model.rs` has the races.

use std::sync::Arc;

use super::{Index, Reader};
use crate::key::Key;
use crate::memory::{Arena, Batch, BatchMut, Pool, Registrars};
use crate::publication::Publication;
use crate::request::Request;
use crate::store::{Publisher, Store};
use crate::testing::pattern;

#[test]
fn readers_find_exactly_what_the_store_has_as_it_grows_and_shrinks() {
    let (arena, pool) = (Arena::open(true).unwrap(), Pool::new(Registrars::default()));
    let file = arena.attachment().unwrap().with_file(|it| it.try_clone_to_owned()).unwrap();
    let (reader, present) = (Reader::new(file.unwrap()).unwrap(), arena.be_present());
    let mut store = Store::new(0, Some(Index::new(arena.clone())));
    let publisher = Publisher {
        pool: Arc::downgrade(&pool),
        arena: Arc::downgrade(&arena),
        inline: usize::MAX,
    };
    let key = |number: u64| match number % 3 {
        0 => Key::Int(number),
        1 => format!("{number:0255}").into(),
        _ => number.to_le_bytes()[..(number % 9) as usize].into(),
    };
    let fetch =
        |request: Request| reader.fetch(&request, usize::MAX, None, &pool).map(|(batch, _)| batch);
    let agree = |found: Option<Batch>, stored: Option<&Batch>| {
        assert_eq!(found.as_ref().map(Batch::meta), stored.map(Batch::meta));
        assert!(found.as_deref() == stored.map(|it| &**it));
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..60_000 {
        let (changed, share_of_removals) = (key(rng.u64(..1500)), [1, 99][step / 7000 % 2]);
        if rng.u32(..100) < share_of_removals {
            store.remove(&changed);
        } else {
            let arena = Some(publisher.arena.clone()).filter(|_| rng.bool()).unwrap_or_default();
            let mut batch = BatchMut::allocate_in(arena, rng.usize(..300), false).unwrap();
            pattern::fill(&mut batch, step as u64, 0);
            let batch = batch.freeze();
            let publication = Publication::new(&changed, batch.slice(batch.len() / 4..));
            let publication = publication.version(rng.u64(..5)).keep(rng.u32(1..4));
            store.insert(publisher.prepare(publication).unwrap()).unwrap();
        }
        match step % 20_000 {
            19_999 => drop(store.clear()),
            _ => store.shrink(),
        }
        for key in [changed, key(rng.u64(..1500))] {
            agree(fetch(Request::new(0, &key)), store.newest(&key).map(|it| &it.batch));
            for version in 0..5 {
                let stored = store.find(&key, |meta| meta.version, version).map(|it| &it.batch);
                agree(fetch(Request::new(0, &key).version(version)), stored);
            }
        }
    }
    store.insert(publisher.prepare(Publication::new(1, vec![7])).unwrap()).unwrap();
    assert!(fetch(Request::new(0, 1)).is_some() && !reader.is_abandoned());
    drop(present);
    assert!(fetch(Request::new(0, 1)).is_none() && reader.is_abandoned());
}
