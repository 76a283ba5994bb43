"""Recognition of the text formats that identify themselves in their first lines, and are not delimited tables."""

import re

from ...errors import InputError

_PREFIX_CHARACTERS = 1 << 16  # the length of the text that is searched
_XML_PROLOG = r"\s*+(?:<[?!][^>]*+>\s*+)*+"
_NETWORKX_HINT = "In Python, read it with NetworkX or igraph, and pass the graph."
# The name and the signature of each format that `read_graph` reads.
_SIGNATURES = {
    "mtx": ("Matrix Market", r"(?i)\s*%+ ?MatrixMarket"),
    "pajek": ("Pajek", r"(?i)(?:\s*+(?:%|/\*|\*network\b).*+\n)*+\s*\*vertices[ \t]+\d"),
    "gml": ("GML", r"(?i)(?:\s*+(?:#|creator\s|version\s).*+\n)*+\s*graph\s*\["),
    "graphml": ("GraphML", rf"{_XML_PROLOG}<graphml\b"),
    "gexf": ("GEXF", rf"{_XML_PROLOG}<gexf\b"),
    "dimacs": ("DIMACS", r"(?:\s*+(?:[c#%](?:[ \t].*+)?)\n)*+\s*p[ \t]+[a-z]{2,}[ \t]+\d+[ \t]+\d+"),
    "jsonl": (
        "JSON Lines",
        r'\s*\{\s*"(?!(?:directed|multigraph|graph|nodes|links|edges|elements)")[^\n]*\}\s*(?:\n|\Z)',
    ),
}
_UNSUPPORTED_SIGNATURES = {
    r"\s*(\{\s*\"|\[\s*(\{|\[\s*[\d\"]))": f"is JSON, but not JSON Lines. Save it as CSV. {_NETWORKX_HINT}",
    r"\s*(<\?xml|<!DOCTYPE|<html)": "is XML or HTML. Save it as CSV.",
    r"(?:#.*+\n)*+(?:\S+ 0\n)*+\S+ \d+\n\S+ \{": f"is a multiline adjacency list. {_NETWORKX_HINT}",
    r"(?:#.*+\n)*+(?:\S+ \S+ \{\}\n)*+\S+ \S+ \{'\w+': ": (
        "contains dictionaries. Write it with NetworkX's write_weighted_edgelist."
    ),
    r"(?i)(?:\s*+(?://|/\*|#).*+\n)*+\s*(strict\s+)?(di)?graph\b[^\n{]*\s*\{": f"is in DOT format. {_NETWORKX_HINT}",
    r"(?:#.*+\n)*+LEDA\.GRAPH|(?i:dl[ ,\n]+n[rc]?\s*=)|>>(graph|sparse)6<<|nodedef>|(Weighted)?AdjacencyGraph\n": (
        f"is in a graph format that is not supported. {_NETWORKX_HINT}"
    ),
}


def find_signature(text: str) -> str | None:
    """Return the `format` whose signature starts `text`, or None."""
    prefix = text[:_PREFIX_CHARACTERS]
    return next((name for name, (_, pattern) in _SIGNATURES.items() if re.match(pattern, prefix)), None)


def check_no_signature(text: str, label: str) -> None:
    """Raise `InputError` if `text`, the start of the file `label`, has the signature of another format."""
    if name := find_signature(text):
        raise InputError(f"{label} is in {_SIGNATURES[name][0]} format. Pass --format {name}.")
    for pattern, message in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, text[:_PREFIX_CHARACTERS]):
            raise InputError(f"{label} {message}")
