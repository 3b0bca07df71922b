# Sourced by ./dev: creates the environment of environment.yml under .dev/ and puts it in reach.

prefix=$root/.dev/env
source "$root/tools/conda.sh"

# What was built with an earlier environment can't be used with a new one.
ensure_environment "$root/environment.yml" "$prefix" rm -rf "$root"/build/{dev,asan,tsan,fuzz}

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
