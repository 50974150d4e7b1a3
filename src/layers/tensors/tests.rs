use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use safetensors::SafeTensors;

use super::header::Header;
use super::*;
use crate::{Bootstrap, Config, Error, ErrorKind, Publication, Request, Transport, open};

const PATIENCE: Duration = Duration::from_secs(60);

/// Owners from rank 0 up, and a reader that knows them.
fn job(backend: &str, owners: u32) -> (Vec<Arc<dyn Transport>>, Arc<dyn Transport>) {
    let config = || Config { backend: backend.into(), ..Config::default() };
    let mut ranks =
        Vec::from_iter((0..=owners).map(|it| open(config(), Bootstrap::manual(it)).unwrap()));
    let reader = ranks.pop().unwrap();
    ranks.iter().for_each(|owner| reader.connect(owner.rank(), &owner.address()).unwrap());
    (ranks, reader)
}

/// The box's bytes, where each element is its index in the whole tensor plus `version`.
fn content(tensor: &Tensor, version: u64) -> Vec<u8> {
    let mut indices = vec![0];
    for (axis, len) in tensor.shape.iter().enumerate() {
        let (start, count) = (tensor.region.offset[axis], tensor.region.shape[axis]);
        let row = |outer| (start..start + count).map(move |at| outer * len + at);
        indices = indices.into_iter().flat_map(row).collect();
    }
    let element = |index: usize| (index as u64 + version).to_le_bytes();
    indices.into_iter().flat_map(|it| element(it).into_iter().take(tensor.element_len())).collect()
}

fn publish(owner: &dyn Transport, tensors: &[Tensor], version: u64, keep: u32) {
    let fill = |at: usize, bytes: &mut [u8]| bytes.copy_from_slice(&content(&tensors[at], version));
    let batch = pack(owner, tensors, &[], None, fill).unwrap();
    owner.publish_with(Publication::new("w", batch).version(version).keep(keep)).unwrap();
}

fn requests(owners: usize) -> impl Iterator<Item = Request> {
    (0..owners as u32).map(|owner| Request::new(owner, "w").deadline(PATIENCE))
}

fn load(snapshot: &Snapshot, wanted: &[Tensor]) -> Result<Vec<Vec<u8>>, Error> {
    let mut buffers = Vec::from_iter(wanted.iter().map(|it| vec![0xee; it.byte_len().unwrap()]));
    snapshot.load(wanted, &mut Vec::from_iter(buffers.iter_mut().map(Vec::as_mut_slice)))?;
    Ok(buffers)
}

fn until_it_waits(fetch: &FetchSnapshot, owner: &dyn Transport, version: u64) {
    while !owner.pending().iter().any(|request| request.version == Some(version)) {
        assert!(!fetch.wait_timeout(Duration::from_millis(1)));
    }
}

fn rows(owner: usize) -> Tensor {
    Tensor::whole("matrix", Dtype::U32, [4, 6]).shard([2 * owner, 0], [2, 6])
}

fn boxes(shape: Vec<usize>, count: usize) -> impl Strategy<Value = Vec<Tensor>> {
    let cuts = Vec::from_iter(shape.iter().map(|&len| (0..=len + 2, 0..=len + 2)));
    let tensor = move |cuts: Vec<(usize, usize)>| {
        // Skewed towards the edges, so that boxes often cover each other.
        let range = |(&(a, b), &len): (&(usize, usize), &usize)| {
            let start = a.min(b).saturating_sub(2).min(len);
            (start, (a.max(b).min(len)).saturating_sub(start))
        };
        let (offset, lens): (Vec<_>, Vec<_>) = cuts.iter().zip(&shape).map(range).unzip();
        Tensor::whole("t", Dtype::U16, &*shape).shard(offset, lens)
    };
    vec(cuts.prop_map(tensor), count)
}

#[test]
fn any_box_is_read_exactly_once_from_any_shards_or_else_refused() {
    let (owners, reader) = job("local", 4);
    let cases = vec(0..6_usize, 0..4).prop_flat_map(|shape| boxes(shape, 5));
    proptest!(ProptestConfig::with_cases(2000), |(boxes in cases)| {
        let (wanted, shards) = boxes.split_at(1);
        owners.iter().zip(shards.chunks(1)).for_each(|(owner, it)| publish(&**owner, it, 0, 1));
        let snapshot = reader.hold_tensors(requests(4)).wait().unwrap();
        let (expected, held) = (content(&wanted[0], 0), shards.iter().flat_map(|it| content(it, 0)));
        let held = Vec::from_iter(held);
        if expected.chunks(2).all(|element| held.chunks(2).any(|it| it == element)) {
            let reads = snapshot.plan(wanted).unwrap();
            let len: u64 = reads.map(|it| it.request.selection.len_in(u64::MAX).unwrap()).sum();
            prop_assert_eq!(len as usize, expected.len());
            prop_assert_eq!(load(&snapshot, wanted).unwrap(), [expected]);
        } else {
            prop_assert_eq!(snapshot.plan(wanted).unwrap_err().kind(), ErrorKind::OutOfRange);
        }
    });
}

#[test]
fn a_batch_is_a_safetensors_file_whose_tensors_are_aligned_and_come_in_one_range() {
    let (owners, reader) = job("local", 1);
    let mut tensors = vec![
        Tensor::whole("odd", Dtype::U8, [3]),
        Tensor::whole("scalar", Dtype::F64, []),
        Tensor::whole("empty", Dtype::F32, [0, 5]),
        Tensor::whole("half", Dtype::BF16, [3, 1]),
    ];
    publish(&*owners[0], &tensors, 1, 1);
    let batch = reader.request(0, "w").wait().unwrap();
    let file = SafeTensors::deserialize(&batch).unwrap();
    for tensor in &tensors {
        let view = file.tensor(&tensor.name).unwrap();
        assert_eq!((view.shape(), view.data()), (&*tensor.shape, &*content(tensor, 1)));
        assert_eq!(view.data().as_ptr().addr() % tensor.element_len(), 0);
    }
    let snapshot = reader.hold_tensors(requests(1)).wait().unwrap();
    for _ in 0..2 {
        let reads = Vec::from_iter(snapshot.plan(&tensors).unwrap());
        let [Read { request, .. }] = &reads[..] else { panic!("{reads:?}") };
        let size = batch.len() as u64;
        assert!(request.selection.ranges_in(size).unwrap().eq(std::iter::once(size - 17..size)));
        assert_eq!(request.options.generation, Some(batch.meta().generation));
        tensors.reverse();
    }
}

#[test]
fn tied_names_are_stored_and_read_once() {
    let (owners, reader) = job("local", 1);
    let [first, second] = ["first", "second"].map(|name| Tensor::whole(name, Dtype::U8, [5000]));
    let ties = [("second".into(), 0)];
    let batch = pack(&*owners[0], std::slice::from_ref(&first), &ties, None, |_, it| it.fill(7));
    owners[0].publish("w", batch.unwrap()).unwrap();
    let snapshot = reader.hold_tensors(requests(1)).wait().unwrap();
    assert_eq!(snapshot.tensors(), [first, second]);
    assert_eq!(load(&snapshot, &snapshot.tensors()).unwrap(), [[7; 5000]; 2]);
    assert!(reader.stats().total.fetched_bytes() < 6000);
}

#[test]
fn replicas_share_the_work() {
    let (owners, reader) = job("local", 2);
    let tensors = ["a", "b", "c", "d"].map(|name| Tensor::whole(name, Dtype::U8, [100]));
    owners.iter().for_each(|owner| publish(&**owner, &tensors, 0, 1));
    let plan = reader.hold_tensors(requests(2)).wait().unwrap().plan(&tensors).unwrap();
    assert!(plan.map(|read| (read.request.owner.0, read.pieces.len())).eq([(0, 2), (1, 2)]));
}

#[test]
fn very_many_short_pieces_are_divided_among_reads_of_bounded_memory() {
    let (owners, reader) = job("socket", 2);
    let matrix = [Tensor::whole("matrix", Dtype::U32, [200_000, 2])];
    for (column, owner) in owners.iter().enumerate() {
        publish(&**owner, &[matrix[0].clone().shard([0, column], [200_000, 1])], 0, 1);
    }
    let snapshot = reader.hold_tensors(requests(2)).wait().unwrap();
    assert_eq!(snapshot.plan(&matrix).unwrap().count(), 2);
    assert!(load(&snapshot, &matrix).unwrap() == [content(&matrix[0], 0)]);

    let tall = [Tensor::whole("matrix", Dtype::U8, [600_000, 2])];
    for (column, owner) in owners.iter().enumerate() {
        publish(&**owner, &[tall[0].clone().shard([0, column], [600_000, 1])], 0, 1);
    }
    let snapshot = reader.hold_tensors(requests(2)).wait().unwrap();
    let reads = Vec::from_iter(snapshot.plan(&tall).unwrap());
    assert!(reads.iter().map(|read| read.request.owner.0).eq([0, 1, 0, 1, 0, 1]));
    assert!(reads.iter().all(|read| read.overhead <= 16 << 20));
    assert!(load(&snapshot, &tall).unwrap() == [content(&tall[0], 0)]);
    assert!(reader.stats().total.socket_bytes >= 2_800_000);
}

#[test]
fn a_snapshot_takes_a_kept_version_or_else_waits_for_the_owner_that_is_behind() {
    let (owners, reader) = job("local", 2);
    publish(&*owners[1], &[rows(1)], 4, 1);
    (4..=5).for_each(|version| publish(&*owners[0], &[rows(0)], version, 2));
    assert_eq!(reader.hold_tensors(requests(2)).wait().unwrap().version(), 4);

    publish(&*owners[0], &[rows(0)], 6, 1);
    let fetch = reader.hold_tensors(requests(2));
    until_it_waits(&fetch, &*owners[1], 6);
    publish(&*owners[0], &[rows(0)], 7, 1);
    publish(&*owners[1], &[rows(1)], 6, 1);
    let snapshot = fetch.wait().unwrap();
    assert!(owners.iter().all(|owner| owner.remove("w")));
    let whole = snapshot.tensors();
    assert_eq!(load(&snapshot, &whole).unwrap(), [content(&whole[0], 6)]);
}

#[test]
fn owners_that_skip_versions_and_then_stop_are_still_agreed_on() {
    let (owners, reader) = job("local", 2);
    publish(&*owners[0], &[rows(0)], 5, 1);
    publish(&*owners[1], &[rows(1)], 1, 1);
    let fetch = reader.hold_tensors(requests(2));
    until_it_waits(&fetch, &*owners[1], 5);
    (0..2).for_each(|at| publish(&*owners[at], &[rows(at)], 9, 1));
    assert_eq!(fetch.wait().unwrap().version(), 9);
}

#[test]
fn owners_that_publish_as_fast_as_they_can_never_give_a_mix() {
    let (owners, reader) = job("socket", 2);
    let is_over = AtomicBool::new(false);
    let loads = std::thread::scope(|scope| {
        scope.spawn(|| {
            for version in (0..).take_while(|_| !is_over.load(Relaxed)) {
                (0..2).for_each(|at| publish(&*owners[at], &[rows(at)], 10 * version, 1));
            }
        });
        let one = |_| {
            let snapshot = reader.hold_tensors(requests(2).map(|it| it.min_version(0))).wait()?;
            let whole = snapshot.tensors();
            Ok((load(&snapshot, &whole)?, [content(&whole[0], snapshot.version())]))
        };
        let loads: Result<Vec<_>, Error> = (0..50).map(one).collect();
        is_over.store(true, Relaxed);
        loads
    });
    loads.unwrap().into_iter().for_each(|(found, expected)| assert_eq!(found, expected));
    assert!(reader.stats().total.socket_bytes >= 50 * 96);
}

#[test]
fn one_owners_failure_ends_the_wait_for_another() {
    let (_owners, reader) = job("local", 1);
    let requests = [0, 9].map(|owner| Request::new(owner, "w").min_version(1));
    assert_eq!(reader.hold_tensors(requests).wait().unwrap_err().kind(), ErrorKind::UnknownRank);
    assert_eq!(reader.hold_tensors([]).wait().unwrap_err().kind(), ErrorKind::InvalidInput);
}

fn file(header: &str, data_len: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_len]].concat()
}

#[test]
fn a_malformed_header_is_refused_with_its_cause() {
    let (owners, reader) = job("local", 1);
    let with = |name: &str, text: &str| {
        let entry = serde_json::json!({ format!("batch_transport.{name}"): text });
        let tensor = r#""a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}"#;
        file(&format!(r#"{{"__metadata__":{entry},{tensor}}}"#), 4)
    };
    let shaped = |shape: &str, len: usize| {
        file(&format!(r#"{{"a":{{"dtype":"U8","shape":{shape},"data_offsets":[0,4]}}}}"#), len)
    };
    let ties = Vec::from_iter((0..MAX_TENSORS).map(|name| format!(r#""{name}":"a""#)));
    let (invalid, limit) = (ErrorKind::InvalidInput, ErrorKind::Limit);
    let cases = [
        (vec![], invalid, "it has 0 bytes"),
        (vec![0xff; 100], invalid, "claims a header"),
        (file("", 0), invalid, "EOF"),
        (file(&"[".repeat(100_000), 0), invalid, "not a safetensors file"),
        (file(&" ".repeat(MAX_HEADER_LEN + 1), 0), limit, "bytes in the header"),
        (shaped("[4]", 3), invalid, "take 4 bytes, and it has 3"),
        (shaped("[5]", 4), invalid, "invalid shape"),
        (shaped("[4294967296,4294967296]", 4), invalid, "overflow"),
        (shaped(&format!("[{}4]", "1,".repeat(64)), 4), limit, "65 dimensions"),
        (with("tied", r#"{"b":"c"}"#), invalid, "cannot be tied"),
        (with("tied", r#"{"a":"a"}"#), invalid, "cannot be tied"),
        (with("tied", &format!("{{{}}}", ties.join(","))), limit, "262145 tensors"),
        (with("shards", r#"{"b":[[4],[0]]}"#), invalid, "which it lacks"),
        (with("shards", r#"{"a":[[4],[1]]}"#), invalid, "has no box"),
        (with("shards", r#"{"a":[[4],[18446744073709551615]]}"#), invalid, "has no box"),
        (with("shards", r#"{"a":[[4,4],[0]]}"#), invalid, "has no box"),
        (with("shards", r#"{"a":[[18446744073709551615],[0]]}"#), limit, "too large"),
    ];
    for (bytes, kind, cause) in cases {
        owners[0].publish("w", bytes).unwrap();
        let error = reader.hold_tensors(requests(1)).wait().unwrap_err();
        assert!(error.kind() == kind && error.message().contains(cause), "{cause}: {error:?}");
        assert_eq!(error.peer(), Some(owners[0].rank()));
    }
}

proptest! {
    #[test]
    fn a_damaged_header_never_describes_bytes_outside_its_batch(
        edits in vec((0..199_usize, proptest::sample::select(&b"0123456789,[]{}\":-"[..])), 1..3),
    ) {
        let mut json = br#"{"__metadata__":{"batch_transport.shards":"{\"a\":[[9,2],[3,0]]}"},
            "a":{"dtype":"U16","shape":[2,2],"data_offsets":[0,8]},
            "b":{"dtype":"U8","shape":[],"data_offsets":[8,9]}}"#.to_vec();
        let size = 8 + json.len() + 9;
        prop_assert!(Header::parse(&json, size as u64).is_ok());
        edits.into_iter().for_each(|(at, byte)| json[at] = byte);
        for stored in Header::parse(&json, size as u64).iter().flat_map(|it| it.tensors.values()) {
            prop_assert!(stored.start as usize + stored.tensor.byte_len().unwrap() <= size);
        }
    }
}
