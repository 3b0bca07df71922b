name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command: [demo, lint, test --all, sanitize]
    steps:
      - uses: actions/checkout@v4
      - run: ./dev ${{ matrix.command }}
