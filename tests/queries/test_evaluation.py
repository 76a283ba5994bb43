"""`evaluate_partition` and `contract_communities`, against NetworkX, igraph and scikit-learn."""

import igraph
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_mutual_info_score, normalized_mutual_info_score

import distfactor
from distfactor import InputError
from tests.queries.random_graphs import select_side
from tests.support import generate_planted_edges


def group_nodes(labels):
    """Return the set of nodes for each label in the dictionary `labels`."""
    return {label: {node for node in labels if labels[node] == label} for label in set(labels.values())}


def to_undirected(network):
    """Return `network` as `symmetrize_graph` defines it: reciprocal weights are summed."""
    undirected = nx.Graph(network)
    for source, target, weight in network.edges(data="weight"):
        if weight and network.is_directed() and source != target and network.has_edge(target, source):
            undirected.edges[source, target]["weight"] = weight + network.edges[target, source]["weight"]
    return undirected


def compute_map_equation(network, communities):
    """Return q H(Q) + Σ p H(P), from the definition of the index codebook and the module codebooks."""

    def compute_codebook_length(rates):
        return -sum(rate * np.log2(rate / sum(rates)) for rate in rates if rate)

    total = 2 * network.size("weight")
    exit_rates = [nx.cut_size(network, members, weight="weight") / total for members in communities]
    return compute_codebook_length(exit_rates) + sum(
        compute_codebook_length([exit_rate, *(degree / total for _, degree in network.degree(members, "weight"))])
        for members, exit_rate in zip(communities, exit_rates, strict=True)
    )


def compute_best_f1(members, others):
    return max(2 * len(members & other) / (len(members) + len(other)) for other in others)


def split_by_side(labels, network):
    """Return `labels` as the argument of `evaluate_partition`: a dictionary, or a tuple of them if it is bipartite."""
    sides = tuple({node: labels[node] for node in select_side(network, side) if node in labels} for side in (0, 1))
    return sides if sides[1] else sides[0]


def test_scores_and_contraction_match_networkx(graph_pair, rng):
    graph, original = graph_pair
    network = to_undirected(original)
    labels = {node: f"c{rng.geometric(0.4)}" for node in network if rng.random() < 0.9}
    truth = {node: len(labels.get(node, "")) * rng.integers(2) for node in network if rng.random() < 0.9}
    evaluation = distfactor.evaluate_partition(graph, split_by_side(labels, network), split_by_side(truth, network))

    communities = group_nodes(labels)
    partition = [*communities.values(), *({node} for node in network if node not in labels)]
    assert evaluation.unlabelled == len(network) - len(labels)
    assert evaluation.modularity == pytest.approx(nx.community.modularity(network, partition), abs=1e-12)
    assert evaluation.code_length == pytest.approx(compute_map_equation(network, partition), abs=1e-12)
    assert list(evaluation.communities["community"]) == sorted(communities)
    classes = group_nodes(truth)
    for row in evaluation.communities.itertuples():
        members = communities[row.community]
        component_count = nx.number_connected_components(network.subgraph(members))
        assert (row.size, row.components, row.connected) == (len(members), component_count, component_count == 1)
        assert row.volume == pytest.approx(nx.volume(network, members, "weight"))
        if row.volume:
            assert row.conductance == pytest.approx(nx.conductance(network, members, weight="weight"))
        if compared := members & truth.keys():
            assert row.f1 == pytest.approx(compute_best_f1(compared, classes.values()))
            assert row.f1 == pytest.approx(compute_best_f1(compared, [classes[row.best_match]]))
    compared_communities = [members & truth.keys() for members in communities.values() if members & truth.keys()]
    community_f1 = np.mean([compute_best_f1(members, classes.values()) for members in compared_communities])
    class_f1 = np.mean([compute_best_f1(members, compared_communities) for members in classes.values()])
    assert evaluation.f1 == pytest.approx((community_f1 + class_f1) / 2)

    contracted = graph.contract_communities(split_by_side(labels, network)).to_networkx()
    expected = type(original)()
    for source, target, weight in original.subgraph(labels).edges(data="weight", default=1):
        pair = labels[source], labels[target]
        expected.add_edge(*pair, weight=weight + expected.get_edge_data(*pair, {"weight": 0})["weight"])
    assert dict(contracted.nodes(data="size")) == {label: len(members) for label, members in communities.items()}
    assert contracted.number_of_edges() == expected.number_of_edges()
    for source, target, weight in expected.edges(data="weight"):
        assert contracted.edges[source, target]["weight"] == pytest.approx(weight)


@pytest.fixture(scope="module")
def cycle_graph():
    """A cycle of 24 nodes from a matrix, so that labels can be passed as arrays."""
    return distfactor.read_graph(nx.to_numpy_array(nx.cycle_graph(24)))


LABEL_LISTS = st.integers(0, 23).flatmap(lambda limit: st.lists(st.integers(0, limit), min_size=24, max_size=24))


@given(labels=LABEL_LISTS, truth=LABEL_LISTS, unlabelled_count=st.integers(0, 23))
def test_mutual_information_matches_scikit_learn(cycle_graph, labels, truth, unlabelled_count):
    evaluation = distfactor.evaluate_partition(cycle_graph, dict(list(enumerate(labels))[unlabelled_count:]), truth)
    labels = [*range(100, 100 + unlabelled_count), *labels[unlabelled_count:]]
    assert evaluation.nmi == pytest.approx(normalized_mutual_info_score(truth, labels), abs=1e-10)
    assert evaluation.ami == pytest.approx(adjusted_mutual_info_score(truth, labels), abs=1e-10)


def test_code_length_and_modularity_match_igraph():
    network = igraph.Graph.Famous("Zachary")
    clustering = network.community_infomap()
    evaluation = distfactor.evaluate_partition(network, dict(enumerate(clustering.membership)))
    assert evaluation.code_length == pytest.approx(clustering.codelength, abs=1e-9)
    assert evaluation.modularity == pytest.approx(clustering.modularity, abs=1e-12)


def test_all_forms_of_labels_give_equal_scores(tmp_path):
    edges = generate_planted_edges()
    nodes = pd.DataFrame({"node": range(300), "name": [f"n{node}" for node in range(300)], "team": np.arange(300) % 3})
    graph = distfactor.read_graph(edges, nodes=nodes)
    result = distfactor.vsp(graph, 3)
    result.save(tmp_path / "result")
    frame = result.nodes.compute()
    frame[["name", "factor"]].to_csv(tmp_path / "labels.csv", index=False)
    labels = dict(zip(frame["node"], frame["factor"], strict=True))
    expected_modularity = nx.community.modularity(graph.to_networkx(), group_nodes(labels).values())
    expected_ami = adjusted_mutual_info_score(frame["node"] % 3, frame["factor"])
    for data in [
        result,
        tmp_path / "result",
        str(tmp_path / "labels.csv"),
        result.nodes,
        frame.sample(frac=1, random_state=0).rename(columns={"factor": "x"})[["node", "x"]],
        frame.set_index("node")["factor"],
        group_nodes(labels).values(),
    ]:
        evaluation = distfactor.evaluate_partition(graph, data, "team")
        assert (evaluation.modularity, evaluation.ami) == pytest.approx((expected_modularity, expected_ami))


def test_labels_without_ids_follow_the_rows_unless_that_is_ambiguous():
    edges = generate_planted_edges()
    graph = distfactor.read_graph(edges)
    for labels in (np.arange(300) % 3, graph.nodes.compute()["node"] % 3):
        with pytest.raises(InputError, match="may be"):
            distfactor.evaluate_partition(graph, labels)
    graph = distfactor.read_graph(4 * edges)
    truth = {node: node % 3 for node in range(0, 1200, 4)}
    assert distfactor.evaluate_partition(graph, graph.nodes["node"] % 3, truth).nmi == 1


def test_decimal_labels_in_a_text_file_stay_distinct(cycle_graph, write_file):
    labels = write_file("node,section\n0,1.1\n1,1.10\n", "labels.csv")
    assert list(distfactor.evaluate_partition(cycle_graph, labels).communities["community"]) == ["1.1", "1.10"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([{0, 1, 2}, {2, 3}], "Node 2 has several rows"),
        ({"a": 1}, "such as 'a'"),
        (None, "Cannot read NoneType"),
        (np.zeros(5), "has 5 values"),
        (pd.DataFrame({"node": [0], "x": [1], "y": [2]}), "one column of labels"),
        (pd.DataFrame({"node": [0, 1], "x": [None, None]}), "null for every node"),
        (pd.DataFrame({"node": [0, None], "x": [1, 2]}), "null ids"),
    ],
)
def test_invalid_labels_are_rejected(cycle_graph, labels, message):
    with pytest.raises(InputError, match=message):
        distfactor.evaluate_partition(cycle_graph, labels)


@pytest.mark.parametrize("thread_count", [1, 4])
def test_component_counts_do_not_depend_on_the_thread_count(thread_count):
    network = nx.gnm_random_graph(200, 300, seed=0)
    labels = {node: node % 3 for node in network}
    with distfactor.configure(threads=thread_count, bucket_rows=20):
        graph = distfactor.read_graph(network)
        assert graph.components.count == nx.number_connected_components(network)
        evaluation = distfactor.evaluate_partition(graph, labels)
    expected = [nx.number_connected_components(network.subgraph(range(label, 200, 3))) for label in range(3)]
    assert evaluation.communities["components"].tolist() == expected
