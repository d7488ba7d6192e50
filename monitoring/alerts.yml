# Alerts for Muster, for Prometheus 2.42 or later. They expect one job named "muster" that scrapes every coordinator;
# with several fleets, give the targets of each a label of their own. Those about the fleet drop `instance` and keep
# firing for a while, so that a restart or a change of leader does not resolve them.
groups:
  - name: muster
    rules:
      - alert: MusterCoordinatorDown
        expr: up{job="muster"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Coordinator {{ $labels.instance }} cannot be scraped"
          description: "Its /healthz says why; if that is ok, check Prometheus's token. Nodes carry on as they are."

      - alert: MusterNoLeader
        expr: >-
          group without (instance) (up{job="muster"}) unless group without (instance) (muster_leader == 1)
          or absent(up{job="muster"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No coordinator is known to lead the fleet"
          description: "Nodes carry on as they are, but changes may be refused, and no alert about the fleet can fire."

      - alert: MusterStoreFailing
        expr: max without (instance) (muster_store_writable) == 0
        for: 1m
        keep_firing_for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The coordinator cannot write to its store"
          description: "Changes are refused and rollouts wait. `muster status` has the cause."

      - alert: MusterNodesMissing
        expr: max without (instance) (muster_nodes_missing) > 0
        for: 5m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} offline"
          description: "`muster nodes --pool {{ $labels.pool }}` says since when."

      - alert: MusterNodesUnhealthy
        expr: max without (instance) (muster_nodes_unhealthy) > 0
        for: 10m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} unhealthy"
          description: "`muster status` names the checks."

      - alert: MusterNodesFailed
        expr: max without (instance, state) (muster_nodes{state="failed"}) > 0
        for: 15m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} that cannot converge"
          description: "`muster status` has the reasons."

      - alert: MusterNodesStuck
        expr: max without (instance) (muster_nodes{state=~"working|ahead"}) > 0
        for: 2h
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has had nodes {{ $labels.state }} for two hours"
          description: "`muster status` says what they wait for."

      - alert: MusterPoolShort
        expr: >-
          max without (instance) (muster_pool_size)
          - sum without (state) (max without (instance) (muster_nodes{state!="unapproved"})) > 0
        for: 30m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is {{ $value }} short of its size"
          description: "`muster pools` has the reason."

      - alert: MusterDriftRecurs
        expr: sum without (instance) (increase(muster_drift_repairs_total[15m])) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Something keeps changing what Muster manages"
          description: "`muster events` names the nodes and resources."

      - alert: MusterRolloutHalted
        expr: max without (instance, state) (muster_rollout_state{state="halted"}) == 1
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The latest rollout has halted"
          description: "`muster rollout status` has the reason. The next apply, rollback or resume ends this."

      - alert: MusterVipSplit
        expr: max without (instance) (muster_vip_masters) > 1
        for: 1m
        keep_firing_for: 2m
        labels: { severity: critical }
        annotations:
          summary: "VIP {{ $labels.address }} has {{ $value }} masters"
          description: "Its peers do not hear each other's adverts. `muster vips` names them."

      - alert: MusterVipUnheld
        expr: max without (instance) (muster_vip_masters) == 0 and max without (instance) (muster_vip_peers) > 0
        for: 2m
        keep_firing_for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No peer is known to hold VIP {{ $labels.address }}"
          description: "A peer that is offline may still hold it. `muster vips` shows each peer."

      - alert: MusterVipTroubled
        expr: >-
          max without (instance) (muster_vip_troubled) == 1
          and (max without (instance) (muster_vip_masters) == 1 or max without (instance) (muster_vip_peers) == 0)
        for: 5m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "VIP {{ $labels.address }} has a problem"
          description: "`muster vips` has it."

      - alert: MusterVipWithoutBackup
        expr: >-
          max without (instance) (muster_vip_backups) == 0
          and max without (instance) (muster_vip_masters) == 1
          and max without (instance) (muster_vip_peers) > 1
        for: 20m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "VIP {{ $labels.address }} has no backup"
          description: "It goes down with its holder. `muster vips` shows each peer."

      - alert: MusterServiceDown
        expr: max without (instance, state) (muster_vip_backends{state="up"}) == 0
        for: 1m
        keep_firing_for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No backend of {{ $labels.vip }}/{{ $labels.service }} is up"
          description: "`muster vips {{ $labels.vip }}` has what each check said."

      - alert: MusterProviderDown
        expr: max without (instance) (muster_provider_up) == 0
        for: 15m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Provider {{ $labels.provider }} cannot be asked"
          description: "No machine is made or deleted there. `muster status` has the cause."

      - alert: MusterCertificateExpiring
        expr: min without (instance) (muster_node_certificate_expiry_timestamp_seconds) - time() < 30 * 86400
        for: 1h
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A certificate in pool {{ $labels.pool }} ends within 30 days"
          description: "Its node has not renewed it for five months. `muster nodes --json` has each date."

      - alert: MusterWebhookFailing
        expr: max without (instance) (muster_webhook_up) == 0
        for: 10m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Webhook {{ $labels.webhook }} fails"
          description: "`muster webhook test {{ $labels.webhook }}` tries it, and gives the cause."

      - alert: MusterNoticesDropped
        expr: sum without (instance) (increase(muster_webhook_notices_dropped_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Notices for webhook {{ $labels.webhook }} were given up"
          description: "`muster events` says which, and why."
