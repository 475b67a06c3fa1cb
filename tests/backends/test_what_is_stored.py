from pathlib import Path

import pytest

from shardline.backends.code import with_stored_code
from shardline.backends.docker.section import Docker
from shardline.backends.kubernetes.chart import site_values
from shardline.backends.site import read_site
from shardline.errors import UserError
from support.folders import some_run


def test_a_later_edit_of_a_config_does_not_reach_the_job(tmp_path):
    config = tmp_path / "small.json"
    config.write_text('{"model_type": "llama"}')
    stored = with_stored_code(some_run(run_dir=str(tmp_path / "out"), model={"config": str(config)}))
    config.write_text("{}")
    assert Path(stored.model.config).read_text() == '{"model_type": "llama"}'
    assert with_stored_code(stored) == stored


@pytest.mark.parametrize("read", [site_values, lambda path: read_site(path, "docker", Docker)])
def test_a_secret_under_env_is_refused_and_not_repeated(tmp_path, read):
    (tmp_path / "site.yaml").write_text(
        "docker: {env: {HF_TOKEN: hush}}\nkubernetes: {env: {HF_TOKEN: hush}}"
    )
    with pytest.raises(UserError, match="HF_TOKEN would be stored") as refusal:
        read(tmp_path / "site.yaml")
    assert "hush" not in str(refusal.value)
