"""Generate reference.md from the package's signatures, docstrings and commands."""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

import distfactor
from distfactor.cli import cli
from distfactor.cli.parameters import build_parameters
from distfactor.cli.registry import COMMANDS
from distfactor.cli.run_context import build_execution_options
from distfactor.options import get_options, parse_docstring
from distfactor.pipeline.job_file.step_methods import METHOD_FUNCTIONS

INTRODUCTION = """# Reference

`python docs/reference.py` writes this page from the code. An option has one name everywhere: `max_passes` in Python
and in job files is `--max-passes` on the command line. `distfactor COMMAND --help` shows the same text."""

_RESULT = "describe get_nodes join_attributes keep_indexes nodes save search_nodes"
_SPECTRUM = (
    f"{_RESULT} find_similar passes rank recommend_targets residuals singular_values singular_vectors targets u v"
)
_WALK = f"{_RESULT} error_bound passes queries targets"
_COMPONENTS = (
    "describe save correlations explained_variance explained_variance_ratio feature_names inverse_transform loadings "
    "nonzero_share passes rank regression_variance regression_variance_ratio score_covariance scores sparse_loadings "
    "table transform"
)
_PENALIZED = f"{_COMPONENTS} iterations objective penalty"

# The public members of each public class, other than exceptions. All other members are internal.
PUBLIC_MEMBERS = {
    "EUSPCAResult": f"{_PENALIZED} constraint_violation stationarity weights",
    "Explorer": "close",
    "FantopeResult": f"{_PENALIZED} projection upper_bound",
    "Graph": (
        "adjacency components contract_communities describe edges extract_subgraph get_degrees get_neighbors kind "
        "matrix nodes open save session shape targets to_edge_table to_graphml to_igraph to_networkx"
    ),
    "GraphonLimit": "in_goal",
    "HittingTimesResult": f"{_WALK} infinite",
    "HVSPResult": f"{_RESULT} best_features communities cut get_members labelled linkage newick predict targets "
    "top tree",
    "LocalCommunityResult": f"{_WALK} conductance members size sweep target_members",
    "PartitionEvaluation": "communities describe summary",
    "Run": "changes date name steps",
    "SparsePCAResult": f"{_COMPONENTS} certificates",
    "SVDResult": _SPECTRUM,
    "VSPResult": f"{_SPECTRUM} B Y Z best_features factor_labels get_effective_sizes get_members hubs labelled "
    "localization transform",
}


def render_page() -> str:
    """Return the Markdown text of reference.md."""
    exports = {name: getattr(distfactor, name) for name in sorted(distfactor.__all__, key=str.lower)}
    paragraphs = [INTRODUCTION, "## Commands", *_render_commands(), "## Functions"]
    for name, export in exports.items():
        if inspect.isfunction(export):
            paragraphs += _render_function(name, export)
    paragraphs.append("## Classes")
    for name, export in exports.items():
        if inspect.isclass(export):
            paragraphs += _render_class(name, export)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _render_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    """Return a Markdown table, or an empty string if there are no `rows`."""
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(headings)} |", "| --- " * len(headings) + "|", *lines]) if lines else ""


def _render_options(parameters: Iterable[click.Parameter], context: click.Context) -> str:
    """Return a table of the flags and help text of command-line `parameters`."""
    records = filter(None, (parameter.get_help_record(context) for parameter in parameters))
    return _render_table(["option", "meaning"], ([f"`{flags}`", " ".join(text.split())] for flags, text in records))


def _render_commands() -> Iterator[str]:
    """Yield the table of commands, then a section for each command that has no Python function."""
    context = click.Context(cli)
    execution_options = build_execution_options()
    commands = {name: cli.get_command(context, name) for name in COMMANDS}
    functions = METHOD_FUNCTIONS | {"generate": "generate"}
    readers = {"EDGES": "read_graph", "DATA": "read_table"}
    common_options = {option.name for option in (*execution_options, *build_parameters(distfactor.read_graph))}
    rows = []
    for name, command in commands.items():
        arguments = [item.make_metavar(context) for item in command.params if isinstance(item, click.Argument)]
        links = [] if name in functions else [f"[{name}](#distfactor-{name})"]
        links += [
            f"[`{source}`](#{source})" for source in [functions.get(name), *map(readers.get, arguments)] if source
        ]
        rows.append([f"`{' '.join([name, *arguments])}`", COMMANDS[name].summary, ", ".join(links)])
    yield _render_table(["command", "what it does", "options"], rows)
    yield "Commands that write take `-o`. These options select where a command runs:"
    yield _render_options(execution_options, context)
    for name, command in commands.items():
        if name not in functions:
            yield f"### distfactor {name}\n\n{inspect.cleandoc(command.help).replace(chr(8), '')}"
            yield _render_options((option for option in command.params if option.name not in common_options), context)


def _render_function(name: str, function: Any) -> list[str]:
    """Return the heading, description and argument table of a public `function`."""
    description, argument_help = parse_docstring(function)
    rows = [
        [
            f"`{parameter.name}`",
            "" if parameter.default is parameter.empty else f"`{parameter.default!r}`",
            _render_choices(function, parameter.name)
            + (argument_help.get(parameter.name) or argument_help.get(f"**{parameter.name}", "")),
        ]
        for parameter in inspect.signature(function).parameters.values()
    ]
    return [f"### {name}", description, _render_table(["argument", "default", "meaning"], rows)]


def _render_choices(function: Any, name: str) -> str:
    """Return a sentence that lists the values of option `name`, if it accepts only literals."""
    option = get_options(function).get(name)
    if not (option and option.choices) or {int, float} & set(option.alternatives):
        return ""
    return f"One of {', '.join(f'`{choice}`' for choice in option.choices)}. "


def _render_class(name: str, public_class: type) -> list[str]:
    """Return the heading, description and member table of `public_class`. Every member must have a docstring."""
    member_names = [] if issubclass(public_class, Exception) else PUBLIC_MEMBERS[name].split()
    rows = []
    for member_name in sorted(member_names, key=str.lower):
        member = getattr(public_class, member_name)
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        parameters = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
        signature = f"({', '.join(parameters)})" if function is member else ""
        summary = " ".join(parse_docstring(function)[0].partition("\n\n")[0].split())
        if not summary:
            raise ValueError(f"Public member {name}.{member_name} has no docstring.")
        rows.append([f"`{member_name}{signature}`", summary])
    return [f"### {name}", parse_docstring(public_class)[0], _render_table(["member", "meaning"], rows)]


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render_page())
