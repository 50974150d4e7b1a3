//! One rank's part in one round.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::files::{CALL, Claim, Outcome, decode_verdict, encode_verdict, verdict_name};
use super::job::Job;
use super::job_files::JobFiles;
use crate::bootstrap::{Options, absent, failure};
use crate::codec::Reader;
use crate::error::Error;
use crate::key::Rank;

/// How long a rank that has failed stays, so that the others learn why.
const LINGER: Duration = Duration::from_secs(3);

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

    /// Leaves at least the time that other sleeping ranks need to see what this one has just seen.
    fn wait_for_sleepers(&mut self) {
        self.limit = self.limit.max(self.start.elapsed() + 4 * self.longest);
    }
}

pub(super) struct Round<'a> {
    pub job_files: JobFiles,
    pub job: &'a Job,
    pub options: &'a Options,
    /// In the first round, only rank 0 knows the tag. The others fill it in from the call.
    pub me: Claim,
    pub is_first: bool,
    pub answer: &'a [u8],
    pub timeout: Duration,
}

impl Round<'_> {
    /// Gives the round's tag and its outcome.
    pub fn run(&self) -> io::Result<(u64, Outcome)> {
        if self.me.rank != 0 {
            return self.follow();
        }
        let tag = self.me.tag;
        if self.is_first {
            self.remove_leftovers()?;
        }
        let _answer = self.job_files.post(&self.me.name(), self.answer)?;
        let posts_call = self.is_first && self.job.by_id;
        if posts_call {
            self.job_files.replace(CALL, &tag.to_le_bytes())?;
        }
        let outcome = self.lead();
        if posts_call && self.posted_call()? == Some(tag) {
            self.job_files.remove(CALL);
        }
        Ok((tag, outcome?))
    }

    fn patience(&self, limit: Duration) -> Patience {
        let longest = Duration::from_micros(100) * self.me.ranks.clamp(500, 10_000);
        Patience { start: Instant::now(), limit, longest }
    }

    /// A rank may leave unnoticed only from the first round. Later the others count on it.
    fn interruption(&self) -> Option<Error> {
        self.options.check_cancelled().err().filter(|_| self.is_first)
    }

    fn posted_call(&self) -> io::Result<Option<u64>> {
        Ok(self.job_files.read(CALL)?.and_then(|bytes| Reader(&bytes).u64()))
    }

    fn all_claims(&self) -> io::Result<Vec<Claim>> {
        Ok(self.job_files.list()?.iter().filter_map(|name| Claim::parse(name)).collect())
    }

    fn claims(&self, tag: u64) -> io::Result<HashSet<Claim>> {
        Ok(self.all_claims()?.into_iter().filter(|claim| claim.tag == tag).collect())
    }

    fn is_dead(&self, claim: &Claim) -> bool {
        self.me.lineage.has_outlived(claim.lineage)
    }

    /// Removes the claims of processes that are known to have ended, and gives the rest.
    fn without_dead(&self, claims: impl IntoIterator<Item = Claim>) -> HashSet<Claim> {
        let (dead, live): (HashSet<_>, _) = claims.into_iter().partition(|it| self.is_dead(it));
        dead.iter().for_each(|claim| self.job_files.remove(&claim.name()));
        live
    }

    fn verdict(&self, tag: u64) -> io::Result<Option<Outcome>> {
        let bytes = self.job_files.read(&verdict_name(tag))?;
        Ok(bytes.and_then(|bytes| decode_verdict(&bytes, self.me.nonce)))
    }

    /// Removes what killed runs have left, and nothing of another family's that may be in use.
    fn remove_leftovers(&self) -> io::Result<()> {
        self.job_files.remove_expired()?;
        let replaced = if self.job.by_id { self.posted_call()? } else { None };
        let claims = self.all_claims()?;
        let (stale, rest): (Vec<&Claim>, Vec<_>) =
            claims.iter().partition(|claim| Some(claim.tag) == replaced || self.is_dead(claim));
        for claim in stale {
            self.job_files.remove(&claim.name());
            if rest.iter().all(|other| other.tag != claim.tag) {
                self.job_files.remove(&verdict_name(claim.tag));
            }
        }
        Ok(())
    }

    fn lead(&self) -> io::Result<Outcome> {
        let tag = self.me.tag;
        let mut patience = self.patience(self.timeout);
        patience.wait_for_sleepers();
        loop {
            let (ours, others): (Vec<_>, Vec<_>) =
                self.all_claims()?.into_iter().partition(|claim| claim.tag == tag);
            if let Some(outcome) = self.verdict(tag)? {
                return Ok(outcome);
            }
            if let Some(error) = self.interruption() {
                return Ok(Err(error));
            }
            if let Some(rival) = self.rival(&ours, &others)? {
                // Both fail, or the one that stayed would take the other's late ranks.
                for tag in [tag, rival] {
                    drop(self.conclude(tag, self.claims(tag)?, Err(contested(0)))?);
                }
                return Ok(Err(contested(0)));
            }
            let has_duplicate = ranks_of(&ours).len() < ours.len();
            // Only now, since it costs a look at every process.
            if has_duplicate || ours.len() >= usual_size(&ours).0 as usize {
                let claims = self.without_dead(ours);
                if let Some(outcome) = self.collect(&claims)? {
                    return self.conclude(tag, claims, outcome);
                }
            }
            if !patience.sleep() {
                return self.give_up(tag);
            }
        }
    }

    /// The tag of another rank 0 whose call our ranks could take for this one's.
    fn rival(&self, ours: &[Claim], others: &[Claim]) -> io::Result<Option<u64>> {
        if !self.is_first {
            return Ok(None);
        }
        if self.job.by_id {
            // The call is gone if a rival has replaced it and has left since.
            let call = self.posted_call()?;
            if call != Some(self.me.tag) {
                return Ok(call.or(Some(self.me.tag)));
            }
        }
        // Being siblings does not make rivals of two rank 0s: each may have children of its own.
        let competes = |call: &&Claim| {
            ours.iter().any(|claim| match claim.rank {
                0 => claim.lineage.is_same_process(call.lineage),
                _ => claim.lineage.is_related_to(call.lineage, self.me.ranks),
            })
        };
        let calls = others.iter().filter(|claim| self.job.by_family && claim.is_call());
        Ok(calls.filter(competes).find(|call| !self.is_dead(call)).map(|call| call.tag))
    }

    /// The outcome, once the answers decide it.
    fn collect(&self, claims: &HashSet<Claim>) -> io::Result<Option<Outcome>> {
        let claims = in_order(claims);
        if let Some(pair) = claims.windows(2).find(|pair| pair[0].rank == pair[1].rank) {
            return Ok(Some(Err(contested(pair[0].rank))));
        }
        if claims.len() < usual_size(&claims).0 as usize {
            return Ok(None);
        }
        if let Some(error) = size_disagreement(&claims) {
            return Ok(Some(Err(error)));
        }
        let answers = claims.iter().map(|claim| self.job_files.read(&claim.name()));
        Ok(answers.collect::<io::Result<Option<_>>>()?.map(Ok))
    }

    /// Answers this round, or in the first each call of this job that appears, until a verdict.
    fn follow(&self) -> io::Result<(u64, Outcome)> {
        let mut patience = self.patience(self.timeout);
        let (mut answered, mut relative) = (None, None);
        loop {
            self.job_files.refresh()?;
            // Before the verdict, since rank 0 withdraws its call after reading one.
            let call = if self.is_first { self.call(&mut relative)? } else { Some(self.me.tag) };
            if let Some((tag, _)) = answered
                && let Some(outcome) = self.verdict(tag)?
            {
                return Ok((tag, outcome));
            }
            if let Some(error) = self.interruption() {
                return Ok((0, Err(error)));
            }
            if call != answered.as_ref().map(|(tag, _)| *tag) {
                let answer =
                    |tag| self.job_files.post(&Claim { tag, ..self.me }.name(), self.answer);
                answered = call.map(|tag| answer(tag).map(|file| (tag, file))).transpose()?;
                if call.is_some() {
                    patience.wait_for_sleepers();
                }
            }
            if !patience.sleep() {
                return match answered {
                    Some((tag, _)) => Ok((tag, self.give_up(tag)?)),
                    None => Ok((0, Err(self.absent(&[0])))),
                };
            }
        }
    }

    /// The tag that this job's rank 0 calls with. `relative` remembers a related process's call,
    /// which saves listing the directory at each look.
    fn call(&self, relative: &mut Option<Claim>) -> io::Result<Option<u64>> {
        if let Some(call) = *relative
            && !self.is_dead(&call)
            && self.job_files.read(&call.name())?.is_some()
        {
            return Ok(Some(call.tag));
        }
        *relative = None;
        if self.job.by_id
            && let Some(tag) = self.posted_call()?
        {
            return Ok(Some(tag));
        }
        if self.job.by_family {
            let (claims, me) = (self.all_claims()?, self.me.lineage);
            // Where each rank forks the next, the chain of those that have answered leads to rank 0.
            let is_linked = |call: &Claim| {
                claims.iter().any(|it| it.tag == call.tag && me.is_in_line_with(it.lineage))
            };
            let mut calls = claims.iter().copied().filter(|it| it.is_call() && !self.is_dead(it));
            *relative = calls.find(|call| {
                me.is_related_to(call.lineage, self.me.ranks)
                    || is_linked(call)
                    || me.is_orphaned_with(call.lineage, self.me.ranks)
            });
        }
        Ok(relative.map(|call| call.tag))
    }

    fn absent(&self, missing: &[u32]) -> Error {
        let error = absent(missing, self.timeout);
        if !self.is_first {
            return error;
        }
        // Rank 0 takes its files away when it gives up, so a late rank cannot tell who was late.
        let doubt =
            if missing == [0] { ". It may also have left before this rank came" } else { "" };
        failure(format!("{}{doubt}{}", error.message(), self.job.advice()))
            .with_peer(Rank(missing[0]))
    }

    fn give_up(&self, tag: u64) -> io::Result<Outcome> {
        let claims = self.without_dead(self.claims(tag)?);
        let present = ranks_of(&claims);
        let mut missing: Vec<_> = (0..self.me.ranks).filter(|it| !present.contains(it)).collect();
        if missing.first() == Some(&0) {
            // Without rank 0's call, no other rank can be expected to have answered. In a later
            // round, rank 0 may itself be waiting for a rank that has not read the last verdict.
            let unread = ranks_of(&self.claims(tag.wrapping_sub(1))?);
            if self.is_first {
                missing = vec![0];
            } else if missing[1..].iter().any(|rank| unread.contains(rank)) {
                missing.remove(0);
            }
        } else if missing.is_empty() {
            // Rank 0 has died on another host, or its call and its answer are an earlier run's.
            missing.push(0);
        }
        let error = size_disagreement(&in_order(&claims)).unwrap_or_else(|| self.absent(&missing));
        self.conclude(tag, claims, Err(error))
    }

    /// Posts the verdict, unless another rank was first, and keeps it there until it has been read.
    fn conclude(
        &self,
        tag: u64,
        mut unread: HashSet<Claim>,
        outcome: Outcome,
    ) -> io::Result<Outcome> {
        let verdict =
            self.job_files.post(&verdict_name(tag), &encode_verdict(&unread, &outcome))?;
        if verdict.is_none() {
            return Ok(self.verdict(tag)?.unwrap_or(outcome));
        }
        unread.retain(|claim| claim.nonce != self.me.nonce);
        let patience = self.patience(if outcome.is_ok() { self.timeout } else { LINGER });
        while !unread.is_empty() && patience.sleep() {
            unread = &unread & &self.claims(tag)?;
        }
        let silent: Vec<_> = in_order(&unread).iter().map(|claim| claim.rank).collect();
        let outcome = match outcome {
            Ok(_) if !silent.is_empty() => {
                // The others have gone on to the next round, where they would miss this rank.
                let next = tag.wrapping_add(1);
                self.conclude(next, self.claims(next)?, Err(absent(&silent, self.timeout)))?
            }
            outcome => outcome,
        };
        unread.iter().for_each(|claim| self.job_files.remove(&claim.name()));
        Ok(outcome)
    }
}

fn ranks_of<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> HashSet<u32> {
    claims.into_iter().map(|claim| claim.rank).collect()
}

fn in_order(claims: &HashSet<Claim>) -> Vec<Claim> {
    let mut claims: Vec<_> = claims.iter().copied().collect();
    claims.sort_unstable_by_key(|claim| claim.rank);
    claims
}

/// The size of the job that most claims give, and whether more than half of them do.
fn usual_size(claims: &[Claim]) -> (u32, bool) {
    let mut counts = BTreeMap::<u32, usize>::new();
    claims.iter().for_each(|claim| *counts.entry(claim.ranks).or_default() += 1);
    // Of equal counts this takes the smallest size, so that nobody waits for ranks that may not exist.
    let usual = counts.into_iter().rev().max_by_key(|&(_, count)| count);
    usual.map_or((u32::MAX, false), |(size, count)| (size, 2 * count > claims.len()))
}

/// Blames a rank only if most others contradict it.
fn size_disagreement(claims: &[Claim]) -> Option<Error> {
    let (usual, is_majority) = usual_size(claims);
    let Claim { rank, ranks, .. } = claims.iter().find(|claim| claim.ranks != usual)?;
    if is_majority {
        let message = format!("it is in a job of {ranks} ranks, and most others in one of {usual}");
        return Some(failure(message).with_peer(Rank(*rank)));
    }
    let other = claims.iter().find(|claim| claim.ranks == usual)?.rank;
    Some(failure(format!(
        "rank {rank} is in a job of {ranks} ranks, and rank {other} in one of {usual}; give all \
         ranks the same number"
    )))
}

fn contested(rank: u32) -> Error {
    let message = "two processes claim it; give each process its own rank, and each job its own \
                   name with `job` or BATCH_TRANSPORT_JOB";
    failure(message).with_peer(Rank(rank))
}
