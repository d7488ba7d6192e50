#![no_main]
muster_fuzz::target!(muster::properties::remote);
