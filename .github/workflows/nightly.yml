name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      suite:
        description: The suite for the Slurm cluster
        type: choice
        options: [nightly, release]

permissions:
  contents: read

env:
  RAY_USAGE_STATS_ENABLED: "0"
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 350
    strategy:
      fail-fast: false
      matrix:
        command:
          - nemo-rl suite cpu --only '*.rehearsal' --out results/suite
          - nemo-rl suite cpu --only '*.real' --out results/suite
          - --group bench pytest -m nightly --junitxml results/suite/junit.xml
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Make room for the back ends' environments
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache/CodeQL
      - run: uv run ${{ matrix.command }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: cpu-${{ strategy.job-index }}
          path: &results |
            results/suite/junit.xml
            results/suite/summary.html
            results/suite/*/output.log
            results/suite/**/metrics.jsonl

  python313:
    # The README's two commands, on the other Python that the package supports.
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      UV_PYTHON: "3.13"
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv run examples/run_grpo.py --config examples/configs/quickstart.yaml
      - run: uv run pytest

  gpu:
    # The runner is a login node, and its working folder is on storage that the nodes share.
    if: vars.SLURM_RUNNER != ''
    runs-on: ${{ vars.SLURM_RUNNER }}
    timeout-minutes: 2880
    concurrency: slurm
    env:
      SUITE: ${{ inputs.suite || 'nightly' }}
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      SBATCH_ACCOUNT: ${{ vars.SLURM_ACCOUNT }}
      SBATCH_PARTITION: ${{ vars.SLURM_PARTITION }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv run nemo-rl suite "$SUITE" --slurm ray.sub --jobs 8 --out results/suite
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu
          path: *results
