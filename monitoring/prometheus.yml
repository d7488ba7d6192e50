# A Prometheus that watches a coordinator on the same machine, and finds node_exporter on every node.
# Beside this file: muster api-token create prometheus --role read > muster.token
rule_files: [alerts.yml]

scrape_configs:
  - job_name: muster
    scrape_interval: 15s
    authorization: { type: Bearer, credentials_file: muster.token }
    static_configs:
      - targets: ["127.0.0.1:7448"]

  - job_name: node
    scrape_interval: 15s
    http_sd_configs:
      - url: "http://127.0.0.1:7448/v1/targets?port=9100"
        # Prometheus 2.42 has no default for the type here.
        authorization: { type: Bearer, credentials_file: muster.token }
    relabel_configs:
      - { source_labels: [__meta_muster_node], target_label: instance }
      - { source_labels: [__meta_muster_pool], target_label: pool }
