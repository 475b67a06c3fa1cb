"""Keeps secrets out of a site's `env`, which ends up in scripts, manifests and command lines."""

import re

SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")


def without_secrets(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if SECRET.search(name.upper()):
            raise ValueError(f"{name} would be stored; pass it by name, under secrets")
    return env
