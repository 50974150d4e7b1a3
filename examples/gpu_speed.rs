//! Times GPU memory against its targets, on the first GPU. `ci/gpu bench` runs it.
//!
//! Each figure is the median of paired rounds, with default settings. The owner of what is fetched
//! is another process, and the network is the socket backend over loopback.

#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use batch_transport::device::{DeviceMemory, survey_cuda};
use batch_transport::{BatchMut, Bootstrap, Config, Rank, Request, Transport, open};
use libfabric_sys::cuda::*;

const LEN: usize = 1 << 30;
const SHORT: usize = 4096;
const ROUNDS: usize = 11;
const TARGET: f64 = 0.9;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Device memory, and pinned memory to compare with.
struct Gpu {
    driver: Driver,
    address: u64,
    pinned: BatchMut,
}

impl Gpu {
    fn open() -> Result<Self> {
        let (driver, mut pinned) = (Driver::load()?, BatchMut::zeroed(LEN)?);
        let (mut context, mut address) = (null_mut(), 0);
        pinned.fill(1);
        unsafe {
            assert_eq!((driver.cuDevicePrimaryCtxRetain)(&mut context, 0), CUDA_SUCCESS);
            assert_eq!((driver.cuCtxPushCurrent_v2)(context), CUDA_SUCCESS);
            assert_eq!((driver.cuMemAlloc_v2)(&mut address, LEN), CUDA_SUCCESS);
            let pages = pinned.as_mut_ptr().cast();
            assert_eq!((driver.cuMemHostRegister_v2)(pages, LEN, 0), CUDA_SUCCESS);
        }
        Ok(Self { driver, address, pinned })
    }

    fn memory(&self, len: usize) -> Result<DeviceMemory> {
        Ok(unsafe { DeviceMemory::cuda([(self.address, len)], null_mut(), ()) }?)
    }

    fn upload(&self, len: usize) -> Result {
        let from = self.pinned.as_ptr().cast();
        self.finish(unsafe {
            (self.driver.cuMemcpyHtoDAsync_v2)(self.address, from, len, null_mut())
        })
    }

    fn download(&mut self) -> Result {
        let to = self.pinned.as_mut_ptr().cast();
        self.finish(unsafe {
            (self.driver.cuMemcpyDtoHAsync_v2)(to, self.address, LEN, null_mut())
        })
    }

    fn finish(&self, started: CUresult) -> Result {
        let finished = unsafe { (self.driver.cuStreamSynchronize)(null_mut()) };
        assert_eq!([started, finished], [CUDA_SUCCESS; 2]);
        Ok(())
    }

    /// Checks that the last fetch brought the owner's bytes, and wipes them.
    fn check(&mut self) -> Result {
        self.download()?;
        assert!(self.pinned.chunks(SHORT).zip(0..).all(|(page, at)| page == content(at)));
        self.pinned.fill(1);
        self.upload(LEN)
    }
}

fn content(page: usize) -> [u8; SHORT] {
    [(page % 251) as u8; SHORT]
}

fn open_rank(backend: &str, rank: u32) -> Result<Arc<dyn Transport>> {
    Ok(open(Config { backend: backend.into(), ..Config::default() }, Bootstrap::manual(rank))?)
}

/// Serves until its input is closed.
fn serve(backend: &str) -> Result {
    let owner = open_rank(backend, 0)?;
    for (key, len) in [("long", LEN), ("short", SHORT)] {
        let mut batch = owner.allocate(len)?;
        batch.chunks_mut(SHORT).zip(0..).for_each(|(page, at)| page.copy_from_slice(&content(at)));
        owner.publish(key, batch)?;
    }
    println!("{}", owner.address());
    Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

fn start_owner(backend: &str) -> Result<(Child, Arc<dyn Transport>)> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut owner = command.arg(backend).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let address = BufReader::new(owner.stdout.take().unwrap()).lines().next().unwrap()?;
    let reader = open_rank(backend, 1)?;
    reader.connect(Rank(0), &address.parse()?)?;
    Ok((owner, reader))
}

/// Milliseconds.
fn time<R>(work: impl FnOnce() -> Result<R>) -> Result<f64> {
    let start = Instant::now();
    let _dropped_afterwards = work()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// `round` times ours and then the baseline.
fn report(what: &str, has_target: bool, mut round: impl FnMut() -> Result<[f64; 2]>) -> Result {
    round()?;
    let rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    let spread = |figure: fn(&[f64; 2]) -> f64| {
        let mut all = Vec::from_iter(rounds.iter().map(figure));
        all.sort_by(f64::total_cmp);
        [all[0], all[ROUNDS / 2], all[ROUNDS - 1]]
    };
    let ([_, ours, _], [_, baseline, _]) = (spread(|it| it[0]), spread(|it| it[1]));
    let [least, speed, most] = spread(|it| it[1] / it[0]);
    let verdict = match (has_target, speed >= TARGET) {
        (false, _) => "no target",
        (true, true) => "meets 0.9",
        (true, false) => "MISSES 0.9",
    };
    println!(
        "{what:56} {ours:8.3} ms against {baseline:8.3}: {speed:.2} ({least:.2} to {most:.2}), \
         {verdict}"
    );
    Ok(())
}

fn publishing(gpu: &mut Gpu) -> Result {
    let (owner, memory) = (open_rank("auto", 0)?, gpu.memory(LEN)?);
    report("publish 1 GiB, against a pinned copy", true, || {
        owner.clear();
        let ours = time(|| Ok(owner.publish("long", owner.snapshot(&memory)?)?))?;
        Ok([ours, time(|| gpu.download())?])
    })?;
    report("  the same, into a batch allocated beforehand", false, || {
        owner.clear();
        let mut batch = owner.allocate(LEN)?;
        let ours = time(|| {
            memory.copy_to(&mut batch)?;
            Ok(owner.publish("long", batch)?)
        })?;
        Ok([ours, time(|| gpu.download())?])
    })
}

fn fetch(reader: &Arc<dyn Transport>, key: &str, memory: Result<DeviceMemory>) -> Result<f64> {
    time(|| Ok(reader.fetch_into_device(Request::new(0, key), memory?).wait()?))
}

fn on_one_host(gpu: &mut Gpu) -> Result {
    let (mut owner, reader) = start_owner("auto")?;
    report("fetch 1 GiB on one host, against a pinned copy", true, || {
        let baseline = time(|| gpu.upload(LEN))?;
        Ok([fetch(&reader, "long", gpu.memory(LEN))?, baseline])
    })?;
    gpu.check()?;
    assert_eq!(reader.stats().total.shared_bytes, ((ROUNDS + 1) * LEN) as u64);
    report("  the same, for 4 KiB", false, || {
        Ok([fetch(&reader, "short", gpu.memory(SHORT))?, time(|| gpu.upload(SHORT))?])
    })?;
    Ok(owner.wait().map(drop)?)
}

fn over_sockets(gpu: &mut Gpu) -> Result {
    let (mut owner, reader) = start_owner("socket")?;
    let mut host = Some(reader.allocate(LEN)?);
    report("fetch 1 GiB over sockets, against fetch_into host memory", true, || {
        let baseline = time(|| {
            let fetch = reader.fetch_into(Request::new(0, "long"), host.take().unwrap());
            Ok(host.replace(fetch.wait()?.buffer))
        })?;
        Ok([fetch(&reader, "long", gpu.memory(LEN))?, baseline])
    })?;
    gpu.check()?;
    assert_eq!(reader.stats().total.socket_bytes, (2 * (ROUNDS + 1) * LEN) as u64);
    Ok(owner.wait().map(drop)?)
}

fn main() -> Result {
    if let Some(backend) = std::env::args().nth(1) {
        return serve(&backend);
    }
    let (cuda, cpus) = (survey_cuda()?, std::thread::available_parallelism()?);
    println!("{}, CUDA {}, {cpus} CPUs", cuda.gpus[0], cuda.version);
    let gpu = &mut Gpu::open()?;
    publishing(gpu)?;
    on_one_host(gpu)?;
    over_sockets(gpu)
}
