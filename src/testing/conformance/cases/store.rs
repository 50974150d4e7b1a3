//! Publishing batches, and fetching them whole.

use std::io::Write;

use bytes::Bytes;

use super::*;
use crate::limits::{MAX_BATCH_LEN, MAX_KEY_LEN};

fn fetch_each(job: &Job, lens: &[usize]) {
    let before = job.fetched();
    job.all_offer_each(lens);
    for (&len, n) in lens.iter().zip(0..) {
        let batch = job.get(job.ask(n)).unwrap();
        job.check(&batch, n, 0..len);
        assert_eq!((batch.meta().size, batch.meta().version), (len as u64, n));
        assert_eq!(batch.as_ptr().addr() % 64, 0, "the alignment of {len} bytes");
    }
    assert_eq!(job.fetched() - before, lens.iter().sum::<usize>() as u64);
}

pub fn batches_of_every_size_arrive_intact_and_aligned(job: &mut Job) {
    // The longest batch that rides in a reply differs between providers.
    let edges = (0..=16).map(|bits| 1 << bits).chain((3..16).map(|n| n * KIB)).chain([MIB]);
    let lens = edges.flat_map(|edge| [edge - 1, edge, edge + 1]).chain([4 * MIB + 1]);
    fetch_each(job, &lens.collect::<Vec<_>>());
}

pub fn sizes_around_an_odd_chunk_length_arrive_intact(job: &mut Job) {
    let chunk = job.config.chunk.unwrap() as usize;
    let around = |n| [n * chunk - 1, n * chunk, n * chunk + 1];
    fetch_each(job, &[1, 2, 4, 9].map(around).concat());
    let part = job.get(job.ask(11).range(7..5 * chunk as u64)).unwrap();
    job.check(&part, 11, 7..5 * chunk);
}

pub fn results_that_rode_in_replies_stay_intact_while_more_arrive(job: &mut Job) {
    let lens = [64 * KIB, 100, 57 * KIB, 48 * KIB];
    job.all_offer_each(&lens);
    // More than a backend is likely to have buffers for. A checksum moves the bytes in the reply.
    let asks =
        (0..200).map(|n| if n % 7 == 0 { job.ask(n % 4).checksum() } else { job.ask(n % 4) });
    let fetches: Vec<_> = asks.map(|ask| job.fetch(ask)).collect();
    let batches: Vec<_> = fetches.into_iter().map(|fetch| fetch.wait().unwrap()).collect();
    for (batch, n) in batches.iter().zip((0..4).cycle()) {
        job.check(batch, n, 0..lens[n as usize]);
        assert_eq!(batch.as_ptr().addr() % 64, 0);
    }
}

pub fn a_missing_batch_differs_from_an_empty_one(job: &mut Job) {
    job.all_offer("empty", 0);
    assert!(job.get(job.ask("empty")).unwrap().is_empty());
    for owner in [job.owner, job.me] {
        let error = fails(job.request(owner, "missing").wait(), ErrorKind::NotFound);
        assert_eq!((error.peer(), error.key()), (Some(owner), Some(&"missing".into())));
    }
}

pub fn integers_and_names_are_different_keys(job: &mut Job) {
    let names: [&[u8]; 6] = [b"7", &7u64.to_le_bytes(), &[7], &[7, 0], b"", b"\xff\n"];
    let keys = names.map(Key::from).into_iter().chain([7, 0, u64::MAX].map(Key::from)).zip(0..);
    job.together(|| keys.clone().for_each(|(key, n)| job.offer(key, 100, n)));
    keys.for_each(|(key, n)| job.check(&job.get(job.ask(key)).unwrap(), n, 0..100));
}

pub fn a_key_past_the_limit_is_refused(job: &mut Job) {
    let name = [b'k'; MAX_KEY_LEN + 1];
    job.all_offer(&name[..MAX_KEY_LEN], 100);
    job.check(&job.get(job.ask(&name[..MAX_KEY_LEN])).unwrap(), 1, 0..100);
    fails(job.publish(&name[..], vec![1]), ErrorKind::Limit);
    fails(job.get(job.ask(&name[..])), ErrorKind::Limit);
}

pub fn a_ranks_own_batch_is_not_copied(job: &mut Job) {
    for len in [100, MIB] {
        let batch = job.allocate(len).unwrap();
        let published = batch.as_ptr_range();
        job.publish("own", batch).unwrap();
        assert_eq!(job.request(job.me, "own").wait().unwrap().as_ptr_range(), published);
    }
}

pub fn allocated_memory_is_zeroed_and_aligned(job: &mut Job) {
    for len in [0, 100, 100 * KIB, MIB] {
        // Leaves bytes behind in whatever the backend reuses.
        job.all_offer("dirt", len);
        job.get(job.ask("dirt")).unwrap();
        job.meet();
        job.remove("dirt");
        let batch = job.allocate(len).unwrap();
        assert_eq!(batch.as_ptr().addr() % 64, 0);
        assert!(*batch == *vec![0; len], "{len} new bytes are not zeros");
    }
}

pub fn an_impossible_allocation_is_an_error(job: &mut Job) {
    for len in [MAX_BATCH_LEN as usize + 1, usize::MAX] {
        let kind = job.allocate(len).unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::Limit | ErrorKind::OutOfMemory), "{kind:?}");
    }
    fetch_each(job, &[100]);
}

pub fn a_writer_grows_to_what_is_written(job: &mut Job) {
    for len in [0, 10, MIB + 12_345] {
        let mut writer = job.writer().unwrap();
        job.content(len, 1).chunks(7001).for_each(|part| writer.write_all(part).unwrap());
        job.together(|| job.publish("written", writer.finish().unwrap()).unwrap());
        job.check(&job.get(job.ask("written")).unwrap(), 1, 0..len);
    }
}

pub fn vectors_and_bytes_are_published_without_a_copy(job: &mut Job) {
    let len = 300 * KIB;
    let (vector, bytes) = (job.content(len, 1), Bytes::from(job.content(len, 2)));
    for (start, batch, version) in
        [(vector.as_ptr(), Batch::from(vector), 1), (bytes.as_ptr(), Batch::from(bytes), 2)]
    {
        job.together(|| job.publish("mine", batch).unwrap());
        assert_eq!(job.request(job.me, "mine").wait().unwrap().as_ptr(), start);
        job.check(&job.get(job.ask("mine")).unwrap(), version, 0..len);
    }
}

#[expect(unsafe_code)]
pub fn a_mapped_file_can_be_published(job: &mut Job) {
    for len in [0, 300 * KIB + 1] {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&job.content(len, 1)).unwrap();
        // SAFETY: the file has no name, and is not written again.
        let batch = unsafe { Batch::map_file(&file) }.unwrap();
        drop(file);
        job.together(|| job.publish("file", batch).unwrap());
        job.check(&job.get(job.ask("file")).unwrap(), 1, 0..len);
    }
}

pub fn replace_remove_and_clear_leave_earlier_results_intact(job: &mut Job) {
    job.all_offer_each(&[MIB, 100]);
    let first = job.get(job.ask(0)).unwrap();
    job.together(|| job.offer(0, MIB, 5));
    let second = job.get(job.ask(0)).unwrap();
    assert_ne!(first.meta().generation, second.meta().generation);

    assert_eq!(job.together(|| [job.remove(0), job.remove(0)]), [true, false]);
    fails(job.get(job.ask(0)), ErrorKind::NotFound);
    job.check(&job.get(job.ask(1)).unwrap(), 1, 0..100);
    job.together(|| job.clear());
    fails(job.get(job.ask(1)), ErrorKind::NotFound);

    job.together(|| job.offer(0, MIB, 6));
    job.check(&job.get(job.ask(0)).unwrap(), 6, 0..MIB);
    job.check(&first, 0, 0..MIB);
    job.check(&second, 5, 0..MIB);
}

pub fn published_memory_is_given_back_after_its_last_reader(job: &mut Job) {
    let len = 300 * KIB;
    let unpublish: [&dyn Fn(); 3] =
        [&|| _ = job.remove("lent"), &|| job.offer("lent", 1, 2), &|| job.clear()];
    for unpublish in unpublish {
        let memory: Arc<[u8]> = job.content(len, 1).into();
        job.together(|| job.publish("lent", Batch::from_owner(memory.clone())).unwrap());
        job.check(&job.get(job.ask("lent")).unwrap(), 1, 0..len);
        job.together(unpublish);
        eventually("the number of the memory's users", || Arc::strong_count(&memory), 1);
    }
}

pub fn readers_get_one_whole_generation_of_a_changing_batch(job: &mut Job) {
    let len = |version| [200 * KIB, 200 * KIB, 90, MIB + 1, 200 * KIB][version as usize % 5];
    let change = |version| match version % 14 {
        0 => job.clear(),
        7 => _ = job.remove("moving"),
        _ => job.offer("moving", len(version), version),
    };
    job.race(change, || match job.get(job.ask("moving")) {
        Ok(batch) => {
            let version = batch.meta().version;
            job.check(&batch, version, 0..len(version));
            Some(version)
        }
        missing => {
            fails(missing, ErrorKind::NotFound);
            None
        }
    });
}
