//! Moves a cloud address to this node when it becomes master.
