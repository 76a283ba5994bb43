"""Real graphs with ground-truth communities, and the precision and F1 score of `local_community` on them."""

import gzip
import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse.csgraph import connected_components

import distfactor

# The edge file and the ground-truth file of each graph, by graph name.
FILES = {
    "email": ("email-Eu-core.txt", "email-Eu-core-department-labels.txt"),
    "polblogs": ("polblogs-edges.tsv", "polblogs-labels.tsv"),
    "lastfm": ("lastfm-asia-edges.csv", "lastfm-asia-target.csv"),
    "wiki": ("wikispeedia-links.tsv.gz", "wikispeedia-categories.tsv"),
    "cora": ("cora-full.edges.gz", "cora-full.clusters"),
    "citeseer": ("citeseer-doc-term.tsv.gz", "citeseer-doc-labels.tsv"),
    "dblp": ("dblp.csv.gz", "dblp-communities.json.gz"),
}
SEED_COUNT = 5  # the number of seeds per trial


@dataclass
class Trial:
    """The rows of a ground-truth community, and of the seeds that were drawn from it."""

    seeds: np.ndarray
    community: np.ndarray


@dataclass
class LabelledGraph:
    """The largest component of a graph, symmetrized to 0/1 and without self-loops. Rows are sorted by id."""

    name: str
    matrix: scipy.sparse.csr_array
    ids: pd.Index
    communities: dict
    is_evaluated: np.ndarray  # the term nodes of citeseer are ranked, but excluded from the metrics

    @classmethod
    def from_files(cls, directory, name):
        """Read the edges and the ground-truth communities of the graph `name` from `directory`."""
        edges = _read_pairs(directory / FILES[name][0])
        codes, ids = pd.factorize(edges.to_numpy().ravel(), sort=True)
        matrix = scipy.sparse.coo_array((codes[::2] != codes[1::2], (codes[::2], codes[1::2])), (len(ids),) * 2).tocsr()
        matrix = (matrix + matrix.T).astype(float)
        component_labels = connected_components(matrix)[1]
        component_rows = np.flatnonzero(component_labels == np.bincount(component_labels).argmax())
        ids = pd.Index(ids[component_rows])
        memberships = _read_memberships(directory / FILES[name][1], name)
        memberships = memberships.assign(node=ids.get_indexer(memberships["node"])).query("node >= 0").drop_duplicates()
        communities = {str(label): rows.to_numpy() for label, rows in memberships.groupby("label")["node"]}
        is_evaluated = ids.str.startswith("d") if name == "citeseer" else np.ones(len(ids), bool)
        return cls(name, matrix[component_rows][:, component_rows], ids, communities, is_evaluated)

    def read_trials(self, directory):
        """Read this graph's fixed trials from `trials.json` in `directory`."""
        trials = []
        for entry in json.loads((directory / "trials.json").read_text())[self.name]:
            seeds = self.ids.get_indexer(pd.Index(entry["seeds"]).astype(self.ids.dtype))
            trials.append(Trial(seeds, self.communities[str(entry["community"])]))
        return trials

    def compute_precision(self, trial, ranking):
        """Return the precision of the top k non-seeds in `ranking`, where k is the number of non-seed members."""
        return np.isin(
            self._select_evaluated_rows(trial, ranking)[: len(trial.community) - SEED_COUNT], trial.community
        ).mean()

    def compute_f1(self, trial, members):
        """Return the F1 score of `members` against the community of `trial`, excluding the seeds."""
        predicted = self._select_evaluated_rows(trial, members)
        return 2 * np.isin(predicted, trial.community).sum() / (len(predicted) + len(trial.community) - SEED_COUNT)

    def _select_evaluated_rows(self, trial, rows):
        """Return those of `rows` that count in the metrics and are not seeds of `trial`, in order."""
        return rows[self.is_evaluated[rows] & ~np.isin(rows, trial.seeds)]


def _read_pairs(path):
    """Read a two-column text file into the columns `node` and `label`. For an edge list, both are node ids."""
    is_csv = path.suffix == ".csv"
    names = ["node", "label"]
    return pd.read_csv(path, sep="," if is_csv else r"\s+", comment="#", header=0 if is_csv else None, names=names)


def _read_memberships(path, graph_name):
    """Read the ground truth at `path` as a table with one row per pair of `node` and community `label`."""
    if graph_name == "dblp":
        members_by_label = (
            pd.Series(json.loads(gzip.decompress(path.read_bytes()))["communities"]).explode().astype(int)
        )
        return pd.DataFrame({"node": members_by_label.to_numpy(), "label": members_by_label.index})
    pairs = _read_pairs(path)
    return pairs.assign(label=pairs["label"].str.split(".").str[1]) if graph_name == "wiki" else pairs


def measure_quality(labelled_graph, graph, trials, **options):
    """Return the mean precision and F1 of `local_community`, with all trials as the queries of one run."""
    result = distfactor.local_community(graph, queries=dict(enumerate(trial.seeds for trial in trials)), **options)
    table = result.get_node_table("nodes")
    node_count = graph.shape[0]
    metrics = []
    for index, trial in enumerate(trials):
        rows = table.read_rows(index * node_count, (index + 1) * node_count)
        ranking = np.argsort(rows["rank"].to_numpy())
        members = np.flatnonzero(rows["member"].to_numpy())
        metrics.append((labelled_graph.compute_precision(trial, ranking), labelled_graph.compute_f1(trial, members)))
    return np.mean(metrics, axis=0)
