# For `promtool test rules`. Each story lists all the alerts that fire, so it also shows that no other does.
rule_files: [../../../monitoring/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a sound fleet raises nothing, nor does a change of leader, a handover, a reboot or one repair
    interval: 1m
    input_series:
      - { series: 'up{job="muster",instance="a"}', values: 1x60 0 1x60 }
      - { series: 'up{job="muster",instance="b"}', values: 1x122 }
      - { series: 'muster_leader{job="muster",instance="a"}', values: 1x60 stale 0x60 }
      - { series: 'muster_leader{job="muster",instance="b"}', values: 0x61 1x60 }
      - { series: 'muster_store_writable{job="muster",instance="a"}', values: 1x60 stale }
      - { series: 'muster_pool_size{job="muster",instance="a",pool="lb"}', values: 2x60 stale }
      - { series: 'muster_nodes{job="muster",instance="a",pool="lb",state="converged"}', values: 2x10 1x14 2x34 stale }
      - { series: 'muster_nodes{job="muster",instance="a",pool="lb",state="working"}', values: 0x10 1x14 0x34 stale }
      - { series: 'muster_vip_peers{job="muster",instance="a",vip="v",address="x"}', values: 2x60 stale }
      - { series: 'muster_vip_masters{job="muster",instance="a",vip="v",address="x"}', values: 1x9 2 0 1x48 stale }
      - { series: 'muster_vip_backups{job="muster",instance="a",vip="v",address="x"}', values: 1x10 0x14 1x34 stale }
      - { series: 'muster_drift_repairs_total{job="muster",instance="a"}', values: 0x5 1x54 stale }
      - { series: 'muster_node_certificate_expiry_timestamp_seconds{job="muster",instance="a",pool="lb"}', values: 16000000x122 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[3h])
        eval_time: 2h
        exp_samples: []

  - name: each trouble raises its alert
    interval: 1m
    input_series:
      - { series: 'up{job="muster",instance="a"}', values: 1x70 }
      - { series: 'up{job="muster",instance="b"}', values: 0x70 }
      - { series: 'muster_leader{job="muster",instance="a"}', values: 1x70 }
      - { series: 'muster_store_writable{job="muster",instance="a"}', values: 0x70 }
      - { series: 'muster_nodes_missing{job="muster",instance="a",pool="web"}', values: 1x70 }
      - { series: 'muster_nodes_unhealthy{job="muster",instance="a",pool="web"}', values: 1x70 }
      - { series: 'muster_nodes{job="muster",instance="a",pool="web",state="failed"}', values: 1x70 }
      - { series: 'muster_nodes{job="muster",instance="a",pool="web",state="unapproved"}', values: 5x70 }
      - { series: 'muster_pool_size{job="muster",instance="a",pool="web"}', values: 2x70 }
      - { series: 'muster_drift_repairs_total{job="muster",instance="a"}', values: 0+1x70 }
      - { series: 'muster_rollout_state{job="muster",instance="a",state="halted"}', values: 1x70 }
      - { series: 'muster_vip_masters{job="muster",instance="a",address="split"}', values: 2x70 }
      - { series: 'muster_vip_troubled{job="muster",instance="a",address="split"}', values: 1x70 }
      - { series: 'muster_vip_masters{job="muster",instance="a",address="unheld"}', values: 0x70 }
      - { series: 'muster_vip_peers{job="muster",instance="a",address="unheld"}', values: 2x70 }
      - { series: 'muster_vip_masters{job="muster",instance="a",address="alone"}', values: 1x70 }
      - { series: 'muster_vip_peers{job="muster",instance="a",address="alone"}', values: 2x70 }
      - { series: 'muster_vip_backups{job="muster",instance="a",address="alone"}', values: 0x70 }
      - { series: 'muster_vip_troubled{job="muster",instance="a",address="alone"}', values: 1x70 }
      - { series: 'muster_vip_troubled{job="muster",instance="a",address="unheld"}', values: 1x70 }
      - { series: 'muster_vip_masters{job="muster",instance="a",address="peerless"}', values: 0x70 }
      - { series: 'muster_vip_peers{job="muster",instance="a",address="peerless"}', values: 0x70 }
      - { series: 'muster_vip_troubled{job="muster",instance="a",address="peerless"}', values: 1x70 }
      - { series: 'muster_vip_backends{job="muster",instance="a",vip="v",service="s",state="up"}', values: 0x70 }
      - { series: 'muster_provider_up{job="muster",instance="a",provider="c"}', values: 0x70 }
      - { series: 'muster_node_certificate_expiry_timestamp_seconds{job="muster",instance="a",pool="web"}', values: 86400x70 }
      - { series: 'muster_webhook_up{job="muster",instance="a",webhook="ops"}', values: 0x70 }
      - { series: 'muster_webhook_notices_dropped_total{job="muster",instance="a",webhook="ops"}', values: 0x60 1x9 }
    promql_expr_test:
      - expr: count by (alertname, address) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - { labels: '{alertname="MusterCoordinatorDown"}', value: 1 }
          - { labels: '{alertname="MusterStoreFailing"}', value: 1 }
          - { labels: '{alertname="MusterNodesMissing"}', value: 1 }
          - { labels: '{alertname="MusterNodesUnhealthy"}', value: 1 }
          - { labels: '{alertname="MusterNodesFailed"}', value: 1 }
          - { labels: '{alertname="MusterPoolShort"}', value: 1 }
          - { labels: '{alertname="MusterDriftRecurs"}', value: 1 }
          - { labels: '{alertname="MusterRolloutHalted"}', value: 1 }
          - { labels: '{alertname="MusterVipSplit",address="split"}', value: 1 }
          - { labels: '{alertname="MusterVipUnheld",address="unheld"}', value: 1 }
          - { labels: '{alertname="MusterVipTroubled",address="alone"}', value: 1 }
          - { labels: '{alertname="MusterVipTroubled",address="peerless"}', value: 1 }
          - { labels: '{alertname="MusterVipWithoutBackup",address="alone"}', value: 1 }
          - { labels: '{alertname="MusterServiceDown"}', value: 1 }
          - { labels: '{alertname="MusterProviderDown"}', value: 1 }
          - { labels: '{alertname="MusterCertificateExpiring"}', value: 1 }
          - { labels: '{alertname="MusterWebhookFailing"}', value: 1 }
          - { labels: '{alertname="MusterNoticesDropped"}', value: 1 }

  - name: work that never ends raises an alert, and so does a Prometheus that lacks the job
    interval: 1m
    input_series:
      - { series: 'muster_nodes{job="other",instance="a",pool="web",state="working"}', values: 1x130 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - { labels: '{alertname="MusterNodesStuck"}', value: 1 }
          - { labels: '{alertname="MusterNoLeader"}', value: 1 }

  - name: an alert runs on through a change of leader, and one fleet's leader does not count for another
    interval: 1m
    input_series:
      - { series: 'up{job="muster",fleet="prod",instance="b"}', values: 1x9 }
      - { series: 'muster_leader{job="muster",fleet="prod",instance="b"}', values: 1x9 }
      - { series: 'muster_nodes_missing{job="muster",fleet="prod",instance="a",pool="web"}', values: 3x5 stale }
      - { series: 'muster_nodes_missing{job="muster",fleet="prod",instance="b",pool="web"}', values: _x7 3x2 }
      - { series: 'up{job="muster",fleet="test",instance="c"}', values: 0x9 }
    alert_rule_test:
      - alertname: MusterNodesMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: muster, fleet: prod, pool: web, severity: warning }
            exp_annotations:
              summary: Pool web has 3 offline
              description: "`muster nodes --pool web` says since when."
    promql_expr_test:
      - expr: count by (fleet) (ALERTS{alertname="MusterNoLeader",alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: '{fleet="test"}', value: 1 }]
