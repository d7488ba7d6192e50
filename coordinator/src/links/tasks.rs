//! Hands tasks to connected nodes, and brings their results back.

#[derive(Default)]
pub struct Tasks {}
