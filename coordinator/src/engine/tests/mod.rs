//! Stories about the planner and the engine, told in memory on a clock that the test moves.

mod admission;
mod certificates;
mod chaos;
mod clocks;
mod clouds;
mod exports;
mod feedback;
mod metrics;
mod plans;
mod puppet;
mod racks;
mod restore;
mod rollouts;
mod secrets;
mod sim;
mod sky;
mod stored;
mod traffic;
mod trials;
mod twins;
mod upkeep;
mod vips;
mod webhooks;
