#![no_main]
muster_fuzz::target!(muster_shared::properties::streams);
