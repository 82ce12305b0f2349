name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Root runs the container engine. The public data sets are not in the repository, so their tests are skipped.
      - run: sudo env PATH="$PATH" RERANK_TEST_DATA= .ci/run
