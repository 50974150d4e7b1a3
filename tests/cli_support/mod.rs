//! Running the real command in a folder of its own.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub fn provider() -> String {
    std::env::var("BT_TEST_PROVIDER").unwrap_or_else(|_| "tcp".into())
}

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(300);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A process that is killed if a test fails before it ends.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || self.0.try_wait().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// The command with these space-separated arguments, working in this folder.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_batch-transport"));
        command.args(arguments.split_whitespace()).stdin(Stdio::null());
        command.current_dir(&self.0).env("TMPDIR", self.0.path());
        command
    }

    /// `get` over the provider under test, from the server of [`serve`](Self::serve).
    pub fn get(&self, arguments: &str) -> Command {
        self.command(&format!("get --provider {} --address-file addr {arguments}", provider()))
    }

    pub fn serve(&self, files: &[impl AsRef<OsStr>]) -> Running {
        let serve = format!("serve --provider {} --address-file addr", provider());
        self.await_server(self.command(&serve).args(files))
    }

    pub fn await_server(&self, serve: &mut Command) -> Running {
        _ = std::fs::remove_file(self.path("addr"));
        let mut server = Running::start(serve);
        eventually("the address file appears", || {
            assert_eq!(server.0.try_wait().unwrap(), None, "the server ended");
            self.path("addr").exists().then_some(())
        });
        server
    }
}

/// Runs a `get`, and checks that it succeeds with exactly `len` bytes through the fabric.
#[track_caller]
pub fn fetches(get: &mut Command, len: u64) -> Vec<u8> {
    let output = get.env("RUST_LOG", "info").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{get:?}: {errors}");
    assert!(
        errors.contains(&format!("fetched {len} bytes through the fabric, 0 over sockets and 0")),
        "{errors}"
    );
    output.stdout
}
