//! The heap's behaviour, through the facade, on the simulator and on real bytes.

mod addresses;
mod bad_requests;
mod export;
mod footprint;
mod forgetting;
mod fork;
mod graphs;
mod insight;
mod kept_memory;
mod kinds;
mod large_heaps;
mod learning;
mod learning_upsets;
mod panics;
mod pinned;
mod random_graphs;
mod random_steps;
mod random_work;
mod recovery;
mod rig;
mod strategies;
mod stream_safety;
mod threads;
mod transfers;
mod warm_path;
mod workspace;
