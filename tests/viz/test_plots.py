"""The data that each plot draws, and the row sampling and node selection that produce the data."""

import io

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from matplotlib.collections import QuadMesh
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import zscore

import distfactor
from distfactor import plot
from distfactor.tables.partitioned_table import PartitionedTable
from distfactor.viz import style
from distfactor.viz.sampling import sample_rows
from distfactor.viz.walk_queries import find_nearest_nodes
from tests.support import generate_planted_edges, to_symmetric_matrix


def read_histogram(figure):
    """Return the entry count of each cell of the adjacency plot `figure`, and its row and column boundaries."""
    (mesh,) = figure.axes[0].findobj(QuadMesh)
    row_boundaries = mesh.get_coordinates()[:, 0, 1]
    column_boundaries = mesh.get_coordinates()[0, :, 0]
    return (
        mesh.get_array().filled(0) * np.outer(np.diff(row_boundaries), np.diff(column_boundaries)),
        row_boundaries,
        column_boundaries,
    )


def build_membership_matrix(nodes, rank):
    """Return the one-hot encoding of the `factor` column of the Dask DataFrame `nodes`."""
    return np.eye(rank)[nodes["factor"].compute().to_numpy(int) - 1]


def find_first_bins(boundaries, membership):
    """Return the index of the first bin of each factor, given the bin `boundaries` and the `membership` matrix."""
    return boundaries.searchsorted(np.cumsum([0, *membership.sum(axis=0)[:-1]]))


@pytest.mark.parametrize("shape", [(300, 300), (300, 120)], ids=["undirected", "bipartite"])
def test_adjacency_plot_counts_edges_between_factors(execution_backend, shape):
    adjacency_matrix = scipy.sparse.csr_array(to_symmetric_matrix(generate_planted_edges()))[:, : shape[1]]
    graph = distfactor.read_graph(adjacency_matrix)
    result = distfactor.vsp(graph, 3)
    row_membership = build_membership_matrix(result.nodes, 3)
    column_membership = build_membership_matrix(result.targets, 3)
    counts, row_boundaries, column_boundaries = read_histogram(plot.adjacency(result, graph, bins=20))
    row_sums = np.add.reduceat(counts, find_first_bins(row_boundaries, row_membership))
    actual = np.add.reduceat(row_sums, find_first_bins(column_boundaries, column_membership), axis=1)
    assert_allclose(actual, row_membership.T @ adjacency_matrix @ column_membership)
    assert len(counts) <= 24


def test_adjacency_plot_matches_by_id_and_orders_unknown_nodes_last():
    edges = generate_planted_edges()
    result = distfactor.hvsp(edges[(edges < 270).all(axis=1)])
    figure = plot.adjacency(result, edges)
    counts, row_boundaries, _ = read_histogram(figure)
    assert counts.sum() == pytest.approx(to_symmetric_matrix(edges).nnz)
    assert row_boundaries[-1] - row_boundaries[-2] == 30
    assert figure.axes[0].get_yticklabels()[-1].get_text() == "none"
    with pytest.raises(distfactor.InputError, match="no edges among"):
        plot.adjacency(result, edges + 1000)


@pytest.mark.parametrize("name", ["adjacency", "mixing", "pairs", "scree"])
def test_render_svg_matches_savefig(name):
    edges = generate_planted_edges()
    result = distfactor.vsp(edges, 3)
    arguments = (result, edges) if name == "adjacency" else (result,)
    actual_figure = getattr(plot, name)(*arguments)
    expected_figure = getattr(plot, name)(*arguments)
    stream = io.BytesIO()
    empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with style._apply_style():
        expected_figure.savefig(stream, format="svg", dpi=130, metadata=empty_metadata)
    assert style.render_svg(actual_figure) == stream.getvalue()


def test_sample_rows_follows_weights_across_partitions():
    values = np.tile([0.0, 1.0, 9.0], 20_000)
    table = PartitionedTable(PartitionedTable.from_arrow(pa.table({"x": values})).read, (100, 0, 59_900))
    sample = sample_rows(table, ["x"], 1000, lambda columns: columns[0])
    assert len(sample) == 1000
    assert 0 not in sample
    assert (sample == 9).mean() == pytest.approx(0.9, abs=0.03)


def test_spectral_plots_match_result_values(graph):
    result = distfactor.vsp(graph, 4)
    assert_array_equal(plot.scree(result).axes[0].lines[0].get_ydata(), result.singular_values)
    assert_allclose(plot.mixing(result).axes[0].images[0].get_array(), result.B / result.B.max())
    u = result.u.compute()
    assert_allclose(plot.localization(result).axes[0].lines[1].get_ydata(), 1 / (u**4).sum(axis=0))
    panels = plot.pairs(result, [2, 3]).axes
    for axes, expected, atol in zip(panels, (u, result.Z.compute()), (1e-9, 1e-6), strict=True):
        actual = np.vstack([line.get_xydata() for line in axes.lines])  # rescaled to the unit cell
        assert_allclose(zscore(np.sort(actual, axis=0)), zscore(np.sort(expected[:, 1:3], axis=0)), atol=atol)
    assert len(plot.localization(distfactor.localization_sweep(graph, 2, taus=[1, 10])).axes[0].lines) == 2


def test_dendrogram_shows_name_and_size_of_each_community(graph):
    result = distfactor.hvsp(graph)
    tree_axes, size_axes = plot.dendrogram(result, communities=3, top=1).axes
    communities = result.tree.cut(communities=3)
    assert [bar.get_width() for bar in size_axes.patches] == [community.size for community in communities]
    label_prefixes = [label.get_text()[:3] for label in tree_axes.get_yticklabels()]
    assert label_prefixes == [community.top[0]["name"][:3] for community in communities]


def test_sweep_plot_marks_selected_size(graph):
    result = distfactor.local_community(graph, queries={"_a": [4, 8, 12], "b": [5, 9, 13]})
    axes = plot.sweep(result, ["_a"]).axes[0]
    record = result.summary["queries"][0]
    assert axes.lines[1].get_xydata().tolist() == [[record["size"], record["conductance"]]]
    assert axes.get_legend().texts[0].get_text() == f"_a: {record['size']} nodes"


def test_loadings_plot_draws_on_given_subfigure(rng):
    from matplotlib.figure import Figure

    result = distfactor.sparse_pca(rng.normal(size=(60, 9)), 1, nonzeros=3)
    subfigure = Figure().subfigures(1, 2)[1]
    assert plot.loadings(result, figure=subfigure) is subfigure
    assert [bar.get_width() for bar in subfigure.axes[0].patches] == result.table["loading"].tolist()


@pytest.mark.parametrize("name", plot.__all__)
def test_plot_rejects_unsupported_result_type(name):
    arguments = ("out/", None) if name == "adjacency" else ("out/",)
    with pytest.raises(distfactor.InputError, match=f"plot.{name} draws a result of"):
        getattr(plot, name)(*arguments)


@pytest.mark.parametrize("options", [{}, {"discount": 0.5}], ids=str)
def test_find_nearest_nodes_excludes_seeds_and_unreachable_nodes(options):
    disconnected_paths = np.diag([1.0, 1, 0, 1], 1) + np.diag([1.0, 1, 0, 1], -1)
    result = distfactor.hitting_times(disconnected_paths, [0], **options)
    assert find_nearest_nodes(result, result.tables["nodes"], 9)[0]["node"].tolist() == [1, 2]
