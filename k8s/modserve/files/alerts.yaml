# Prometheus alert rules. Every selector has job="modserve", which the chart replaces with its release's labels.
groups:
  - name: modserve
    rules:
      - alert: ModserveDown
        expr: absent(up{job="modserve"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers Prometheus
          description: A replica that cannot start says why in the last line of its log.

      - alert: ModserveReplicaDown
        expr: up{job="modserve"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus"
          description: Its domains have moved to the other replicas. Read its log, and see whether it ran out of memory.

      - alert: ModserveErrors
        expr: |
          sum(rate(modserve_requests_total{job="modserve", route!~"healthz|readyz|v2_live|v2_ready|metrics", status=~"5.."}[5m]))
            / sum(rate(modserve_requests_total{job="modserve", route!~"healthz|readyz|v2_live|v2_ready|metrics"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail"
          description: A 503 points to the store and a 504 to overload. The log's usage events name each error.

      - alert: ModserveSlow
        expr: |
          histogram_quantile(0.99,
            sum by (le) (rate(modserve_request_seconds_bucket{job="modserve", route="classify"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The 99th percentile of classify is {{ $value | humanizeDuration }}"
          description: The stage histogram shows where the time goes. If it is the queue, add replicas.

      - alert: ModserveRefusing
        expr: |
          sum(rate(modserve_requests_total{job="modserve", status="429"}[5m]))
            / sum(rate(modserve_requests_total{job="modserve", route!~"healthz|readyz|v2_live|v2_ready|metrics"}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 429"
          description: The refusals by tenant show whether one is over its quota or all of them lack capacity.

      - alert: ModserveBundlesUnreadable
        expr: increase(modserve_bundle_load_failures_total{job="modserve"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed to load bundles"
          description: The store is unreachable, or a file in it is damaged. Uploading a damaged bundle again repairs it.

      - alert: ModserveCacheTooSmall
        expr: |
          sum(rate(modserve_cache_evictions_total{job="modserve", cache="bundles"}[15m]))
            / sum(rate(modserve_images_total{job="modserve"}[15m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} bundles are evicted for each image answered"
          description: The busy domains do not fit in memory. Raise the cache's size, or add replicas behind the proxy.

      - alert: ModserveRedisDisconnected
        expr: modserve_redis_connected{job="modserve"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost Redis"
          description: Nothing fails, but changes take up to 5 s to spread, and each replica allows a tenant's whole rate.

      - alert: ModserveWorkersDying
        expr: increase(modserve_worker_restarts_total{job="modserve"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} keep dying"
          description: They may be out of memory, or an image may be crashing a decoder.
