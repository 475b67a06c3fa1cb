"""The `docker run` line for a run."""

import csv
import glob
import hashlib
import io
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from shardline import __version__
from shardline.backends.docker.section import MOUNT, Docker
from shardline.backends.docker.view import View
from shardline.backends.submission import Submission
from shardline.config.schema import Run
from shardline.errors import UserError

FLAVORS = {"nvidia": "cuda", "amd": "rocm", "none": "cpu"}
PASSED_ON = re.compile(
    r"HF_(TOKEN|ENDPOINT|HUB_OFFLINE)|WANDB_(API_KEY|MODE)|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|NCCL_DEBUG"
)


@dataclass(frozen=True)
class Command:
    options: list[str]
    """From the client's name to the last option."""
    image: str
    node_command: list[str]
    """The arguments of `shardline` inside."""
    container: str
    flavor: str
    folders: list[Path]
    """Those that the run writes to. The engine mounts only what exists."""


def build(submission: Submission, run: Run, site: Docker) -> Command:
    view, vendor = View(), _vendor(run, site)
    run_file = view.entry(os.path.abspath(submission.run_file))
    overrides = [*submission.overrides, *view.overrides(run)]
    if run.resources.nodes > 1:
        overrides.append("resources.nodes=1")
    digest = hashlib.sha256(os.fsencode(run.run_dir)).hexdigest()[:6]
    purpose = "shell" if submission.shell else submission.command
    container = f"shardline-{purpose}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', run.name)[:40]}-{digest}"
    options = [
        *(site.runtime, "run", "--rm", "--init", f"--name={container}"),
        *_user(site),
        *_gpus(vendor, site),
        f"--shm-size={site.shm}m",
        f"--stop-timeout={math.ceil(run.checkpoint.grace) + 15}",
        "--read-only",
        # Compiled kernels are loaded from here.
        "--tmpfs=/tmp:rw,exec,mode=1777",
        *(f"--env={variable}" for variable in _variables(run, site, view)),
        *(_mount(*mount) for mount in _mounts(view, site)),
    ]
    if port := run.log.prometheus.port:
        address = {"localhost": "127.0.0.1"}.get(run.log.prometheus.address, run.log.prometheus.address)
        options.append(f"--publish={f'[{address}]' if ':' in address else address}:{port}:{port}")
        overrides.append("log.prometheus.address=0.0.0.0")
    if submission.shell:
        options += ["--interactive", "--entrypoint=bash"]
    if sys.stdin.isatty() and sys.stdout.isatty():
        options += ["--tty"] if submission.shell else ["--interactive", "--tty"]
    return Command(
        options=[*options, *site.args],
        image=site.image or f"shardline:{__version__}-{FLAVORS[vendor]}",
        node_command=[submission.command, str(run_file), *overrides],
        container=container,
        flavor=FLAVORS[vendor],
        folders=sorted(view.sources[target] for target in view.writable),
    )


def _vendor(run: Run, site: Docker) -> str:
    if run.resources.gpu == "none":
        return "none"
    if site.gpus:
        return site.gpus
    # An AMD processor's own graphics brings /dev/kfd along, also beside NVIDIA's cards.
    for vendor, device in (("nvidia", "/dev/nvidiactl"), ("nvidia", "/dev/dxg"), ("amd", "/dev/kfd")):
        if os.path.exists(device):
            return vendor
    return "none"


def _user(site: Docker) -> list[str]:
    if site.runtime == "podman":
        return [
            "--userns=keep-id",
            f"--user={os.getuid()}:{os.getgid()}",
            "--group-add=keep-groups",
            "--security-opt=label=disable",
        ]
    groups = sorted(set(os.getgroups()) - {os.getgid()})
    return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in groups)]


def _gpus(vendor: str, site: Docker) -> list[str]:
    if vendor == "nvidia":
        return ["--device=nvidia.com/gpu=all" if site.runtime == "podman" else "--gpus=all"]
    if vendor == "none":
        return []
    # By number, since the image's `render` group is not the host's.
    owners = {os.stat(device).st_gid for device in glob.glob("/dev/kfd") + glob.glob("/dev/dri/renderD*")}
    groups = [] if site.runtime == "podman" else sorted(owners - {0, *os.getgroups()})
    return ["--device=/dev/kfd", "--device=/dev/dri", *(f"--group-add={group}" for group in groups)]


def _variables(run: Run, site: Docker, view: View) -> list[str]:
    """A name alone makes the client take the value from its own environment."""
    values = {}
    names = (run.model.pretrained, run.model.config, run.tokenizer)
    if any(isinstance(name, str) and name != "bytes" and not os.path.isabs(name) for name in names):
        from huggingface_hub import constants

        values = {
            name: str(view.folder(getattr(constants, name), True)) for name in ("HF_HOME", "HF_HUB_CACHE")
        }
    if unset := [name for name in site.secrets if name not in os.environ]:
        raise UserError(f"docker.secrets names {unset[0]}, which is not set. Export it in your shell.")
    passed = sorted({*filter(PASSED_ON.fullmatch, os.environ), *site.secrets} - site.env.keys())
    return [*(f"{name}={value}" for name, value in (values | site.env).items()), *passed]


def _mounts(view: View, site: Docker) -> list[tuple[Path, Path, bool]]:
    mounts = {mount[1]: mount for mount in view.mounts()}
    for found in filter(None, map(MOUNT.fullmatch, site.mounts)):
        source, target = Path(found["source"]), Path(found["target"] or found["source"])
        if not source.exists():
            raise UserError(f"docker.mounts names {source}, which does not exist. Correct it.")
        mounts[target] = source, target, found["mode"] != "ro"
    return list(mounts.values())


def _mount(source: Path, target: Path, writable: bool) -> str:
    """The client reads this as a line of CSV."""
    fields, line = ["type=bind", f"source={source}", f"target={target}"], io.StringIO()
    csv.writer(line).writerow(fields if writable else [*fields, "readonly"])
    return f"--mount={line.getvalue()[:-2]}"
