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
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        command: [demo, test, lint, sanitize]
    steps:
      - uses: actions/checkout@v4
      - run: ./dev ${{ matrix.command }}
