//! When a task that awaits a fetch steps the engine itself, and when it only leaves a waker.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use batch_transport::testing::open_ranks;
use batch_transport::{Config, Request, Transport};
use tokio::runtime::Builder;

/// The owner, which is rank 0, and a reader.
fn ranks() -> [Arc<dyn Transport>; 2] {
    open_ranks(&Config { backend: "local".into(), ..Config::default() }).unwrap()
}

/// A request that waits until the owner publishes `version`.
fn later(version: u64) -> Request {
    Request::new(0, "later").min_version(version)
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        thread::yield_now();
    }
}

/// A task that counts its wake-ups.
#[derive(Default)]
struct Task(AtomicUsize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Task {
    fn wake_ups(&self) -> usize {
        self.0.load(SeqCst)
    }

    fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    /// Polls a future that cannot end yet, and says whether the task woke itself.
    fn spins_on(self: &Arc<Self>, future: &mut (impl Future + Unpin)) -> bool {
        let before = self.wake_ups();
        assert!(self.poll(future).is_pending());
        self.wake_ups() > before
    }
}

/// Makes futures until the first poll of one wakes its task. On a crowded core, none may for a time.
fn spinning<F: Future + Unpin>(task: &Arc<Task>, make: impl Fn() -> F) -> F {
    let mut found = None;
    eventually(|| {
        let mut future = make();
        found = task.spins_on(&mut future).then_some(future);
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn a_wait_for_a_version_spins_at_first_and_is_then_woken_once() {
    let ([owner, reader], task) = (ranks(), Arc::<Task>::default());
    let mut fetch = spinning(&task, || reader.fetch(later(1)));
    eventually(|| !task.spins_on(&mut fetch));
    assert!((0..100).all(|_| !task.spins_on(&mut fetch)));

    let before = task.wake_ups();
    owner.publish_version("later", 1, vec![7; 64]).unwrap();
    eventually(|| task.wake_ups() > before);
    assert!(matches!(task.poll(&mut fetch), Poll::Ready(Ok(batch)) if batch[..] == [7; 64]));
    assert_eq!(task.wake_ups(), before + 1);
}

#[test]
fn the_polling_thread_finishes_a_fetch_whose_task_stopped_spinning_on_it() {
    let ([owner, reader], task) = (ranks(), Arc::<Task>::default());
    let fetch = spinning(&task, || reader.fetch_into(later(1), vec![0; 64]));
    owner.publish_version("later", 1, vec![7; 64]).unwrap();
    // Unlike `is_ready`, this does not ask the polling thread to take over.
    eventually(|| reader.stats().in_flight == 0);
    assert_eq!(fetch.wait().unwrap().buffer, [7; 64]);
}

#[test]
fn a_second_fetch_ends_the_spinning() {
    let ([_owner, reader], task) = (ranks(), Arc::<Task>::default());
    let mut first = spinning(&task, || reader.fetch(later(1)));
    let mut second = reader.fetch(later(1));
    assert!(!task.spins_on(&mut second) && !task.spins_on(&mut first));
}

#[test]
fn ten_thousand_pending_fetches_wake_their_task_once_each() {
    let ([owner, reader], task) = (ranks(), Arc::<Task>::default());
    let mut fetches = reader.fetch_many(vec![later(1); 10_000]);
    assert!(fetches.iter_mut().all(|fetch| !task.spins_on(fetch)));
    owner.publish_version("later", 1, vec![7; 64]).unwrap();
    eventually(|| task.wake_ups() == fetches.len());
    assert!(fetches.iter_mut().all(|fetch| matches!(task.poll(fetch), Poll::Ready(Ok(_)))));
}

#[test]
fn poll_ready_barriers_and_layers_never_spin() {
    let ([_owner, reader], task) = (ranks(), Arc::<Task>::default());
    let fetch = reader.fetch(later(1));
    assert!(!task.spins_on(&mut std::future::poll_fn(|context| fetch.poll_ready(context))));
    drop(fetch);
    assert!(!task.spins_on(&mut reader.fetch_ranges(later(1), [0..1, 1..2])));
    assert!(!task.spins_on(&mut reader.barrier()));
}

#[test]
fn tasks_on_either_tokio_runtime_get_their_own_batches() {
    let [owner, reader] = ranks();
    (0..8_u8).for_each(|key| owner.publish(u64::from(key), vec![key; 64]).unwrap());
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let runtime = builder.build().unwrap();
        for tasks in [1, 8] {
            let spawn = |key: u8| {
                let reader = reader.clone();
                runtime.spawn(async move {
                    for _ in 0..100 {
                        assert_eq!(reader.request(0, u64::from(key)).await.unwrap()[..], [key; 64]);
                    }
                })
            };
            for task in Vec::from_iter((0..tasks).map(spawn)) {
                runtime.block_on(task).unwrap();
            }
        }
    }
}
