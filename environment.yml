# Everything that ./dev needs. The compiler comes from here too: this LibTorch does not link with g++ 12.
name: libckpt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=15
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - libtorch 2.14.* cpu*
  - zstd=1.5.7
  - zlib=1.3
  - xxhash=0.8.3
  - libboost-devel=1.91
  - cli11=2.7
  - nlohmann_json=3.12
  - tomlplusplus=3.3
  - fmt=12
  - catch2=3.16
  - cuda-nvml-dev=13.2
  - clang-tools=22.1
  - clangxx=22.1
  - compiler-rt=22.1
  - ruff=0.16
  - mypy=1.20
  - python=3.13
  - pytorch 2.14.* cpu*
  - numpy=2
  - nanobind=2.12
  - scikit-build-core=1.1
  - pytest=9
  - pip
  # The mirror reaches buckets through rclone, and its tests start MinIO.
  - rclone=1.73
  - minio-server
  # For the tests' independent reader of the format.
  - python-xxhash=3
  - zstandard=0.25
