"""`make measure`, on small collections."""

import pytest

from uqnb.errors import InputError, UqnbError
from uqnb.execution.build import build_notebooks
from uqnb.execution.jobs import measure_notebooks
from uqnb.execution.papermill_runner import list_notebooks


def test_measure_notebooks_runs_only_tagged_cells_and_continues_after_failure(
    write_notebook, tiny, boolq, results, tmp_path, capsys
):
    broken = tmp_path / "broken"  # neither a directory nor a Hub name
    source = write_notebook(
        f"model, broken = {str(tiny())!r}, {str(broken)!r}",
        "raise SystemError('Only the tagged cells run.')",
        measurements="""%matplotlib inline
from uqnb import epistemic, protocol
from uqnb.parameters import validate_parameters
validate_parameters(globals())
reports = {name: protocol.metrics(name, 'boolq', 3) for name in (broken, model)}
samples = epistemic.sampling(model, ['Why?'], k=2)""",
    )
    with pytest.raises(InputError, match="matches 'gsm8k'"):
        measure_notebooks([source], only="gsm8k")
    with pytest.raises(UqnbError, match=r"not measured:\n.*Cannot load .*broken"):
        measure_notebooks([source])
    assert "(on disk): 3 rows of metrics on boolq" in capsys.readouterr().out
    assert sorted(path.parts[-3] for path in results.glob("records/*/*/rows.parquet")) == ["metrics", "samples"]


def test_measure_notebooks_executes_untagged_notebook_that_only_selects(write_notebook, tiny, results):
    write_notebook("", measurements="raise SystemError('Another notebook ran.')")
    write_notebook(f"model = {str(tiny())!r}", "import uqnb\nuqnb.ask(model, ['Why?'], k=2)", name="11_mine")
    measure_notebooks(list_notebooks(), only="11")
    assert len(list(results.glob("records/samples/*/rows.parquet"))) == 1 and not (results / "local").exists()


def test_measure_notebooks_stores_record_that_kernel_finds_for_custom_equivalence(write_notebook, tiny, results):
    code = """from uqnb import epistemic
def have_equal_length(first, second):
    return len(first) == len(second)
samples = epistemic.sampling(model, ['Why?'], k=3, equivalence=have_equal_length)"""
    source = write_notebook(f"model = {str(tiny())!r}", "print(len(samples.rows()))", measurements=code)
    measure_notebooks([source])
    (executed,) = build_notebooks([source])
    assert executed.get_record_directories() == list(results.glob("records/samples/*"))
