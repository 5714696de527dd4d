"""A compiled Net in a `.sentei` file. What is saved is its graph, which is compiled for the machine that loads it."""

import os

import numpy as np

from sentei.errors import SenteiError
from sentei.runtime import Names, Net
from sentei.storage import container
from sentei.storage.graphs import read_graph, version_of, write_graph


def save_net(net: Net, path: str | os.PathLike[str]) -> None:
    tensors: dict[str, np.ndarray] = {}
    body = {"precision": net.precision, "threads": net.threads, "graph": write_graph(net.graph, tensors)}
    if names := net.names.record():
        body["names"] = names
    container.write(path, "net", body, tensors, version=version_of(net.graph))


def load_net(file: container.Container) -> Net:
    if file.body["precision"] not in ("float32", "int16", "int8"):
        raise ValueError(f"unknown precision {file.body['precision']!r}")
    try:
        graph = read_graph(file.body["graph"], file.tensors())
        names = Names(**file.body.get("names", {}))
    except SenteiError as error:
        raise ValueError(error) from error  # the net passed these checks when it was saved
    return Net(graph, file.body["precision"], file.body["threads"], names)
