#!/bin/sh
# Puts the peers in a folder of their own, which only their processes see. Nothing may pull in another torch,
# so there is no resolving: what they need beyond Shardline's own environment is listed here.
set -eu
python -m pip install --upgrade --no-deps --target "${SHARDLINE_PEERS:-$(dirname "$0")/.packages}" \
    torchtitan==0.3.0 liger-kernel==0.8.5 spmd_types==0.2.3 torchdata torch_checkpointing \
    tyro docstring_parser typeguard 'datasets<4.8' pandas dill multiprocess "$@"
