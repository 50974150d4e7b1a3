use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::*;
use crate::error::ErrorKind;
use crate::fetch::Fetch;
use crate::local::LocalNic;
use crate::memory::{Chunk, Registrar, Remote};
use crate::nic::{Event, Handle, Packet, ReadId, Traits};

/// The in-process NIC, until it is told to fail on the polling thread.
struct Doomed {
    inner: LocalNic,
    is_due: Arc<AtomicBool>,
    failure: fn() -> Error,
}

impl Nic for Doomed {
    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        match self.is_due.load(SeqCst) && std::thread::current().name() == Some("bt-poll") {
            true => Err((self.failure)()),
            false => self.inner.poll(sink),
        }
    }
    fn traits(&self) -> &Traits {
        self.inner.traits()
    }
    fn name(&self) -> &[u8] {
        self.inner.name()
    }
    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        None
    }
    fn insert(&mut self, name: &[u8]) -> Result<Handle> {
        self.inner.insert(name)
    }
    fn remove(&mut self, _: Handle) {}
    fn send(&mut self, peer: Handle, packet: &mut Packet) -> Result<(), Refusal> {
        self.inner.send(peer, packet)
    }
    fn read(&mut self, _: Handle, _: Remote, _: Chunk, _: ReadId) -> Result<(), Refusal> {
        Err(Refusal::Busy)
    }
    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Sleep {
        self.inner.arm(descriptors)
    }
    fn is_sending(&self) -> bool {
        false
    }
}

#[test]
fn a_failure_of_the_polling_thread_fails_every_waiter() {
    let failures: [fn() -> Error; 2] = [|| Error::invalid("a fault"), || panic!("a fault")];
    for failure in failures {
        let is_due = Arc::new(AtomicBool::new(false));
        let nic = Doomed { inner: LocalNic::open().unwrap(), is_due: is_due.clone(), failure };
        let route = Route::in_order([1; 16], 0, vec![nic.name().to_vec()]);
        let identity = Identity {
            trace: None,
            arena: None,
            relayer: None,
            rank: Rank(0),
            ranks: None,
            secret: [1; 16],
            seed: 0,
            affinity: Default::default(),
        };
        let runtime = Runtime::start(Config::default(), identity, vec![Box::new(nic)]).unwrap();
        runtime.command(|engine| engine.connect(Rank(0), route, Token(1))).unwrap().unwrap();

        // Nothing but the failure can end a wait for a version that never comes.
        let waiters = [(); 3].map(|()| {
            let mut request = Request::new(0, "later").min_version(1);
            let (mut fetch, resolver) = Fetch::pending(&mut request);
            let id = runtime.command(|engine| engine.submit(resolver, &request)).unwrap();
            fetch.set_driver(runtime.driver(), id);
            assert!(!fetch.is_ready());
            std::thread::spawn(|| fetch.wait_timeout(Duration::from_secs(60)).then(|| fetch.wait()))
        });
        is_due.store(true, SeqCst);
        for waiter in waiters {
            let error = waiter.join().unwrap().expect("the waiter hangs").unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Failed);
            assert!(error.message().contains("a fault"), "{error}");
        }
        assert!(runtime.command(|_| ()).is_err() && runtime.shutdown().is_err());
    }
}
