//! The protocol's parts, and the routing of each NIC event to one of them.

use std::time::Duration;

use super::Clock;
use crate::address::Secret;
use crate::codec::Reader;
use crate::nic::{Arrival, Event, Refusal};
use crate::protocol::wire::{Answer, Ask, Header, Message};
use crate::protocol::{Barrier, Context, Owner, Party, Requester};

const SHORTEST_TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(100);

pub(super) struct State {
    pub clock: Clock,
    pub cx: Context,
    pub owner: Owner,
    pub requester: Requester,
    pub barrier: Barrier,
}

/// Compares in a time that does not depend on where the secrets differ.
fn is_same(ours: Secret, theirs: Secret) -> bool {
    u128::from_ne_bytes(ours) ^ u128::from_ne_bytes(theirs) == 0
}

impl State {
    /// The shortest of our timeout and of the leases that we give and are given.
    pub fn shortest_term(&self) -> Duration {
        let own = self.cx.config.timeout.min(self.cx.config.lease);
        self.requester.shortest_term.map_or(own, |term| term.min(own))
    }

    pub fn tick_interval(&self) -> Duration {
        (self.shortest_term() / 16).clamp(SHORTEST_TICK, LONGEST_TICK)
    }

    pub fn read_clock(&mut self) {
        let Context { now, config, .. } = &mut self.cx;
        let real = (self.clock)().max(now.real + Duration::from_nanos(1));
        // The engine runs at least once a tick, so a longer gap means that we were paused.
        let gap = real - now.real;
        now.awake += match gap < SHORTEST_TICK {
            true => gap,
            false => gap.min(LONGEST_TICK * 2).min(config.timeout.min(config.lease) / 4),
        };
        now.real = real;
    }

    pub fn on_event(&mut self, rail: usize, event: Event<'_>) {
        // Leases depend on the time being read after the event happened, never before.
        self.read_clock();
        match event {
            Event::Packet(packet) => _ = self.on_packet(rail, packet),
            Event::Read { token, result } => self.requester.on_read(&mut self.cx, token, result),
            Event::Broken { peer, cause } => {
                for party in self.cx.outbox.parties(rail, peer) {
                    match party {
                        Party::Owner(token) => {
                            self.requester.on_broken(&self.cx, token, rail, &cause)
                        }
                        Party::Requester(token) => {
                            self.owner.on_broken(&mut self.cx, token, &cause)
                        }
                    }
                }
            }
        }
    }

    pub fn on_refusal(&mut self, party: Party, rail: usize, refusal: &Refusal) {
        match party {
            Party::Owner(token) => self.requester.on_refusal(&mut self.cx, token, rail, refusal),
            Party::Requester(token) => self.owner.on_refusal(&mut self.cx, token, rail, refusal),
        }
    }

    /// Handles every message that is whole and known. A stranger's packet leaves no trace.
    fn on_packet(&mut self, rail: usize, mut packet: Arrival<'_>) -> Option<()> {
        let Self { cx, owner, requester, barrier, .. } = self;
        let mut reader = Reader(packet.bytes);
        match Header::decode(&mut reader)? {
            Header::Ask { token, secret, rank, process, name } => {
                let sender = (rank, process);
                if !is_same(cx.secret, secret) || !owner.admit(cx, rail, token, sender, name) {
                    return None;
                }
                while !reader.0.is_empty() {
                    match Ask::decode(&mut reader)? {
                        Ask::Status(phase) => {
                            barrier.on_status(cx, rank, phase);
                            owner.answer(cx, token, &Answer::Status(barrier.phase));
                        }
                        ask => owner.on_ask(cx, token, ask),
                    }
                }
            }
            Header::Answer { token } => {
                while !reader.0.is_empty() {
                    let answer = Answer::decode(&mut reader)?;
                    if let Answer::Status(phase) = answer {
                        barrier.on_status(cx, requester.rank_of(token)?, phase);
                    }
                    requester.on_answer(cx, token, rail, answer, &mut packet);
                }
            }
        }
        Some(())
    }
}
