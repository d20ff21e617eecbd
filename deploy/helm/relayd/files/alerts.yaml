# Prometheus alert rules. Load this file as it is, or let the chart render it.
#
# The relays of one slot are one `job` in one `namespace` (which may be absent), and each rule judges every
# such group by itself. Standbys export the slot's and the store's gauges too, so those take `max`.
#
# The chart narrows each `job=~` matcher to its own release. It can replace a number marked `# threshold`.
groups:
  - name: relayd
    rules:
      - alert: RelaydNoActiveRelay
        expr: max by (namespace, job) (relayd_active{job=~".+"}) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No relay of {{ $labels.job }} is streaming, so no event reaches Kafka.
          runbook_url: docs/runbook.md#relaydnoactiverelay

      # A job that had relays in the last day, or is named for relayd, and has none now; or no relay anywhere.
      - alert: RelaydMetricsAbsent
        expr: |
          (
            group by (namespace, job) (last_over_time(relayd_active{job=~".+"}[1d]) or up{job=~".*relayd.*"})
            unless group by (namespace, job) (relayd_active{job=~".+"})
          )
          or on () absent(relayd_active{job=~".+"})
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: No relay{{ with $labels.job }} of {{ . }}{{ end }} is being scraped, so no other alert can fire.
          runbook_url: docs/runbook.md#relaydmetricsabsent

      - alert: RelaydHalted
        expr: max by (namespace, job, reason) (relayd_halted{job=~".+"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A relay of {{ $labels.job }} has halted ({{ $labels.reason }}) and waits for an operator.
          runbook_url: docs/runbook.md#relaydhalted

      # Over a window, because the age drops to zero for a moment whenever a relay reconnects.
      - alert: RelaydLagging
        expr: |
          max by (namespace, job) (max_over_time(relayd_oldest_unacked_age_seconds{job=~".+"}[90s]))
          > 60 # threshold
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Events of {{ $labels.job }} have waited {{ $value | humanizeDuration }} since their commit.
          runbook_url: docs/runbook.md#relaydlagging

      # Kafka takes nothing (events wait), or Postgres sends nothing (the lag never falls). Idle is neither.
      - alert: RelaydStalled
        expr: |
          group by (namespace, job) (
            max_over_time(relayd_oldest_unacked_age_seconds{job=~".+"}[90s]) > 60
            or (
              min_over_time(relayd_slot_lag_bytes{job=~".+"}[3m]) > 65536
              and resets(relayd_slot_lag_bytes{job=~".+"}[3m]) == 0
              and relayd_active{job=~".+"} == 1
            )
          )
          unless on (namespace, job) rate(relayd_events_published_total{job=~".+"}[2m]) > 0
          unless on (namespace, job) rate(relayd_events_dropped_total{job=~".+"}[2m]) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: The slot of {{ $labels.job }} is behind, and nothing has been delivered for minutes.
          runbook_url: docs/runbook.md#relaydstalled

      - alert: RelaydWalHeld
        expr: |
          max by (namespace, job) (relayd_slot_retained_bytes{job=~".+"})
          > 5e9 # threshold
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Postgres keeps {{ $value | humanize }}B of WAL for the slot of {{ $labels.job }}.
          runbook_url: docs/runbook.md#relaydwalheld

      # Three quarters of max_slot_wal_keep_size are used, or under an hour is left. A healthy slot on a busy
      # server may have no more, so it must also hold five minutes' worth of WAL, or have no relay streaming.
      - alert: RelaydSlotNearInvalidation
        expr: |
          group by (namespace, job) (
            3 * relayd_slot_safe_bytes{job=~".+"} < relayd_slot_retained_bytes{job=~".+"}
            or relayd_slot_headroom_seconds{job=~".+"} < 3600 # threshold
            and on (namespace, job) (
              relayd_slot_headroom_seconds{job=~".+"}
              * relayd_slot_retained_bytes{job=~".+"} / relayd_slot_safe_bytes{job=~".+"} > 300
              or max by (namespace, job) (relayd_active{job=~".+"}) == 0
            )
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The slot of {{ $labels.job }} is close to being invalidated, or has been.
          runbook_url: docs/runbook.md#relaydslotnearinvalidation

      - alert: RelaydDeadLetters
        expr: |
          max by (namespace, job) (sum without (cause) (relayd_dead_letters{job=~".+"}))
          > 0 # threshold
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The dead-letter store of {{ $labels.job }} holds {{ $value | humanize }} unsent events.
          runbook_url: docs/runbook.md#relayddeadletters

      - alert: RelaydUnusedPartitions
        expr: |
          max by (namespace, job, topic) (relayd_unused_partitions{job=~".+"})
          > 0 # threshold
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The relay of {{ $labels.job }} does not use {{ $value }} of the partitions of {{ $labels.topic }}.
          runbook_url: docs/runbook.md#relaydunusedpartitions

      # Errors that keep coming. One restart of Postgres or of a broker is over before this fires.
      - alert: RelaydErrors
        expr: |
          sum by (namespace, job, kind) (increase(relayd_errors_total{job=~".+", kind!="halt"}[10m]))
          > 0 # threshold
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The relays of {{ $labels.job }} keep meeting errors of kind {{ $labels.kind }}.
          runbook_url: docs/runbook.md#relayderrors
