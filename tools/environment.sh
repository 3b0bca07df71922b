# Sourced by ./dev: creates the environment of environment.yml under .dev/ and puts it in reach.

prefix=$root/.dev/env

create_with_rattler() {
  local client=$root/.dev/rattler
  if ! python3 -m pip --version >/dev/null 2>&1; then
    echo "dev: this needs micromamba, mamba, conda, or python3 with pip" >&2
    return 1
  fi
  python3 -m pip install --quiet --upgrade --target "$client" 'py-rattler>=0.22,<1' 'pyyaml>=6,<7'
  PYTHONPATH=$client python3 "$root/tools/create_environment.py" "$root/environment.yml" "$prefix"
}

create_environment() {
  echo "dev: installing the tools and libraries of environment.yml into .dev/env" >&2
  rm -rf "$prefix" "$root"/build/{dev,asan,tsan,fuzz}
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$prefix" --file "$root/environment.yml"
  elif command -v mamba >/dev/null; then
    mamba env create --yes --quiet --prefix "$prefix" --file "$root/environment.yml"
  elif command -v conda >/dev/null; then
    conda env create --quiet --prefix "$prefix" --file "$root/environment.yml"
  else
    create_with_rattler
  fi
}

# The stamp holds the location too, since neither an environment nor a build survives a move.
stamp="$prefix $(cksum <"$root/environment.yml")"
if [[ $(cat "$prefix/.stamp" 2>/dev/null) != "$stamp" ]]; then
  create_environment >&2
  echo "$stamp" >"$prefix/.stamp"
fi

export PATH=$root/build/dev/bin:$prefix/bin:$PATH
export PYTHONPATH=$root/build/dev/python${PYTHONPATH:+:$PYTHONPATH}
export CMAKE_PREFIX_PATH=$prefix CXX=$prefix/bin/g++ CMAKE_CXX_COMPILER_LAUNCHER=ccache
export CCACHE_DIR=${CCACHE_DIR:-$root/.dev/ccache}

# install_requirements FOLDER: those of its requirements.txt, unless they are installed.
install_requirements() {
  local wanted=$root/$1/requirements.txt installed=$prefix/.requirements-${1//\//-}
  cmp --silent "$wanted" "$installed" && return
  echo "dev: installing $1/requirements.txt into .dev/env" >&2
  python -m pip install --quiet --root-user-action=ignore --requirement "$wanted" >&2
  cp "$wanted" "$installed"
}
