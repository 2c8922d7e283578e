from tests.cli.conftest import cli  # noqa: F401  (most of these tools are tested through their commands)
