# Recording and alert rules for greentrain. docs/guides/prometheus.md explains each alert.
# Test them with: promtool test rules rules_test.yml
#
# A Pushgateway or a textfile keeps serving the last figures of a killed job, so whatever says
# "now" is joined to a heartbeat from the same source, and counts only while that is fresh.
groups:
  - name: greentrain
    rules:
      - record: instance:greentrain_run_live:bool
        expr: |
          max by (run_id, job, instance) (greentrain_run_status{status="running"} == 1)
          and on (run_id, job, instance) (time() - greentrain_run_updated_timestamp_seconds < 120)
      - record: node:greentrain_live:bool
        expr: |
          max by (run_id, node, job, instance) (
            greentrain_node_running == 1 and time() - greentrain_node_updated_timestamp_seconds < 120
          )
      # Either its last figures are still served, or it is still listed and cannot be scraped.
      # A node that ends in order says so, and takes itself off the list.
      - record: node:greentrain_silent:bool
        expr: |
          group by (run_id, node) (
            (
              greentrain_node_running == 1
              and time() - greentrain_node_updated_timestamp_seconds >= 120 < 3600
            )
            or (
              up{run_id!="", node!=""} == 0
              and on (run_id, node) last_over_time(greentrain_node_running[1h]) == 1
            )
          )
          unless on (run_id, node) node:greentrain_live:bool
      - record: run:greentrain_it_power_watts:max
        expr: |
          max by (run_id) (
            greentrain_run_it_power_watts
            and on (run_id, job, instance) instance:greentrain_run_live:bool
          )
      - record: project:greentrain_it_power_watts:sum
        expr: |
          sum by (project) (
            run:greentrain_it_power_watts:max * on (run_id) group_left (project)
            topk by (run_id) (1,
              greentrain_run_info and on (run_id, job, instance) instance:greentrain_run_live:bool
            )
          )
      - record: run:greentrain_budget_used_ratio:max
        expr: |
          max by (run_id, dimension) (
            greentrain_budget_used_ratio
            and on (run_id, job, instance) instance:greentrain_run_live:bool
          )
      - record: run:greentrain_budget_forecast_ratio:max
        expr: |
          max by (run_id, dimension) (
            greentrain_budget_forecast_ratio{bound="mid"}
            and on (run_id, job, instance) instance:greentrain_run_live:bool
          )
      - record: node:greentrain_gpu_utilization_ratio:min
        expr: |
          min by (run_id, node) (
            greentrain_node_per_gpu_utilization_ratio{stat="min"}
            and on (run_id, node, job, instance) node:greentrain_live:bool
          )
      - record: node:greentrain_gpu_clock_hertz:min
        expr: |
          min by (run_id, node) (
            greentrain_node_per_gpu_clock_hertz{stat="min"}
            and on (run_id, node, job, instance) node:greentrain_live:bool
          )
      - record: run:greentrain_gpu_clock_hertz:median
        expr: |
          quantile by (run_id) (0.5,
            greentrain_node_per_gpu_clock_hertz{stat="mean"}
            and on (run_id, node, job, instance) node:greentrain_live:bool
          )
      - record: node:greentrain_step_duration_seconds:max
        expr: |
          max by (run_id, node) (
            greentrain_node_step_duration_seconds
            and on (run_id, node, job, instance) node:greentrain_live:bool
          )

      - alert: GreentrainForecastOverBudget
        expr: run:greentrain_budget_forecast_ratio:max > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} will not finish within its budget
          description: >-
            All its work would take {{ $value | humanizePercentage }} of the budget in
            {{ $labels.dimension }}. Raise the budget, allow bf16 or plan fewer steps.
      - alert: GreentrainBudgetNearlySpent
        expr: run:greentrain_budget_used_ratio:max >= 0.9
        labels:
          severity: info
        annotations:
          summary: Run {{ $labels.run_id }} is near the end of its budget
          description: >-
            It has spent {{ $value | humanizePercentage }} of the budget in {{ $labels.dimension }}.
      # The agent has already waited, and an abort may follow in half a minute.
      - alert: GreentrainStalled
        expr: |
          max by (run_id) (
            greentrain_run_stall_duration_seconds > 0
            and on (run_id, job, instance) instance:greentrain_run_live:bool
          )
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.run_id }} has stalled
          description: >-
            No step has ended for {{ $value | humanizeDuration }}. Its log and "greentrain top"
            name the ranks that are behind.
      - alert: GreentrainGpusIdle
        expr: node:greentrain_gpu_utilization_ratio:min < 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A GPU on {{ $labels.node }} is idle in run {{ $labels.run_id }}
          description: It still draws power. Look for a hung rank, a stalled loader or an unused GPU.
      # Ranks in lockstep all take equally long over a step, so a slow GPU shows by its clock.
      - alert: GreentrainStraggler
        expr: |
          (
            node:greentrain_gpu_clock_hertz:min
            < on (run_id) group_left () 0.85 * run:greentrain_gpu_clock_hertz:median
            unless on (run_id, node) node:greentrain_gpu_utilization_ratio:min < 0.05
          )
          or (
            node:greentrain_step_duration_seconds:max > on (run_id) group_left ()
            1.2 * quantile by (run_id) (0.5, node:greentrain_step_duration_seconds:max)
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} is holding back run {{ $labels.run_id }}"
          description: A GPU's clock is 15% below the run's median, or its steps take 20% longer.
      - alert: GreentrainThermalThrottling
        expr: |
          max by (run_id, node) (
            avg_over_time(greentrain_node_throttled_gpus{reason="thermal"}[5m]) > 0.25
            and on (run_id, node, job, instance) node:greentrain_live:bool
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPUs on {{ $labels.node }} are slowed by heat in run {{ $labels.run_id }}
          description: Check the node's cooling.
      # The second half needs no series of the nodes: the lead knows that some have gone quiet.
      - alert: GreentrainNodeSilent
        expr: |
          node:greentrain_silent:bool
          or on (run_id) max by (run_id) (
            greentrain_run_silent_nodes > 0
            and on (run_id, job, instance) instance:greentrain_run_live:bool
          )
          or on (run_id) group by (run_id) (
            greentrain_run_status{status="running"} == 1
            and on (run_id, job, instance)
            (time() - greentrain_run_updated_timestamp_seconds >= 120 < 3600)
            unless on (run_id) instance:greentrain_run_live:bool
          )
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: '{{ or $labels.node "A node" }} of run {{ $labels.run_id }} has gone silent'
          description: It did not report an end. The job was killed, or the node or its agent is down.
      - alert: GreentrainCapLeftBehind
        expr: |
          group by (run_id, node) (
            (
              greentrain_node_lowered_gpus > 0
              and greentrain_node_running == 0
              and time() - greentrain_node_updated_timestamp_seconds < 3600
            )
            or (
              last_over_time(greentrain_node_lowered_gpus[1h]) > 0
              and on (run_id, node) node:greentrain_silent:bool
            )
            or (
              node:greentrain_silent:bool
              and on (run_id) last_over_time(greentrain_run_lever_level_ratio{kind="clock"}[1h]) < 1
            )
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.run_id }} may have left GPUs slowed on {{ $labels.node }}
          description: Their setting was last seen lowered. Run "greentrain restore" on that node.

  # Every run reports the whole of its allowance, so only the newest report counts. These rules
  # read a day of samples, so they run less often.
  - name: greentrain-allowances
    interval: 1m
    rules:
      - record: instance:greentrain_allowance_updated_timestamp_seconds:last1d
        expr: last_over_time(greentrain_allowance_updated_timestamp_seconds[1d]) > time() - 86400
      # Of the present month and budget only.
      - record: allowance:greentrain_used_ratio:newest
        expr: |
          max by (allowance, month, dimension, budget) (
            last_over_time(greentrain_allowance_used_ratio[1d])
            and instance:greentrain_allowance_updated_timestamp_seconds:last1d
            == on (allowance) group_left ()
            max by (allowance) (instance:greentrain_allowance_updated_timestamp_seconds:last1d)
            unless last_over_time(greentrain_allowance_month_end_timestamp_seconds[1d]) <= time()
          )
      - record: allowance:greentrain_used_ratio:growth1d
        expr: |
          allowance:greentrain_used_ratio:newest - min by (allowance, month, dimension, budget) (
            min_over_time(greentrain_allowance_used_ratio[1d])
            and instance:greentrain_allowance_updated_timestamp_seconds:last1d
          )
      # Between the oldest and the newest report of the last hour, so a burst shows at once.
      - record: allowance:greentrain_used_ratio:rate1h
        expr: |
          (
            allowance:greentrain_used_ratio:newest - min by (allowance, month, dimension, budget) (
              min_over_time(greentrain_allowance_used_ratio[1h])
              and instance:greentrain_allowance_updated_timestamp_seconds:last1d > time() - 3600
            )
          ) / (
            max by (allowance, month, dimension, budget) (
              instance:greentrain_allowance_updated_timestamp_seconds:last1d
            ) - min by (allowance, month, dimension, budget) (
              min_over_time(greentrain_allowance_updated_timestamp_seconds[1h])
              and instance:greentrain_allowance_updated_timestamp_seconds:last1d > time() - 3600
            ) > 0
          )
      - record: allowance:greentrain_month_left_seconds:max
        expr: |
          max by (allowance, month, dimension, budget) (
            last_over_time(greentrain_allowance_month_end_timestamp_seconds[1d])
          ) - time() > 0

      - alert: GreentrainAllowanceNearlySpent
        expr: allowance:greentrain_used_ratio:newest >= 0.9
        labels:
          severity: warning
        annotations:
          summary: The allowance {{ $labels.allowance }} is nearly spent
          description: >-
            Its runs have spent {{ $value | humanizePercentage }} of {{ $labels.budget }}.
            "greentrain allowance show" says who did.
      - alert: GreentrainAllowanceRunningOut
        expr: |
          (1 - allowance:greentrain_used_ratio:newest > 0)
          / (allowance:greentrain_used_ratio:rate1h > 0) < 6 * 3600
          and on (allowance) (
            greentrain_allowance_reachable
            and on (run_id, job, instance) instance:greentrain_run_live:bool
          )
          unless allowance:greentrain_used_ratio:newest + allowance:greentrain_used_ratio:rate1h
          * allowance:greentrain_month_left_seconds:max < 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The allowance {{ $labels.allowance }} will run out soon
          description: >-
            At the last hour's pace, its {{ $labels.budget }} are spent in
            {{ $value | humanizeDuration }}, and its runs stop. Raise it, or stop some of them.
      - alert: GreentrainAllowanceShortForMonth
        expr: |
          allowance:greentrain_used_ratio:newest + allowance:greentrain_used_ratio:growth1d
          * allowance:greentrain_month_left_seconds:max / 86400 > 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: The allowance {{ $labels.allowance }} will not last the month
          description: >-
            If each day is like the last, the month would take {{ $value | humanizePercentage }} of
            {{ $labels.budget }}.
      - alert: GreentrainAllowanceOutOfReach
        expr: |
          group by (run_id, allowance) (
            greentrain_allowance_reachable == 0
            and on (run_id, job, instance) instance:greentrain_run_live:bool
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} cannot reach the allowance {{ $labels.allowance }}
          description: It will stop at the end of its slice. Check the shared file system.
