"""The README's commands as they are written, but with tiny models and free ports."""

import re
import shlex
from contextlib import ExitStack

import pytest

from parts import ggufs
from parts.running import ROOT, cloud_process, fetch, process, run, succeeded, until

README = (ROOT / "README.md").read_text(encoding="utf-8")
MAKEFILE = (ROOT / "Makefile").read_text(encoding="utf-8")
RECIPES = {
    section.split("\n")[0]: [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    for section in re.split(r"^#+ ", README, flags=re.MULTILINE)
    if (blocks := re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
}
# What a make target runs, with the words of the Makefile that do it.
ELSEWHERE = {
    "make demo": "\ndemo:",
    "make test": "\ntest:",
    "make benchmark": "\nbenchmark:",
    "pip install .": "environment,base,$(PYTHON),,",
    "pip install .[cloud]": '".[cloud,',
    "pip install .[llama]": "environment,llama,$(PYTHON),[llama]",
    "claude": "pytest tests/clients",
}


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe(title, pair, cloud, tmp_path):
    draft = pair.source.with_name("draft")
    ggufs.write(pair.source, gguf := tmp_path / "model.gguf", kind="Q8_0")
    stand_ins = {
        **dict.fromkeys(("gpt2-xl", "Qwen/Qwen3-32B"), pair.source),
        **dict.fromkeys(("gpt2", "Qwen/Qwen3-0.6B"), draft),
        "models/gpt2": "models/draft",
        "model-Q4_K_M.gguf": gguf,
        "0.0.0.0": "127.0.0.1",
    }
    url = cloud
    exported = {"HF_HUB_OFFLINE": "1"}
    with ExitStack() as stack:
        for line in RECIPES[title]:
            words = [re.sub(r"http://[\w.-]+:8765", url, str(stand_ins.get(word, word))) for word in line]
            settings = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
            name, *arguments = [word for word in words if word.split("=")[0] not in settings]
            place = {"env": exported | settings, "cwd": tmp_path}
            if name == "export":
                exported |= settings
            elif name == "sqs-cloud":
                url = stack.enter_context(cloud_process(*arguments, **place)).url
            elif arguments[:1] == ["serve"]:
                edge = stack.enter_context(process(name, *arguments, "--port=0", ready=r"open (http\S+)", **place))
                until(lambda edge=edge: fetch(f"{edge.url}/ready").status == 200)
            elif name.startswith("sqs-"):
                out = succeeded(run(name, *arguments, input=b"Hi\n" * ("chat" in arguments), **place))
                assert out.strip() or (tmp_path / "models/draft").is_dir()
            else:
                assert ELSEWHERE[" ".join([name, *arguments])] in MAKEFILE
