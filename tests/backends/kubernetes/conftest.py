import pytest

from support.kube_cluster import Namespace, control_plane
from support.kubelet import Kubelet


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)


@pytest.fixture
def kubelet(namespace, tmp_path):
    kubelet = Kubelet(namespace, tmp_path / "node")
    yield kubelet
    kubelet.close()
