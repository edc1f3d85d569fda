name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian, because .ci/run installs its chromium.
    container: python:3.11-bookworm
    timeout-minutes: 60
    env:
      HF_HUB_CACHE: /tmp/hub
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Keep the Hub's models
        uses: actions/cache@v5
        with:
          path: ${{ env.HF_HUB_CACHE }}
          key: cpu-hub-${{ hashFiles('tests/**/*.py') }}
          restore-keys: cpu-hub-
      # With its cache on the workspace's file system, uv links the 7 GB of packages and does not copy them.
      - name: Set up, lint and test
        run: UV_CACHE_DIR="$RUNNER_TEMP/uv" .ci/run
