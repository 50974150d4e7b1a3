//! Wakes an event loop from the library's threads, through a descriptor that the loop watches.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::lock;

struct Shared {
    descriptor: OwnedFd,
    tokens: Mutex<Vec<usize>>,
}

/// Becomes readable when something that was polled with it may be ready.
#[pyclass(frozen, module = "batch_transport._native")]
pub struct Notifier(Arc<Shared>);

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { descriptor, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.descriptor.as_raw_fd()
    }

    /// Makes the descriptor unreadable, and gives the tokens of what may be ready.
    fn take(&self) -> Vec<usize> {
        // It fails only if nothing was written.
        let _ = rustix::io::read(&self.0.descriptor, &mut [0; 8]);
        std::mem::take(&mut lock(&self.0.tokens))
    }
}

/// One waker for every loop that awaits the same thing. It keeps no closed loop's descriptor open.
#[derive(Default)]
pub struct Listeners(Mutex<Vec<(Weak<Shared>, usize)>>);

impl Listeners {
    /// All of a loop's tasks share one entry, so only waking may remove it.
    pub fn add(&self, notifier: &Notifier, token: usize) {
        let mut listeners = lock(&self.0);
        let notifier = Arc::downgrade(&notifier.0);
        listeners.retain(|(other, _)| other.strong_count() > 0 && !other.ptr_eq(&notifier));
        listeners.push((notifier, token));
    }
}

impl Wake for Listeners {
    fn wake(self: Arc<Self>) {
        let listeners = std::mem::take(&mut *lock(&self.0));
        for (notifier, token) in listeners {
            let Some(notifier) = notifier.upgrade() else { continue };
            let mut tokens = lock(&notifier.tokens);
            tokens.push(token);
            // The loop takes all the tokens at once, so only the first needs to wake it.
            if tokens.len() == 1 {
                drop(tokens);
                // It fails only if the count is full, and then it is readable already.
                let _ = rustix::io::write(&notifier.descriptor, &1_u64.to_ne_bytes());
            }
        }
    }
}
