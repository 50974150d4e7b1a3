//! An all-gather through a shared directory.
//!
//! Rank 0 posts a *call* with a random tag. Each rank posts an *answer*, named by that tag, its
//! rank and a nonce of its own. Rank 0 reads them and posts one *verdict* with every rank's bytes;
//! a rank that runs out of time posts one with the error instead. A rank believes only a verdict
//! that lists its nonce, and then removes its answer. So nothing that an earlier run left is ever
//! believed, and a round takes about two file reads per rank. Later rounds count on from the tag.

mod board;

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use self::board::Board;
use super::{Bootstrap, Gather, absent, failure};
use crate::codec::{Reader, Writer};
use crate::error::{Error, Result};
use crate::key::Rank;

const CALL: &str = "call";
/// How long a rank that has failed stays, so that the others learn why.
const LINGER: Duration = Duration::from_secs(3);

impl Bootstrap<'static> {
    /// Meets the other ranks in a directory that all of them can write, such as one on NFS. It is
    /// created if need be, and left without our files. Files from an earlier run do no harm, but
    /// jobs that start at the same time need a directory each.
    pub fn directory(path: impl Into<PathBuf>, rank: impl Into<Rank>, ranks: u32) -> Self {
        Self::job_directory(path.into(), "", rank.into(), ranks)
    }

    pub(super) fn job_directory(path: PathBuf, job: &str, rank: Rank, ranks: u32) -> Self {
        Self::with(rank, ranks, Directory { path, job: job.into(), rank: rank.0, ranks, tag: None })
    }
}

struct Directory {
    path: PathBuf,
    job: String,
    rank: u32,
    ranks: u32,
    /// The tag of the last round that succeeded.
    tag: Option<u64>,
}

impl Gather for Directory {
    fn gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let nonce = u64::from_le_bytes(crate::random()?);
        let run = || {
            let board = Board::open(&self.path, &self.job)?;
            let mut answer = Vec::new();
            answer.u32(self.ranks).put(mine);
            let me = Claim { rank: self.rank, nonce };
            let round = Round { board, me, ranks: self.ranks, answer, timeout };
            match self.tag.map(|tag| tag.wrapping_add(1)) {
                None if self.rank == 0 => round.call(),
                Some(tag) if self.rank == 0 => round.lead(tag, false).map(|all| (tag, all)),
                tag => round.follow(tag, timeout),
            }
        };
        let (tag, all) = run().map_err(|error: io::Error| {
            failure(format!("cannot use the bootstrap directory {:?}: {error}", self.path))
        })?;
        self.tag = all.is_ok().then_some(tag);
        all
    }
}

/// One process's claim to be a rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Claim {
    rank: u32,
    nonce: u64,
}

impl Claim {
    fn name(self, tag: u64) -> String {
        format!("{tag:016x}.{}.{:016x}", self.rank, self.nonce)
    }

    fn parse(name: &str, tag: u64) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (head, rest) = name.split_once('.')?;
        let (rank, nonce) = rest.split_once('.').filter(|_| hex(head) == Some(tag))?;
        Some(Self { rank: rank.parse().ok()?, nonce: hex(nonce)? })
    }
}

/// Every rank's bytes, or why the ranks could not meet.
type Outcome = Result<Vec<Vec<u8>>>;

fn verdict_name(tag: u64) -> String {
    format!("{tag:016x}.verdict")
}

fn encode_verdict(claims: &HashSet<Claim>, outcome: &Outcome) -> Vec<u8> {
    let mut out = Vec::new();
    out.u32(claims.len() as u32);
    claims.iter().for_each(|claim| _ = out.u64(claim.nonce));
    out.u8(outcome.is_ok().into());
    match outcome {
        Ok(all) => all.iter().for_each(|bytes| _ = out.u32(bytes.len() as u32).put(bytes)),
        Err(error) => {
            _ = out.u32(error.peer().map_or(0, |rank| rank.0)).put(error.message().as_bytes())
        }
    }
    out
}

/// `None` if the verdict is damaged, or not meant for `nonce`.
fn decode_verdict(bytes: &[u8], nonce: u64) -> Option<Outcome> {
    let mut reader = Reader(bytes);
    let count = reader.u32()? as usize;
    reader.bytes(count.checked_mul(8)?)?.chunks(8).find(|listed| *listed == nonce.to_le_bytes())?;
    if reader.u8()? == 0 {
        let peer = Rank(reader.u32()?);
        return Some(Err(failure(String::from_utf8_lossy(reader.0)).with_peer(peer)));
    }
    let mut entry = || reader.u32().and_then(|len| reader.bytes(len as usize)).map(Vec::from);
    (0..count).map(|_| entry()).collect::<Option<_>>().map(Ok)
}

fn contested(rank: u32) -> Error {
    failure(
        "two processes claim it; give each job its own directory, and each process its own rank",
    )
    .with_peer(Rank(rank))
}

/// Sleeps between looks at the directory: briefly at first, and longer in a large job.
struct Patience {
    start: Instant,
    limit: Duration,
    longest: Duration,
}

impl Patience {
    /// Sleeps, or says that the time is up.
    fn sleep(&self) -> bool {
        let waited = self.start.elapsed();
        let Some(left) = self.limit.checked_sub(waited) else { return false };
        thread::sleep((waited / 4).clamp(self.longest / 64, self.longest).min(left));
        true
    }
}

struct Round {
    board: Board,
    me: Claim,
    ranks: u32,
    answer: Vec<u8>,
    timeout: Duration,
}

impl Round {
    fn patience(&self, limit: Duration) -> Patience {
        let longest = Duration::from_micros(100) * self.ranks.clamp(500, 10_000);
        Patience { start: Instant::now(), limit, longest }
    }

    fn current_call(&self) -> io::Result<Option<u64>> {
        Ok(self.board.read(CALL)?.and_then(|bytes| Reader(&bytes).u64()))
    }

    fn claims(&self, tag: u64) -> io::Result<HashSet<Claim>> {
        Ok(self.board.list()?.iter().filter_map(|name| Claim::parse(name, tag)).collect())
    }

    fn verdict(&self, tag: u64) -> io::Result<Option<Outcome>> {
        let bytes = self.board.read(&verdict_name(tag))?;
        Ok(bytes.and_then(|bytes| decode_verdict(&bytes, self.me.nonce)))
    }

    /// Rank 0's first round.
    fn call(&self) -> io::Result<(u64, Outcome)> {
        let tag = self.me.nonce;
        self.board
            .list()?
            .iter()
            .filter(|name| *name != CALL)
            .for_each(|name| self.board.remove(name));
        self.board.replace(CALL, &tag.to_le_bytes())?;
        let outcome = self.lead(tag, true);
        if self.current_call()? == Some(tag) {
            self.board.remove(CALL);
        }
        Ok((tag, outcome?))
    }

    fn lead(&self, tag: u64, called: bool) -> io::Result<Outcome> {
        let _answer = self.board.post(&self.me.name(tag), &self.answer)?;
        let patience = self.patience(self.timeout);
        loop {
            let claims = self.claims(tag)?;
            if let Some(outcome) = self.verdict(tag)? {
                return Ok(outcome);
            }
            if called
                && let call = self.current_call()?
                && call != Some(tag)
            {
                // Another rank 0 has called. Answering it fails its job too.
                if call.is_some() {
                    drop(self.follow(call, LINGER)?);
                }
                return Ok(Err(contested(0)));
            }
            match self.collect(tag, &claims)? {
                Some(outcome) => return self.conclude(tag, claims, outcome),
                None if patience.sleep() => {}
                None => return self.give_up(tag),
            }
        }
    }

    /// The outcome, once the answers decide it.
    fn collect(&self, tag: u64, claims: &HashSet<Claim>) -> io::Result<Option<Outcome>> {
        let mut claims: Vec<_> = claims.iter().collect();
        claims.sort_unstable_by_key(|claim| claim.rank);
        if let Some(pair) = claims.windows(2).find(|pair| pair[0].rank == pair[1].rank) {
            return Ok(Some(Err(contested(pair[0].rank))));
        }
        if claims.len() < self.ranks as usize {
            return Ok(None);
        }
        let mut all = Vec::new();
        for claim in claims {
            let Some(answer) = self.board.read(&claim.name(tag))? else { return Ok(None) };
            let mut reader = Reader(&answer);
            let (ours, theirs) = (self.ranks, reader.u32().unwrap_or(0));
            if theirs != ours {
                let message =
                    format!("it is in a job of {theirs} ranks, and rank 0 in one of {ours}");
                return Ok(Some(Err(failure(message).with_peer(Rank(claim.rank)))));
            }
            all.push(reader.0.to_vec());
        }
        Ok(Some(Ok(all)))
    }

    /// Answers the round with the `known` tag, or else each call that appears, until a verdict.
    fn follow(&self, known: Option<u64>, limit: Duration) -> io::Result<(u64, Outcome)> {
        let patience = self.patience(limit);
        let mut answered = None;
        loop {
            self.board.refresh()?;
            if let Some((tag, _)) = answered
                && let Some(outcome) = self.verdict(tag)?
            {
                return Ok((tag, outcome));
            }
            let call = if known.is_some() { known } else { self.current_call()? };
            if call != answered.as_ref().map(|(tag, _)| *tag) {
                let answer = |tag| self.board.post(&self.me.name(tag), &self.answer);
                answered = call.map(|tag| answer(tag).map(|file| (tag, file))).transpose()?;
            }
            if !patience.sleep() {
                return match answered {
                    Some((tag, _)) => Ok((tag, self.give_up(tag)?)),
                    None => Ok((0, Err(absent(&[0], limit)))),
                };
            }
        }
    }

    fn give_up(&self, tag: u64) -> io::Result<Outcome> {
        let claims = self.claims(tag)?;
        let present: HashSet<_> = claims.iter().map(|claim| claim.rank).collect();
        let mut missing: Vec<_> = (0..self.ranks).filter(|rank| !present.contains(rank)).collect();
        if missing.is_empty() {
            // Rank 0 has died, or its call and its answer are an earlier run's.
            missing.push(0);
        }
        self.conclude(tag, claims, Err(absent(&missing, self.timeout)))
    }

    /// Posts the verdict, unless another rank was first, and keeps it there until it has been read.
    fn conclude(
        &self,
        tag: u64,
        mut unread: HashSet<Claim>,
        outcome: Outcome,
    ) -> io::Result<Outcome> {
        let verdict = self.board.post(&verdict_name(tag), &encode_verdict(&unread, &outcome))?;
        if verdict.is_none() {
            return Ok(self.verdict(tag)?.unwrap_or(outcome));
        }
        unread.remove(&self.me);
        let patience = self.patience(if outcome.is_ok() { self.timeout } else { LINGER });
        while !unread.is_empty() && patience.sleep() {
            unread = &unread & &self.claims(tag)?;
        }
        let mut silent: Vec<_> = unread.iter().map(|claim| claim.rank).collect();
        silent.sort_unstable();
        unread.iter().for_each(|claim| self.board.remove(&claim.name(tag)));
        Ok(outcome.and_then(|all| {
            silent.is_empty().then_some(all).ok_or_else(|| absent(&silent, self.timeout))
        }))
    }
}

#[cfg(test)]
mod tests;
