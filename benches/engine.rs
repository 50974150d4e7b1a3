//! Measures the engine alone, over a NIC that does nothing, and prints one line of JSON.
//!
//! ```sh
//! cargo bench --bench engine -- small
//! ```
//!
//! Each figure covers the requester and the owner together. `benches/compare --groups engine` runs
//! it under callgrind, which counts the instructions inside `measured`.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use batch_transport::testing::rig::{CHUNK, Rig};
use batch_transport::{Batch, BatchMut, Result};
use serde_json::{Value, json};

const USAGE: &str = "Name a scenario: chunks, small, ranks COUNT or keys COUNT.";
const FETCHES: usize = 100_000;
const PARTNERS: u32 = 16;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs `work`, which does `operations` things, and gives what each cost.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured(operations: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Value> {
    let (allocations, began) = (ALLOCATIONS.load(Relaxed), Instant::now());
    work()?;
    let (time, allocations) = (began.elapsed(), ALLOCATIONS.load(Relaxed) - allocations);
    Ok(json!({
        "operations": operations,
        "mean_us": time.as_secs_f64() * 1e6 / operations as f64,
        "allocations": allocations as f64 / operations as f64,
    }))
}

fn numbered(number: u64) -> Batch {
    number.to_le_bytes().repeat(8).into()
}

fn fetch_checked(rig: &mut Rig, rank: u32, owner: u32, key: u64) -> Result<()> {
    assert_eq!(rig.fetch(rank, owner, key)?[56..], key.to_le_bytes());
    Ok(())
}

/// Fetches of 4 GiB. The few allocations of a fetch are those of one with half the chunks.
fn chunks() -> Result<Value> {
    const CHUNKS: usize = 4096;
    let mut rig = Rig::new(2);
    rig.connect(0, 1)?;
    let mut allocations = [0; 2];
    for (key, chunks) in [CHUNKS / 2, CHUNKS].into_iter().enumerate() {
        rig.publish(1, key as u64, BatchMut::zeroed(chunks * CHUNK)?.into())?;
        let mut count = || {
            let before = ALLOCATIONS.load(Relaxed);
            rig.fetch(0, 1, key as u64).map(|_| ALLOCATIONS.load(Relaxed) - before)
        };
        // A timer that falls into a fetch allocates too.
        allocations[key] =
            (0..20).map(|_| count()).try_fold(usize::MAX, |a, b| b.map(|b| a.min(b)))?;
    }
    let mut fetches = || (0..25).try_for_each(|_| rig.fetch(0, 1, 1).map(drop));
    let mut result = measured(25 * CHUNKS, &mut fetches)?;
    result["allocations"] =
        json!(allocations[1].abs_diff(allocations[0]) as f64 * 2.0 / CHUNKS as f64);
    Ok(result)
}

/// Fetches of 64 B, under random ones of `count` keys.
fn keys(count: u64) -> Result<Value> {
    let mut rig = Rig::new(2);
    rig.connect(0, 1)?;
    (0..count).try_for_each(|key| rig.publish(1, key, numbered(key)))?;
    let mut random = fastrand::Rng::with_seed(1);
    measured(FETCHES, &mut || {
        (0..FETCHES).try_for_each(|_| fetch_checked(&mut rig, 0, 1, random.u64(..count)))
    })
}

/// Every rank fetches from its partners. Then rank 0, which knows the whole job, is measured.
fn ranks(count: u32) -> Result<Value> {
    let mut rig = Rig::new(count);
    let partner = |rank: u32, number: u32| (rank + 1 + number * (count / PARTNERS)) % count;
    (0..count).try_for_each(|rank| rig.publish(rank, rank.into(), numbered(rank.into())))?;
    let before = LIVE_BYTES.load(Relaxed);
    (1..count).try_for_each(|peer| rig.connect(0, peer))?;
    let peer_bytes = (LIVE_BYTES.load(Relaxed) - before) / (count as usize - 1);
    for (rank, number) in (0..count).flat_map(|rank| (0..PARTNERS).map(move |it| (rank, it))) {
        let owner = partner(rank, number);
        rig.connect(rank, owner)?;
        fetch_checked(&mut rig, rank, owner, owner.into())?;
    }
    let mut result = measured(FETCHES, &mut || {
        let mut owners = (0..PARTNERS).map(|number| partner(0, number)).cycle().take(FETCHES);
        owners.try_for_each(|owner| fetch_checked(&mut rig, 0, owner, owner.into()))
    })?;
    result["bytes_per_peer"] = json!(peer_bytes);
    Ok(result)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let result = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["chunks"] => chunks(),
        ["small"] => keys(1),
        ["keys", count] => keys(count.parse::<u64>()?.max(1)),
        ["ranks", count] => ranks(count.parse::<u32>()?.max(2 * PARTNERS)),
        _ => {
            println!("{USAGE}");
            return Ok(());
        }
    };
    println!("{}", result?);
    Ok(())
}
