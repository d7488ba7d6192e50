#![no_main]
muster_fuzz::target!(muster_agent::properties::host);
