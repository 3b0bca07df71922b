# The oldest PyTorch that the package supports. Python 3.12 is the oldest that loads the extension of ./dev.
name: libckpt-oldest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch 2.5.* cpu_generic*
  - numpy=1.26
  - pytest=9
  - pip
