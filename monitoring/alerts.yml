# Alerts for Muster. They expect one job named "muster" that scrapes every coordinator; with several fleets, give the
# targets of each a label of their own. Each drops `instance`, so that a change of leader does not start it anew.
groups:
  - name: muster
    rules:
      - alert: MusterCoordinatorDown
        expr: up{job="muster"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Coordinator {{ $labels.instance }} cannot be scraped"
          description: "Its /healthz says why, if it runs. Nodes carry on as they are."

      - alert: MusterNoLeader
        expr: group without (instance) (up{job="muster"}) unless group without (instance) (muster_leader == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No coordinator leads the fleet"
          description: "Nodes carry on as they are, but changes are refused and no other alert of this file can fire."

      - alert: MusterStoreFailing
        expr: max without (instance) (muster_store_writable) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The coordinator cannot write to its store"
          description: "Changes are refused and rollouts wait. `muster status` has the cause."

      - alert: MusterNodesMissing
        expr: max without (instance) (muster_nodes_missing) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} offline"
          description: "`muster nodes --pool {{ $labels.pool }}` says since when."

      - alert: MusterNodesUnhealthy
        expr: max without (instance) (muster_nodes_unhealthy) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} unhealthy"
          description: "`muster status` names the checks."

      - alert: MusterNodesFailed
        expr: max without (instance, state) (muster_nodes{state="failed"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} that cannot converge"
          description: "`muster status` has the reasons."

      - alert: MusterPoolShort
        expr: >-
          max without (instance) (muster_pool_size)
          - sum without (state) (max without (instance) (muster_nodes)) > 0
        for: 30m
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
        labels: { severity: warning }
        annotations:
          summary: "The latest rollout has halted"
          description: "`muster rollout status` has the reason. The next apply, rollback or resume ends this."

      - alert: MusterVipSplit
        expr: max without (instance) (muster_vip_masters) > 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "VIP {{ $labels.address }} has {{ $value }} masters"
          description: "Its peers do not hear each other's adverts. `muster vips` names them."

      - alert: MusterVipUnheld
        expr: max without (instance) (muster_vip_masters) == 0 and max without (instance) (muster_vip_peers) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No peer is known to hold VIP {{ $labels.address }}"
          description: "A peer that is offline may still hold it. `muster vips` shows each peer."

      - alert: MusterVipTroubled
        expr: >-
          max without (instance) (muster_vip_troubled) == 1
          and max without (instance) (muster_vip_masters) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A peer of VIP {{ $labels.address }} reports a problem"
          description: "`muster vips` has it."

      - alert: MusterVipWithoutBackup
        expr: >-
          max without (instance) (muster_vip_backups) == 0
          and max without (instance) (muster_vip_masters) == 1
          and max without (instance) (muster_vip_peers) > 1
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "VIP {{ $labels.address }} has no backup"
          description: "It goes down with its holder. `muster vips` shows each peer."

      - alert: MusterServiceDown
        expr: max without (instance, state) (muster_vip_backends{state="up"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No backend of {{ $labels.vip }}/{{ $labels.service }} is up"
          description: "`muster vips {{ $labels.vip }}` has what each check said."

      - alert: MusterProviderDown
        expr: max without (instance) (muster_provider_up) == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Provider {{ $labels.provider }} cannot be asked"
          description: "No machine is made or deleted there. `muster status` has the cause."

      - alert: MusterCertificateExpiring
        expr: min without (instance) (muster_node_certificate_expiry_timestamp_seconds) - time() < 30 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A certificate in pool {{ $labels.pool }} ends within 30 days"
          description: "Its node has not renewed it for five months. `muster nodes --json` has each date."

      - alert: MusterWebhookFailing
        expr: max without (instance) (muster_webhook_failing) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Webhook {{ $labels.webhook }} fails"
          description: "`muster webhook test {{ $labels.webhook }}` tries it, and gives the cause."
