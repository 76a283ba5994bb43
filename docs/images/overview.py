"""Write overview.png to this file's directory. Usage: python docs/images/overview.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

import distfactor

TOPICS = (
    "jazz blues opera ballet poetry novels cinema theatre chess bridge algebra physics hiking climbing sailing rowing"
)

with TemporaryDirectory() as edges_directory:
    distfactor.generate(
        edges_directory, nodes=200_000, edges=4_000_000, blocks=16, model="tree", ratio=0.25, heavy_tails=True
    )
    nodes = pd.read_parquet(Path(edges_directory, "_labels.parquet"))
    number_in_block = nodes.groupby("block").cumcount() + 1
    nodes["name"] = np.array(TOPICS.split())[nodes["block"]] + "-" + number_in_block.astype(str)
    graph = distfactor.read_graph(edges_directory, nodes=nodes[["node", "name"]])

result = distfactor.hvsp(graph)
figure = Figure(figsize=(11, 4.2), layout="constrained")
tree_figure, adjacency_figure = figure.subfigures(1, 2, width_ratios=[1, 1], wspace=0.04)
distfactor.plot.dendrogram(result, top=2, figure=tree_figure)
distfactor.plot.adjacency(result, graph, figure=adjacency_figure)
output_path = Path(__file__).with_suffix(".png")
figure.savefig(output_path, dpi=130)
Image.open(output_path).convert("RGB").quantize(200, Image.Quantize.FASTOCTREE).save(output_path, optimize=True)
