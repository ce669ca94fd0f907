import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def test_the_python_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text("utf-8"), re.S)
    names = {}
    exec(code, names)
    assert Path(capsys.readouterr().out.splitlines()[-1]).is_file()
    assert names["module"](torch.rand(2, 1, 28, 28)).shape == (2, 10)


def test_every_link_leads_somewhere():
    links = [
        page.parent / target
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
