//! Every decision, as a function of the world and the time. Nothing here opens a socket or a file, or reads a clock.

pub mod burst;
pub mod change;
pub mod claims;
pub mod cloud;
pub mod collect;
pub mod exports;
pub mod host;
pub mod live;
pub mod memo;
pub mod naming;
pub mod preview;
pub mod recovery;
pub mod render;
pub mod reshape;
pub mod resources;
pub mod rollout;
pub mod standing;
pub mod template;
pub mod upkeep;
pub mod vigil;
pub mod vip;
pub mod vrrp;
pub mod wait;
pub mod wave;
