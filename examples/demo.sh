#!/usr/bin/env bash
# Trains, is killed, resumes, and shows that nothing was lost. Then manages the run with ckpt, and lets another
# run heal itself.
set -euo pipefail
license=$(dirname "$(realpath "$0")")/../LICENSE
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
flags=(--steps 200 --every 20 --keep-last 3 --major-every 100)

say() { printf '\n== %s\n' "$*"; }
show() { printf '\n$ %s\n' "$*" && "$@"; }

# Every tensor's hash, the optimizer's options and counters, the schedule and the random state.
state_of() { ckpt inspect "$1" --json | sed -n '/^  "state"/,$p'; }

kill_after_step_130() {
  [[ -p steps ]] || mkfifo steps
  ckpt-train-lm "$@" "${flags[@]}" >steps &
  local trainer=$! line status
  {
    while read -r line; do
      [[ $line != "step 130 "* ]] || { echo "$line" && kill -KILL "$trainer"; }
    done <steps
    wait "$trainer" && status=0 || status=$?
  } 2>/dev/null
  ((status == 137)) || { echo "the trainer was not killed: it exited with $status" >&2 && exit 1; }
}

# Its arguments begin with --dir DIRECTORY.
resume_and_compare() {
  ckpt-train-lm "$@" "${flags[@]}" >resumed.log
  sed -n '1p;$p' resumed.log
  [[ $(head -n 1 resumed.log) != "step 1 "* ]] || { echo "the trainer started over" >&2 && exit 1; }
  state_of unbroken >unbroken.state
  state_of "$2" >resumed.state
  tail -n "$(wc -l <resumed.log)" unbroken.log | cmp - resumed.log
  grep -q exp_avg_sq resumed.state
  cmp unbroken.state resumed.state
  echo "Weights, optimizer state and every loss are bit-identical to the unbroken run."
}

say "An unbroken run, to compare with"
ckpt-train-lm --dir unbroken "${flags[@]}" >unbroken.log
sed -n '1p;$p' unbroken.log

say "The same run, killed with SIGKILL after step 130"
kill_after_step_130 --dir run
show ckpt list run

say "The same command again resumes it"
resume_and_compare --dir run

say "With a mirror: killed after step 130, and then the whole directory is deleted"
kill_after_step_130 --dir lost --mirror "$work/mirror"
rm -r lost
show ckpt list mirror
resume_and_compare --dir lost --mirror "$work/mirror"

say "Managing the run"
show ckpt list run
show ckpt inspect run
show ckpt verify run
show ckpt rollback run 160
show ckpt list run --all
show ckpt rollback run --undo
show ckpt prune run --keep-last 1

say "A learning rate that goes wrong at step 90, and the way back"
ckpt-train-lm --dir diverged --steps 160 --every 20 --keep-last 2 --diverge-at 90 >/dev/null
show ckpt log diverged --last 6
show ckpt rollback diverged --before-spike

say "A text with 70 KiB of random bytes in it: the run diverges there, rewinds, and leaves that out"
prose() { for _ in $(seq 20); do cat "$license"; done; }
{ prose && head -c 70K /dev/urandom && prose; } >poisoned.txt
ckpt-train-lm --dir healed --data poisoned.txt --in-order --steps 320 --keep-last 6 --rewind >healed.log
show ckpt log healed | grep -v -e saved -e deleted
