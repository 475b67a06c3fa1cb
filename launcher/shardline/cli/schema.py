"""`shardline schema`."""

import json


def schema() -> None:
    """Print the run file's JSON Schema, for completion and checks in an editor.

    \b
    Save it, and name it in the run file's first line:
      shardline schema > run.schema.json
      # yaml-language-server: $schema=run.schema.json
    """
    from shardline.config.schema import Run

    print(json.dumps(Run.model_json_schema(), indent=1))
