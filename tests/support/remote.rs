//! Running a function in another process of the same binary.
//!
//! A call is one line of JSON on the child's standard input, with the function given by its
//! distance from an anchor. The answer is one line on its standard output.

#![allow(unsafe_code)]

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use batch_transport::Stats;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};

use super::Local;

/// Set in a child, which then serves calls in place of running tests. It holds the only call, or
/// is empty if they come on standard input.
pub const CALL: &str = "BT_TEST_CALL";
/// Marks an answer among whatever a launcher or an MPI prints.
pub const ANSWER: &str = "answer: ";

/// A value that can cross between processes.
pub trait Wire {
    fn pack(self) -> Value;
    fn unpack(value: Value) -> Self;
}

macro_rules! as_json {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn pack(self) -> Value {
                json!(self)
            }
            fn unpack(value: Value) -> Self {
                serde_json::from_value(value).unwrap()
            }
        }
    )*};
}
as_json!((), bool, u32, u64, String, Option<u32>, Option<String>, Vec<u64>, Vec<String>);

macro_rules! tuple {
    ($($type:ident $index:tt),*) => {
        impl<$($type: Wire),*> Wire for ($($type,)*) {
            fn pack(self) -> Value {
                json!([$(self.$index.pack()),*])
            }
            fn unpack(mut value: Value) -> Self {
                ($($type::unpack(value[$index].take()),)*)
            }
        }
    };
}
tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);

fn anchor() -> *const u8 {
    (&raw const BEFORE_MAIN).cast()
}

macro_rules! function {
    ($([$($generic:ident),*] $type:ty),*) => {$(
        impl<$($generic),*> Wire for $type {
            fn pack(self) -> Value {
                json!((self as usize).wrapping_sub(anchor().addr()))
            }
            fn unpack(value: Value) -> Self {
                let address = anchor().wrapping_add(value.as_u64().unwrap() as usize);
                // SAFETY: `pack` made the offset from a function of this type in this binary.
                unsafe { std::mem::transmute::<*const u8, Self>(address) }
            }
        }
    )*};
}
function!(
    [A, R] fn(&mut Local, A) -> R,
    [R] fn(&mut Local) -> R,
    [] fn(&Stats) -> u64,
    [] fn(&Stats, u64) -> bool
);

/// Every call has this type on the wire, whatever its argument and result.
type Entry = fn(&mut Local, Value) -> Value;

/// The line that has a child run `function`.
pub fn call<A: Wire, R: Wire>(function: fn(&mut Local, A) -> R, argument: A) -> String {
    let entry: Entry = |local, call| {
        let (function, argument) = <(fn(&mut Local, A) -> R, A)>::unpack(call);
        function(local, argument).pack()
    };
    json!([entry.pack(), (function, argument).pack()]).to_string()
}

/// The result in a child's answer, or the message of its panic.
pub fn answer<R: Wire>(line: &str) -> Result<R, String> {
    let (result, panic): (Value, Option<String>) = serde_json::from_str(line).expect(line);
    panic.map_or_else(|| Ok(R::unpack(result)), Err)
}

// Starting before `main` also leaves signals as a C program has them: SIGPIPE kills.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = serve_if_child;

extern "C" fn serve_if_child() {
    static LAST_PANIC: Mutex<String> = Mutex::new(String::new());
    let Ok(only_call) = std::env::var(CALL) else { return };
    // A child that is stopped cannot see its input end.
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    std::panic::set_hook(Box::new(|panic| {
        if std::thread::current().name().is_some_and(|name| name == "bt-poll") {
            eprintln!("the polling thread {panic}");
        }
        *LAST_PANIC.lock().unwrap() = panic.to_string();
    }));
    if let Ok(level) = std::env::var("BT_TEST_LOG") {
        log::set_logger(&Logger).unwrap();
        log::set_max_level(level.parse().unwrap());
    }
    let mut local = Local::default();
    let mut serve = |line: &str| {
        let [entry, call]: [Value; 2] = serde_json::from_str(line).unwrap();
        let result = catch_unwind(AssertUnwindSafe(|| Entry::unpack(entry)(&mut local, call)));
        let panic = result.is_err().then(|| LAST_PANIC.lock().unwrap().clone());
        // One write, so that a launcher does not mix the lines of its ranks.
        let answer = format!("{ANSWER}{}\n", json!([result.ok(), panic]));
        std::io::stdout().write_all(answer.as_bytes()).unwrap();
    };
    match &*only_call {
        "" => std::io::stdin().lines().for_each(|line| serve(&line.unwrap())),
        line => serve(line),
    }
    std::process::exit(0);
}

/// What a child has logged, if `BT_TEST_LOG` gave it a level.
pub static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }
    fn log(&self, record: &log::Record<'_>) {
        eprintln!("[{}] {}", std::process::id(), record.args());
        LOGGED.lock().unwrap().push(record.args().to_string());
    }
    fn flush(&self) {}
}
