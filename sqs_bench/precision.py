"""The precision at which the benchmarks serve a target. Run as a module, it is sqs-cloud with that precision."""

import sys
from dataclasses import replace
from pathlib import Path

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.choice import suits_llama, suits_onnx
from cloud_verifier.cli import main as sqs_cloud
from sqs_core.model.bundle import is_bundle


def with_int8_on_cpu(options: BackendOptions) -> BackendOptions:
    """A precision that is named stays, and so does that of a bundle, a GGUF file, a GPU or a backend with no int8."""
    if options.precision or options.backend not in ("auto", "onnx") or is_bundle(Path(options.model).expanduser()):
        return options
    return replace(options, precision="int8") if suits_onnx(options) and not suits_llama(options) else options


if __name__ == "__main__":
    flags = sqs_cloud.make_context("sqs-cloud", sys.argv[1:], resilient_parsing=True).params
    asked = BackendOptions(flags["model"], flags["backend"], flags["precision"], flags["device"])
    sqs_cloud(default_map={"precision": with_int8_on_cpu(asked).precision})
