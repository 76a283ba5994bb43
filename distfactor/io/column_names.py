"""The vocabulary of column names: which denote endpoints, weights, ids and names, and which are placeholders."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

EDGE_NAME_PAIRS = [
    ("src", "dst"),
    ("src", "dest"),
    ("source", "target"),
    ("source", "destination"),
    ("from", "to"),
    ("id1", "id2"),
    ("fromnodeid", "tonodeid"),
]
# Unlike `EDGE_NAME_PAIRS`, these pairs may index two different node sets.
_MATRIX_NAME_PAIRS = [("row", "col"), ("row", "column")]
STANDARD_NAME_PAIRS = [*EDGE_NAME_PAIRS, *_MATRIX_NAME_PAIRS]
WEIGHT_NAMES = {"weight", "weights"}
POSSIBLE_WEIGHT_NAMES = {
    *WEIGHT_NAMES,
    *("w", "wt", "count", "counts", "value", "score", "rating", "strength", "amount", "similarity", "freq"),
}
ID_COLUMN_NAMES = ["node", "id", "nodeid", "vertex", "seed"]
LABEL_COLUMN_NAMES = ["name", "label", "title"]
# Words that denote an endpoint's role in an edge, and not a node type.
_ROLE_WORDS = {
    *("src", "dst", "dest", "source", "target", "destination", "from", "to"),
    *("start", "end", "left", "right", "id"),
}
_ROW_WORDS = {"edge", "edgeid", "link", "interaction", "record", "event", "transaction", "index", "rowid"}
# Words that denote a node type.
ENTITY_WORDS = {
    *("user", "item", "product", "customer", "movie", "document", "doc", "term", "word", "author", "paper", "page"),
    *("person", "account", "gene", "cell", "tag", "feature", "song", "artist", "url", "host", "group"),
    *("protein", "interactor"),
}
# The names that pandas, Spark, Arrow, Polars, DuckDB, R, Snowflake, Trino, BigQuery, Flink and PostgreSQL generate
# for unnamed columns.
PLACEHOLDER_NAME = re.compile(
    r"[_$]?(c|f|v|x|col|column|field|var|expr\$|unnamed: )?_?\d+_?|\?column\?.*", re.IGNORECASE
)
_HEADER_WORDS = {
    *(name for pair in STANDARD_NAME_PAIRS for name in pair),
    *POSSIBLE_WEIGHT_NAMES,
    *ID_COLUMN_NAMES,
    *LABEL_COLUMN_NAMES,
    *_ROLE_WORDS,
    *ENTITY_WORDS,
    *("query", "follower", "followee", "friend", "sender", "receiver", "recipient", "citing", "cited"),
    *("parent", "child", "username", "payoff", "neighbors", "neighbours"),
} - {"w"}


def is_standard_header(fields: list[str]) -> bool:
    """Return whether `fields` contains a standard pair of endpoint names, such as `src` and `dst`."""
    names = {normalize_column_name(field) for field in fields}
    return any(set(pair) <= names for pair in STANDARD_NAME_PAIRS)


def is_node_header(fields: list[str]) -> bool:
    """Return whether the first of `fields` is a standard name for the id column of a node list."""
    return normalize_column_name(fields[0]).removesuffix("s") in ID_COLUMN_NAMES


def is_row_id_name(name: str) -> bool:
    """Return whether `name` denotes the id of a row, such as `edge_id` or `Interaction ID`, and not of a node."""
    return not _ROW_WORDS.isdisjoint(split_words(name))


def is_likely_column_name(field: str) -> bool:
    """Return whether `field` ends with the word `id`, or consists of words that are common in headers."""
    words = [word for word in split_words(field) if not word.isdigit()]
    if not any(len(word) > 1 for word in words):
        return False
    return words[-1] == "id" or all(word in _HEADER_WORDS or len(word) == 1 for word in words)


def find_paired_names(names: Sequence[str]) -> list[list[str]]:
    """Return the pairs of `names` that differ only in a role, a number or a letter, as `gene_a` and `gene_b` do."""
    names_by_stem = defaultdict(list)
    for name in names:
        names_by_stem[get_stem(name)].append(name)
    return [group for stem, group in names_by_stem.items() if stem and len(group) == 2]


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Append its one-based position to each of `names` that is repeated, as in `id.1` and `id.2`."""
    counts = Counter(names)
    unique_names = [f"{name}.{index + 1}" if counts[name] > 1 else name for index, name in enumerate(names)]
    return unique_names if len(set(unique_names)) == len(names) else make_names_unique(unique_names)


def get_stem(name: str) -> frozenset[str]:
    """Return the words of `name` other than roles, numbers and single letters: `user` for `src_user_id`."""
    return frozenset(
        word for word in split_words(name) if word not in _ROLE_WORDS and len(word) > 1 and not word.isdigit()
    )


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words and numbers. `userId`, `user_id` and `userid` all give `user` and `id`."""
    words = []
    for word in re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        if word.endswith("id") and word[:-2] in ENTITY_WORDS:
            words += [word[:-2], "id"]
        else:
            words.append(word)
    return words


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, without whitespace, underscores, dots and hyphens."""
    return re.sub(r"[\s_.-]", "", name.lower())
