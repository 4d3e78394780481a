import json

import pytest

from tests.nodes.builders import ago


@pytest.fixture
def plan(run, save):
    """What `scale-nodes -f` prints for some objects."""

    def make(*objects, flags=()):
        result = run("scale-nodes", "-f", save(objects), "--now", ago(0), "-o", "json", *flags)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return make
