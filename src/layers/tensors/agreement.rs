//! Finds one version that all the owners have, while each goes on publishing at its own pace.
//!
//! It only decides what to ask for next, from the versions that are held so far.

use std::time::Duration;

/// How long the first wait for a version that nobody has yet may last.
const PATIENCE: Duration = Duration::from_millis(100);

/// What to ask of each owner whose held version does not [satisfy](Self::is_met_by) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Round {
    /// Whatever the caller's request gives.
    Newest,
    /// Exactly the lowest version held, which the others may have kept.
    Back(u64),
    /// At least the highest version held. A request that waits gets the first such version.
    CatchUp(u64),
    /// At least a version that nobody has yet, for owners that replace a version before a request
    /// for it arrives. They may never get there, so this wait is limited.
    Ahead(u64, Duration),
}

impl Round {
    pub fn is_met_by(self, version: u64) -> bool {
        match self {
            Self::Newest => false,
            Self::Back(exact) => version == exact,
            Self::CatchUp(least) | Self::Ahead(least, _) => version >= least,
        }
    }
}

pub(super) struct Agreement {
    pub round: Round,
    /// How far the last [`Round::Ahead`] looked.
    lead: u64,
    patience: Duration,
}

impl Agreement {
    pub fn new() -> Self {
        Self { round: Round::Newest, lead: 0, patience: PATIENCE }
    }

    /// Moves to the next round, after one that left versions from `lowest` to `highest` held.
    pub fn advance(&mut self, lowest: u64, highest: u64) {
        self.round = match self.round {
            Round::Newest => Round::Back(lowest),
            Round::Back(_) => Round::CatchUp(highest),
            Round::Ahead(least, _) if lowest < least => {
                // The owners have stopped, or are slower than it seemed.
                self.lead = 0;
                self.patience = (2 * self.patience).min(16 * PATIENCE);
                Round::Newest
            }
            Round::CatchUp(least) | Round::Ahead(least, _) => {
                self.lead = self.lead.max(highest.saturating_sub(least)).saturating_mul(2);
                Round::Ahead(highest.saturating_add(self.lead), self.patience)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_that_publish_many_versions_while_a_request_travels_are_overtaken() {
        let (mut agreement, mut held) = (Agreement::new(), [0, 3]);
        let mut newest = held;
        for _ in 0..20 {
            agreement.advance(held[0].min(held[1]), held[0].max(held[1]));
            for (held, newest) in held.iter_mut().zip(&mut newest) {
                *newest += 1000;
                match agreement.round {
                    round if round.is_met_by(*held) => {}
                    Round::Newest => *held = *newest,
                    Round::Back(_) => {}
                    Round::CatchUp(least) | Round::Ahead(least, _) => *held = least.max(*newest),
                }
            }
            if held[0] == held[1] {
                return;
            }
        }
        panic!("it never agreed: {held:?}");
    }

    #[test]
    fn a_wait_for_a_version_that_never_comes_leads_back_to_the_newest() {
        let mut agreement = Agreement { round: Round::CatchUp(5), ..Agreement::new() };
        agreement.advance(5, 6);
        assert_eq!(agreement.round, Round::Ahead(8, PATIENCE));
        agreement.advance(5, 6);
        assert_eq!(agreement.round, Round::Newest);
    }
}
