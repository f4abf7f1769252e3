# promtool test rules rules_test.yml
# Time starts at 0, so a heartbeat of 0+60x60 is always fresh, and one that stays put goes stale.
rule_files: [rules.yml]
evaluation_interval: 1m
group_eval_order: [greentrain, greentrain-allowances]

tests:
  - name: only live runs alert on their budget
    interval: 1m
    input_series:
      - {series: 'greentrain_run_status{run_id="r", status="running"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="r"}', values: 0+60x60}
      - {series: 'greentrain_run_status{run_id="dead", status="running"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="dead"}', values: 0x60}
      - {series: 'greentrain_run_status{run_id="ended", status="running"}', values: 0x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="ended"}', values: 0+60x60}
      - {series: 'greentrain_run_status{run_id="fits", status="running"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="fits"}', values: 0+60x60}
      - {series: 'greentrain_budget_forecast_ratio{run_id="r", dimension="joules", bound="mid"}', values: 1.25x60}
      - {series: 'greentrain_budget_forecast_ratio{run_id="dead", dimension="joules", bound="mid"}', values: 1.25x60}
      - {series: 'greentrain_budget_forecast_ratio{run_id="fits", dimension="joules", bound="mid"}', values: 0.99x60}
      - {series: 'greentrain_budget_forecast_ratio{run_id="fits", dimension="joules", bound="high"}', values: 1.1x60}
      - {series: 'greentrain_budget_used_ratio{run_id="r", dimension="joules"}', values: 0.5x19 0.95x40}
      - {series: 'greentrain_budget_used_ratio{run_id="dead", dimension="joules"}', values: 0.95x60}
      - {series: 'greentrain_budget_used_ratio{run_id="ended", dimension="joules"}', values: 0.99x60}
    alert_rule_test:
      - {eval_time: 9m, alertname: GreentrainForecastOverBudget, exp_alerts: []}
      - eval_time: 11m
        alertname: GreentrainForecastOverBudget
        exp_alerts:
          - exp_labels: {run_id: r, dimension: joules, severity: warning}
            exp_annotations:
              summary: Run r will not finish within its budget
              description: All its work would take 125% of the budget in joules. Raise the budget, allow bf16 or plan fewer steps.
      - {eval_time: 19m, alertname: GreentrainBudgetNearlySpent, exp_alerts: []}
      - eval_time: 21m
        alertname: GreentrainBudgetNearlySpent
        exp_alerts:
          - exp_labels: {run_id: r, dimension: joules, severity: info}
            exp_annotations:
              summary: Run r is near the end of its budget
              description: It has spent 95% of the budget in joules.

  - name: a stall alerts at once, until steps resume or the job is dead
    interval: 1m
    input_series:
      - {series: 'greentrain_run_status{run_id="r", status="running"}', values: 1x20}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="r"}', values: 0+60x20}
      - {series: 'greentrain_run_stall_duration_seconds{run_id="r"}', values: 0x4 90 150 0x13}
      - {series: 'greentrain_run_status{run_id="dead", status="running"}', values: 1x20}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="dead"}', values: 0x20}
      - {series: 'greentrain_run_stall_duration_seconds{run_id="dead"}', values: 90x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: GreentrainStalled, exp_alerts: []}
      - eval_time: 5m
        alertname: GreentrainStalled
        exp_alerts:
          - exp_labels: {run_id: r, severity: critical}
            exp_annotations:
              summary: Run r has stalled
              description: No step has ended for 1m 30s. Its log and "greentrain top" name the ranks that are behind.
      - {eval_time: 7m, alertname: GreentrainStalled, exp_alerts: []}

  - name: a GPU that stays idle, not one that waits for a checkpoint or whose job is dead
    interval: 1m
    input_series:
      - {series: 'greentrain_node_running{run_id="r", node="idle"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="idle"}', values: 0+60x60}
      - {series: 'greentrain_node_running{run_id="r", node="pauses"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="pauses"}', values: 0+60x60}
      - {series: 'greentrain_node_running{run_id="r", node="dead"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="dead"}', values: 0x60}
      - {series: 'greentrain_node_per_gpu_utilization_ratio{run_id="r", node="idle", stat="min"}', values: 0x60}
      - {series: 'greentrain_node_per_gpu_utilization_ratio{run_id="r", node="pauses", stat="min"}', values: 0x8 0.9 0x8 0.9x40}
      - {series: 'greentrain_node_per_gpu_utilization_ratio{run_id="r", node="dead", stat="min"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 14m, alertname: GreentrainGpusIdle, exp_alerts: []}
      - eval_time: 16m
        alertname: GreentrainGpusIdle
        exp_alerts:
          - exp_labels: {run_id: r, node: idle, severity: warning}
            exp_annotations:
              summary: A GPU on idle is idle in run r
              description: It still draws power. Look for a hung rank, a stalled loader or an unused GPU.

  - name: a straggler by its clock or by its steps, but not an idle GPU
    interval: 1m
    input_series:
      - {series: 'greentrain_node_running{run_id="r", node="sound"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="sound"}', values: 0+60x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="sound", stat="min"}', values: 1350x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="sound", stat="mean"}', values: 1400x60}
      - {series: 'greentrain_node_step_duration_seconds{run_id="r", node="sound"}', values: 1x60}
      - {series: 'greentrain_node_running{run_id="r", node="clock"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="clock"}', values: 0+60x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="clock", stat="min"}', values: 1000x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="clock", stat="mean"}', values: 1400x60}
      - {series: 'greentrain_node_step_duration_seconds{run_id="r", node="clock"}', values: 1x60}
      - {series: 'greentrain_node_running{run_id="r", node="steps"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="steps"}', values: 0+60x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="steps", stat="min"}', values: 1400x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="steps", stat="mean"}', values: 1400x60}
      - {series: 'greentrain_node_step_duration_seconds{run_id="r", node="steps"}', values: 1.5x60}
      - {series: 'greentrain_node_running{run_id="r", node="idle"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="idle"}', values: 0+60x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="idle", stat="min"}', values: 200x60}
      - {series: 'greentrain_node_per_gpu_clock_hertz{run_id="r", node="idle", stat="mean"}', values: 1400x60}
      - {series: 'greentrain_node_step_duration_seconds{run_id="r", node="idle"}', values: 1x60}
      - {series: 'greentrain_node_per_gpu_utilization_ratio{run_id="r", node="idle", stat="min"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 9m, alertname: GreentrainStraggler, exp_alerts: []}
      - eval_time: 11m
        alertname: GreentrainStraggler
        exp_alerts:
          - exp_labels: {run_id: r, node: clock, severity: warning}
            exp_annotations:
              summary: clock is holding back run r
              description: A GPU's clock is 15% below the run's median, or its steps take 20% longer.
          - exp_labels: {run_id: r, node: steps, severity: warning}
            exp_annotations:
              summary: steps is holding back run r
              description: A GPU's clock is 15% below the run's median, or its steps take 20% longer.

  - name: heat that comes and goes, but not one blip or a power cap
    interval: 1m
    input_series:
      - {series: 'greentrain_node_running{run_id="r", node="hot"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="hot"}', values: 0+60x60}
      - {series: 'greentrain_node_running{run_id="r", node="blip"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="blip"}', values: 0+60x60}
      - {series: 'greentrain_node_throttled_gpus{run_id="r", node="hot", reason="thermal"}', values: 1 0 1 0 1 0 1 0 1 0 1 0}
      - {series: 'greentrain_node_throttled_gpus{run_id="r", node="blip", reason="thermal"}', values: 0x5 1 0x20}
      - {series: 'greentrain_node_throttled_gpus{run_id="r", node="blip", reason="power"}', values: 8x60}
    alert_rule_test:
      - eval_time: 11m
        alertname: GreentrainThermalThrottling
        exp_alerts:
          - exp_labels: {run_id: r, node: hot, severity: warning}
            exp_annotations:
              summary: GPUs on hot are slowed by heat in run r
              description: Check the node's cooling.

  - name: killed nodes, served stale or listed and down, and their caps
    interval: 1m
    input_series:
      - {series: 'greentrain_node_running{run_id="r", node="sound"}', values: 1x90}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="sound"}', values: 0+60x90}
      - {series: 'greentrain_node_lowered_gpus{run_id="r", node="sound"}', values: 8x90}
      # Killed, and a gateway goes on serving it.
      - {series: 'greentrain_node_running{run_id="r", node="stale"}', values: 1x90}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="stale"}', values: 0x90}
      - {series: 'greentrain_node_lowered_gpus{run_id="r", node="stale"}', values: 8x90}
      # Killed while it was scraped, with its caps as found.
      - {series: 'greentrain_node_running{run_id="r", node="down"}', values: 1x2 stale}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="down"}', values: 0+60x2 stale}
      - {series: 'greentrain_node_lowered_gpus{run_id="r", node="down"}', values: 0x2 stale}
      - {series: 'up{run_id="r", node="down"}', values: 1x2 0x90}
      # Ended in order between two scrapes, so it was last seen running and capped.
      - {series: 'greentrain_node_running{run_id="r", node="left"}', values: 1x2 stale}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="left"}', values: 0+60x2 stale}
      - {series: 'greentrain_node_lowered_gpus{run_id="r", node="left"}', values: 8x2 stale}
      - {series: 'up{run_id="r", node="left"}', values: 1x2 0 stale}
      # Ended in order; one could put its caps back, and one could not.
      - {series: 'greentrain_node_running{run_id="r", node="ended"}', values: 1 0x90}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="ended"}', values: 0 60x90}
      - {series: 'greentrain_node_lowered_gpus{run_id="r", node="ended"}', values: 8 0x90}
      - {series: 'greentrain_node_running{run_id="r", node="stuck"}', values: 1 0x90}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="stuck"}', values: 0 60x90}
      - {series: 'greentrain_node_lowered_gpus{run_id="r", node="stuck"}', values: 8x90}
    alert_rule_test:
      - {eval_time: 4m, alertname: GreentrainNodeSilent, exp_alerts: []}
      - eval_time: 10m
        alertname: GreentrainNodeSilent
        exp_alerts:
          - exp_labels: {run_id: r, node: stale, severity: warning}
            exp_annotations:
              summary: stale of run r has gone silent
              description: It did not report an end. The job was killed, or the node or its agent is down.
          - exp_labels: {run_id: r, node: down, severity: warning}
            exp_annotations:
              summary: down of run r has gone silent
              description: It did not report an end. The job was killed, or the node or its agent is down.
      - eval_time: 10m
        alertname: GreentrainCapLeftBehind
        exp_alerts:
          - exp_labels: {run_id: r, node: stale, severity: critical}
            exp_annotations:
              summary: Run r may have left GPUs slowed on stale
              description: Their setting was last seen lowered. Run "greentrain restore" on that node.
          - exp_labels: {run_id: r, node: stuck, severity: critical}
            exp_annotations:
              summary: Run r may have left GPUs slowed on stuck
              description: Their setting was last seen lowered. Run "greentrain restore" on that node.
      - {eval_time: 70m, alertname: GreentrainNodeSilent, exp_alerts: []}
      - {eval_time: 70m, alertname: GreentrainCapLeftBehind, exp_alerts: []}

  - name: a clock ceiling left by a killed node
    interval: 1m
    input_series:
      - {series: 'greentrain_node_running{run_id="r", node="n0"}', values: 1x60}
      - {series: 'greentrain_node_updated_timestamp_seconds{run_id="r", node="n0"}', values: 0x60}
      - {series: 'greentrain_run_lever_level_ratio{run_id="r", kind="clock"}', values: 0.8x60}
    alert_rule_test:
      - eval_time: 10m
        alertname: GreentrainCapLeftBehind
        exp_alerts:
          - exp_labels: {run_id: r, node: n0, severity: critical}
            exp_annotations:
              summary: Run r may have left GPUs slowed on n0
              description: Their setting was last seen lowered. Run "greentrain restore" on that node.

  - name: with only the run's totals, silence shows through the lead
    interval: 1m
    input_series:
      - {series: 'greentrain_run_status{run_id="r", status="running"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="r"}', values: 0+60x60}
      - {series: 'greentrain_run_silent_nodes{run_id="r"}', values: 2x60}
      - {series: 'greentrain_run_status{run_id="dead", status="running"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="dead"}', values: 0x60}
      - {series: 'greentrain_run_status{run_id="resumed", status="running", instance="old"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="resumed", instance="old"}', values: 0x60}
      - {series: 'greentrain_run_status{run_id="resumed", status="running", instance="new"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="resumed", instance="new"}', values: 0+60x60}
    alert_rule_test:
      - eval_time: 10m
        alertname: GreentrainNodeSilent
        exp_alerts:
          - exp_labels: {run_id: r, severity: warning}
            exp_annotations:
              summary: A node of run r has gone silent
              description: It did not report an end. The job was killed, or the node or its agent is down.
          - exp_labels: {run_id: dead, severity: warning}
            exp_annotations:
              summary: A node of run dead has gone silent
              description: It did not report an end. The job was killed, or the node or its agent is down.

  - name: a project's power counts each live run once
    interval: 1m
    input_series:
      - {series: 'greentrain_run_status{run_id="a", status="running", job="scrape"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="a", job="scrape"}', values: 0+60x60}
      - {series: 'greentrain_run_it_power_watts{run_id="a", job="scrape"}', values: 1000x60}
      - {series: 'greentrain_run_info{run_id="a", project="llm", job="scrape"}', values: 1x60}
      - {series: 'greentrain_run_status{run_id="a", status="running", job="push"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="a", job="push"}', values: 0+60x60}
      - {series: 'greentrain_run_it_power_watts{run_id="a", job="push"}', values: 1000x60}
      - {series: 'greentrain_run_info{run_id="a", project="llm", job="push"}', values: 1x60}
      - {series: 'greentrain_run_status{run_id="b", status="running"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="b"}', values: 0+60x60}
      - {series: 'greentrain_run_it_power_watts{run_id="b"}', values: 200x60}
      - {series: 'greentrain_run_info{run_id="b", project="llm"}', values: 1x60}
      - {series: 'greentrain_run_status{run_id="dead", status="running"}', values: 1x60}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="dead"}', values: 0x60}
      - {series: 'greentrain_run_it_power_watts{run_id="dead"}', values: 30x60}
      - {series: 'greentrain_run_info{run_id="dead", project="llm"}', values: 1x60}
    promql_expr_test:
      - expr: project:greentrain_it_power_watts:sum
        eval_time: 5m
        exp_samples:
          - {labels: 'project:greentrain_it_power_watts:sum{project="llm"}', value: 1200}

  - name: an allowance is nearly spent by its newest report, until it is raised or its month ends
    interval: 1m
    input_series:
      - {series: 'greentrain_allowance_used_ratio{run_id="a", allowance="/lab", dimension="joules", budget="1 MWh"}', values: 0.5x9 0.92x10}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="a", allowance="/lab", dimension="joules", budget="1 MWh"}', values: 0+60x20}
      - {series: 'greentrain_allowance_used_ratio{run_id="b", allowance="/lab", dimension="joules", budget="1 MWh"}', values: 0.5x9 0.91x30}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="b", allowance="/lab", dimension="joules", budget="1 MWh"}', values: 0+60x9 590x30}
      - {series: 'greentrain_allowance_used_ratio{run_id="c", allowance="/lab", dimension="joules", budget="2 MWh"}', values: _x25 0.46x15}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="c", allowance="/lab", dimension="joules", budget="2 MWh"}', values: _x25 1500+60x15}
      - {series: 'greentrain_allowance_used_ratio{run_id="d", allowance="/monthly", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0.99x40}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="d", allowance="/monthly", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0x40}
      - {series: 'greentrain_allowance_month_end_timestamp_seconds{run_id="d", allowance="/monthly", dimension="joules", budget="1 MWh", month="1970-01"}', values: 300x40}
    alert_rule_test:
      - eval_time: 2m
        alertname: GreentrainAllowanceNearlySpent
        exp_alerts:
          - exp_labels: {allowance: /monthly, month: 1970-01, dimension: joules, budget: 1 MWh, severity: warning}
            exp_annotations:
              summary: The allowance /monthly is nearly spent
              description: Its runs have spent 99% of 1 MWh. "greentrain allowance show" says who did.
      - {eval_time: 9m, alertname: GreentrainAllowanceNearlySpent, exp_alerts: []}
      - eval_time: 15m
        alertname: GreentrainAllowanceNearlySpent
        exp_alerts:
          - exp_labels: {allowance: /lab, dimension: joules, budget: 1 MWh, severity: warning}
            exp_annotations:
              summary: The allowance /lab is nearly spent
              description: Its runs have spent 92% of 1 MWh. "greentrain allowance show" says who did.
      - {eval_time: 27m, alertname: GreentrainAllowanceNearlySpent, exp_alerts: []}

  - name: an allowance runs out soon while runs draw on it, unless the month ends first
    interval: 1m
    input_series:
      - {series: 'greentrain_run_status{run_id="a", status="running"}', values: 1x40}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="a"}', values: 0+60x20 1200x19}
      - {series: 'greentrain_allowance_used_ratio{run_id="a", allowance="/lab", dimension="joules", budget="1 MWh"}', values: 0+0.00390625x20 0.078125x19}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="a", allowance="/lab", dimension="joules", budget="1 MWh"}', values: 0+60x20 1200x19}
      - {series: 'greentrain_allowance_reachable{run_id="a", allowance="/lab"}', values: 1x40}
      - {series: 'greentrain_run_status{run_id="b", status="running"}', values: 1x40}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="b"}', values: 0+60x40}
      - {series: 'greentrain_allowance_used_ratio{run_id="b", allowance="/slow", dimension="joules", budget="1 MWh"}', values: 0+0.001x40}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="b", allowance="/slow", dimension="joules", budget="1 MWh"}', values: 0+60x40}
      - {series: 'greentrain_allowance_reachable{run_id="b", allowance="/slow"}', values: 1x40}
      - {series: 'greentrain_run_status{run_id="c", status="running"}', values: 1x40}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="c"}', values: 0+60x40}
      - {series: 'greentrain_allowance_used_ratio{run_id="c", allowance="/monthly", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0+0.005x40}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="c", allowance="/monthly", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0+60x40}
      - {series: 'greentrain_allowance_month_end_timestamp_seconds{run_id="c", allowance="/monthly", dimension="joules", budget="1 MWh", month="1970-01"}', values: 7200x40}
      - {series: 'greentrain_allowance_reachable{run_id="c", allowance="/monthly"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: GreentrainAllowanceRunningOut, exp_alerts: []}
      - eval_time: 16m
        alertname: GreentrainAllowanceRunningOut
        exp_alerts:
          - exp_labels: {allowance: /lab, dimension: joules, budget: 1 MWh, severity: warning}
            exp_annotations:
              summary: The allowance /lab will run out soon
              description: At the last hour's pace, its 1 MWh are spent in 4h 0m 0s, and its runs stop. Raise it, or stop some of them.
      - {eval_time: 25m, alertname: GreentrainAllowanceRunningOut, exp_alerts: []}

  - name: days like the last would overspend the month, also after the runs have ended
    interval: 1m
    input_series:
      - {series: 'greentrain_allowance_used_ratio{run_id="a", allowance="/lab", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0.3+0.01x10}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="a", allowance="/lab", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0+60x10}
      - {series: 'greentrain_allowance_month_end_timestamp_seconds{run_id="a", allowance="/lab", dimension="joules", budget="1 MWh", month="1970-01"}', values: 868800x10}
      - {series: 'greentrain_allowance_used_ratio{run_id="b", allowance="/fits", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0.3+0.005x10}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="b", allowance="/fits", dimension="joules", budget="1 MWh", month="1970-01"}', values: 0+60x10}
      - {series: 'greentrain_allowance_month_end_timestamp_seconds{run_id="b", allowance="/fits", dimension="joules", budget="1 MWh", month="1970-01"}', values: 868800x10}
      - {series: 'greentrain_allowance_used_ratio{run_id="c", allowance="/total", dimension="joules", budget="1 MWh"}', values: 0.3+0.05x10}
      - {series: 'greentrain_allowance_updated_timestamp_seconds{run_id="c", allowance="/total", dimension="joules", budget="1 MWh"}', values: 0+60x10}
    alert_rule_test:
      - {eval_time: 50m, alertname: GreentrainAllowanceShortForMonth, exp_alerts: []}
      - eval_time: 80m
        alertname: GreentrainAllowanceShortForMonth
        exp_alerts:
          - exp_labels: {allowance: /lab, month: 1970-01, dimension: joules, budget: 1 MWh, severity: info}
            exp_annotations:
              summary: The allowance /lab will not last the month
              description: If each day is like the last, the month would take 140% of 1 MWh.

  - name: a live run cannot reach its allowance
    interval: 1m
    input_series:
      - {series: 'greentrain_run_status{run_id="r", status="running"}', values: 1x20}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="r"}', values: 0+60x20}
      - {series: 'greentrain_allowance_reachable{run_id="r", allowance="/lab"}', values: 1x4 0x5 1x9}
      - {series: 'greentrain_run_status{run_id="dead", status="running"}', values: 1x20}
      - {series: 'greentrain_run_updated_timestamp_seconds{run_id="dead"}', values: 0x20}
      - {series: 'greentrain_allowance_reachable{run_id="dead", allowance="/lab"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: GreentrainAllowanceOutOfReach, exp_alerts: []}
      - eval_time: 7m
        alertname: GreentrainAllowanceOutOfReach
        exp_alerts:
          - exp_labels: {run_id: r, allowance: /lab, severity: warning}
            exp_annotations:
              summary: Run r cannot reach the allowance /lab
              description: It will stop at the end of its slice. Check the shared file system.
      - {eval_time: 12m, alertname: GreentrainAllowanceOutOfReach, exp_alerts: []}
