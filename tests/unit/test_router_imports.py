"""The router starts in a process of its own, which the in-process graph cannot show."""

import subprocess
import sys

CODE = """
import sys
import graphs.rollout
from deployments.router.deployment import _import_tokenizers
_import_tokenizers(with_own_code=False)
print("torch" in sys.modules)
"""


def test_the_router_imports_its_tokenizers_without_torch():
    assert subprocess.check_output([sys.executable, "-c", CODE], text=True).strip() == "False"
