"""Rejection of a directory or glob that holds a table of nodes, or a whole graph, beside the edges."""

import re
from collections.abc import Sequence
from itertools import takewhile

from ...errors import InputError
from ..column_names import split_words
from ..files.file_listing import InputFile
from ..formats.adjacency_list import list_data_lines
from ..text.dialect import TextOptions
from ..text.streams import read_sample

# The words by which GraphFrames, Gephi, SNAP, KONECT, Graphalytics, TUDataset and OGB name files other than edges.
_NODE_FILE_WORDS = {
    *("node", "nodes", "nodelist", "vertex", "vertices", "verts", "label", "labels", "names", "attributes", "attrs"),
    *("feat", "feats", "features", "featnames", "content", "target", "ent", "meta", "metadata", "indicator"),
    *("community", "communities", "cmty", "clusters", "circles", "membership", "truth", "categories", "barcodes"),
}
_NODE_FILE_PATTERN = re.compile("|".join([r"\.v\b", *_NODE_FILE_WORDS]))  # a quick test for a long listing
_EDGE_FILE_WORDS = {"edge", "edges", "edgelist", "links", "relationships"}
_MAX_COMPARED_FILES = 8
_MIN_NODE_ROWS = 5


def check_no_node_files(label: str, files: Sequence[InputFile]) -> None:
    """Raise `InputError` if some of `files`, but not all, are named like tables of nodes."""
    if len(files) < 2:
        return
    root = _get_root(files)
    paths = [file.location.path.removeprefix(root) for file in files]
    if not _NODE_FILE_PATTERN.search("\n".join(paths).lower()):
        return
    # Words that every path has, such as the name of the data set, and Hive partitions, are not evidence.
    word_sets = [{*split_words(re.sub(r"[^/]*=[^/]*/", "", path))} for path in paths]
    common_words = set.intersection(*word_sets)
    is_node_file = [
        bool((words - common_words) & _NODE_FILE_WORDS and not words & (_EDGE_FILE_WORDS - common_words))
        or bool(re.search(r"\.v(\.\w+)?$", path))
        for path, words in zip(paths, word_sets, strict=True)
    ]
    if any(is_node_file) and not all(is_node_file):
        edge_indices = [index for index, is_node in enumerate(is_node_file) if not is_node]
        edge_index = max(edge_indices, key=lambda index: (bool(word_sets[index] & _EDGE_FILE_WORDS), files[index].size))
        raise _build_node_file_error(label, files[is_node_file.index(True)], files[edge_index], root)


def check_no_node_content(label: str, files: Sequence[InputFile], options: TextOptions) -> None:
    """Raise `InputError` if one of a few text `files` has a row for each id in another, as a table of nodes does.

    Parts of one table, whose names differ only in their numbers, are not compared.
    """
    name_patterns = {re.sub(r"[0-9a-f]*\d[0-9a-f]*", "0", file.location.name) for file in files}
    if len(name_patterns) < 2 or len(files) > _MAX_COMPARED_FILES:
        return
    samples = [read_sample(file, options).text for file in files]
    tables = [[re.split(r"[\s,;|]+", line.strip()) for _, line in list_data_lines(text, options)] for text in samples]
    for node_file, node_rows in zip(files, tables, strict=True):
        node_ids = {row[0] for row in node_rows}
        if len(node_ids) < max(len(node_rows), _MIN_NODE_ROWS):
            continue
        for edge_file, edge_rows in zip(files, tables, strict=True):
            edge_ids = {field for row in edge_rows[1:] for field in row[:2]}  # the first row may be a header
            if edge_file is not node_file and 2 * len(edge_ids) > len(node_ids) and edge_ids <= node_ids:
                raise _build_node_file_error(label, node_file, edge_file, _get_root(files))


def _get_root(files: Sequence[InputFile]) -> str:
    """Return the deepest directory that contains all `files`."""
    paths = [file.location.path for file in files]
    components = zip(min(paths).split("/")[:-1], max(paths).split("/")[:-1], strict=False)
    return "/".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], components))


def _build_node_file_error(label: str, node_file: InputFile, edge_file: InputFile, root: str) -> InputError:
    """Return the error that names `edge_file` or, if only edges are in it, its directory below `root`."""
    edges = edge_file.location
    while edges.parent.path.startswith(f"{root}/") and not edges.parent.contains(node_file.location):
        edges = edges.parent
    return InputError(
        f"{label} has both edges and {node_file.location.path.removeprefix(root).lstrip('/')}, which seems to "
        f"describe nodes. Pass only the edges, such as {edges}, and any list of nodes as --nodes."
    )
