//! Readers that feed each other. `tests/networks.rs` has more, on links that are limited.

use batch_transport::Request;
use batch_transport::testing::pattern;

use crate::support::*;

crate::on_paths!(
    [fabric Fabric, socket Socket]
    readers_of_one_batch_relay_it_whole_in_selections_and_into_their_own_memory,
    with_relays_off_every_reader_reads_from_the_owner,
);

const LEN: u64 = 16 * MIB;

/// Fetches version `seed` in one of four ways, and checks it.
fn fetch(reader: &mut Local, (way, seed): (u64, u64)) {
    let request = Request::new(0, 1).version(seed);
    let (row, rows) = (64 * KIB, LEN / (128 * KIB));
    match way {
        0 => reader.check(&reader.fetch(request).wait().unwrap(), LEN, seed),
        1 => reader.check(&reader.fetch(request.checksum()).wait().unwrap(), LEN, seed),
        2 => {
            let buffers = [5, 3 * MIB, LEN - 3 * MIB - 5].map(|len| vec![0; len as usize]);
            let filled = reader.fetch_into_many(request, buffers.into()).wait().unwrap();
            pattern::verify(&filled.buffer.concat(), seed, 0).unwrap();
        }
        _ => {
            let batch = reader.fetch(request.strided(8, row, 2 * row, rows)).wait().unwrap();
            for (bytes, at) in batch.chunks(row as usize).zip(0..) {
                pattern::verify(bytes, seed, 8 + 2 * row * at).unwrap();
            }
        }
    }
    reader.check_path(row * rows);
}

/// Has all readers wait for a version, so that one publish starts them. Gives the bytes relayed.
fn round(owner: &Process, readers: &[Process], way: u64, seed: u64) -> u64 {
    let relayed = || readers.iter().map(|it| it.stats(|it| it.total.relayed_bytes)).sum::<u64>();
    let before = relayed();
    let fetches = Vec::from_iter(readers.iter().map(|reader| reader.spawn((way, seed), fetch)));
    owner.run_with(readers.len() as u64, |owner, count| {
        let waiting = || owner.pending().iter().filter(|it| it.len.is_none()).count() as u64;
        assert!(eventually(|| waiting() == count));
    });
    owner.put(1, LEN, seed);
    fetches.into_iter().for_each(Running::finish);
    relayed() - before
}

fn readers_of_one_batch_relay_it_whole_in_selections_and_into_their_own_memory(path: Path) {
    // With no limit on the links, short reads are what gives the others time to follow.
    let [owner, readers @ ..] = path.job::<4>("relay=on chunk=16KiB window=1");
    let mut seeds = 1..;
    for way in 0..4 {
        let mut has_relayed = || round(&owner, &readers, way, seeds.next().unwrap()) > 2 * MIB;
        assert!(eventually(&mut has_relayed), "nothing is relayed in way {way}");
    }
    readers.iter().chain([&owner]).for_each(Process::until_clean);
    shut_down(readers.iter().chain([&owner]));
}

fn with_relays_off_every_reader_reads_from_the_owner(path: Path) {
    let settings = |relay| format!("relay={relay} chunk=16KiB window=1");
    // By default, readers on their owner's host do not relay either.
    for (of_owner, of_readers) in [("off", "on"), ("on", "off"), ("auto", "auto")] {
        let owner = path.rank(0, &settings(of_owner));
        let readers = [1, 2].map(|rank| path.rank(rank, &settings(of_readers)));
        readers.iter().for_each(|reader| reader.connect(&owner));
        assert_eq!(round(&owner, &readers, 0, 1), 0);
    }
}
