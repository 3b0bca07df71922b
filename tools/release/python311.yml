# Python 3.11 needs a wheel of its own. The compiler and the libraries come from environment.yml.
name: libckpt-release-python311
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - python-build=1
  - nanobind=2.12
  - scikit-build-core=1.1
