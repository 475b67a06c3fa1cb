"""The schedulers. Each is a module with `submit(submission) -> int` that starts the same node command."""

NAMES = ("slurm", "kubernetes", "docker")
