//! Stories about the planner and the engine, told in memory on a clock that the test moves.

mod admission;
mod chaos;
mod plans;
mod puppet;
mod racks;
mod rollouts;
mod sim;
mod traffic;
mod upkeep;
mod vips;
