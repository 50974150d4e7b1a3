//! What a puppet does with each command.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use batch_transport::testing::pattern;
use batch_transport::{Batch, Bootstrap, Config, Request, Transport};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use rustix::process::{Resource, Rlimit, setrlimit};

type Outcome = Result<String, Box<dyn std::error::Error>>;

#[derive(Default)]
struct Actor {
    config: Config,
    bootstrap: Option<Bootstrap<'static>>,
    transport: Option<Arc<dyn Transport>>,
    /// Each batch that was fetched, with its seed.
    kept: Vec<(Batch, u64)>,
    hoard: Vec<File>,
    /// Never unloaded, as in a program that links it.
    mpi: Option<&'static Library>,
}

pub fn obey(script: &str) {
    let mut actor = Actor { config: Config::from_env().unwrap(), ..Actor::default() };
    let mut run = |line: &str| {
        let outcome = line.split(';').try_fold(String::new(), |_, command| actor.act(command));
        let answer = outcome.unwrap_or_else(|error| format!("error {error}"));
        // One write, so that a launcher does not mix the lines of its ranks.
        io::stdout().write_all(format!("{}{answer}\n", super::ANSWER).as_bytes()).unwrap();
    };
    match script {
        "" => io::stdin().lines().for_each(|line| run(&line.unwrap())),
        _ => run(script),
    }
}

impl Actor {
    fn transport(&self) -> &(dyn Transport + 'static) {
        self.transport.as_deref().expect("opened")
    }

    fn act(&mut self, command: &str) -> Outcome {
        let words: Vec<_> = command.split_whitespace().collect();
        let number = |at: usize| words[at].parse::<u64>().unwrap();
        let rank = |at| number(at) as u32;
        match words[..] {
            [] => {}
            ["set", name, value] => self.config.set(name, value)?,
            ["manual", _] => self.bootstrap = Some(Bootstrap::manual(rank(1))),
            ["directory", path] => self.bootstrap = Some(Bootstrap::directory_from_env(path)?),
            ["directory", path, _, _] => {
                self.bootstrap = Some(Bootstrap::directory(path, rank(2), rank(3)));
            }
            ["launcher"] => {
                let before: Vec<_> = std::env::vars_os().collect();
                self.bootstrap = Some(Bootstrap::from_launcher()?.ok_or("no launcher")?);
                assert!(std::env::vars_os().eq(before), "the environment changed");
            }
            ["open", backend] => {
                let config = Config { backend: backend.into(), ..self.config.clone() };
                self.transport =
                    Some(batch_transport::open(config, self.bootstrap.take().unwrap())?);
            }
            ["shutdown"] => self.transport().shutdown()?,
            ["address"] => return Ok(self.transport().address().to_string()),
            ["connect", _, address] => {
                self.transport().connect(rank(1).into(), &address.parse()?)?
            }
            ["publish", key, _len, _seed] => self.publish(key, number(2) as usize, number(3))?,
            ["publish-vec", key, _len, _seed] => {
                self.transport().publish(key, pattern::bytes(number(2) as usize, number(3)))?;
            }
            ["publish-written", key, _len, _seed] => {
                let (mut writer, bytes) =
                    (self.transport().writer()?, pattern::bytes(number(2) as usize, number(3)));
                bytes.chunks(100_000).try_for_each(|piece| writer.write_all(piece))?;
                self.transport().publish(key, writer.finish()?)?;
            }
            ["remove", key] => assert!(self.transport().remove(key)),
            ["fetch", _owner, key, _seed] => return self.fetch(rank(1), key, number(3)),
            ["fetch-into", _owner, key, _len, _seed] => {
                let (request, buffer) = (Request::new(rank(1), key), vec![0; number(3) as usize]);
                let filled =
                    self.transport().fetch_into(request, buffer).wait().map_err(|it| it.error)?;
                pattern::verify(&filled.buffer, number(4), 0)?;
                return Ok(self.paths());
            }
            ["ring"] => self.ring()?,
            ["verify"] => {
                self.kept.iter().try_for_each(|(batch, seed)| pattern::verify(batch, *seed, 0))?;
                return Ok(self.kept.len().to_string());
            }
            ["forget"] => self.kept.clear(),
            ["report"] => {
                let info = self.transport().info();
                return Ok(format!("{} of {}: {}", info.rank, info.ranks.unwrap(), self.paths()));
            }
            ["rails"] => {
                let rails = self.transport().stats().rails.into_iter();
                let rails = rails.map(|rail| format!("{}={}", rail.device, rail.read_bytes));
                return Ok(rails.collect::<Vec<_>>().join(" "));
            }
            ["limit", resource, _] => {
                let resource = if resource == "files" { Resource::Nofile } else { Resource::Fsize };
                setrlimit(resource, Rlimit { current: Some(number(2)), maximum: Some(number(2)) })?;
            }
            ["hoard"] => {
                self.hoard.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
                return Ok(self.hoard.len().to_string());
            }
            ["unhoard"] => self.hoard.clear(),
            // SAFETY: the call takes no pointer.
            ["user", _] => assert_eq!(unsafe { libc::setuid(rank(1)) }, 0, "this test needs root"),
            ["mpi-init", library] => {
                // SAFETY: an MPI library has no preconditions for loading.
                let library = unsafe { Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL) }?;
                self.mpi = Some(Box::leak(Box::new(library)));
                self.call_mpi("MPI_Init")?;
            }
            ["mpi-finalize"] => self.call_mpi("MPI_Finalize")?,
            _ => panic!("unknown command {command:?}"),
        }
        Ok("ok".into())
    }

    fn publish(&self, key: &str, len: usize, seed: u64) -> batch_transport::Result<()> {
        let mut batch = self.transport().allocate(len)?;
        pattern::fill(&mut batch, seed, 0);
        self.transport().publish(key, batch)
    }

    /// Fetches a batch, reads every byte and keeps it.
    fn fetch(&mut self, owner: u32, key: &str, seed: u64) -> Outcome {
        let batch = self.transport().request(owner, key).wait()?;
        pattern::verify(&batch, seed, 0)?;
        self.kept.push((batch, seed));
        Ok(self.paths())
    }

    /// Publishes 1 MiB, and fetches the next rank's.
    fn ring(&mut self) -> Result<(), Box<dyn std::error::Error>> {
        let info = self.transport().info();
        let next = (info.rank + 1) % info.ranks.unwrap();
        let mut batch = self.transport().allocate(1 << 20)?;
        pattern::fill(&mut batch, info.rank.into(), 0);
        self.transport().publish_version("ring", 1, batch)?;
        let request = Request::new(next, "ring").min_version(1);
        Ok(pattern::verify(&self.transport().fetch(request).wait()?, next.into(), 0)?)
    }

    /// The bytes fetched so far, by each path that has any.
    fn paths(&self) -> String {
        let total = self.transport().stats().total;
        let paths = [
            ("shared", total.shared_bytes),
            ("copied", total.copied_bytes),
            ("fabric", total.fabric_bytes),
        ];
        let used = paths.iter().filter(|(_, bytes)| *bytes > 0);
        used.map(|(path, bytes)| format!("{path} {bytes}")).collect::<Vec<_>>().join(", ")
    }

    fn call_mpi(&self, name: &str) -> Result<(), libloading::Error> {
        let library = self.mpi.unwrap();
        // SAFETY: these are the two functions' signatures, and `MPI_Init` takes null pointers.
        let status = unsafe {
            match name {
                "MPI_Init" => library
                    .get::<unsafe extern "C" fn(usize, usize) -> c_int>(name.as_bytes())?(
                    0, 0
                ),
                _ => library.get::<unsafe extern "C" fn() -> c_int>(name.as_bytes())?(),
            }
        };
        assert_eq!(status, 0, "{name}");
        Ok(())
    }
}
