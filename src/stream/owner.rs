//! A NIC's connections to one owner: one for control, and lanes for reads.
//!
//! A connection that goes silent is not closed until a new one has shown that the owner is alive.
//! So a stopped owner keeps its connections, and one that a firewall has forgotten is replaced.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::control::Control;
use super::dial::{Dial, Outcome, Target};
use super::handshake::Purpose;
use super::inflow::{self, Inflow, Reading, Receiving};
use super::socket::Holder;
use super::{Shared, Sink, handle};
use crate::nic::{Event, Packet, ReadId, Refusal};

/// A further lane is opened once each has brought this much within one tick. On a slower link,
/// more flows would only fight each other.
const BYTES_PER_LANE: usize = 512 << 10;
/// Over all of a NIC's owners. Fetching from many makes many flows anyway.
const MAX_EXTRA_LANES: usize = 32;
/// How long an unused lane stays open: an extra one, and the last.
const IDLE_LIFE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];
/// After this many failures within one tick, dialling waits for the next.
const HASTY_FAILURES: u32 = 3;

pub(super) struct Owner {
    pub target: Target,
    pub insertions: usize,
    holder: Holder,
    pub control: Option<Control>,
    control_dial: Option<Dial>,
    /// Since when a packet has had no sign of life after it.
    unanswered_since: Option<Duration>,
    /// Why the last dial for control failed, until a sender has been told.
    refusal: Option<Refusal>,
    lanes: Vec<Inflow>,
    lane_dial: Option<Dial>,
    /// Reads that no lane has yet.
    waiting: VecDeque<Reading>,
    /// The latest read needs no further lane.
    is_in_order: bool,
    /// Within this tick.
    failures: u32,
    received: usize,
    is_turned_away: bool,
}

pub(super) fn describe(error: Errno) -> String {
    match error {
        Errno::PIPE => "it closed the connection".into(),
        _ => error.to_string(),
    }
}

impl Owner {
    pub fn new(target: Target, holder: Holder) -> Self {
        Self {
            target,
            insertions: 0,
            holder,
            control: None,
            control_dial: None,
            unanswered_since: None,
            refusal: None,
            lanes: Vec::new(),
            lane_dial: None,
            waiting: VecDeque::new(),
            is_in_order: false,
            failures: 0,
            received: 0,
            is_turned_away: false,
        }
    }

    pub fn extra_lanes(&self) -> usize {
        self.lanes.len().saturating_sub(1)
    }

    fn dial(&self, shared: &mut Shared, purpose: Purpose) -> (Option<Dial>, Outcome) {
        let mut dial = Dial::new(shared, &self.target, self.holder, purpose);
        let outcome = dial.call_next(shared, &self.target);
        (Some(dial), outcome)
    }

    #[inline]
    pub fn send(&mut self, shared: &mut Shared, packet: &Packet) -> Result<(), Refusal> {
        let Some(control) = &mut self.control else { return Err(self.connect(shared)) };
        self.unanswered_since.get_or_insert(shared.now);
        control.send(packet)
    }

    #[cold]
    fn connect(&mut self, shared: &mut Shared) -> Refusal {
        if self.failures >= HASTY_FAILURES {
            return self.refusal.clone().unwrap_or(Refusal::Unconnected);
        }
        if self.control_dial.is_none() && self.refusal.is_none() {
            self.dial_control(shared, &mut |_| {});
        }
        self.refusal.take().unwrap_or(Refusal::Busy)
    }

    fn dial_control(&mut self, shared: &mut Shared, sink: Sink<'_>) {
        let outcome;
        (self.control_dial, outcome) = self.dial(shared, Purpose::Control);
        self.on_control_dialled(outcome, sink);
    }

    fn on_control_dialled(&mut self, outcome: Outcome, sink: Sink<'_>) {
        let Some(outcome) = outcome else { return };
        self.control_dial = None;
        let control = outcome.and_then(|socket| {
            Control::new(socket, self.holder).map_err(|error| Refusal::Failed(error.to_string()))
        });
        if matches!(control, Ok(_) | Err(Refusal::Closed(_))) && self.control.is_some() {
            self.lose_control("the connection went silent".into(), sink);
        }
        match control {
            Ok(control) => (self.control, self.refusal) = (Some(control), None),
            Err(refusal) => {
                (self.refusal, self.failures) = (Some(refusal), self.failures + 1);
                // Only a packet that somebody still sends is worth another dial.
                self.unanswered_since = None;
            }
        }
    }

    fn lose_control(&mut self, cause: String, sink: Sink<'_>) {
        (self.control, self.unanswered_since, self.refusal) = (None, None, None);
        sink(Event::Broken { peer: handle(self.holder), cause });
    }

    /// Says whether anything happened.
    #[inline]
    pub fn serve_control(&mut self, shared: &mut Shared, sink: Sink<'_>) -> bool {
        let Some(control) = &mut self.control else { return false };
        match control.serve(&mut shared.inbox, sink) {
            Ok(false) => return false,
            Ok(true) => (self.unanswered_since, self.control_dial) = (None, None),
            Err(error) => {
                self.failures += 1;
                self.lose_control(describe(error), sink);
            }
        }
        true
    }

    pub fn has_control(&self, descriptor: RawFd) -> bool {
        self.control.as_ref().is_some_and(|it| it.socket.descriptor() == descriptor)
    }

    /// Handles an event of a socket that is not for control.
    pub fn on_ready(&mut self, shared: &mut Shared, descriptor: RawFd, sink: Sink<'_>) {
        if let Some(dial) = self.control_dial.as_mut().filter(|it| it.has(descriptor)) {
            let outcome = dial.on_ready(shared, &mut self.target, descriptor);
            self.on_control_dialled(outcome, sink);
        } else if let Some(dial) = self.lane_dial.as_mut().filter(|it| it.has(descriptor)) {
            let outcome = dial.on_ready(shared, &mut self.target, descriptor);
            self.on_lane_dialled(shared, outcome, sink);
        } else {
            shared.ready.push_back((self.holder, descriptor));
        }
    }

    pub fn read(&mut self, shared: &mut Shared, read: Reading) -> Result<(), Refusal> {
        if self.lanes.is_empty() && self.lane_dial.is_none() && self.failures < HASTY_FAILURES {
            let (dial, outcome) = self.dial(shared, Purpose::Lane);
            outcome.transpose().inspect_err(|_| self.failures += 1)?;
            self.lane_dial = dial;
        }
        self.is_in_order = read.is_in_order;
        self.waiting.push_back(read);
        self.post(shared);
        Ok(())
    }

    /// Gives each read that waits to the lane with the least to bring.
    fn post(&mut self, shared: &mut Shared) {
        while let Some(&Reading { is_in_order, .. }) = self.waiting.front()
            && let Some(lane) = self
                .lanes
                .iter_mut()
                .filter(|it| it.has_room())
                .min_by_key(|it| if is_in_order { 0 } else { it.backlog })
        {
            if lane.post(self.waiting.pop_front().expect("just seen"), shared.now).is_err() {
                // Its next turn meets the end of the stream.
                let _ = lane.socket.raw.shutdown(std::net::Shutdown::Both);
            }
        }
    }

    /// Posts what waits, and dials the lane that it may need.
    fn settle(&mut self, shared: &mut Shared, sink: Sink<'_>) {
        self.post(shared);
        if self.lanes.is_empty() && !self.waiting.is_empty() {
            self.dial_lane(shared, Purpose::Lane, sink);
        }
    }

    fn dial_lane(&mut self, shared: &mut Shared, purpose: Purpose, sink: Sink<'_>) {
        if self.lane_dial.is_none() && self.failures < HASTY_FAILURES {
            let outcome;
            (self.lane_dial, outcome) = self.dial(shared, purpose);
            self.on_lane_dialled(shared, outcome, sink);
        }
    }

    fn is_silent(shared: &Shared, lane: &Inflow) -> bool {
        !shared.is_local
            && !lane.is_lent()
            && lane.is_wanted()
            && shared.now - lane.heard_at > shared.patience
    }

    fn on_lane_dialled(&mut self, shared: &mut Shared, outcome: Outcome, sink: Sink<'_>) {
        let Some(outcome) = outcome else { return };
        let is_extra = self.lane_dial.take().is_some_and(|it| it.purpose == Purpose::ExtraLane);
        let lane = outcome.map_err(|refusal| refusal.to_string()).and_then(|socket| {
            Inflow::new(socket, self.holder, shared.now).map_err(|error| error.to_string())
        });
        match lane {
            Ok(lane) => {
                self.give_up_lanes(|lane| Self::is_silent(shared, lane));
                shared.extra_lanes += usize::from(!self.lanes.is_empty());
                self.lanes.push(lane);
                self.post(shared);
            }
            Err(_) if is_extra => self.is_turned_away = true,
            Err(cause) => {
                self.failures += 1;
                if self.lanes.is_empty() {
                    self.waiting.drain(..).for_each(|mut read| read.end(Err(&cause), sink));
                }
            }
        }
    }

    /// Closes lanes that have lent nothing. Their reads wait for another.
    fn give_up_lanes(&mut self, is_over: impl Fn(&Inflow) -> bool) {
        let over = self.lanes.extract_if(.., |lane| is_over(lane));
        self.waiting.extend(over.flat_map(Inflow::into_reads));
    }

    pub fn stop_reads(&mut self, shared: &mut Shared, reads: &[ReadId], sink: Sink<'_>) {
        for &id in reads {
            if !self.lanes.iter_mut().any(|lane| lane.stop(id, sink))
                && let Some(at) = self.waiting.iter().position(|read| read.id == id)
            {
                self.waiting.remove(at).expect("just seen").stop(sink);
            }
        }
        self.give_up_lanes(Inflow::is_worth_closing);
        self.settle(shared, sink);
    }

    /// The next turn of a lane whose socket has given an event.
    pub fn lend(&mut self, descriptor: RawFd) -> Option<Receiving> {
        let at = self
            .lanes
            .iter()
            .position(|it| it.socket.descriptor() == descriptor && !it.is_lent())?;
        let lane = &mut self.lanes[at];
        if lane.len() > 0 {
            return Some(lane.lend());
        }
        if !inflow::is_quiet(lane) || lane.watch().is_err() {
            self.lanes.remove(at);
        }
        None
    }

    pub fn take_back(&mut self, shared: &mut Shared, turn: Receiving, sink: Sink<'_>) {
        // Its owner may have been removed since, and another have its place.
        let Some(at) = self.lanes.iter().position(|it| Arc::ptr_eq(&it.socket, &turn.socket))
        else {
            return;
        };
        let (lane, outcome) = (&mut self.lanes[at], turn.outcome);
        self.received += turn.received;
        lane.take_back(turn, shared.now, sink);
        let outcome = match outcome {
            Ok(()) if lane.len() > 0 => {
                shared.ready.push_back((self.holder, lane.socket.descriptor()));
                Ok(())
            }
            Ok(()) | Err(Errno::AGAIN) => lane.watch(),
            failed => failed,
        };
        if let Err(error) = outcome {
            self.failures += 1;
            let cause = describe(error);
            self.lanes.remove(at).into_reads().for_each(|mut read| read.end(Err(&cause), sink));
        }
        self.give_up_lanes(Inflow::is_worth_closing);
        self.settle(shared, sink);
        let count = self.lanes.len();
        if count < shared.most_lanes
            && !self.is_in_order
            && !self.is_turned_away
            && shared.extra_lanes < MAX_EXTRA_LANES
            && self.received >= count * BYTES_PER_LANE
            && self.lanes.iter().map(Inflow::len).sum::<usize>() > 2 * count
        {
            self.dial_lane(shared, Purpose::ExtraLane, sink);
        }
    }

    pub fn tick(&mut self, shared: &mut Shared, sink: Sink<'_>) {
        (self.refusal, self.failures, self.received, self.is_turned_away) = (None, 0, 0, false);
        if let Some(control) = &mut self.control
            && std::mem::take(&mut control.has_received)
            && control.is_mid_packet()
        {
            sink(Event::Receiving(handle(self.holder)));
        }
        if let Some(dial) = &mut self.control_dial {
            let outcome = dial.tick(shared, &self.target);
            self.on_control_dialled(outcome, sink);
        } else if !shared.is_local
            && self.unanswered_since.is_some_and(|since| shared.now - since > shared.patience)
        {
            self.dial_control(shared, sink);
        }

        self.lanes.iter_mut().for_each(|lane| lane.report_progress(sink));
        let mut count = self.lanes.len();
        self.lanes.retain(|lane| {
            let stays =
                lane.is_wanted() || shared.now - lane.heard_at < IDLE_LIFE[usize::from(count == 1)];
            count -= usize::from(!stays);
            stays
        });
        if let Some(dial) = &mut self.lane_dial {
            let outcome = dial.tick(shared, &self.target);
            self.on_lane_dialled(shared, outcome, sink);
        } else if self.lanes.iter().any(|lane| Self::is_silent(shared, lane)) {
            self.dial_lane(shared, Purpose::Lane, sink);
        }
        self.settle(shared, sink);
    }
}
