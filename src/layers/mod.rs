//! Ways to fetch that are built on the trait alone.
