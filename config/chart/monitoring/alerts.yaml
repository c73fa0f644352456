# Prometheus rules for one cluster. Each `runbook` is a section of the documentation.
groups:
  - name: tenon
    rules:
      - alert: TenonNoLeader
        expr: absent(tenon_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          runbook: docs/troubleshooting.md#no-replica-leads
          summary: No replica of Tenon leads, so no node is bought or removed.

      - alert: TenonPaused
        expr: max by (scope) (tenon_paused) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#tenon-is-paused
          summary: The emergency stop holds back {{ $labels.scope }}. `tenon resume` lifts it.

      - alert: TenonWatchFailing
        expr: min by (kind) (tenon_watch_healthy and on (instance) tenon_leader == 1) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          runbook: docs/troubleshooting.md#a-watch-fails
          summary: Tenon cannot watch the kind {{ $labels.kind }}, and holds back what depends on it.

      - alert: TenonPodsWaiting
        expr: max(karpenter_scheduler_queue_depth and on (instance) tenon_leader) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#a-pod-stays-pending
          summary: "{{ $value }} pods have no node on its way. `tenon explain pod` says why."

      - alert: TenonNodePoolNotReady
        expr: max by (nodepool) (tenon_nodepool_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#a-pool-is-not-ready
          summary: NodePool {{ $labels.nodepool }} is not valid, or its class is not ready.

      - alert: TenonLaunchesFailing
        expr: >-
          max by (name) (operator_nodepool_status_condition_count{type="NodeRegistrationHealthy", status="False"}
            and on (instance) tenon_leader)
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#nodes-do-not-come-up
          summary: The new nodes of NodePool {{ $labels.name }} fail to launch or to join.

      - alert: TenonRolloutHalted
        expr: max by (nodepool) (tenon_rollout_halted) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#a-rollout-has-halted
          summary: The drift rollout of NodePool {{ $labels.nodepool }} has halted.

      - alert: TenonNodeStuckTerminating
        expr: >-
          max by (name) (operator_nodeclaim_termination_current_time_seconds and on (instance) tenon_leader) > 3600
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#a-node-is-stuck-in-deletion
          summary: NodeClaim {{ $labels.name }} has been in deletion for {{ $value | humanizeDuration }}.

      - alert: TenonNodePoolNearLimit
        expr: >-
          max by (nodepool, resource_type) (karpenter_nodepools_usage / (karpenter_nodepools_limit > 0)
            and on (instance) tenon_leader) > 0.9
        for: 30m
        labels: {severity: info}
        annotations:
          runbook: docs/troubleshooting.md#a-limit-or-the-spend-cap-is-near
          summary: >-
            NodePool {{ $labels.nodepool }} is at {{ $value | humanizePercentage }} of its
            {{ $labels.resource_type }} limit.

      - alert: TenonSpendNearLimit
        expr: sum(tenon_hourly_cost_dollars) / max(tenon_hourly_cost_limit_dollars) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#a-limit-or-the-spend-cap-is-near
          summary: Tenon's nodes cost {{ $value | humanizePercentage }} of --max-hourly-spend.

      - alert: TenonQuotaNearLimit
        expr: max by (quota) (tenon_quota_used_vcpus / (tenon_quota_limit_vcpus > 0)) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#quota-runs-out
          summary: The subscription uses {{ $value | humanizePercentage }} of its vCPU quota {{ $labels.quota }}.

      - alert: TenonImageSetAside
        expr: max by (nodeclass, image) (tenon_image_state{state="Failed"})
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#an-image-is-set-aside
          summary: The image {{ $labels.image }} of class {{ $labels.nodeclass }} has failed on its canary.

      - alert: TenonCatalogStale
        expr: >-
          time() - max(tenon_catalog_refreshed_timestamp_seconds{source="sizes"} and on (instance) tenon_leader == 1)
            > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#azure-refuses-or-fails
          summary: Azure has given no complete list of VM sizes for over 30 minutes.

      - alert: TenonAzureErrors
        expr: >-
          sum(rate(tenon_arm_requests_total{code=~"401|403|429|5..|none"}[10m]))
            / sum(rate(tenon_arm_requests_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#azure-refuses-or-fails
          summary: Azure refuses, throttles or fails {{ $value | humanizePercentage }} of Tenon's requests.

      - alert: TenonReconcileErrors
        expr: sum by (controller) (rate(tenon_reconcile_errors_total[5m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          runbook: docs/troubleshooting.md#a-controller-keeps-failing
          summary: Tenon's {{ $labels.controller }} controller keeps failing. Its log names the cause.
