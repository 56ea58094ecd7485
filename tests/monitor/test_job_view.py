import json

import pytest
from timelines import Job

from dltrace.monitor.nodes.job_view import JobView
from dltrace.store.layout import NODE_FILE, read_node_info


@pytest.mark.parametrize(("rank", "nodes"), [(0, 21), (1, 1)])
def test_in_a_wide_job_the_first_rank_reads_all_nodes_from_its_first_look(tmp_path, rank, nodes):
    job = Job(tmp_path)
    job.trainer(rank=rank, world_size=21)
    for number in range(20):
        (other := job.folder.with_name(f"other{number}")).mkdir()
        (other / NODE_FILE).write_text(json.dumps({"run_id": "run", "trace_id": "1" * 32}))
    view = JobView(read_node_info(job.folder)._replace(folder=str(job.folder), journals=str(job.folder)))
    assert len(view.load().nodes) == nodes
