# For `promtool test rules`. Each alert is quiet at one time and fires at a later one.
rule_files: [alerts.yml]
tests:
  - input_series:
      - {series: 'iostall_kills_total{instance="n1",reason="no-io"}', values: 0x19 1x100}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallJobKilled, eval_time: 19m}
      - alertname: IostallJobKilled
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, reason: no-io}
            exp_annotations: {summary: "A job on n1 was killed: no-io"}
  - input_series:
      - {series: 'iostall_job_state{instance="n1",job_id="7",state="unkillable"}', values: _ 1 stale}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallJobUnkillable, eval_time: 0m}
      - alertname: IostallJobUnkillable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, job_id: "7", state: unkillable}
            exp_annotations: {summary: "Job 7 on n1 outlived SIGKILL"}
  - input_series:
      - {series: 'iostall_job_blocked{instance="n1",job_id="1",mount="/lustre"}', values: 1x30}
      - {series: 'iostall_job_blocked{instance="n2",job_id="1",mount="/lustre"}', values: 1x30}
      - {series: 'iostall_job_blocked{instance="n1",job_id="2",mount="/lustre"}', values: 1x30}
      - {series: 'iostall_job_blocked{instance="n1",job_id="3",mount="/lustre"}', values: 1x30}
      - {series: 'iostall_job_blocked{instance="n2",job_id="4",mount="/lustre"}', values: 1x30}
      - {series: 'iostall_job_blocked{instance="n2",job_id="5",mount="/lustre"}', values: _x10 1x20}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallManyJobsBlocked, eval_time: 9m}
      - alertname: IostallManyJobsBlocked
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, mount: /lustre}
            exp_annotations: {summary: "5 jobs are waiting on /lustre"}
  - input_series:
      - {series: 'iostall_lost_nodes{instance="n1"}', values: 0x4 1x10}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallNodeLost, eval_time: 4m}
      - alertname: IostallNodeLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "n1 gets no answer from a node of one of its jobs"}
  - input_series:
      - {series: 'up{instance="n1",job="iostall"}', values: 0x10}
      - {series: 'up{instance="n1",job="other"}', values: 0x10}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallDown, eval_time: 4m}
      - alertname: IostallDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, job: iostall}
            exp_annotations: {summary: "iostall on n1 is down"}
  - input_series:
      - {series: 'iostall_armed{instance="n1"}', values: 0x70}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallDisarmed, eval_time: 50m}
      - alertname: IostallDisarmed
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "iostall on n1 has been disarmed for an hour"}
  - input_series:
      - {series: 'iostall_blind{instance="n1"}', values: 0x9 1x10}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallBlind, eval_time: 9m}
      - alertname: IostallBlind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "iostall on n1 cannot see all I/O, and spares the jobs that this concerns"}
  - input_series:
      - {series: 'iostall_mount_responsive{instance="n1",mount="/home"}', values: 1x4 0x10}
      - {series: 'iostall_mount_responsive{instance="n2",mount="/home"}', values: 1x4 0x10}
      - {series: 'iostall_mount_responsive{instance="n2",mount="/scratch"}', values: 1x15}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallMountDown, eval_time: 4m}
      - alertname: IostallMountDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, mount: /home}
            exp_annotations: {summary: "/home does not answer on 2 nodes, which kill nothing meanwhile"}
  - input_series:
      - {series: 'iostall_jobs_unknown{instance="n1",why="scheduler"}', values: 0x4 3x10}
      - {series: 'iostall_jobs_unknown{instance="n1",why="mount"}', values: 3x15}
    interval: 1m
    alert_rule_test:
      - {alertname: IostallCannotJudge, eval_time: 9m}
      - alertname: IostallCannotJudge
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, why: scheduler}
            exp_annotations: {summary: "3 jobs on n1 cannot be judged: scheduler"}
