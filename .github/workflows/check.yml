name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        constraints: [constraints.txt, constraints-oldest.txt]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: scripts/check
        env:
          CONSTRAINTS: ${{ matrix.constraints }}
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
