# Prometheus alert rules. They expect the scrape job to be called "iostall".
groups:
  - name: iostall
    rules:
      - alert: IostallJobKilled
        expr: increase(iostall_kills_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A job on {{ $labels.instance }} was killed: {{ $labels.reason }}"
      - alert: IostallJobUnkillable
        # Slurm gives up on such a job within a minute, and its series goes with it.
        expr: max_over_time(iostall_job_state{state="unkillable"}[15m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} on {{ $labels.instance }} outlived SIGKILL"
      - alert: IostallManyJobsBlocked
        expr: count by (mount) (max by (mount, job_id) (iostall_job_blocked)) >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} jobs are waiting on {{ $labels.mount }}"
      - alert: IostallMountDown
        expr: count by (mount) (iostall_mount_responsive == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.mount }} does not answer on {{ $value }} nodes, which kill nothing meanwhile"
      - alert: IostallCannotJudge
        # The other causes have alerts of their own.
        expr: iostall_jobs_unknown{why!~"mount|probes|node-lost|other-node"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs on {{ $labels.instance }} cannot be judged: {{ $labels.why }}"
      - alert: IostallNodeLost
        expr: iostall_lost_nodes > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets no answer from a node of one of its jobs"
      - alert: IostallDown
        expr: up{job="iostall"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "iostall on {{ $labels.instance }} is down"
      - alert: IostallDisarmed
        expr: iostall_armed == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "iostall on {{ $labels.instance }} has been disarmed for an hour"
      - alert: IostallBlind
        expr: iostall_blind == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "iostall on {{ $labels.instance }} cannot see all I/O, and spares the jobs that this concerns"
