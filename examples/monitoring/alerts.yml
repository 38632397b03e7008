groups:
  - name: sparsesync
    rules:
      - alert: TrainerSilent
        expr: max by (job) (sparsesync_stream_late) == 1
        for: 10s
        labels: {severity: critical}
        annotations:
          summary: The trainer has stopped publishing, or its versions no longer reach the workers.

      - alert: ProcessDown
        expr: up{job=~"sparsesync.*"} == 0
        for: 10s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: WorkerUnhealthy
        expr: sparsesync_worker_healthy == 0 and sparsesync_worker_updates_total > 0
        for: 10s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} is stuck, is silent or holds no verified version."

      - alert: WorkerNotLoaded
        expr: sparsesync_worker_healthy == 0 and sparsesync_worker_updates_total == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} has not finished its first load."

      - alert: WeightsOverwritten
        expr: increase(sparsesync_worker_repairs_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} held wrong weights, and was repaired."

      - alert: StoreUnreadable
        expr: sparsesync_stream_up == 0 or sparsesync_upstream_up == 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read the stream."
