//! The cases, and the one list of them.

mod futures;
mod options;
mod peers;
mod prefetch;
mod selections;
mod store;
mod streams;
mod versions;

use std::io::Read as _;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use super::Path;
use super::job::*;
use crate::testing::pattern;
use crate::{
    Address, Batch, Config, Error, ErrorKind, Key, Prefetch, Rank, Request, Result, Stats, Stream,
};

/// The ranks that a case runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Setup {
    /// Those of earlier cases. When it ends, nothing may stay in flight, pinned or held.
    Shared,
    /// New ones, which it may ruin.
    Own,
    /// New ones, with a short timeout, lease and chunk.
    Tight,
}

impl Setup {
    pub fn adjust(self, config: &Config) -> Config {
        let term = Duration::from_secs(2);
        match self {
            Self::Shared | Self::Own => config.clone(),
            Self::Tight => {
                Config { timeout: term, lease: term, chunk: Some(70_001), ..config.clone() }
            }
        }
    }
}

pub(super) struct Case {
    pub name: &'static str,
    pub setup: Setup,
    pub run: fn(&mut Job),
}

/// Calls the macro `$then` with `$arguments` and then the list of cases.
#[doc(hidden)]
#[macro_export]
macro_rules! conformance_cases {
    ($then:path, $($arguments:tt)*) => {
        $then! {
            $($arguments)*
            store::batches_of_every_size_arrive_intact_and_aligned: Shared,
            store::sizes_around_an_odd_chunk_length_arrive_intact: Tight,
            store::results_that_rode_in_replies_stay_intact_while_more_arrive: Shared,
            store::a_missing_batch_differs_from_an_empty_one: Shared,
            store::integers_and_names_are_different_keys: Shared,
            store::a_key_past_the_limit_is_refused: Shared,
            store::a_ranks_own_batch_is_not_copied: Shared,
            store::allocated_memory_is_zeroed_and_aligned: Shared,
            store::an_impossible_allocation_is_an_error: Shared,
            store::a_writer_grows_to_what_is_written: Shared,
            store::vectors_and_bytes_are_published_without_a_copy: Shared,
            store::a_mapped_file_can_be_published: Shared,
            store::replace_remove_and_clear_leave_earlier_results_intact: Shared,
            store::published_memory_is_given_back_after_its_last_reader: Shared,
            store::readers_get_one_whole_generation_of_a_changing_batch: Shared,
            futures::a_fetch_can_be_awaited_without_a_runtime: Shared,
            futures::a_wait_that_times_out_leaves_the_fetch_going: Shared,
            futures::a_deadline_ends_a_fetch: Shared,
            futures::dropped_fetches_release_their_pins_and_spoil_nothing: Shared,
            futures::forgotten_fetches_finish_and_release_their_pins: Shared,
            futures::bytes_move_while_both_sides_compute: Shared,
            futures::many_threads_fetch_from_every_rank_at_once: Shared,
            options::a_range_gives_exactly_its_bytes: Shared,
            options::a_range_past_the_end_is_an_error: Shared,
            options::a_size_comes_without_the_bytes: Shared,
            options::a_length_limit_refuses_more_bytes: Shared,
            options::many_keys_give_their_own_results_in_order: Shared,
            options::the_callers_buffer_is_filled_and_comes_back: Shared,
            options::the_callers_buffer_comes_back_with_an_error: Shared,
            options::a_request_waits_for_its_version_or_a_later_one: Shared,
            options::waits_and_holds_outlast_the_timeout_and_the_lease: Tight,
            options::checksums_pass_for_batches_ranges_and_buffers: Shared,
            options::a_generation_that_is_gone_gives_changed: Shared,
            options::a_hold_keeps_its_generation_until_it_is_dropped: Shared,
            selections::a_selection_gives_its_pieces_in_order_as_one_fetch: Shared,
            selections::a_selection_fills_many_buffers_of_any_lengths: Shared,
            selections::a_million_pieces_go_to_a_million_buffers: Shared,
            selections::a_wrong_selection_or_size_is_an_error_before_anything_is_written: Shared,
            selections::a_cancelled_fetch_gives_its_buffers_back_when_nothing_more_can_land: Shared,
            selections::streams_and_prefetches_take_selections: Shared,
            selections::selections_of_a_changing_batch_are_of_one_generation: Shared,
            selections::a_list_of_buffers_is_published_as_one_batch: Shared,
            versions::an_exact_version_is_waited_for_and_gives_changed_once_it_has_gone: Shared,
            versions::a_publish_keeps_as_many_versions_as_it_says: Shared,
            versions::a_lower_version_replaces_those_from_it_up: Shared,
            versions::ranks_that_all_fetch_from_each_other_need_only_keep_two: Shared,
            versions::keys_lists_what_is_published: Shared,
            versions::a_barrier_waits_for_every_rank: Shared,
            versions::a_barrier_outlasts_the_timeout_and_names_a_lost_rank: Tight,
            versions::a_barrier_names_a_rank_that_shuts_down_instead: Own,
            streams::a_stream_gives_every_byte_in_order: Shared,
            streams::the_ways_to_read_a_stream_can_be_mixed: Shared,
            streams::a_stream_obeys_the_options_of_its_request: Shared,
            streams::a_stream_runs_a_fixed_distance_ahead_by_itself: Shared,
            streams::a_stream_keeps_its_generation_through_replace_and_remove: Shared,
            streams::a_stream_seeks_anywhere_in_its_range_and_generation: Shared,
            streams::a_seek_fetches_no_piece_that_the_stream_has: Shared,
            streams::a_seek_after_the_last_piece_needs_the_generation_again: Shared,
            streams::every_task_and_thread_that_waits_on_a_layer_is_woken: Shared,
            streams::endless_ranges_or_requests_are_an_error: Shared,
            streams::several_ranges_come_in_the_order_asked: Shared,
            streams::several_ranges_of_a_changing_batch_are_of_one_generation: Shared,
            prefetch::a_prefetch_gives_results_and_errors_in_order: Shared,
            prefetch::a_prefetch_fills_its_budget_by_itself_and_no_more: Shared,
            prefetch::a_batch_over_the_prefetch_budget_goes_alone: Shared,
            prefetch::a_consumer_may_keep_every_prefetched_batch: Shared,
            prefetch::a_prefetch_plans_again_for_a_batch_that_grew: Shared,
            prefetch::a_prefetch_waits_for_versions: Shared,
            prefetch::a_prefetch_gets_a_version_that_is_removed_at_once: Shared,
            prefetch::every_rank_finds_a_placed_key_at_its_owner: Shared,
            peers::a_transport_knows_its_place_in_the_job: Shared,
            peers::an_unknown_rank_is_an_error: Shared,
            peers::a_damaged_address_is_refused_and_changes_nothing: Shared,
            peers::a_disconnected_rank_can_be_connected_again: Own,
            peers::stats_count_fetches_bytes_errors_and_pins: Shared,
            peers::an_allocated_batch_is_shared_on_one_host: Shared,
            peers::every_rail_carries_bytes: Shared,
            peers::results_outlive_both_transports: Own,
            peers::losing_the_owner_fails_fetches_and_streams: Tight,
            peers::shutdown_fails_waits_and_serves_until_every_rank_has_finished: Own,
            peers::a_transport_that_has_shut_down_refuses_work: Own,
            peers::close_ends_fetches_and_a_shutdown_that_waits_for_other_ranks: Own,
        }
    };
}

macro_rules! table {
    ($($module:ident::$name:ident: $setup:ident,)*) => {
        pub(super) const CASES: &[Case] =
            &[$(Case { name: stringify!($name), setup: Setup::$setup, run: $module::$name }),*];
    };
}

conformance_cases!(table,);

/// The rest of a stream, through [`std::io::Read`].
fn read_all(stream: &mut Stream) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map_err(|error| error.downcast::<Error>().unwrap())?;
    Ok(bytes)
}

/// Asserts that the rank's fetched bytes reach `total` with no help, and stop there.
#[track_caller]
fn fetches_exactly(job: &Job, total: u64) {
    eventually("the bytes fetched", || job.fetched(), total);
    thread::sleep(MOMENT);
    assert_eq!(job.fetched(), total, "more bytes were fetched");
}
