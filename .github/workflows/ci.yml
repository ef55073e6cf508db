name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.12
            3.15
      - name: Install nvcc
        working-directory: ${{ runner.temp }}
        run: |
          curl -fsSLO https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg --install cuda-keyring_1.1-1_all.deb
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - run: .ci/run
