//! Checks the hand-over between callers and the polling thread, and the result slot, under loom.
//!
//! The library's own files are compiled here against stand-ins. Loom runs each scenario in every
//! order that takes at most [`PREEMPTIONS`] forced switches between threads. No sleep times out
//! unless the scenario says so, so a lost wake-up is a deadlock, which loom reports.

#[path = "../../src/engine/handover.rs"]
mod handover;
#[path = "../../src/fetch/slot.rs"]
mod slot;
#[path = "../../src/fetch/wakers.rs"]
mod wakers;

mod rank;
mod stand_ins;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use self::error::Error;
use self::memory::Batch;
use self::rank::{Rank, Signal};
use self::slot::Slot;
use self::stand_ins::{error, fork, lock, memory, nic, os, spin, sync, thread};
use self::wakers::Wakers;

/// `LOOM_MAX_PREEMPTIONS` overrides it, for a longer search.
const PREEMPTIONS: usize = 2;

fn model(scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(scenario);
}

/// Runs `scenario` on a rank with `fetches` in flight, and then closes the rank.
fn with_rank(fetches: usize, scenario: fn(&Rc<Rank>)) {
    model(move || {
        let rank = Rank::start(fetches);
        scenario(&rank);
        rank.close();
    });
}

#[test]
fn a_command_that_makes_work_due_wakes_the_polling_thread() {
    with_rank(1, |rank| {
        rank.command(|_| ());
        rank.command(|engine| engine.due.push(0));
        rank.expect_unaided(0);
    });
}

#[test]
fn a_nic_that_a_caller_disarmed_is_armed_again() {
    with_rank(1, |rank| {
        rank.take_a_turn(|| ());
        os::let_a_moment_pass();
        os::deliver_reply(0);
        rank.expect_unaided(0);
    });
}

#[test]
fn a_caller_who_gives_up_polling_is_served() {
    with_rank(1, |rank| {
        let caller = rank.spawn(|rank| assert_eq!(rank.wait(0), Ok(Batch)));
        os::deliver_reply(0);
        caller.join().unwrap();
    });
}

#[test]
fn a_sleeping_caller_is_served_once_the_polling_caller_leaves() {
    with_rank(1, |rank| {
        let sleeper = rank.spawn(|rank| assert_eq!(rank.wait(0), Ok(Batch)));
        rank.take_a_turn(|| ());
        os::deliver_reply(0);
        sleeper.join().unwrap();
    });
}

/// Its own hand-over then writes nothing, so only `SeqCst` makes the next turn see it.
#[test]
fn a_sleeping_caller_is_served_though_another_had_already_handed_over() {
    with_rank(1, |rank| {
        let other = rank.spawn(|rank| {
            rank.handover.hand_over();
            rank.take_a_turn(|| ());
            os::deliver_reply(0);
        });
        assert_eq!(rank.wait(0), Ok(Batch));
        other.join().unwrap();
    });
}

#[test]
fn a_task_that_comes_during_a_turn_or_after_it_is_served_at_once() {
    with_rank(1, |rank| {
        let task = Cell::new(None);
        rank.take_a_turn(|| {
            task.set(Some(rank.spawn(|rank| _ = rank.poll_ready(0).inspect(|it| it.wait()))));
        });
        os::deliver_reply(0);
        task.take().unwrap().join().unwrap();
    });
}

#[test]
fn a_task_that_came_before_a_turn_is_served_when_standing_by_ends() {
    with_rank(1, |rank| {
        let woken = rank.poll_ready(0).unwrap();
        rank.take_a_turn(|| ());
        os::deliver_reply(0);
        os::let_a_moment_pass();
        woken.wait();
    });
}

#[test]
fn a_caller_who_leaves_a_transfer_hands_it_over() {
    with_rank(1, |rank| {
        rank.command(|engine| engine.is_moving_bytes = true);
        rank.take_a_turn(|| ());
        os::deliver_reply(0);
        rank.expect_unaided(0);
    });
}

#[test]
fn a_task_that_steps_the_engine_is_served_when_it_stops() {
    with_rank(0, |rank| {
        rank.submit(0);
        let task = rank.spawn(|rank| assert_eq!(rank.await_fetch(0), Ok(Batch)));
        os::deliver_reply(0);
        task.join().unwrap();
    });
}

#[test]
fn a_task_that_is_not_polled_again_is_taken_over() {
    with_rank(0, |rank| {
        rank.submit(0);
        rank.step_for_task(0);
        os::let_a_moment_pass();
        os::deliver_reply(0);
        rank.expect_unaided(0);
    });
}

#[test]
fn a_task_that_steps_the_engine_leaves_no_other_task_waiting() {
    with_rank(0, |rank| {
        rank.submit(0);
        os::deliver_reply(0);
        let other = rank.spawn(|rank| {
            rank.submit(1);
            rank.handover.hand_over();
        });
        rank.step_for_task(0);
        other.join().unwrap();
        os::deliver_reply(1);
        rank.expect_unaided(1);
    });
}

#[test]
fn a_task_never_steps_during_the_turn_of_a_blocked_caller() {
    with_rank(0, |rank| {
        rank.submit(0);
        let task = rank.spawn(|rank| _ = rank.step_for_task(0));
        rank.take_a_turn(|| ());
        task.join().unwrap();
    });
}

/// The stand-in for the spinner makes the check, here and in every other scenario.
#[test]
fn at_most_one_caller_polls() {
    with_rank(0, |rank| {
        let other = rank.spawn(|rank| {
            rank.handover.hand_over();
            rank.take_a_turn(|| ());
        });
        rank.take_a_turn(|| ());
        other.join().unwrap();
    });
}

#[test]
fn an_interrupt_reaches_the_polling_thread_even_while_it_stands_by() {
    with_rank(0, |rank| {
        rank.take_a_turn(|| ());
        rank.handover.interrupt();
        rank.interrupted.wait();
    });
}

#[test]
fn closing_ends_every_thread() {
    model(|| {
        let rank = Rank::start(1);
        let caller = rank.spawn(|rank| assert_eq!(rank.wait(0), Err(Error("closed"))));
        rank.close();
        caller.join().unwrap();
    });
}

#[test]
fn a_result_wakes_both_a_sleeper_and_a_task() {
    model(|| {
        let slot = Rc::new(Slot::new());
        let (to_set, to_sleep_on) = (slot.clone(), slot.clone());
        thread::spawn(move || to_set.set(Ok(Batch)));
        let sleeper = thread::spawn(move || to_sleep_on.sleep(None));
        let woken = Arc::new(Signal::default());
        slot.add_waker(Waker::noop(), true);
        slot.add_waker(&woken.clone().into(), true);
        if !slot.is_ready() {
            woken.wait();
        }
        assert_eq!(slot.take_result(), Ok(Batch));
        sleeper.join().unwrap();
    });
}

/// A fetch into the caller's buffers relies on this.
#[test]
fn a_ready_slot_shows_what_was_written_before_it_was_set() {
    use sync::atomic::{AtomicBool, Ordering::Relaxed};
    model(|| {
        let shared = Rc::new((Slot::new(), AtomicBool::new(false)));
        let reader = shared.clone();
        let reader = thread::spawn(move || assert!(!reader.0.is_ready() || reader.1.load(Relaxed)));
        shared.1.store(true, Relaxed);
        shared.0.set(());
        reader.join().unwrap();
    });
}
