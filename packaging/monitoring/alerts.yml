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
        expr: iostall_job_state{state="unkillable"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} on {{ $labels.instance }} outlived SIGKILL"
      - alert: IostallManyJobsBlocked
        expr: count by (mount) (max by (mount, job_id) (iostall_job_blocked)) >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} jobs are waiting on {{ $labels.mount }}"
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
          summary: "iostall on {{ $labels.instance }} cannot see all I/O, and kills nothing"
