//! Writes a rank's fetches and blocked time as a Chrome trace.
//!
//! Each event is a line that starts with a comma, so the files of a job join with `grep`, even those
//! of ranks that were killed. Times are by the wall clock, so that ranks line up.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use crate::error::{Error, ErrorKind, Result};
use crate::fetch::FetchId;
use crate::key::{Key, Rank};
use crate::request::Request;
use crate::{json, lock, os};

/// When this many events wait to be written, no further slice begins.
const MOST_WAITING: usize = 1 << 16;
const WRITE_INTERVAL: Duration = Duration::from_millis(50);

/// How a fetch ended: with so many bytes, with an error, or because it was dropped.
pub(crate) type Outcome = Option<Result<usize, ErrorKind>>;

/// What a thread is blocked on.
pub(crate) enum Awaited {
    Owner(Rank),
    Barrier,
    Shutdown,
}

enum Event {
    FetchBegins { id: FetchId, owner: Rank, key: Key, version: Option<u64> },
    FetchEnds { id: FetchId, owner: Rank, outcome: Outcome },
    Blocks { thread: i32, on: Awaited },
    Unblocks { thread: i32 },
    LeftOut(u64),
}

#[derive(Default)]
struct Queue {
    events: Vec<(Duration, Event)>,
    left_out: u64,
}

pub(crate) struct Trace {
    queue: Arc<Mutex<Queue>>,
    /// Dropping the sender ends the thread.
    writer: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
}

/// A fetch or a wait that has begun. Dropping it ends it.
pub(crate) struct Slice {
    queue: Arc<Mutex<Queue>>,
    end: Event,
}

impl Slice {
    pub fn set_outcome(&mut self, result: Result<usize, ErrorKind>) {
        if let Event::FetchEnds { outcome, .. } = &mut self.end {
            *outcome = Some(result);
        }
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        let end = std::mem::replace(&mut self.end, Event::LeftOut(0));
        lock(&self.queue).events.push((os::uptime(), end));
    }
}

/// A file that takes the place of no other.
fn create(folder: &Path, rank: Rank) -> io::Result<(File, PathBuf)> {
    os::make_folder(folder)?;
    let paths = rank.file_names("json").map(|it| folder.join(it));
    let mut files = paths.map(|path| File::create_new(&path).map(|file| (file, path)));
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AlreadyExists;
    files.find(|file| !file.as_ref().is_err_and(is_taken)).expect("the names never end")
}

impl Trace {
    pub fn open(folder: &Path, rank: Rank) -> Result<Arc<Self>> {
        let (file, path) = create(folder, rank).map_err(|error| {
            Error::invalid(format!("cannot write a trace in {}: {error}", folder.display()))
        })?;
        let (queue, (end, has_ended)) = (Arc::<Mutex<Queue>>::default(), mpsc::channel());
        let events = queue.clone();
        let writer = os::spawn("bt-trace", move || {
            if let Err(error) = write(BufWriter::new(file), rank, &events, &has_ended) {
                log::warn!("the trace in {} ends early: {error}", path.display());
            }
        });
        let writer = writer.map_err(|error| Error::os("start the trace's thread", error))?;
        Ok(Arc::new(Self { queue, writer: Mutex::new(Some((end, writer))) }))
    }

    fn begin(&self, begin: Event, end: Event) -> Option<Slice> {
        let mut queue = lock(&self.queue);
        if queue.events.len() >= MOST_WAITING {
            queue.left_out += 1;
            return None;
        }
        queue.events.push((os::uptime(), begin));
        Some(Slice { queue: self.queue.clone(), end })
    }

    #[cold]
    pub fn fetch(&self, id: FetchId, request: &Request) -> Option<Box<Slice>> {
        let (owner, key, options) = (request.owner, request.key.clone(), request.options);
        let version = options.version.or(options.min_version);
        let end = Event::FetchEnds { id, owner, outcome: None };
        self.begin(Event::FetchBegins { id, owner, key, version }, end).map(Box::new)
    }

    /// The calling thread is about to block.
    #[cold]
    pub fn block(&self, on: Awaited) -> Option<Slice> {
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        self.begin(Event::Blocks { thread, on }, Event::Unblocks { thread })
    }

    /// Returns when the file is whole.
    pub fn close(&self) {
        if let Some((end, writer)) = lock(&self.writer).take() {
            drop(end);
            // The program's logger may close the transport.
            if writer.thread().id() != std::thread::current().id() {
                let _ = writer.join();
            }
        }
    }
}

fn write(
    mut out: impl Write,
    rank: Rank,
    queue: &Mutex<Queue>,
    has_ended: &mpsc::Receiver<()>,
) -> io::Result<()> {
    let booted_at =
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(os::uptime());
    // Perfetto shows a process's number after its name, and knows the format by its first bytes.
    let name =
        format!(r#"{{"pid":{rank},"ph":"M","name":"process_name","args":{{"name":"rank"}}}}"#);
    write!(out, "[{{\"ph\":\"M\"}}\n,{name}\n")?;
    let mut is_last = false;
    while !is_last {
        out.flush()?;
        is_last = has_ended.recv_timeout(WRITE_INTERVAL) != Err(RecvTimeoutError::Timeout);
        let Queue { mut events, left_out } = std::mem::take(&mut *lock(queue));
        events.extend((left_out > 0).then(|| (os::uptime(), Event::LeftOut(left_out))));
        for (at, event) in events {
            let nanos = (booted_at + at).as_nanos();
            let (micros, rest) = (nanos / 1000, nanos % 1000);
            // One write, so that the file never ends within a line.
            let line =
                format!(",{{\"pid\":{rank},\"ts\":{micros}.{rest:03},{}}}\n", fields(&event));
            out.write_all(line.as_bytes())?;
        }
    }
    out.write_all(b"]\n").and_then(|()| out.flush())
}

fn fields(event: &Event) -> String {
    let fetch = |phase, id: &FetchId, owner: &Rank, args: String| {
        format!(
            r#""ph":"{phase}","cat":"fetch","name":"fetch from rank {owner}","id2":{{"local":"{:#x}"}},"args":{args}"#,
            id.0
        )
    };
    match event {
        Event::FetchBegins { id, owner, key, version } => fetch(
            'b',
            id,
            owner,
            json::object(&[("key", &json::key(key)), ("version", &json::or_null(*version))]),
        ),
        Event::FetchEnds { id, owner, outcome } => {
            let args = match outcome {
                Some(Ok(len)) => json::object(&[("bytes", len)]),
                Some(Err(kind)) => json::object(&[("error", &json::text(format!("{kind:?}")))]),
                None => json::object(&[("cancelled", &true)]),
            };
            fetch('e', id, owner, args)
        }
        Event::Blocks { thread, on } => {
            let on = match on {
                Awaited::Owner(owner) => &format!("rank {owner}"),
                Awaited::Barrier => "a barrier",
                Awaited::Shutdown => "shutdown",
            };
            format!(r#""ph":"B","tid":{thread},"name":"blocked on {on}""#)
        }
        Event::Unblocks { thread } => format!(r#""ph":"E","tid":{thread}"#),
        Event::LeftOut(count) => format!(r#""ph":"i","s":"p","name":"{count} slices left out""#),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_writer_that_falls_behind_costs_whole_slices_and_no_more_memory() {
        let trace = Trace { queue: Arc::default(), writer: Mutex::default() };
        let long = trace.block(Awaited::Barrier);
        (0..MOST_WAITING).for_each(|_| drop(trace.fetch(FetchId(1), &Request::new(0, "\"\n"))));
        drop(long);
        assert_eq!(lock(&trace.queue).events.len(), MOST_WAITING + 2);

        let mut text = Vec::new();
        let (_, has_ended) = mpsc::channel();
        write(&mut text, Rank(0), &trace.queue, &has_ended).unwrap();
        assert!(text.starts_with(b"[{\""), "Perfetto would refuse it");
        let events: Vec<Value> = serde_json::from_slice(&text).unwrap();
        let count = |phase: &str| events.iter().filter(|it| it["ph"] == phase).count();
        assert_eq!(["b", "e", "B", "E"].map(count), [MOST_WAITING / 2, MOST_WAITING / 2, 1, 1]);
        assert_eq!(events[3]["args"]["key"], "\"\n");
        assert_eq!(events.last().unwrap()["name"], "32768 slices left out");
    }
}
