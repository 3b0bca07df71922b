# Sourced with $root set: creates conda environments with whichever client is installed.

create_with_rattler() {
  local client=$root/.dev/rattler
  if ! python3 -m pip --version >/dev/null 2>&1; then
    echo "dev: this needs micromamba, mamba, conda, or python3 with pip" >&2
    return 1
  fi
  python3 -m pip install --quiet --upgrade --target "$client" 'py-rattler>=0.22,<1' 'pyyaml>=6,<7'
  PYTHONPATH=$client python3 "$root/tools/create_environment.py" "$1" "$2"
}

# create_environment FILE PREFIX replaces whatever is at PREFIX.
create_environment() {
  echo "dev: installing ${1#"$root"/} into ${2#"$root"/}" >&2
  rm -rf "$2"
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$2" --file "$1"
  elif command -v mamba >/dev/null; then
    mamba env create --yes --quiet --prefix "$2" --file "$1"
  elif command -v conda >/dev/null; then
    # Given the file, conda 26.7 takes "nodefaults" for the name of a channel.
    local packages
    mapfile -t packages < <(sed -n '/^dependencies:/,$s/^  - //p' "$1")
    conda create --yes --quiet --prefix "$2" --override-channels --channel conda-forge "${packages[@]}"
  else
    create_with_rattler "$1" "$2"
  fi
}

# ensure_environment FILE PREFIX [COMMAND...] creates the environment and then runs COMMAND, unless both were
# done for this FILE. The stamp holds the location too, since an environment does not survive a move.
ensure_environment() {
  local stamp
  stamp="$2 $(cksum <"$1")"
  [[ $(cat "$2/.stamp" 2>/dev/null) != "$stamp" ]] || return 0
  create_environment "$1" "$2" >&2
  "${@:3}"
  echo "$stamp" >"$2/.stamp"
}
