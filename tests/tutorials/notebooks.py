"""Runs notebooks in a real kernel, for the tests and for `refresh`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from teacher.notebooks import solved

ROOT = Path(__file__).parents[2]


def read(path: Path) -> nbformat.NotebookNode:
    return nbformat.read(path, as_version=4)


def read_solved(lesson: Path) -> nbformat.NotebookNode:
    return read(solved(lesson))


def code_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@contextmanager
def kernel(notebook: nbformat.NotebookNode, folder: Path, **options) -> Iterator[NotebookClient]:
    """A client with a fresh kernel of this Python, which works in `folder`."""
    client = NotebookClient(notebook, kernel_name="python3", record_timing=False, **options)
    # A kernel is started as plain `python`, and must find this checkout's package.
    env = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
    }
    env.pop("MPLBACKEND", None)  # it would replace the back end that shows pictures inline
    with client.setup_kernel(cwd=str(folder), env=env):
        yield client


def run(client: NotebookClient, source: str) -> list[nbformat.NotebookNode]:
    """Run one more cell, and return its outputs."""
    client.nb.cells.append(nbformat.v4.new_code_cell(source))
    return client.execute_cell(client.nb.cells[-1], len(client.nb.cells) - 1).outputs


def run_all(client: NotebookClient) -> None:
    for index, cell in enumerate(client.nb.cells):
        client.execute_cell(cell, index)


def printed(outputs: list[nbformat.NotebookNode]) -> str:
    return "".join(output.text for output in outputs if output.get("name") == "stdout")
