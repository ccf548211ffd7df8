import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import driver, libcuda


@pytest.fixture(scope="package")
def process_for(tmp_path_factory):
    """A back end -> what calls `function(*arguments)` in a process where it can compile."""
    folders = tmp_path_factory.mktemp("libcuda"), driver.CACHE / "triton"
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, libcuda.start_process, folders) as pool:

        def call_here(function, *arguments):
            return function(*arguments)

        def call_in_tritons(function, *arguments):
            if sys.platform != "linux":
                pytest.skip("Triton runs on Linux alone")
            return pool.submit(function, *arguments).result()

        yield {"cuda": call_here, "triton": call_in_tritons}
