name: GPU

# Not on pull requests: they would run anyone's code on a self-hosted machine.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      nightly:
        description: Run as the nightly does, with the newest vLLM and the Hub's checkpoints
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  NIGHTLY: ${{ github.event_name == 'schedule' || inputs.nightly == true }}

jobs:
  parity:
    name: Shard ${{ matrix.shard }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # Without a GPU, set-up would take the CPU build and this workflow would pass having tested nothing new.
      - name: Count the GPUs
        run: |
          gpus=$(python3 -c 'import runpy; print(len(runpy.run_path("harness/runtime/devices.py")["gpu_memory"]()))')
          if [ "$gpus" -eq 0 ]; then
            echo "::error::This runner shows no NVIDIA GPU."
            exit 1
          fi
          {
            echo "PYTEST_XDIST_AUTO_NUM_WORKERS=$gpus"
            echo "HF_HUB_CACHE=$RUNNER_TOOL_CACHE/vllm-parity/hub"
            echo "VLLM_PARITY_CACHE=$RUNNER_TOOL_CACHE/vllm-parity/cache"
          } >> "$GITHUB_ENV"

      # Both caches outlive a job on the runner's disk. These steps also hand them to a new runner. The
      # nightly's checkpoints are too large for that, so they stay on the disk alone.
      - name: Keep the Hub's models
        if: env.NIGHTLY != 'true'
        uses: actions/cache@v5
        with:
          path: ${{ env.HF_HUB_CACHE }}
          key: gpu-hub-${{ matrix.shard }}-${{ hashFiles('tests/**/*.py') }}
          restore-keys: gpu-hub-${{ matrix.shard }}-
      # An entry is keyed by all that can change it, so an old set is safe to restore.
      - name: Keep the reference's results
        uses: actions/cache@v5
        with:
          path: ${{ env.VLLM_PARITY_CACHE }}/references
          key: gpu-references-${{ env.NIGHTLY }}-${{ matrix.shard }}-${{ github.run_id }}
          restore-keys: gpu-references-${{ env.NIGHTLY }}-${{ matrix.shard }}-

      - name: Set up
        run: make setup
      - name: Move to the newest vLLM
        if: env.NIGHTLY == 'true'
        run: .venv/bin/uv pip install --python .venv/bin/python --compile-bytecode --upgrade vllm

      - name: Core models
        id: core
        run: >-
          .venv/bin/pytest -m core_model -n auto --parity-shard "$SHARD/${{ strategy.job-total }}"
          --parity-html report.html --junitxml junit.xml
      - name: The families' Hub checkpoints
        if: ${{ !cancelled() && env.NIGHTLY == 'true' && steps.core.outcome != 'skipped' }}
        env:
          HF_HUB_CACHE: ${{ env.HF_HUB_CACHE }}-nightly
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >-
          .venv/bin/pytest -m hub_model -n auto --parity-shard "$SHARD/${{ strategy.job-total }}"
          --parity-html report-hub.html --junitxml junit-hub.xml

      - name: Every architecture, against the known differences
        if: ${{ !cancelled() && env.NIGHTLY == 'true' && steps.core.outcome != 'skipped' }}
        run: >-
          .venv/bin/pytest -m survey -n auto --parity-shard "$SHARD/${{ strategy.job-total }}"
          --parity-known default --parity-html report-survey.html --junitxml junit-survey.xml

      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: parity-report-${{ matrix.shard }}
          path: |
            report*.html
            junit*.xml
