//! Waiting for the first of several futures.

use std::sync::{Arc, Condvar, Mutex, Weak};
use std::task::Wake;
use std::time::Duration;

use crate::args::{duration, required, slice};
use crate::callback::lock;
use crate::future::bt_future;
use crate::status::bt_status::{self, BT_END, BT_OK, BT_PENDING};
use crate::status::guard;

/// Blocks for at most `timeout`, until one of `count` futures has ended, well or not. It tells
/// `index` the first that has, and bt_future_wait then gives that one's result at once.
///
/// NULL entries are skipped, so free each future that has ended and put NULL in its place. The
/// result is BT_PENDING if the time ran out, and BT_END if every entry is NULL; `index` is then
/// `count`. The futures may be of any kind and of any transports. Each call looks at all of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_future_wait_any(
    futures: *const *mut bt_future,
    count: usize,
    timeout: f64,
    index: Option<&mut usize>,
) -> bt_status {
    guard(|| {
        let index = required(index, "index")?;
        *index = count;
        // SAFETY: the contract covers the array, whose entries are null or live.
        let futures = unsafe { slice(futures.cast::<Option<&bt_future>>(), count, "futures") }?;
        let timeout = duration(timeout, "timeout")?;
        if futures.iter().all(Option::is_none) {
            return Ok(BT_END);
        }
        *index = first_to_end(futures, timeout).unwrap_or(count);
        Ok(if *index < count { BT_OK } else { BT_PENDING })
    })
}

fn first_to_end(futures: &[Option<&bt_future>], timeout: Duration) -> Option<usize> {
    let first_ended = || futures.iter().position(|it| it.is_some_and(bt_future::has_ended));
    let ended = first_ended();
    if ended.is_some() || timeout.is_zero() {
        return ended;
    }
    let sleeper = Arc::<Sleeper>::default();
    let has_ended_or_wakes = |future: &&bt_future| {
        let watch = future.watch.get_or_init(Arc::default);
        *lock(&watch.0) = Arc::downgrade(&sleeper);
        future.has_ended_or_wakes(&watch.clone().into())
    };
    if !futures.iter().flatten().any(has_ended_or_wakes) {
        drop(sleeper.woken.wait_timeout_while(lock(&sleeper.is_woken), timeout, |it| !*it));
    }
    first_ended()
}

/// One call that waits.
#[derive(Default)]
struct Sleeper {
    is_woken: Mutex<bool>,
    woken: Condvar,
}

/// A future's waker, which wakes the latest call to wait for it. A fetch keeps each distinct waker
/// until it ends, so a new one for each call would pile up.
#[derive(Default)]
pub(crate) struct Watch(Mutex<Weak<Sleeper>>);

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        if let Some(sleeper) = lock(&self.0).upgrade() {
            *lock(&sleeper.is_woken) = true;
            sleeper.woken.notify_one();
        }
    }
}
