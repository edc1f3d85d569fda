name: Extended

# The tests that are too long for CI. The stand-in has the Nightly workflow.
on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  extended:
    name: ${{ matrix.tests }}
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 300
    # Apart, since each builds further environments of several gigabytes.
    strategy:
      fail-fast: false
      matrix:
        tests:
          - tests/models
          - tests/families
          - tests --ignore tests/models --ignore tests/families --ignore tests/engines/test_stand_in.py
    env:
      TESTS: ${{ matrix.tests }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Set up
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
          UV_CACHE_DIR="$RUNNER_TEMP/uv" make setup
      - name: Test
        run: echo "$TESTS" | UV_CACHE_DIR="$RUNNER_TEMP/uv" xargs .venv/bin/pytest -m extended
