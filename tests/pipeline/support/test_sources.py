import ast
from pathlib import Path

from gapscope.pipeline.support.sources import read_code


def test_each_file_of_a_large_local_library_is_parsed_once(monkeypatch):
    Path("library").mkdir()
    for number in range(1500):
        Path(f"library/part{number}.py").write_text(f"library_part = {number}")
    Path("library/__init__.py").write_text("\n".join(f"from . import part{n}" for n in range(1500)))
    parsed, parse = [], ast.parse
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", lambda text: parsed.append(text) or parse(text))
        first, second = read_code("library"), read_code("library")
    assert first == second and len(first.sources) == len(parsed) == 1501
