import pytest

import dotime
from tests.support import run_python


def test_each_name_gives_a_model_of_that_name():
    names = dotime.baselines.available()
    assert [dotime.baselines.get(name).name for name in names] == names


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(dotime.NotFoundError, match="unknown baseline 'mean'; did you mean Mean"):
        dotime.baselines.get("mean")


@pytest.mark.slow
def test_getting_a_baseline_loads_no_neural_network():
    code = """
        import sys, dotime.baselines as baselines
        models = [baselines.get(name) for name in baselines.available()]
        print(sorted({"torch", "chronos", "transformers"} & sys.modules.keys()))
    """
    assert run_python(code).strip() == "[]"
