from support.slurm import side_by_side  # noqa: F401
