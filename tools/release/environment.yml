# What builds the wheels and the archive of a release. The sysroot sets the oldest glibc that they run with.
# The compiler is an old one, so that users of any newer one can link against the archive. Later builds of
# Boost may need a newer C++ library than manylinux_2_28 allows. Python 3.12 is the first with the stable ABI
# that nanobind needs, so its wheel serves all later ones.
name: libckpt-release
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=12
  - sysroot_linux-64=2.28
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - zstd=1.5.7
  - zlib=1.3
  - xxhash=0.8.3
  - libboost-devel=1.85
  - cli11=2.7
  - nlohmann_json=3.12
  - tomlplusplus=3.3
  - fmt=12
  - python=3.12
  - python-build=1
  - nanobind=2.12
  - scikit-build-core=1.1
  - auditwheel=6
  - patchelf
