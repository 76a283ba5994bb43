"""The list of commands, which can be read without importing their modules."""

from typing import NamedTuple

# The default builder. It wraps the command's entry in `pipeline.job_file.step_methods.METHOD_FUNCTIONS`.
_METHOD_BUILDER = "methods:build_method_command"


class CommandEntry(NamedTuple):
    """The one-line help of a command, and the function that builds it."""

    summary: str
    builder: str = _METHOD_BUILDER  # the "module:function" in this package that builds a command from its name


COMMANDS = {
    "vsp": CommandEntry("Varimax factors of a graph, and a label for each node."),
    "hvsp": CommandEntry("A tree of communities, and the most important nodes of each."),
    "svd": CommandEntry("Leading singular values and vectors of a graph."),
    "hitting-times": CommandEntry("Expected random-walk steps from each node to the seeds."),
    "local": CommandEntry("The local community of a set of seed nodes."),
    "sparse-pca": CommandEntry("Principal components of a table, each with a chosen number of features."),
    "euspca": CommandEntry("Sparse principal components whose scores are exactly uncorrelated."),
    "run": CommandEntry("Run a job file, and publish its results atomically.", "jobs:build_run_command"),
    "query": CommandEntry("Look up nodes, members and similar nodes in a result.", "queries:build_query_command"),
    "evaluate": CommandEntry("Score a partition of a graph.", "queries:build_evaluate_command"),
    "export": CommandEntry("Write a graph, or its communities, as GraphML.", "queries:build_export_command"),
    "report": CommandEntry("Write one HTML page about a result or a job's run.", "report:build_report_command"),
    "explore": CommandEntry("Search and map a result in a local page.", "explore:build_explore_command"),
    "ingest": CommandEntry("Convert edges to a store that opens without parsing.", "graphs:build_ingest_command"),
    "info": CommandEntry("Describe a graph, and plan a run on it.", "graphs:build_info_command"),
    "generate": CommandEntry("Write a block-model graph with its true labels.", "graphs:build_generate_command"),
    "demo": CommandEntry("Generate a graph, factor it, and show the result.", "demo:build_demo_command"),
}

# The commands that can also be a step of a job.
METHODS = [name for name, entry in COMMANDS.items() if entry.builder == _METHOD_BUILDER]
