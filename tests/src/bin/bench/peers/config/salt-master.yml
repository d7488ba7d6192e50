root_dir: /run/host/salt
interface: 10.78.0.1
# Only the benchmark's own hosts can reach it.
auto_accept: true
file_roots:
  base: [/run/host/files]

job_cache: false
pillar_cache: true
enable_fqdns_grains: false
enable_gpu_grains: false
