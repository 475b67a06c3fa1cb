"""`shardline stop`."""

import importlib
from typing import Annotated, Literal

import typer

from shardline.errors import UserError


def stop(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN_DIR...", help="Run folders, or with --on kubernetes run names.", show_default=False
        ),
    ],
    on: Annotated[
        Literal["slurm", "kubernetes", "docker"] | None,
        typer.Option(help="Needed only for kubernetes.", case_sensitive=False),
    ] = None,
    namespace: Annotated[str | None, typer.Option(metavar="NS", help="The Kubernetes namespace.")] = None,
    wait: Annotated[bool, typer.Option(help="Return only once the run has saved and ended.")] = True,
) -> None:
    """Save the run and keep it stopped, whether it is running or queued.

    No scheduler restarts it. To go on, run `shardline train` or `shardline submit` again.

    \b
    Examples:
      shardline stop runs/smol
      shardline stop runs/smol-*                 every point of a sweep
      shardline stop --on kubernetes --namespace research smol
    """
    if on == "kubernetes":
        for name in runs:
            importlib.import_module("shardline.backends.kubernetes").stop(name, namespace, wait)
        return
    if namespace:
        raise UserError("--namespace applies only to --on kubernetes. Add that, or remove it.")

    from shardline.backends import stopping
    from shardline.run.folder import RunFolder

    folders = [RunFolder.open(path) for path in runs]
    stopped = []
    for folder in folders:
        if stopping.request(folder):
            stopped.append(folder)
            print(f"Asked {folder.path} to save and stop.", flush=True)
        else:
            print(f"Nothing is running or queued in {folder.path}.")
    if wait and [folder for folder in stopped if not stopping.see_out(folder)]:
        raise typer.Exit(1)
