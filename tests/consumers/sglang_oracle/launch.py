"""SGLang's own server. Each process that it spawns imports this module again, and so runs on the CPU too."""

import runpy
from importlib import import_module

import_module("tests.consumers.sglang_oracle.on_cpu")

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
