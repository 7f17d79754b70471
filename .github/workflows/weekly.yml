# The project pins what it is tested with. These runs show when a newer release of any of those breaks it.
name: Sweeps against the newest releases

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sweep:
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, environment: .venv, newest: torch transformers peft diffusers compressed-tensors }
          - { target: test-zoo, environment: .venv, newest: torch transformers peft }
          - { target: test-vllm, environment: .venv-vllm, newest: --no-deps vllm }
          - { target: test-vllm-zoo, environment: .venv-vllm, newest: --no-deps vllm }
          - { target: test-sglang, environment: .venv-sglang, newest: --no-deps sglang }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.environment }}/.installed
      - run: ${{ matrix.environment }}/bin/pip install --upgrade ${{ matrix.newest }}
      - run: make ${{ matrix.target }}

  llama:
    name: test-llama
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: conda create --yes --prefix "$RUNNER_TEMP/llama" --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
      - run: PATH="$PATH:$RUNNER_TEMP/llama/bin" make test-llama
