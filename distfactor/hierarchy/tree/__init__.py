"""The community tree of a result, with its cuts, text formats and files. It needs no node table."""

from .text_formats import escape_unprintable
from .tree import Tree
from .vertex import Vertex, VertexList

__all__ = ["Tree", "Vertex", "VertexList", "escape_unprintable"]
