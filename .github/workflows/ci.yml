name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      # As root, since the tests start a Slurm cluster.
      - name: Lint and test
        run: sudo --preserve-env env "PATH=$PATH" .ci/run

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        flavor: [cpu, cuda, rocm]
    env:
      FLAVOR: ${{ matrix.flavor }}
    steps:
      - uses: actions/checkout@v6
      # The ROCm base unpacks to about 30 GB.
      - name: Make room
        if: matrix.flavor != 'cpu'
        run: sudo rm -rf /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet /usr/share/swift
      - name: Build
        run: docker build --file docker/Dockerfile --build-arg "FLAVOR=$FLAVOR" --tag "shardline:$FLAVOR" .
      - name: Train as an unknown user, with a read-only root
        run: |
          docker run --rm --user 54321:54321 --read-only --tmpfs /tmp:rw,exec,mode=1777 --network none \
            --entrypoint bash "shardline:$FLAVOR" \
            -c 'shardline init && shardline train run.yaml train.steps=30'
