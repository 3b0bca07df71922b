#!/usr/bin/env bash
# Run by ./dev lint, from the root, with build/dev configured. With --fix it reformats first.
set -euo pipefail
mapfile -t sources < <(find formats libckpt ckpt_cli python examples bench tests -name '*.[ch]pp')
if [[ ${1:-} == --fix ]]; then
  clang-format -i "${sources[@]}"
  ruff format --quiet .
fi
python tools/check_layers.py
clang-format --dry-run --Werror "${sources[@]}"
ruff format --check --quiet .
ruff check --quiet .
mypy

# The compile commands are GCC's, so Clang has to be told where that keeps its standard library.
tidy() {
  run-clang-tidy -quiet -hide-progress -p build/dev -j "$(nproc)" \
    -extra-arg=-Wno-unknown-warning-option -extra-arg=-Wno-error -extra-arg=-Wcomma \
    -extra-arg="--gcc-install-dir=$(dirname "$("$CXX" -print-libgcc-file-name)")" \
    -extra-arg="--sysroot=$("$CXX" -print-sysroot)" "$@" 2>&1 | { grep -v 'warnings\? generated' || true; }
}
# Unity sources lie in the build folder, where no .clang-tidy of the tests is found unasked.
tests='/tests/(CMakeFiles|fuzz|support)/'
status=0
tidy -config-file .clang-tidy "^(?!.*($tests|/site-packages/))" || status=1
tidy -config-file tests/.clang-tidy "$tests" || status=1
exit "$status"
