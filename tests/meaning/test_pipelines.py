"""Generated pipelines mean the same with us as without. benchmarks/pipelines.py tries many more."""

import pytest

from tests.harness.pipelines.launch import compare


@pytest.mark.parametrize(
    ("framework", "count", "ranks"),
    [("torch", 12, 2), ("tf_data", 6, 1), ("mindspore", 8, 1), ("lightning", 6, 1)],
)
@pytest.mark.long
def test_they_keep_their_meaning_and_resume(framework, count, ranks):
    results = compare(framework, 0, count, ranks)
    assert len(results) == count and [each for each in results if each["faults"]] == []
