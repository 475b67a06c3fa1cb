"""Runs and setups for the tests of the planner, and the benchmarks' folder on the import path."""

import sys
from pathlib import Path

from shardline.config.schema import Run

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from workloads import LLAMA_1B, LLAMA_8B, SMOL_135M, TEMPLATE, llama  # noqa: E402

__all__ = ["BENCHMARKS", "LLAMA_1B", "LLAMA_8B", "SMOL_135M", "TEMPLATE", "llama", "run_of"]


def run_of(config=None, seq_len=2048, batch=32, model=None, top=None, **train):
    return Run.model_validate(
        {
            "run_dir": "/nonexistent",
            "model": {"config": config} | (model or {}),
            "data": {"train": "/nonexistent.bin", "seq_len": seq_len},
            "train": {"steps": 1, "batch": batch} | train,
        }
        | (top or {})
    )
