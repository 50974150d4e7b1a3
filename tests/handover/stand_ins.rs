//! What the shipped files import, rebuilt on loom. `main.rs` gives these the paths that they have
//! in the library.

pub mod sync {
    use std::sync::LockResult;
    pub use std::sync::PoisonError;
    use std::time::Duration;

    pub use loom::sync::{Mutex, MutexGuard};

    #[derive(Default)]
    pub struct Condvar(loom::sync::Condvar);

    impl Condvar {
        pub fn notify_all(&self) {
            self.0.notify_all();
        }

        pub fn wait_while<'a, T>(
            &self,
            mut guard: MutexGuard<'a, T>,
            mut is_pending: impl FnMut(&mut T) -> bool,
        ) -> LockResult<MutexGuard<'a, T>> {
            while is_pending(&mut guard) {
                guard = self.0.wait(guard)?;
            }
            Ok(guard)
        }

        pub fn wait_timeout_while<'a, T>(
            &self,
            _: MutexGuard<'a, T>,
            _: Duration,
            _: impl FnMut(&mut T) -> bool,
        ) -> LockResult<(MutexGuard<'a, T>, ())> {
            unreachable!("a timeout would hide a lost wake-up");
        }
    }

    pub mod atomic {
        pub use loom::sync::atomic::Ordering;

        /// Loom lets a `SeqCst` load miss a `SeqCst` store, unless the value that it reads instead
        /// was stored with `SeqCst` too. So these store their first value in that way.
        macro_rules! atomics {
            ($($name:ident($value:ty)),*) => {$(
                pub struct $name(loom::sync::atomic::$name);

                impl $name {
                    pub fn new(value: $value) -> Self {
                        let atomic = loom::sync::atomic::$name::new(value);
                        atomic.store(value, Ordering::SeqCst);
                        Self(atomic)
                    }

                    /// Loom lets a swap overwrite a racing store without seeing it, which no
                    /// processor does. It orders two swaps correctly.
                    #[allow(dead_code)]
                    pub fn store(&self, value: $value, ordering: Ordering) {
                        self.0.swap(value, ordering);
                    }
                }

                impl Default for $name {
                    fn default() -> Self {
                        Self::new(Default::default())
                    }
                }

                impl std::ops::Deref for $name {
                    type Target = loom::sync::atomic::$name;

                    fn deref(&self) -> &Self::Target {
                        &self.0
                    }
                }
            )*};
        }
        atomics!(AtomicBool(bool), AtomicU64(u64), AtomicUsize(usize));
    }
}

pub fn lock<T>(mutex: &sync::Mutex<T>) -> sync::MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub mod thread {
    pub use loom::thread::spawn;

    /// Only a poll that lets commands in yields. It must give up, or two could yield to each other
    /// for ever.
    pub fn yield_now() {
        super::os::use_up_courtesy();
    }
}

/// A kernel with a doorbell, one NIC, and a clock that moves only when it is told to.
pub mod os {
    use std::cell::{Cell, RefCell};
    use std::os::fd::{AsRawFd, RawFd};
    use std::rc::Rc;
    use std::time::Duration;

    use super::error::Result;
    use super::lock;
    use super::sync::{Condvar, Mutex};

    const DOORBELL: RawFd = 0;
    pub const NIC: RawFd = 1;
    /// Longer than standing by takes, and far shorter than the engine's own timer.
    const MOMENT: Duration = Duration::from_millis(10);

    #[derive(Default)]
    pub struct Devices {
        is_rung: bool,
        /// The NIC's descriptor becomes readable only while it is armed.
        pub is_armed: bool,
        /// The numbers of the fetches whose replies have come.
        pub replies: Vec<usize>,
        has_moment_passed: bool,
    }

    #[derive(Default)]
    struct Kernel {
        devices: Mutex<Devices>,
        changed: Condvar,
        now: Cell<Duration>,
    }

    thread_local! {
        /// Loom runs all the threads of a model on one real thread, so they share this.
        static KERNEL: RefCell<Option<Rc<Kernel>>> = const { RefCell::new(None) };
    }

    fn kernel() -> Rc<Kernel> {
        KERNEL.with_borrow(|kernel| kernel.clone().expect("the kernel has booted"))
    }

    pub fn boot() {
        KERNEL.set(Some(Rc::default()));
    }

    /// Makes a change that cannot make a descriptor readable.
    pub fn with_devices<R>(change: impl FnOnce(&mut Devices) -> R) -> R {
        change(&mut lock(&kernel().devices))
    }

    fn signal(change: impl FnOnce(&mut Devices)) {
        with_devices(change);
        kernel().changed.notify_all();
    }

    pub fn deliver_reply(fetch: usize) {
        signal(|devices| devices.replies.push(fetch));
    }

    /// Lets the timeout of standing by expire. Without this, no timeout ever does.
    pub fn let_a_moment_pass() {
        signal(|devices| {
            kernel().now.set(uptime() + MOMENT);
            devices.has_moment_passed = true;
        });
    }

    /// Moves the clock by `COURTESY`, which is a tenth of `STAND_BY`.
    pub fn use_up_courtesy() {
        kernel().now.set(uptime() + Duration::from_micros(50));
    }

    pub fn uptime() -> Duration {
        kernel().now.get()
    }

    pub fn wait_readable(descriptors: &[RawFd], timeout: Duration) -> Vec<RawFd> {
        let readable = |devices: &Devices| {
            let is_readable = |descriptor: &RawFd| match *descriptor {
                DOORBELL => devices.is_rung,
                _ => devices.is_armed && !devices.replies.is_empty(),
            };
            Vec::from_iter(descriptors.iter().copied().filter(is_readable))
        };
        let is_asleep = |devices: &mut Devices| {
            let has_expired = timeout.is_zero() || devices.has_moment_passed && timeout < MOMENT;
            !has_expired && readable(devices).is_empty()
        };
        let kernel = kernel();
        readable(&kernel.changed.wait_while(lock(&kernel.devices), is_asleep).unwrap())
    }

    pub struct Doorbell;

    impl Doorbell {
        pub fn new() -> Result<Self> {
            Ok(Self)
        }

        pub fn ring(&self) {
            signal(|devices| devices.is_rung = true);
        }

        pub fn silence(&self) {
            with_devices(|devices| devices.is_rung = false);
        }
    }

    impl AsRawFd for Doorbell {
        fn as_raw_fd(&self) -> RawFd {
            DOORBELL
        }
    }
}

/// A spinner that lets a caller go on once, and otherwise ends each run of polls after one step. It
/// sees every such run, and so checks that no two callers poll at once.
pub mod spin {
    use std::cell::Cell;
    use std::time::Duration;

    loom::thread_local! {
        pub static IS_POLLING_THREAD: Cell<bool> = Cell::new(false);
    }

    #[derive(Default)]
    pub struct Spinner {
        has_caller: Cell<bool>,
        has_spun: Cell<bool>,
    }

    impl Spinner {
        pub fn begin(&self, active_at: Duration) -> Spin<'_> {
            let has_caller = (!IS_POLLING_THREAD.with(Cell::get)).then_some(&self.has_caller);
            assert!(!has_caller.is_some_and(|it| it.replace(true)), "two callers poll at once");
            Spin { has_caller, has_spun: &self.has_spun, active_at }
        }
    }

    pub struct Spin<'a> {
        has_caller: Option<&'a Cell<bool>>,
        has_spun: &'a Cell<bool>,
        pub active_at: Duration,
    }

    impl Spin<'_> {
        pub fn goes_on(&mut self, _: Duration, _: bool) -> bool {
            self.has_caller.is_some() && !self.has_spun.replace(true)
        }
    }

    impl Drop for Spin<'_> {
        fn drop(&mut self) {
            self.has_caller.inspect(|it| it.set(false));
        }
    }

    pub fn nap(_: Duration) -> Duration {
        unreachable!("a nap would hide a lost wake-up");
    }
}

pub mod nic {
    pub enum Sleep {
        UntilReadable,
        #[expect(dead_code)]
        Nap,
        #[expect(dead_code)]
        ShortNap,
        No,
    }
}

pub mod error {
    pub type Result<T> = std::result::Result<T, Error>;

    #[derive(Debug, PartialEq)]
    pub struct Error(pub &'static str);

    impl Error {
        pub fn invalid(message: &'static str) -> Self {
            Self(message)
        }
    }
}

pub mod memory {
    #[derive(Debug, PartialEq)]
    pub struct Batch;

    pub fn wake(waker: std::task::Waker) {
        waker.wake();
    }
}

/// A model never forks.
pub mod fork {
    pub struct Origin;

    impl Origin {
        pub fn here() -> Self {
            Self
        }

        pub fn is_here(&self) -> bool {
            true
        }

        pub fn check(&self) -> super::error::Result<()> {
            Ok(())
        }
    }
}
