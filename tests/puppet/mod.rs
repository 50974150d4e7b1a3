//! Ranks in processes of their own, which a test drives with lines of text.
//!
//! A puppet is this test binary running the same test again, so each test starts with [`enter`].
#![allow(dead_code, reason = "each test binary uses a part")]

mod actor;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

/// Set in a puppet: commands to run, separated by `;`, or empty to take them from standard input.
pub const SCRIPT: &str = "BT_TEST_SCRIPT";
const ANSWER: &str = "answer: ";
const LIMIT: Duration = Duration::from_secs(120);

/// In a puppet, obeys and exits. In the test itself, does nothing.
pub fn enter() {
    if let Ok(script) = std::env::var(SCRIPT) {
        actor::obey(&script);
        std::process::exit(0);
    }
}

/// The command for a puppet of the current test, run by the program in `wrapper`, if any.
pub fn command(wrapper: &str) -> Command {
    let mut words = wrapper.split_whitespace().map(PathBuf::from).chain(std::env::current_exe());
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.env(SCRIPT, "").env("BATCH_TRANSPORT_BOOTSTRAP_TIMEOUT", "60");
    command
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LIMIT, "it never happened that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}

/// Killed when dropped.
pub struct Puppet {
    child: Child,
    answers: Receiver<String>,
}

impl Puppet {
    pub fn new() -> Self {
        Self::spawn(&mut command(""))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (sender, answers) = mpsc::channel();
        thread::spawn(move || {
            let answers = lines.filter_map(|line| Some(line.split_once(ANSWER)?.1.to_owned()));
            answers.for_each(|answer| _ = sender.send(answer));
        });
        Self { child, answers }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Starts commands, separated by `;`. They give one answer: the last one's, or the first error.
    pub fn tell(&self, commands: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{commands}").unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        self.answers.recv_timeout(LIMIT).expect("the puppet answers")
    }

    #[track_caller]
    pub fn ask(&self, commands: &str) -> String {
        self.tell(commands);
        self.answer()
    }

    /// Like `ask`, for commands that must succeed.
    #[track_caller]
    pub fn run(&self, commands: &str) -> String {
        let answer = self.ask(commands);
        assert!(!answer.starts_with("error"), "{commands}: {answer}");
        answer
    }

    /// Tells this puppet that `owner` is rank 0.
    #[track_caller]
    pub fn connect(&self, owner: &Self) -> String {
        self.ask(&format!("connect 0 {}", owner.run("address")))
    }

    pub fn exits_cleanly(&mut self) -> bool {
        eventually("the process exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().success()
    }

    pub fn proc(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.id())).unwrap()
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
