# Prometheus rules for the metrics of `ckpt status --prometheus`. Name this file under rule_files.
groups:
  - name: ckpt
    rules:
      # The wait lets `ckpt run` restart a trainer, or a rewind heal it, before anyone is woken.
      - alert: TrainingRunIsDown
        expr: ckpt_run_state{state=~"stalled|crashed|diverged"} == 1 and ignoring (state) ckpt_run_needs_attention == 1
        for: 15m
        annotations:
          summary: "{{ $labels.path }} has {{ $labels.state }}"
      - alert: NoRecentCheckpoint
        expr: time() - ckpt_run_last_checkpoint_timestamp_seconds > 6 * 3600 and ignoring (state) ckpt_run_state{state="running"} == 1
        for: 1h
        annotations:
          summary: "{{ $labels.path }} is running, and has saved nothing for six hours"
      - alert: MirrorIsBehind
        expr: ckpt_run_mirror_lag_seconds > 3600
        annotations:
          summary: "A checkpoint of {{ $labels.path }} has waited an hour for the mirror"
      - alert: RunsAreNotWatched
        expr: ckpt_status_errors != 0 or absent(ckpt_status_errors) or time() - node_textfile_mtime_seconds{file=~".*ckpt.prom"} > 900
        for: 15m
        annotations:
          summary: "ckpt status can't read some runs, or its cron job has stopped"
