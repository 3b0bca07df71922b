# A user's Python with PyTorch, under the virtual environments of tests/wheel/test_pip.py. These are the
# packages of the root's environment.yml, so conda has them in its cache and downloads nothing.
name: libckpt-user
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch 2.14.* cpu*
  - numpy=2
