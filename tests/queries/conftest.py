import pytest

from tests.queries.random_graphs import CLUSTER_CASES, GRAPH_CASES, generate_graph_pair

CASES = [(case, "in-process") for case in GRAPH_CASES] + [(case, "cluster") for case in CLUSTER_CASES]


@pytest.fixture(params=CASES, ids=lambda parameter: f"{parameter[0]}-{parameter[1]}")
def graph_pair(request):
    """A random graph and its NetworkX counterpart. Some cases run on the workers."""
    case, backend = request.param
    if backend == "cluster":
        request.getfixturevalue("client")
    return generate_graph_pair(case)
