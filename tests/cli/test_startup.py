"""What is imported, and when."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "script",
    [
        "import gymnasium, rejoinder",
        "import rejoinder; assert 'gymnasium' not in sys.modules; import gymnasium",
        "import rejoinder, importlib.util; importlib.util.find_spec('gymnasium'); import gymnasium.spaces",
        "import gymnasium; gymnasium.envs.registration._find_spec('rejoinder:rejoinder/Token-v0')",
    ],
)
def test_the_environments_are_registered_whatever_the_order_of_imports(script):
    check = "print([gymnasium.spec(f'rejoinder/{env}-v0').kwargs['env'] for env in ('Token', 'Dialogue')])"
    printed = subprocess.check_output([sys.executable, "-c", f"import sys; {script}; {check}"], text=True)
    assert printed == "['token', 'dialogue']\n"
