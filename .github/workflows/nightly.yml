name: Nightly

# The makers' newest vLLM on a machine with no GPU, so that a change in its API shows the next day.
on:
  schedule:
    - cron: "47 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  stand-in:
    name: GPU stand-in, newest vLLM
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # One environment serves both sides, since two would not fit on a hosted runner's disk.
      - name: Install the newest vLLM
        run: |
          python -m venv .venv
          .venv/bin/pip install --require-hashes --no-deps -r requirements/uv.txt
          .venv/bin/uv pip install --python .venv/bin/python --no-cache --compile-bytecode \
            --group dev --editable '.[vllm]'
          .venv/bin/vllm-parity doctor
      - name: The names that we use
        run: |
          .venv/bin/python tests/engines/vllm_names.py | tee names.txt
          grep -qxF 'MISSING: []' names.txt
        env:
          VLLM_NO_USAGE_STATS: "1"
      - name: The stand-in
        if: ${{ !cancelled() }}
        run: STAND_IN_PYTHON="$PWD/.venv/bin/python" .venv/bin/pytest -m extended tests/engines/test_stand_in.py
