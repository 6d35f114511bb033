"""Runs the first example in docs/parallel.md."""

import contextlib
import io
import re

from tests.parallel.ranks import ROOT, on_ranks


@on_ranks(2)
def test_the_example_runs():
    page = (ROOT / "docs" / "parallel.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    # These ranks are on the CPU, and later tests need their group.
    example = example.replace("torch.cuda.is_available()", "False")
    example = example.replace("torch.distributed.destroy_process_group()", "")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(example, {})
    assert "dropped" in printed.getvalue()
