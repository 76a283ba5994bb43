"""Writers of a NetworkX graph in each format, from its usual library where there is one."""

import igraph
import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import scipy.io
import scipy.sparse


def to_igraph(network):
    graph = igraph.Graph.from_networkx(network, vertex_attr_hashable="name")
    graph.vs["name"] = list(map(str, network))
    return graph


def write_lines(path, rows, separator=" "):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))


def write_metis(network, path):
    is_weighted = nx.is_weighted(network)
    rows = [
        [field for other, data in network[node].items() for field in (other + 1, data.get("weight"))[: 1 + is_weighted]]
        for node in network
    ]
    write_lines(path, [[len(network), network.size(), *["001"] * is_weighted], *rows])


def write_dimacs(network, path):
    problem, letter = ("sp", "a") if network.is_directed() else ("edge", "e")
    rows = [[letter, source + 1, target + 1, *data.values()] for source, target, data in network.edges.data()]
    write_lines(path, [["c", "random"], ["p", problem, len(network), network.size()], *rows])


def write_counted_edges(network, path):
    write_lines(
        path, [[len(network), network.size()], *([u, v, *data.values()] for u, v, data in network.edges.data())]
    )


def create_list_writer(node_separator, neighbor_separator, brackets=("", "")):
    """Return a function that writes a line for each node, with all of its neighbours."""

    def write_lists(network, path):
        lists = (neighbor_separator.join(map(str, network[node])).join(brackets) for node in network)
        write_lines(path, zip(network, lists, strict=True), node_separator)

    return write_lists


def write_ipc_stream(network, path):
    table = pa.table(nx.to_pandas_edgelist(network))
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=4)


def write_sparse(save):
    """Return a function that writes the adjacency matrix with `save`, which must not append a suffix."""

    def write_matrix(network, path):
        with path.open("wb") as stream:
            save(stream, nx.to_scipy_sparse_array(network))

    return write_matrix


# For each writer: its usual suffix, its function, and what its format lacks or changes.
WRITERS = {
    "nx adjlist": (".adjlist", nx.write_adjlist, "weights direction"),
    "nx gml": (".gml", nx.write_gml, ""),
    "nx graphml": (".graphml", nx.write_graphml, ""),
    "nx gexf": (".gexf", nx.write_gexf, ""),
    "nx pajek": (".net", nx.write_pajek, ""),
    "nx edgelist": (".edgelist", nx.write_weighted_edgelist, "direction isolates"),
    "igraph gml": (".gml", lambda network, path: to_igraph(network).write_gml(str(path)), ""),
    "igraph graphml": (".graphml", lambda network, path: to_igraph(network).write_graphml(str(path)), ""),
    "igraph pajek": (".net", lambda network, path: to_igraph(network).write_pajek(str(path)), ""),
    "igraph lgl": (
        ".lgl",
        lambda network, path: to_igraph(network).write_lgl(
            str(path), "name", "weight" if nx.is_weighted(network) else None
        ),
        "direction",
    ),
    "igraph adjacency": (
        ".adj",
        lambda network, path: to_igraph(network).write_adjacency(str(path)),
        "weights strings",
    ),
    "metis": (".graph", write_metis, "directed strings from-1"),
    "dimacs": (".gr", write_dimacs, "strings from-1"),
    "count line": (".in", write_counted_edges, "direction isolates"),
    "lists with spaces": (".adjlist", create_list_writer(" ", " "), "weights direction"),
    "lists with commas": (".adjlist", create_list_writer(",", ","), "weights direction"),
    "lists after a tab": (".adjlist", create_list_writer("\t", ","), "weights direction"),
    "lists after a colon": (".adjlist", create_list_writer(": ", " "), "weights direction"),
    "lists in brackets": (".adjlist", create_list_writer("\t", ", ", "[]"), "weights direction"),
    "numpy matrix": (".dat", lambda network, path: np.savetxt(path, nx.to_numpy_array(network)), "strings"),
    "pandas matrix": (".csv", lambda network, path: nx.to_pandas_adjacency(network).to_csv(path), ""),
    "pandas matrix, no index": (
        ".csv",
        lambda network, path: nx.to_pandas_adjacency(network).to_csv(path, index=False),
        "",
    ),
    "mtx": (".mtx", write_sparse(scipy.io.mmwrite), "strings"),
    "npz": (".npz", write_sparse(scipy.sparse.save_npz), "strings"),
    "feather": (
        ".feather",
        lambda network, path: nx.to_pandas_edgelist(network).to_feather(path),
        "direction isolates",
    ),
    "ipc stream": (".arrows", write_ipc_stream, "direction isolates"),
    "orc": (".orc", lambda network, path: nx.to_pandas_edgelist(network).to_orc(path), "direction isolates"),
    "jsonl": (
        ".jsonl",
        lambda network, path: nx.to_pandas_edgelist(network).to_json(path, orient="records", lines=True),
        "direction isolates",
    ),
}
