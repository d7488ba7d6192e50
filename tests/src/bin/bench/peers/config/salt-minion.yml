root_dir: /run/host/salt
master: 10.78.0.1

# Its grains ask neither the DNS nor a cloud's metadata service, and are gathered once.
enable_fqdns_grains: false
metadata_server_grains: false
enable_gpu_grains: false
grains_cache: true
grains_cache_expiration: 3600
mine_enabled: false
keysize: 2048
