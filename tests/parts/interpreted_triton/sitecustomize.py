"""On PYTHONPATH, this lets vLLM's build for the CPU use the model runner of GPUs, in Triton's interpreter."""

import os

os.environ["TRITON_INTERPRET"] = "1"

from triton.backends import backends

backends["cpu"] = backends["nvidia"]  # vLLM looks only for the name.
