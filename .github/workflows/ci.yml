name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/examples
      - run: .ci/run

  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: pip install -r requirements-oldest.txt
      # Without the tests that need the development dependencies, or a newer torch.
      - run: >-
          pytest -n 2 -W error --import-mode=importlib --ignore tests/run --ignore tests/contract
          --ignore tests/locating --ignore tests/test_docs.py --ignore tests/compare/test_other_leaves.py
          --ignore tests/plugin/test_other_suites.py --ignore tests/plugin/test_op_suite.py --ignore tests/ranks
