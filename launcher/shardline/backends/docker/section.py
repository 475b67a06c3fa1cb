"""The `docker` section of a site file."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from shardline.backends.secrets import without_secrets
from shardline.config.resources import Memory
from shardline.config.values import Section, Texts, listed

MOUNT = re.compile(r"(?P<source>/[^:]*)(:(?P<target>/[^:]*))?(:(?P<mode>ro|rw))?")


def _like(pattern: str | re.Pattern[str], expected: str) -> AfterValidator:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return str(text)

    return AfterValidator(checked)


Variable = Annotated[str, _like(r"[A-Za-z_]\w*", "the name of an environment variable, without its value")]
Mount = Annotated[str, _like(MOUNT, "/host/path or /host/path:/container/path, with :ro for read-only")]


class Docker(Section):
    runtime: Literal["docker", "podman"] = "docker"
    """The client to run, and whose flags to use."""
    image: Annotated[str, _like(r"[^-\s]\S*", "a name such as shardline:0.1.0-cuda")] | None = None
    """The default is `shardline:<version>-cuda`, `-rocm` or `-cpu`, by the GPUs."""
    gpus: Literal["nvidia", "amd", "none"] | None = None
    """Whose GPUs to hand in. The default is those that this machine has."""
    shm: Memory = Field("16G", validate_default=True)
    """The limit of /dev/shm."""
    mounts: Annotated[list[Mount], BeforeValidator(listed)] = []
    """Host paths beyond those that the run file names, as `SOURCE[:TARGET][:ro]`."""
    env: Annotated[dict[Variable, str], AfterValidator(without_secrets)] = {}
    """Environment variables, taken literally."""
    secrets: Annotated[list[Variable], BeforeValidator(listed)] = []
    """Variables to pass on from your shell. Only their names are in the command."""
    args: Texts = []
    """Further arguments for `docker run`, which come after ours."""
