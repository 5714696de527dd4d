"""A compiled Net in a `.sentei` file. What is saved is its graph, which is compiled for the machine that loads it."""

import os

import numpy as np

from sentei.errors import SenteiError
from sentei.runtime import Net
from sentei.storage import container
from sentei.storage.graphs import read_graph, write_graph


def save_net(net: Net, path: str | os.PathLike[str]) -> None:
    tensors: dict[str, np.ndarray] = {}
    body = {"precision": net.precision, "threads": net.threads, "graph": write_graph(net.graph, tensors)}
    container.write(path, "net", body, tensors)


def load_net(file: container.Container) -> Net:
    if file.body["precision"] not in ("float32", "int16", "int8"):
        raise ValueError(f"unknown precision {file.body['precision']!r}")
    try:
        graph = read_graph(file.body["graph"], file.tensors())
    except SenteiError as error:
        raise ValueError(error) from error  # the graph passed these checks when it was saved
    return Net(graph, file.body["precision"], file.body["threads"])
