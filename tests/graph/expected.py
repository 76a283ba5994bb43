"""Builders of edge tables, and a dictionary-based reference for the matrix that a list of rows defines."""

import pyarrow as pa
import pyarrow.parquet as pq


def build_expected_entries(rows, kind="undirected", repeats=None):
    """Return `{(source, target): weight}` for `rows` of two ids, or of two ids and a weight."""
    weights_by_pair = {}
    for source, target, *weight in rows:
        for pair in {(source, target), (target, source)} if kind == "undirected" else [(source, target)]:
            weights_by_pair.setdefault(pair, []).append(float(weight[0]) if weight else 1.0)
    merge_weights = {"sum": sum, "max": max}[repeats or ("sum" if len(rows[0]) == 3 else "max")]
    return {pair: merge_weights(weights) for pair, weights in weights_by_pair.items() if merge_weights(weights)}


def build_table(rows, *types, names=("src", "dst", "weight")):
    """Return `rows` as an Arrow table. The first columns have `types`, and the types of the others are inferred."""
    columns = list(zip(*rows, strict=True)) if rows else [()] * len(types)
    types = [*types, None, None, None]
    return pa.table(
        {name: pa.array(values, data_type) for name, values, data_type in zip(names, columns, types, strict=False)}
    )


def write_parts(directory, *tables):
    """Write each of `tables` as a Parquet file in `directory`, and return the directory."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, table in enumerate(tables):
        pq.write_table(table, directory / f"part-{index}.parquet")
    return directory


def read_ids(graph_axis):
    """Return the node ids of `graph_axis`, in row order."""
    return graph_axis.ids.read_rows(0, graph_axis.axis.size)["node"].to_pylist()


def read_names(graph_axis):
    """Return `{id: name}` for the nodes of `graph_axis`."""
    rows = graph_axis.ids.read_rows(0, graph_axis.axis.size)
    return dict(zip(rows["node"].to_pylist(), rows["name"].to_pylist(), strict=True))
