import pytest
from workspaces import Workspace, layered_environment, site_packages

# Python runs this line of a .pth file in every process of the environment, and None makes an import fail.
FORBID_TENSORFLOW = "import os, sys; os.getenv('FORBID_TENSORFLOW') and sys.modules.update(tensorflow=None)\n"


@pytest.fixture(scope="session")
def shared_workspace(tmp_path_factory):
    """One workspace and Bazel server for all test files. Each takes it with `reset()`, and writes its own files.

    An action that has the variable FORBID_TENSORFLOW cannot import TensorFlow. Make another `Workspace` only to test
    what a new one does, such as fetching a repository or filling a cache.
    """
    environment = tmp_path_factory.mktemp("environment")
    interpreter = layered_environment(environment)
    (site_packages(environment) / "forbid.pth").write_text(FORBID_TENSORFLOW)
    with Workspace(tmp_path_factory.mktemp("workspace"), interpreter=interpreter) as workspace:
        yield workspace
