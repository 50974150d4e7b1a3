//! Streams, ranges and prefetches in a forked child.
#![expect(unsafe_code)]

use std::io::{Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::{ptr, thread};

use batch_transport::testing::open_ranks;
use batch_transport::{Config, Error, ErrorKind, Request};

/// Three threads that hold locks, and the one that forks.
static MEETING: Barrier = Barrier::new(4);

/// A layer clones a waker under its lock. Cloning this one lasts from one meeting to the next.
fn slow_waker() -> Waker {
    static SLOW: RawWakerVTable = RawWakerVTable::new(clone, drop, drop, drop);
    fn clone(_: *const ()) -> RawWaker {
        MEETING.wait();
        MEETING.wait();
        RawWaker::new(ptr::null(), &SLOW)
    }
    // SAFETY: none of the functions uses the pointer.
    unsafe { Waker::new(ptr::null(), &SLOW) }
}

#[test]
fn a_child_gets_errors_from_layers_that_were_locked_at_the_fork() {
    let config = Config { backend: "local".into(), ..Config::default() };
    let [owner, reader] = open_ranks(&config).unwrap();
    owner.publish("now", vec![1; 100]).unwrap();
    let later = Request::new(0, "later").min_version(0);
    let mut stream = reader.stream(later.clone());
    let ranges = reader.fetch_ranges(later.clone(), [0..1, 1..2]);
    let mut prefetch = reader.prefetch([Request::new(0, "now"), later], 1000);
    let delivered = prefetch.next().unwrap().unwrap();

    let child = thread::scope(|scope| {
        scope.spawn(|| stream.poll_ready(&mut Context::from_waker(&slow_waker())));
        scope.spawn(|| ranges.poll_ready(&mut Context::from_waker(&slow_waker())));
        scope.spawn(|| prefetch.poll_ready(&mut Context::from_waker(&slow_waker())));
        MEETING.wait();
        // SAFETY: the child uses only this library and the allocator, and leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child != 0 {
            MEETING.wait();
            return child;
        }
        // SAFETY: the threads that borrow these do not exist here, and the originals are not dropped.
        let (mut stream, ranges, mut prefetch) = unsafe {
            libc::alarm(30);
            (ptr::read(&stream), ptr::read(&ranges), ptr::read(&prefetch))
        };
        let checked = catch_unwind(AssertUnwindSafe(move || {
            assert_eq!(*delivered, [1; 100]);
            drop(delivered);
            assert!(ranges.is_ready());
            let errors: [Error; 4] = [
                stream.read(&mut [0]).unwrap_err().downcast().unwrap(),
                stream.rewind().unwrap_err().downcast().unwrap(),
                ranges.wait().unwrap_err(),
                prefetch.next().unwrap().unwrap_err(),
            ];
            assert_eq!(errors.map(|error| error.kind()), [ErrorKind::InvalidInput; 4]);
        }));
        // SAFETY: the call has no preconditions.
        unsafe { libc::_exit(checked.is_err().into()) }
    });
    let mut status = -1;
    // SAFETY: the pointer is to a live integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

    owner.publish("later", vec![2; 10]).unwrap();
    assert_eq!(*stream.next_piece().unwrap().unwrap(), [2; 10]);
}
