import gzip
import json

import pytest
import torch.distributed as dist

from credal_megatron.config import Config, RunConfig
from credal_megatron.training import tracing
from tests.runs import Run, uneven_documents


@pytest.mark.gpu_check
def test_each_stage_traces_the_chosen_step_and_no_other(tmp_path):
    run = Run(tmp_path / "run", uneven_documents(tmp_path / "data"), parallel__pipeline=2, train__global_batch_size=2)
    run.train(2, train__steps=3, run__trace_step=2, model__layers=2)
    traces = sorted((run.folder / "traces").iterdir())
    assert [path.name for path in traces] == ["step_2_stage_0.json.gz", "step_2_stage_1.json.gz"]
    for path in traces:
        names = [event.get("name") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]]
        assert names.count("FusedCredal") == 2  # one layer, and the two micro-batches of one step


def test_a_trace_that_cannot_be_written_does_not_end_the_run(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 1)
    monkeypatch.setattr(tracing.log, "warning", lambda *words: warnings.append(words))
    (tmp_path / "traces").touch()
    with tracing.traced(Config(run=RunConfig(dir=str(tmp_path), trace_step=1)), 1):
        pass
    assert len(warnings) == 1
